# @package _global_
# The mixture paper's §6 and Figure 5: the Spider region, with IRAS.
defaults:
  - override /model: mixture
  - override /mask: spider

dataset: {nside: 128}
model:
  likelihood: paper
  pairs: [[ghz857, ghz217], [ghz857, ghz353], [ghz857, ghz545], [ghz857, iras100]]
  compare: []
