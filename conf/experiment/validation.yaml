# @package _global_
# The mixture paper's §3 and Figure 2: fitted and equal fractions on simulated lines.
defaults:
  - override /model: mixture
  - override /dataset: sim_lines
  - override /mask: full

model:
  likelihood: paper
  pairs: [[x, y]]
  scatter: none
  offset: false
  subtract_cmb: false
  compare: [{fit_fractions: false}]
