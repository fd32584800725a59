# @package _global_
# The hot/cold paper's Appendix D: the dust maps across its planes.
grid:
  keep: {scans: [cold, hot, near], nside: 64}
