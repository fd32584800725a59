defaults:
  - _self_
  - dataset: sim
  - mask: sky99
  - grid: coarse
  - sampler: gibbs
  - sampler@population_sampler: null
  - model: hotcold  # last, so that a model can choose other defaults for the groups above
  - experiment: null

task: fit
output: null  # a new folder under outputs/
seed: 0
threads: null  # this rank's fair share of the cores
report: true
cache_dir: null  # the user's cache folder
