"""Rotate a map to Galactic coordinates, without letting its bright sources ring.

A rotation in harmonic space ends at ℓ = 3 nside - 1. A source that is only a pixel or two wide has
power beyond that, and would leave ripples over the whole sky. So wherever the map's fine structure
stands above its noise, that structure is rotated separately and kept to where it came from.
"""

import numpy as np

from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

# Structure is fine beyond this ℓ, with this soft edge. Both are in units of nside. A harder edge
# would spread a source further, and a lower one would take in the well-sampled sky.
_FINE_FROM, _FINE_EDGE = 1.6, 0.45
_ALIASED_AT = 2.5
_ABOVE_NOISE = 2.0  # in variance
_WORTH_PARTING = 25.0  # pure noise never comes near this
_FINE_ITERATIONS = 2  # more would amplify what is aliased, near the poles
_UNFITTED_NOISE = 0.25  # white noise's share in the modes beyond 3 nside


def _local_mean(values: Array) -> Array:
    """Return the mean over about six pixels by six, on the grid of half the map's nside."""
    blocks = np.nan_to_num(values.reshape(-1, 4).mean(axis=1))
    grid, means = sphere.grid(sphere.nside_of(blocks)), np.empty_like(blocks)
    for part in sphere.chunks(len(blocks)):
        own = np.arange(part.start, part.stop)
        around = grid.neighbors(own)
        around = np.where(around < 0, own[:, None], around)  # a few pixels have seven neighbours
        means[part] = (blocks[part] + blocks[around].sum(axis=1)) / 9
    return means


def _local_power(values: Array) -> Array:
    """Return the local mean of a map's square, which for Q and U is the mean of the two."""
    squares = np.square(values, dtype=float)
    return _local_mean(squares if values.ndim == 1 else squares.mean(axis=0))


def _fine_structure(values: Array, threads: int) -> Array:
    from scipy.special import ndtr

    nside = sphere.nside_of(values)
    passed = ndtr((_FINE_FROM - np.arange(3 * nside) / nside) / _FINE_EDGE)
    return values - harmonics.convolve(
        values, (passed - passed[-1]) / (passed[0] - passed[-1]), threads
    )


def to_galactic(
    values: Array, noise: Array, frame: str, window: Array, threads: int = 1
) -> tuple[Array, Array | None]:
    """Rotate a map with no holes from `frame`, and apply a window that is 0 beyond its end.

    The map may be Q and U, of shape (2, pixel). `noise` is the variance of the map's pixels, or 0
    if that is unknown.

    This returns the Galactic map, and the variance of the rotation's own error in each of its
    pixels. The latter is None if the map has no structure that is too fine for its pixels.
    """
    nside, lmax = sphere.nside_of(values), len(window) - 1

    window = window if values.ndim == 1 else harmonics.polarised_window(window)

    def rotated(alm: Array) -> Array:
        alm *= window[harmonics.multipoles(lmax)]
        alm = harmonics.rotated_to_galactic(alm, lmax, frame, threads)
        return harmonics.synthesise(alm, lmax, nside, threads)

    if nside == 1 or lmax < 3 * nside - 1:
        return rotated(harmonics.analyse_exactly(values, lmax, threads)), None
    fine = _fine_structure(values, threads)
    power, noise = _local_power(fine), _local_mean(noise)
    floor = np.where(noise > 0, noise, np.median(power))
    aliased = window[int(_ALIASED_AT * nside)] ** 2
    noise_passed = np.average(window**2, weights=2 * np.arange(lmax + 1) + 1)
    if not (aliased * power > _WORTH_PARTING * noise_passed * floor).any():
        return rotated(harmonics.analyse_exactly(values, lmax, threads)), None
    is_rough = np.repeat(power > _ABOVE_NOISE * floor, 4)
    fine *= is_rough
    result = rotated(harmonics.analyse_exactly(values - fine, lmax, threads))
    alm = harmonics.analyse_exactly(fine, lmax, threads, _FINE_ITERATIONS)
    # What the coefficients miss on the old pixels is as large as their error on the new ones.
    fine -= harmonics.synthesise(alm, lmax, nside, threads)
    missed = aliased * (_local_power(fine) - _UNFITTED_NOISE * noise)
    error = np.repeat(np.maximum(missed, 0).astype(np.float32), 4) * is_rough
    result += rotated(alm) * sphere.nearest_from(frame, is_rough)
    return result, sphere.nearest_from(frame, error)
