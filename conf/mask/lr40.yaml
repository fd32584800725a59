# Planck's GAL040 if the dataset or `file` names its masks; otherwise the faintest 40% at 857 GHz.
file: ${galactic_masks:}
column: GAL040
sky_fraction: 0.4
brightness_ghz: 857
