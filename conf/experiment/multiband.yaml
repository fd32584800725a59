# @package _global_
# The extension to all bands at once that the mixture paper names.
defaults:
  - override /model: multiband
