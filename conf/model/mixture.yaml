# @package _global_
# Dust populations in the mixture paper's five pairs of frequencies.
defaults:
  - override /dataset: sim_populations
  - override /mask: lr40
  - override /sampler: hmc
  - override /grid: single

model:
  kind: mixture
  pairs: [[ghz857, ghz545], [ghz857, ghz353], [ghz857, ghz217], [ghz545, ghz353], [ghz545, ghz217]]
  populations: 2  # the most that are tried
  likelihood: conditional  # or paper
  offset: true
  fit_fractions: true
  outliers: false
  subtract_cmb: true
  compare: [{populations: 1}, {populations: 2}]  # stored beside the model that wins
