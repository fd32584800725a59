kind: hmc
chains: 4
draws: 1000
warmup: 100
