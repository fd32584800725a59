# @package _global_
# One mixture over all bands at once.
defaults:
  - override /dataset: sim_populations
  - override /mask: lr40
  - override /sampler: hmc
  - override /grid: single

model:
  kind: multiband
  stokes: ${oc.select:dataset.stokes,I}  # I or QU; a dataset with both gives I
  bands: null  # every frequency from 90 GHz, or in Q and U from 135
  reference: null  # the one nearest 857 GHz
  populations: 2
  subtract_cmb: true
