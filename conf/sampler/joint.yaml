# @package _global_
# HMC over spectral parameters, gains and monopoles together.
defaults:
  - override /grid: single

sampler:
  kind: joint
  parameters: null  # T and beta of the dust that is free in each pixel
  chains: 4
  draws: 250
