# @package _global_
# Draws of the spectral parameters, gains and monopoles together.
defaults:
  - override /grid: single

sampler:
  kind: joint
  parameters: null  # those that the model fits; or if it fits none, all of the dust's
  chains: 4
  draws: 250
