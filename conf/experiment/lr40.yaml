# @package _global_
# The mixture paper's §5: Table 2, and Figures 3 and 4.
defaults:
  - override /model: mixture

model: {likelihood: paper, compare: []}
