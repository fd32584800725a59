"""The chance that one population gives a histogram with a valley as deep as the observed one.

A smooth field has few independent patches, so its histogram can have two humps by chance. The test
therefore draws fields with the residuals' own correlations and the shape of their one fitted hump.
It looks at single pixels, and at means of 4 and 16, in which noise hides a valley less.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial.legendre import leggauss, legvander
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtri

from dustsep.populations.hump import Hump, fit_hump
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

LEAST_SHARE = 0.03  # of the points, on each side of a valley

_BLOCKS, _MIN_BLOCKS = (1, 4, 16), 250
_REACH, _BINS_IN_SIGMA = 5, 20
_BATCH, _ENOUGH = 25, 10  # drawing stops once this many fields are as deep
_USUAL_NSIDE, _FINEST_NSIDE, _FEW_PIXELS = 64, 256, 6000
_LONGEST = 1 << 15  # of a sequence that is not a map

Fields = Callable[[np.random.Generator], Array]  # draws a Gaussian field on the points


def valley_depth(values: Array) -> float:
    """Return the deepest dip of the smoothed histogram, in the square root of its density."""
    core = np.clip(values, -3 * _REACH, 3 * _REACH)
    places = ((values - core.mean()) / (core.std() or 1) + _REACH) * _BINS_IN_SIGMA + 1
    size = 2 * _REACH * _BINS_IN_SIGMA + 2  # with a bin for what lies beyond each end
    shares = np.bincount(np.clip(places, 0, size - 1).astype(int), minlength=size) / len(values)
    below, width = np.cumsum(shares)[1:-1], 0.6 * len(values) ** -0.2 * _BINS_IN_SIGMA
    root = np.sqrt(gaussian_filter1d(shares[1:-1], width, mode="constant") * _BINS_IN_SIGMA)
    rim = np.minimum(np.maximum.accumulate(root), np.maximum.accumulate(root[::-1])[::-1])
    return float((rim - root)[np.abs(below - 0.5) < 0.5 - LEAST_SHARE].max(initial=0))


def _power(alm: Array, lmax: int) -> Array:
    """The variance in each ℓ, which is (2ℓ + 1) C_ℓ / 4π."""
    twice = np.where(np.arange(len(alm)) > lmax, 2, 1)
    return np.bincount(harmonics.multipoles(lmax), twice * np.abs(alm) ** 2) / (4 * np.pi)


def sphere_fields(normal: Array, used: Array) -> Fields:
    """Return a maker of fields with the angular spectrum of standard normal values on a mask."""
    nside, whole = sphere.nside_of(used), np.zeros(len(used))
    lmax, whole[used] = 3 * nside - 1, normal
    seen, mask = (_power(harmonics.analyse(each, lmax), lmax) for each in (whole, 1.0 * used))
    # The mask multiplies the correlation function by its own, which carries power to small scales.
    cosines, weights = leggauss(3 * (lmax + 1) // 2)
    legendre = legvander(cosines, lmax)
    coupling = (
        (legendre.T * weights * (legendre @ mask)) @ legendre * (np.arange(lmax + 1) + 0.5)[:, None]
    )
    coupling = np.maximum(coupling, 0)
    power = seen / used.mean()
    for _ in range(10):  # Richardson and Lucy's steps undo that
        power *= (seen / (coupling @ power + 1e-300)) @ coupling / coupling.sum(axis=0)
    white = np.sqrt(max(1 - (coupling @ power).sum() / used.mean(), 0))
    ell = harmonics.multipoles(lmax)
    sizes = np.sqrt(
        4 * np.pi * power[ell] / (2 * ell + 1) / np.where(np.arange(len(ell)) > lmax, 2, 1)
    )
    places = sphere.grid(nside).nest2ring(np.flatnonzero(used))

    def draw(random: np.random.Generator) -> Array:
        alm = sizes * random.standard_normal(2 * len(sizes)).view(complex)
        smooth = harmonics.to_rings(alm[None], lmax, nside)[0, places]
        return np.asarray(smooth + white * random.standard_normal(len(places)))

    return draw


def sequence_fields(normal: Array) -> Fields:
    """Return a maker of fields that correlate along the points' order as these values do."""
    sizes = np.abs(np.fft.rfft(normal))
    return lambda random: np.fft.irfft(
        sizes * random.standard_normal(2 * len(sizes)).view(complex), len(normal)
    )


def _chance(
    hump: Hump, used: Array, is_map: bool, count: int, random: np.random.Generator
) -> float:
    """The share of at most `count` fields that have as deep a valley, at any size of block."""
    places, blocks = np.flatnonzero(used), []
    for size in _BLOCKS:
        members = np.unique(places // size, return_inverse=True)[1]
        counts = np.bincount(members)
        if (is_whole := 4 * counts >= 3 * size).sum() >= _MIN_BLOCKS or size == 1:
            blocks.append((members, counts, is_whole))

    def depths(t: Array) -> list[float]:
        return [valley_depth((np.bincount(own, t) / counts)[kept]) for own, counts, kept in blocks]

    if not any(observed := depths(hump.standard)):
        return 1.0
    normal = ndtri((hump.standard.argsort().argsort() + 0.5) / len(places))
    draw = sphere_fields(normal, used) if is_map else sequence_fields(normal)
    drawn: list[list[float]] = []
    noise = np.array([kept.sum() ** -0.5 for _, _, kept in blocks])
    while True:
        for field in (draw(random) for _ in range(min(_BATCH, count - len(drawn)))):
            drawn.append(depths(hump.from_normal((field - field.mean()) / field.std())))
        usual = np.sqrt(np.mean(np.square([observed, *drawn]), axis=0)) + noise
        deeper = np.count_nonzero((drawn / usual).max(axis=1) >= (observed / usual).max())
        if deeper >= _ENOUGH or len(drawn) == count:
            return (1 + deeper) / (1 + len(drawn))


def _pixels_in_a_cell(used: Array, is_map: bool) -> int:
    """Fields are drawn on cells of this many pixels, which bounds the test's cost."""
    size = 1
    while True:
        cells, nside = len(np.unique(np.flatnonzero(used) // size)), sphere.nside_of(used[::size])
        if is_map and (nside <= _USUAL_NSIDE or (nside <= _FINEST_NSIDE and cells <= _FEW_PIXELS)):
            return size
        if not is_map and cells <= _LONGEST:
            return size
        size *= 4


def false_alarm(
    scores: Array, level: Array, used: Array, is_map: bool, trials: int, random: np.random.Generator
) -> float:
    """Return the chance of so deep a valley in residuals of about unit variance.

    `used` says where the points lie on a NESTED map or, if they are no map, in their sequence.
    `trials` counts the independent directions in band space that could have been chosen.
    """
    views = [scores]
    if (size := _pixels_in_a_cell(used, is_map)) > 1:
        cells, first, members = np.unique(
            np.flatnonzero(used) // size, return_index=True, return_inverse=True
        )
        means = np.bincount(members, scores) / np.bincount(members)
        views, level = [scores[first], means / means.std()], level[first]
        used = np.isin(np.arange(-(-len(used) // size)), cells)
    trials *= len(views)
    chances = (
        _chance(fit_hump(each, level), used, is_map, 100 * trials + 99, random) for each in views
    )
    return 1 - (1 - min(chances)) ** trials
