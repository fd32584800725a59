# @package _global_
# The mixture paper's §8 and Table 3. The paper's own method is sampler=dynesty.
defaults:
  - override /model: mixture
