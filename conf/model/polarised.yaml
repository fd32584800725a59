# @package _global_
# The CMB, dust and synchrotron, whose indices vary smoothly over the sky.
defaults:
  - override /dataset: sim_polarised
  - override /grid: single
model:
  kind: components
  components:
    cmb: {sed: cmb}
    dust:
      sed: mbb
      T: 20
      beta: 1.54
      reference_ghz: 353
      fit:
        beta: {bounds: [0.5, 3], smooth: auto}
        T: {bounds: [10, 40], smooth: auto}
    sync:
      sed: powerlaw
      beta: -3
      reference_ghz: 30
      fit:
        beta: {bounds: [-7, -0.5], smooth: auto}
