# A polarised Galaxy and CMB, seen by LiteBIRD, the Simons Observatory's small telescopes or Planck.
# It needs no file.
kind: sim_polarised
nside: 32
stokes: QU
seed: ${seed}
realisation: 0  # another number redraws the CMB and the noise, and keeps the Galaxy
r: 0.0
lensing: 1.0
noise_scale: 1.0
uneven_noise: false
instrument: litebird  # or so_sat, planck, a list of them, or null for your own bands alone
# A band is used if its `instrument` is chosen above, or if it has none. Depths are in the band's
# unit (µK_CMB by default) times arcminutes. Beams are used only with real_beams=true.
bands:
  # LiteBIRD Collaboration 2023, PTEP, with the telescopes combined at each frequency.
  lb40: {instrument: litebird, frequency_ghz: 40, depth_p: 37.42, fwhm_arcmin: 70.5}
  lb50: {instrument: litebird, frequency_ghz: 50, depth_p: 33.46, fwhm_arcmin: 58.5}
  lb60: {instrument: litebird, frequency_ghz: 60, depth_p: 21.31, fwhm_arcmin: 51.1}
  lb68: {instrument: litebird, frequency_ghz: 68, depth_p: 16.87, fwhm_arcmin: 41.6}
  lb78: {instrument: litebird, frequency_ghz: 78, depth_p: 12.07, fwhm_arcmin: 36.9}
  lb89: {instrument: litebird, frequency_ghz: 89, depth_p: 11.3, fwhm_arcmin: 33.0}
  lb100: {instrument: litebird, frequency_ghz: 100, depth_p: 6.56, fwhm_arcmin: 30.2}
  lb119: {instrument: litebird, frequency_ghz: 119, depth_p: 4.58, fwhm_arcmin: 26.3}
  lb140: {instrument: litebird, frequency_ghz: 140, depth_p: 4.79, fwhm_arcmin: 23.7}
  lb166: {instrument: litebird, frequency_ghz: 166, depth_p: 5.57, fwhm_arcmin: 28.9}
  lb195: {instrument: litebird, frequency_ghz: 195, depth_p: 5.85, fwhm_arcmin: 28.0}
  lb235: {instrument: litebird, frequency_ghz: 235, depth_p: 10.79, fwhm_arcmin: 24.7}
  lb280: {instrument: litebird, frequency_ghz: 280, depth_p: 13.8, fwhm_arcmin: 22.5}
  lb337: {instrument: litebird, frequency_ghz: 337, depth_p: 21.95, fwhm_arcmin: 20.9}
  lb402: {instrument: litebird, frequency_ghz: 402, depth_p: 47.45, fwhm_arcmin: 17.9}
  # The Simons Observatory's baseline (Ade et al. 2019), on a tenth of the sky.
  sat27: {instrument: so_sat, frequency_ghz: 27, depth_i: 35, depth_p: 49.5, fwhm_arcmin: 91, footprint: so_sat}
  sat39: {instrument: so_sat, frequency_ghz: 39, depth_i: 21, depth_p: 29.7, fwhm_arcmin: 63, footprint: so_sat}
  sat93: {instrument: so_sat, frequency_ghz: 93, depth_i: 2.6, depth_p: 3.68, fwhm_arcmin: 30, footprint: so_sat}
  sat145: {instrument: so_sat, frequency_ghz: 145, depth_i: 3.3, depth_p: 4.67, fwhm_arcmin: 17, footprint: so_sat}
  sat225: {instrument: so_sat, frequency_ghz: 225, depth_i: 6.3, depth_p: 8.91, fwhm_arcmin: 11, footprint: so_sat}
  sat280: {instrument: so_sat, frequency_ghz: 280, depth_i: 16, depth_p: 22.6, fwhm_arcmin: 9, footprint: so_sat}
  # Planck 2018 I, Table 4.
  planck30: {instrument: planck, frequency_ghz: 28.4, depth_i: 150, depth_p: 210, fwhm_arcmin: 32.29}
  planck44: {instrument: planck, frequency_ghz: 44.1, depth_i: 162, depth_p: 240, fwhm_arcmin: 27.94}
  planck70: {instrument: planck, frequency_ghz: 70.4, depth_i: 210, depth_p: 300, fwhm_arcmin: 13.08}
  planck100: {instrument: planck, frequency_ghz: 100, depth_i: 77.4, depth_p: 117.6, fwhm_arcmin: 9.66}
  planck143: {instrument: planck, frequency_ghz: 143, depth_i: 33, depth_p: 70.2, fwhm_arcmin: 7.22}
  planck217: {instrument: planck, frequency_ghz: 217, depth_i: 46.8, depth_p: 105, fwhm_arcmin: 4.9}
  planck353: {instrument: planck, frequency_ghz: 353, depth_i: 153.6, depth_p: 438.6, fwhm_arcmin: 4.92}
  planck545: {instrument: planck, frequency_ghz: 545, unit: MJy/sr, depth_i: 0.0468, fwhm_arcmin: 4.67}
  planck857: {instrument: planck, frequency_ghz: 857, unit: MJy/sr, depth_i: 0.0432, fwhm_arcmin: 4.22}
