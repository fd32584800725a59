# @package _global_
# From radio surveys to Planck's dust bands. A few bands leave the indices loose, so each has a prior.
defaults:
  - override /grid: single

model:
  kind: components
  components:
    cmb: {sed: cmb}
    dust: {sed: mbb, T: 19.6, beta: 1.55, fit: {beta: {mean: 1.55, sigma: 0.05}}}
    sync: {sed: powerlaw, beta: -3.05, reference_ghz: 22.8, fit: {beta: {mean: -3.05, sigma: 0.1}}}
    freefree: {sed: freefree, T: 7000, reference_ghz: 22.8}
    ame: {sed: spinning_dust, nu_peak: 22, fit: {nu_peak: {mean: 22, sigma: 3}}}
