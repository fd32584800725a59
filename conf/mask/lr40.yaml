# Planck's GAL040 if `file` names its Galactic masks; otherwise the faintest 40% at 857 GHz.
file: null
column: GAL040
sky_fraction: 0.4
brightness_ghz: 857
