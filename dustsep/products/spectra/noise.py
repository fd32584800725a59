"""The noise of a component's map: its colour, where bands were smoothed, and draws of it.

A band's noise is white until preparation smooths it. A component's noise is then taken as a field
of one spectrum times each pixel's rms. That spectrum is the mean of the bands', each counted by its
share of the component's variance on the mask.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dustsep.products.spectra.estimator import SpectrumEstimator
from dustsep.products.spectra.gathering import Solver, fit_weights, has_pixel_parameters, solved
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.prepared import BLOCK, ResolutionGroup
from dustsep.sky.stokes import plane_pairs

_SAMPLED_BLOCKS = 128
_ALIASES = 4  # on each side of a wavenumber, that are summed one by one
_VALUES_AT_ONCE = 1 << 19


class NoiseBudget(NamedTuple):
    """Where the variance of each row of a fit comes from, summed over a mask."""

    bands: Array  # (row, band): through the linear weights
    total: Array  # (row,): with what parameters that are fitted in each pixel add


def noise_budget(group: ResolutionGroup, solver: Solver, weights: Array) -> NoiseBudget | None:
    """Return the budget on a sample of the pixels, under weights that may be coarser.

    There is none if all the noise is white, and comes through the linear weights.
    """
    if not group.noise_windows and not has_pixel_parameters(solver):
        return None
    children = group.pixel_count // len(weights)
    pixels = np.flatnonzero(weights) * children
    chosen = pixels[np.linspace(0, len(pixels) - 1, _SAMPLED_BLOCKS).astype(int)]
    bands, total = np.zeros((len(solver.rows), len(group.bands))), np.zeros(len(solver.rows))
    for block in np.unique(chosen // BLOCK).tolist():
        part, precision = slice(block * BLOCK, (block + 1) * BLOCK), group.planes[:, block, :, 1]
        own = fit_weights(group, solver, part) / np.sqrt(np.where(precision > 0, precision, np.inf))
        variance = (own**2).sum(axis=1)
        for pair, (i, j) in enumerate(plane_pairs(group.stokes) * bool(group.correlations.size)):
            variance += 2 * own[:, i] * own[:, j] * group.correlations[block, :, pair]
        whole = (solved(solver, part)[1] ** 2).sum(axis=1)
        squares = weights[np.arange(part.start, part.stop) // children] ** 2
        is_used = (squares > 0) & np.isfinite(whole + variance.sum(axis=1)).all(axis=0)
        bands += variance[..., is_used] @ squares[is_used]
        total += whole[:, is_used] @ squares[is_used]
    return NoiseBudget(bands, total)


def _averaged_power(window: Array, native: int, nside: int, lmax: int) -> Array:
    """Return the spectrum of white noise after a window and averaging, over that with no window.

    Averaging folds finer scales onto each ℓ. The pixels are taken as a square lattice, as they are
    in `harmonics.noise_share`.
    """
    side, ell = native // nside, np.arange(lmax + 1)
    if side == 1:
        return window[np.minimum(ell, len(window) - 1)] ** 2
    pixel, angles = math.radians(sphere.pixel_arcmin(nside) / 60), (np.arange(4) + 0.5) * np.pi / 16
    reach = min(side // 2, _ALIASES)
    x, y = (
        np.multiply.outer(ell + 0.5, along)[..., None] * pixel
        + 2 * np.pi * np.arange(-reach, reach)
        for along in (np.cos(angles), np.sin(angles))
    )
    fejer = [(np.sin(k / 2) / (side * np.sin(k / (2 * side)))) ** 2 for k in (x, y)]
    shares = fejer[0][..., None] * fejer[1][..., None, :]
    folded = np.hypot(x[..., None], y[..., None, :]) / pixel - 0.5
    power = np.interp(folded, np.arange(len(window)), window) ** 2
    return (shares * power).sum(axis=(1, 2, 3)) / shares.sum(axis=(1, 2, 3))


@lru_cache(maxsize=256)
def _variance_share(window: bytes, native: int, nside: int) -> float:
    factors = np.frombuffer(window)
    return harmonics.noise_share(factors, factors[-1], native, (native // nside) ** 2)


def _native_nsides(group: ResolutionGroup, windows: dict[str, Array]) -> dict[str, int]:
    """Return the nside at which each band was smoothed.

    A window that is long enough shows it. Other bands are taken to share the nside of the most
    smoothed one, which its oversampling shows; if they do not, their power errs by 4% at most.
    """
    shortest = min(map(len, windows.values()))
    narrowest = min(windows.values(), key=lambda window: window[shortest - 1]).tobytes()
    common = min(
        (group.nside << step for step in range(4)),
        key=lambda n: abs(
            group.noise_oversampling * _variance_share(narrowest, n, group.nside) - 1
        ),
    )
    return {
        name: 1
        << math.ceil(
            math.log2(
                max(len(window) / 3, group.nside if window[-1] > harmonics.NEGLIGIBLE else common)
            )
        )
        for name, window in windows.items()
    }


def band_colours(group: ResolutionGroup, nside: int, lmax: int) -> Array:
    """Return each band's noise power over (band, ℓ), over that of white noise of its variance."""
    colours, names = np.ones((len(group.bands), lmax + 1)), [band.name for band in group.bands]
    windows = {name: window.astype(float) for name, window in group.noise_windows.items()}
    for name, native in _native_nsides(group, windows).items() if windows else ():
        share = _variance_share(windows[name].tobytes(), native, group.nside)
        colours[names.index(name)] = _averaged_power(windows[name], native, nside, lmax) / share
    return colours


def has_unknown_colour(group: ResolutionGroup) -> bool:
    """Return whether some band's noise is more correlated than its window accounts for."""
    return bool(group.noise_oversampling > 1.05 * band_colours(group, group.nside, 0).max())


def by_field(values: Array, stokes: str) -> Array:
    """Turn sums over (plane, ...) into sums over (field, ...): E and B each have Q's and U's."""
    polarised = values[-2:].sum(axis=0)
    return np.array([values[0] if plane == "I" else polarised for plane in stokes])


def noise_draws(
    estimator: SpectrumEstimator,
    covariance: Array,
    colours: Array | None,
    count: int,
    random: np.random.Generator,
) -> Iterator[Array]:
    """Yield the transforms of `count` draws of the noise, a few at a time.

    `covariance` is over (plane, plane, pixel), and `colours` over (field, ℓ), or None if white.
    """
    roots = np.zeros(covariance.shape)
    for i, j in zip(*np.tril_indices(len(roots)), strict=True):  # Cholesky's, allowing zeros
        rest = covariance[i, j] - (roots[i] * roots[j]).sum(axis=0)
        if i == j:
            roots[i, i] = np.sqrt(np.maximum(rest, 0))
        else:
            np.divide(rest, roots[j, j], out=roots[i, j], where=roots[j, j] > 0)
    for part in sphere.chunks(count, max(1, _VALUES_AT_ONCE // roots.shape[-1])):
        unit = random.standard_normal((part.stop - part.start, *roots.shape[1:]))
        if colours is not None:
            unit = estimator.recoloured(unit, np.sqrt(colours))
        yield estimator.transform(np.einsum("ijp,djp->dip", roots, unit))
