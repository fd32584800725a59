# @package _global_
# The mixture, at each grid point, on bands that the hot/cold fit has cleaned of all but dust.
defaults:
  - hotcold@model
  - _self_
  - override /mask: lr40
  - override /sampler@population_sampler: hmc

model:
  kind: hotcold_mixture
  pairs: [[ghz857, ghz353], [hi, ghz857]]
  populations: 2
  likelihood: conditional
