# @package _global_
# Dust populations in the mixture paper's five pairs of frequencies.
defaults:
  - override /dataset: sim_populations
  - override /mask: lr40
  - override /sampler: hmc
  - override /grid: single

model:
  kind: mixture
  stokes: ${oc.select:dataset.stokes,I}  # I or QU; a dataset with both gives I
  pairs: null  # the paper's five; in Q and U, the highest frequency with the next two
  populations: 2  # the most that are tried
  likelihood: conditional  # or paper
  offset: null  # true in intensity; Q and U have none
  fit_fractions: true
  outliers: false
  subtract_cmb: true
  compare: [{populations: 1}, {populations: 2}]  # stored beside the model that wins
