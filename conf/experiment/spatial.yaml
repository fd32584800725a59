# @package _global_
# The extension to neighbouring pixels that the mixture paper names.
defaults:
  - override /model: mixture

model: {spatial: true, compare: [], pairs: [[ghz857, ghz353]]}
