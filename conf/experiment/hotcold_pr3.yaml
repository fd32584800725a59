# @package _global_
# The hot/cold model in a form that six frequencies can test: SMICA is the CMB, and the CO 3-2 line,
# which one 353 GHz map cannot tell from dust, is left out.
defaults:
  - override /dataset: planck_pr3
  - override /model: hotcold

model:
  components:
    cmb: {template: cmb}
    co32: null
