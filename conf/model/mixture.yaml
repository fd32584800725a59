# @package _global_
# The mixture paper's §5 and Table 3.
defaults:
  - override /dataset: sim_populations
  - override /mask: lr40
  - override /sampler: hmc
  - override /grid: single

model:
  kind: mixture
  pairs: [[ghz857, ghz545], [ghz857, ghz353], [ghz857, ghz217], [ghz545, ghz353], [ghz545, ghz217]]
  populations: 2
  scatter: constant
  offset: true
  fit_fractions: true
  outliers: false
  subtract_cmb: true
  compare:  # the rivals, k1_proportional and k2_trend, are fitted as well
    - {populations: 1, scatter: constant}
    - {populations: 2, scatter: constant}
    - {populations: 1, scatter: none}
    - {populations: 2, scatter: none}
    - {populations: 3, scatter: none}
