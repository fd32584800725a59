# @package _global_
# The mixture paper's §9 and Figure 7: each population's (T, β).
defaults:
  - override /model: mixture

model: {likelihood: paper, pairs: [[ghz857, ghz353]], compare: [], spectra: {min_significance: 3}}
