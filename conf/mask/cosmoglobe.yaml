# The hot/cold paper's three masks. They define no posterior, so errors are sandwich estimates.
sky_fraction: 0.99
gain: {sky_fraction: 0.95}
monopole: {sky_fraction: 0.48}
low_monopole: {min_latitude_deg: 30}
