# @package _global_
# The hot/cold paper's last question: how far does r move if the second dust is ignored, and how
# high must an instrument's bands reach to fit both?
defaults:
  - override /model: polarised

dataset:
  foregrounds: {two_dusts: true}
  # LiteBIRD, and further bands with the depth of its highest, 2.0 µK_RJ arcmin.
  bands:
    extra500: {frequency_ghz: 500, unit: uK_RJ, depth_p: 2.0}
    extra630: {frequency_ghz: 630, unit: uK_RJ, depth_p: 2.0}
    extra800: {frequency_ghz: 800, unit: uK_RJ, depth_p: 2.0}
    extra1000: {frequency_ghz: 1000, unit: uK_RJ, depth_p: 2.0}
model:
  components:
    dust: null
    sync: {fit: {beta: {nside: 8, smooth: true}}}
    hot: {sed: mbb, T: 30, beta: 1.75, fit: {T: {sigma: 3}, beta: {sigma: 0.1}}}
    cold: {sed: mbb, T: 11, beta: 1.85, fit: {T: {sigma: 1}, beta: {sigma: 0.1}}}
realisations:
  count: 10
  highest_ghz: [280, 402, 630, 800, 1000]
  own_name: two_dusts
  models:
    one_dust:
      cmb: {sed: cmb}
      dust: {sed: mbb, T: 20, beta: 1.54, fit: {T: {nside: 8, smooth: true}, beta: {nside: 8, smooth: true}}}
      sync: ${model.components.sync}
