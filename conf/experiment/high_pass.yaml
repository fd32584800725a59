# @package _global_
# The mixture paper's §7.3 and Figure 6d: maps filtered on LR60, with no offsets.
defaults:
  - override /model: mixture

model:
  likelihood: paper
  pairs: [[ghz857, ghz353]]
  offset: false
  compare: []
  high_pass: {file: '${galactic_masks:}', column: GAL060, sky_fraction: 0.6, brightness_ghz: 857}
