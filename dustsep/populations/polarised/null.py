"""The null test: dust with one direction in all bands leaves only noise across that direction."""

import numpy as np

from dustsep.populations.points import Points
from dustsep.settings import Array

_SIGMAS = 4.0
_TOLERATED = 0.25  # of the variance that the populations' differences give


def _noise_across(points: Points, slopes: Array) -> Array:
    """Return the variance over (band, point), for each band's mean slope against the reference."""
    assert points.across
    leaks = np.outer((slopes - points.noise_slope) ** 2, points.across.true_variance)
    return np.asarray(points.across.noise + leaks)


def _mean_slopes(points: Points) -> Array:
    x, y = points.values[0], points.values[1:]
    return np.asarray(np.nan_to_num(y) @ x / (np.isfinite(y) @ x**2))


def across_chi2(points: Points) -> Array:
    """Return each band's mean χ² across the direction, which is 1 for noise alone."""
    assert points.across
    noise = _noise_across(points, _mean_slopes(points))
    return np.asarray(np.nanmean(points.across.values**2 / np.where(noise, noise, np.nan), axis=1))


def is_mimicked(points: Points, slopes: Array, fractions: Array) -> bool:
    """Tell whether bands turn by enough to explain lines with these slopes, over (line, band).

    Whatever adds a polarisation at another angle scatters the points as much along the direction
    as across it. The test is made in the band that parts the lines best.
    """
    assert points.across
    mean = fractions @ slopes / fractions.sum()
    between = np.outer(fractions @ (slopes - mean) ** 2, points.values[0] ** 2)
    noise = _noise_across(points, mean)
    weights = np.where(np.isfinite(points.across.values), between / (noise + between) ** 2, 0)
    parted = np.nansum(weights * between, axis=1)
    band = int(parted.argmax())
    excess = np.nansum(weights[band] * (points.across.values[band] ** 2 - noise[band]))
    error = np.sqrt(2 * np.nansum((weights[band] * noise[band]) ** 2))
    return bool(excess > max(_SIGMAS * error, _TOLERATED * parted[band]))
