# The mixture paper's §3: points on two lines, laid in pixels at random.
kind: sim_lines
nside: 16
seed: ${seed}
bands:  # here depth is the rms of a point
  x: {frequency_ghz: 857, unit: MJy/sr, depth: 0.01, monopole: 0}
  y: {frequency_ghz: 353, unit: MJy/sr, depth: 0.005, monopole: 0}
truth: {slopes: [0.10, 0.12], counts: [2000, 200]}
