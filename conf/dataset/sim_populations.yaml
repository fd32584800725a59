# Six HFI bands and IRAS 100 µm, on patches of two dust populations near the mixture paper's Table 2.
kind: sim_populations
nside: 64
seed: ${seed}
noise_scale: 1.0
bands:  # depth is the rms over one square degree
  hfi100: {frequency_ghz: 100, edges_ghz: [85, 117], unit: K_CMB, depth: 2.6e-6}
  hfi143: {frequency_ghz: 143, edges_ghz: [120, 166], unit: K_CMB, depth: 2.5e-6}
  hfi217: {frequency_ghz: 217, edges_ghz: [189, 254], unit: K_CMB, depth: 4.0e-6}
  hfi353: {frequency_ghz: 353, edges_ghz: [306, 408], unit: K_CMB, depth: 4.8e-6}
  hfi545: {frequency_ghz: 545, edges_ghz: [469, 641], unit: MJy/sr, depth: 1.8e-3}
  hfi857: {frequency_ghz: 857, edges_ghz: [743, 990], unit: MJy/sr, depth: 1.7e-3}
  iras100: {frequency_ghz: 2998, edges_ghz: [2500, 3600], unit: MJy/sr, depth: 0.048}
truth:
  populations:
    main: {T: 22.0, beta: 1.50, fraction: 0.78, beta_scatter: 0.065, T_scatter: 0.3}
    clouds: {T: 21.5, beta: 1.32, fraction: 0.22, beta_scatter: 0.105, T_scatter: 0.3}
  beta_variation: 0.0
  cloud_deg: 12
