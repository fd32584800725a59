# The paper's three steps, as a cross-check.
kind: gibbs_plain
chains: 4
draws: 2000
warmup: 500
