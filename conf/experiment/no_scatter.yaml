# @package _global_
# The mixture paper's §7.1 and Figure 6b: three lines with no scatter, and the CDF factor.
defaults:
  - override /model: mixture

model: {likelihood: paper, pairs: [[ghz857, ghz353]], populations: 3, scatter: none, compare: []}
