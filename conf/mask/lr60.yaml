# Planck's GAL060 if the dataset or `file` names its masks; otherwise the faintest 60% at 857 GHz.
file: ${galactic_masks:}
column: GAL060
sky_fraction: 0.6
brightness_ghz: 857
