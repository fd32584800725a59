"""Telling from the maps whether the cosmic infrared background was left in the bands.

Its spectrum is so like dust's that it may leave no residual at all. But dust scatters about H I by
a share of its brightness, and the background by the same amount everywhere. So it shows as a floor
to that scatter on the faintest sky.
"""

import numpy as np

from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.prepared import ResolutionGroup

# Modified blackbodies, as (T, β), that span its spectrum from near galaxies to distant ones.
BACKGROUNDS = ((19.0, 1.75), (13.6, 1.4), (9.7, 2.1))
REFERENCE_GHZ = 545.0

# Planck's spectrum at the reference is roughly 6e4 Jy²/sr × 187/ℓ, plus shot noise.
_CLUSTERING, _SHOT_NOISE, _FLAT_BELOW = 6e4 * 187, 1.7e3, 20
_MICROKELVIN_PER_JY = 1.096e-4
_LEAST_SHARE, _MOST_SHARE = 0.25, 2.0  # of that variance, for a floor to be taken for it
_DETECTED = 5.0  # in σ
_MIN_PIXELS, _STEPS = 100, 8


def expected_variance(group: ResolutionGroup) -> float:
    """The background's variance in a pixel of these maps, in µK_RJ² at the reference."""
    ell = np.arange(2, 3 * group.nside)
    width = np.hypot(group.fwhm_arcmin or 0, sphere.PIXEL_FWHM * sphere.pixel_arcmin(group.nside))
    power = (_CLUSTERING / np.hypot(ell, _FLAT_BELOW) + _SHOT_NOISE) * _MICROKELVIN_PER_JY**2
    return float(
        (2 * ell + 1) / (4 * np.pi) @ (power * harmonics.gaussian_beam(width, ell[-1])[2:] ** 2)
    )


def background_variance(
    dust: Array, noise: Array, hi: Array, others: Array, group: ResolutionGroup
) -> float:
    """The floor to the scatter of diffuse dust about H I, or 0 if it is not like the background.

    `dust` is in µK_RJ at the reference and `noise` is its variance. `others` are maps, over
    (map, pixel), that are regressed out with H I; a constant is among them.
    """
    if len(dust) < _MIN_PIXELS:
        return 0.0
    tracers, terms = np.vstack([hi, others]).T, np.column_stack([np.ones(len(hi)), hi**2])
    variance = np.ones(len(hi))
    for _ in range(_STEPS):
        root = variance[:, None] ** -0.5
        scatter = dust - tracers @ np.linalg.lstsq(tracers * root, dust * root[:, 0])[0]
        inverse = np.linalg.pinv(terms / variance[:, None])
        sizes = inverse @ ((scatter**2 - noise) / variance)
        variance = noise + terms @ np.maximum(sizes, 0)
    error, expected = (
        np.sqrt(2 * group.sky_oversampling) * np.linalg.norm(inverse[0]),
        expected_variance(group),
    )
    is_found = sizes[0] > max(_DETECTED * error, _LEAST_SHARE * expected)
    return float(min(sizes[0], _MOST_SHARE * expected)) if is_found else 0.0
