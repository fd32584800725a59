# Scan at a common resolution as `gibbs` does, then solve the best point with native beams.
kind: cg
chains: 4
draws: 250
map_draws: 2
components: {}  # as {cold: {lmax: 3000, fwhm_arcmin: 6}}
