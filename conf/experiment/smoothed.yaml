# @package _global_
# The mixture paper's §7.2 and Figure 6c: the probabilities of §7.1, smoothed to 1°.
defaults:
  - override /model: mixture

model: {likelihood: paper, pairs: [[ghz857, ghz353]], populations: 3, scatter: none, compare: [], smoothing_arcmin: 60}
