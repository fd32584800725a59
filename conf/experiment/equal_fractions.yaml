# @package _global_
# The mixture paper's §7.4 and Figure 6e: equal fractions, beside fitted ones.
defaults:
  - override /model: mixture

model: {likelihood: paper, pairs: [[ghz857, ghz353]], compare: [{fit_fractions: false}]}
