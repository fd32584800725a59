# @package _global_
# One mixture over all bands at once.
defaults:
  - override /dataset: sim_populations
  - override /mask: lr40
  - override /sampler: hmc
  - override /grid: single

model:
  kind: multiband
  bands: null  # every frequency from 90 GHz
  reference: null  # the one nearest 857 GHz
  populations: 2
  subtract_cmb: true
