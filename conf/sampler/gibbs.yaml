kind: gibbs
chains: 4
draws: 250  # of the gains and monopoles, in each chain
map_draws: 2
