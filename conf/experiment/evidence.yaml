# @package _global_
# The mixture paper's §8 and Table 3. The paper's own method is sampler=dynesty.
defaults:
  - override /model: mixture
model:
  likelihood: paper
  compare:
    - {populations: 1, scatter: constant}
    - {populations: 2, scatter: constant}
    - {populations: 1, scatter: none}
    - {populations: 2, scatter: none}
    - {populations: 3, scatter: none}
