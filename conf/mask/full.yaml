sky_fraction: 1.0
