# @package _global_
# Every figure and table of the hot/cold paper, by its own masks and grid.
defaults:
  - override /mask: cosmoglobe
  - override /grid: dense
