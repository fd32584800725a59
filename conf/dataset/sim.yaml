# A simulated Galaxy, seen by the 34 horns of the hot/cold paper and six FIRAS channels.
# It needs no file.
kind: sim
nside: 64
seed: ${seed}
noise_scale: 1.0
kinematic_quadrupole: true
faults:  # ways to break the fit's assumptions
  parameter_scatter: 0
  template_scale: 0
  bandpass_shift: 0
  cib: 0
  noise_knee: 0
  template_error: 0
bands:  # depth is the rms over one square degree
  hfi100_1: {frequency_ghz: 100, edges_ghz: [85, 117], unit: K_CMB, depth: 2.6e-6}
  hfi100_2: {frequency_ghz: 100, edges_ghz: [85, 117], unit: K_CMB, depth: 2.6e-6}
  hfi100_3: {frequency_ghz: 100, edges_ghz: [85, 117], unit: K_CMB, depth: 2.6e-6}
  hfi100_4: {frequency_ghz: 100, edges_ghz: [85, 117], unit: K_CMB, depth: 2.6e-6}
  hfi143_1: {frequency_ghz: 143, edges_ghz: [120, 166], unit: K_CMB, depth: 1.5e-6}
  hfi143_2: {frequency_ghz: 143, edges_ghz: [120, 166], unit: K_CMB, depth: 1.5e-6}
  hfi143_3: {frequency_ghz: 143, edges_ghz: [120, 166], unit: K_CMB, depth: 1.5e-6}
  hfi143_4: {frequency_ghz: 143, edges_ghz: [120, 166], unit: K_CMB, depth: 1.5e-6}
  hfi143_5: {frequency_ghz: 143, edges_ghz: [120, 166], unit: K_CMB, depth: 1.5e-6}
  hfi143_6: {frequency_ghz: 143, edges_ghz: [120, 166], unit: K_CMB, depth: 1.5e-6}
  hfi143_7: {frequency_ghz: 143, edges_ghz: [120, 166], unit: K_CMB, depth: 1.5e-6}
  hfi217_1: {frequency_ghz: 217, edges_ghz: [189, 254], unit: K_CMB, depth: 2.2e-6}
  hfi217_2: {frequency_ghz: 217, edges_ghz: [189, 254], unit: K_CMB, depth: 2.2e-6}
  hfi217_3: {frequency_ghz: 217, edges_ghz: [189, 254], unit: K_CMB, depth: 2.2e-6}
  hfi217_4: {frequency_ghz: 217, edges_ghz: [189, 254], unit: K_CMB, depth: 2.2e-6}
  hfi217_5: {frequency_ghz: 217, edges_ghz: [189, 254], unit: K_CMB, depth: 2.2e-6}
  hfi217_6: {frequency_ghz: 217, edges_ghz: [189, 254], unit: K_CMB, depth: 2.2e-6}
  hfi217_7: {frequency_ghz: 217, edges_ghz: [189, 254], unit: K_CMB, depth: 2.2e-6}
  hfi217_8: {frequency_ghz: 217, edges_ghz: [189, 254], unit: K_CMB, depth: 2.2e-6}
  hfi353_1: {frequency_ghz: 353, edges_ghz: [306, 408], unit: K_CMB, depth: 7.2e-6}
  hfi353_2: {frequency_ghz: 353, edges_ghz: [306, 408], unit: K_CMB, depth: 7.2e-6}
  hfi353_3: {frequency_ghz: 353, edges_ghz: [306, 408], unit: K_CMB, depth: 7.2e-6}
  hfi353_4: {frequency_ghz: 353, edges_ghz: [306, 408], unit: K_CMB, depth: 7.2e-6}
  hfi353_5: {frequency_ghz: 353, edges_ghz: [306, 408], unit: K_CMB, depth: 7.2e-6}
  hfi353_6: {frequency_ghz: 353, edges_ghz: [306, 408], unit: K_CMB, depth: 7.2e-6}
  hfi353_7: {frequency_ghz: 353, edges_ghz: [306, 408], unit: K_CMB, depth: 7.2e-6}
  hfi353_8: {frequency_ghz: 353, edges_ghz: [306, 408], unit: K_CMB, depth: 7.2e-6}
  hfi545_1: {frequency_ghz: 545, edges_ghz: [469, 641], unit: MJy/sr, depth: 1.35e-3}
  hfi545_2: {frequency_ghz: 545, edges_ghz: [469, 641], unit: MJy/sr, depth: 1.35e-3}
  hfi545_4: {frequency_ghz: 545, edges_ghz: [469, 641], unit: MJy/sr, depth: 1.35e-3}
  hfi857_1: {frequency_ghz: 857, edges_ghz: [743, 990], unit: MJy/sr, depth: 1.45e-3, gain: fit, true_gain: 0.99362}
  hfi857_2: {frequency_ghz: 857, edges_ghz: [743, 990], unit: MJy/sr, depth: 1.45e-3, gain: fit, true_gain: 1.10242}
  hfi857_3: {frequency_ghz: 857, edges_ghz: [743, 990], unit: MJy/sr, depth: 1.45e-3, gain: fit, true_gain: 1.02393}
  hfi857_4: {frequency_ghz: 857, edges_ghz: [743, 990], unit: MJy/sr, depth: 1.45e-3, gain: fit, true_gain: 1.1347}
  firas857: {frequency_ghz: 857.06, unit: MJy/sr, depth: 0.8, nside: 16, fwhm_arcmin: 420}
  firas1251: {frequency_ghz: 1251.58, unit: MJy/sr, depth: 0.8, nside: 16, fwhm_arcmin: 420}
  firas1809: {frequency_ghz: 1809.35, unit: MJy/sr, depth: 1.6, nside: 16, fwhm_arcmin: 420}
  firas2081: {frequency_ghz: 2081.44, unit: MJy/sr, depth: 2.6, nside: 16, fwhm_arcmin: 420}
  firas2135: {frequency_ghz: 2135.85, unit: MJy/sr, depth: 3.0, nside: 16, fwhm_arcmin: 420}
  firas2802: {frequency_ghz: 2802.46, unit: MJy/sr, depth: 20, nside: 16, fwhm_arcmin: 420}
truth:  # apart from the model's values, so that changing the model leaves the sky alone
  components:
    cmb: {sed: cmb}
    cold: {sed: mbb, T: 11, beta: 1.85}
    hot: {sed: mbb, T: 30, beta: 1.75}
    near: {sed: mbb, T: 18, beta: 1.7, template: near, scale: 1}
    halpha: {sed: mbb, T: 17.8, beta: 2.62, template: halpha, scale: 1}
    freefree: {sed: freefree, T: 7000, template: freefree}
    co10: {sed: line, frequency_ghz: 115.2712018}
    co21: {sed: line, frequency_ghz: 230.538}
    co32: {sed: line, frequency_ghz: 345.7959899}
