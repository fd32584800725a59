# All but the brightest 1% of the sky.
sky_fraction: 0.99
