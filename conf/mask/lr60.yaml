# Planck's GAL060 if `file` names its Galactic masks; otherwise the faintest 60% at 857 GHz.
file: null
column: GAL060
sky_fraction: 0.6
brightness_ghz: 857
