"""Find the values that mark a map's missing pixels, where its header does not declare them.

The rules work on a table of the map's distinct values, its "levels", and how often each occurs.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dustsep.settings import Array

_BEYOND_ANY_MAP = 1e28  # the largest real values are column densities in m⁻², near 1e26
_HUGE, _HUGE_GAP = 1e9, 1e6  # a huge marker exceeds the first, and the sky by the second factor
_CUSTOMARY = np.append(
    -np.array([99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 32767, 32768, 99999]),
    [9999, 32767, 65535, 99999],
)
_RICH = 16  # with fewer levels than this, a map is a mask, labels or a constant
_PILE = 20  # a level that is this much commoner than its neighbours was filled in
_ROUNDED_PILE = 5  # likewise for zero, among values that were rounded
_NEAR = 4  # neighbouring levels on each side
# These are in units of the range that holds 90% of the levels. Real maps reach far upwards.
_FAR_BELOW, _FAR_ABOVE = 3.0, 1000.0
_ROUNDING = 1e-6  # a marker is only near its float64 value once it has been through float32


@dataclass(frozen=True)
class Markers:
    """Pixels are missing if they hold one of `values`, or are no smaller in size than `ceiling`."""

    values: tuple[float, ...] = ()
    ceiling: float = np.inf
    pixel_count: int = 0  # of those that were examined

    def describe(self) -> str:
        """Return the markers in words, such as "exactly 0 or exactly -32768"."""
        words = [f"exactly {value:.7g}" for value in self.values]
        return " or ".join(
            words + [f"values of size {self.ceiling:.3g} or more"] * (self.ceiling < np.inf)
        )


def blank(values: Array, declared: Iterable[float], found: Markers | None = None) -> Array:
    """Set to NaN, in place, the values that are infinite, declared as missing or found to be."""
    ceiling = found.ceiling if found else np.inf
    lowest, highest = (
        np.fmin.reduce(values, initial=np.inf),
        np.fmax.reduce(values, initial=-np.inf),
    )
    if max(-lowest, highest) >= ceiling:
        values[np.abs(values) >= ceiling] = np.nan
    for marker in declared:
        margin = _ROUNDING * abs(marker)
        if lowest - margin <= marker <= highest + margin:
            values[np.abs(values - marker) <= margin] = np.nan
    for marker in found.values if found else ():
        if lowest <= marker <= highest:
            values[values == marker] = np.nan
    return values


def ceiling_of(values: Array) -> float:
    """Return the size of the least value that is absurdly far above the rest, or else infinity."""
    if not (np.abs(values) > _HUGE).any():
        return np.inf
    sizes = np.unique(np.abs(values[np.isfinite(values) & (values != 0)]))
    possible = int(np.searchsorted(sizes, _BEYOND_ANY_MAP))
    if not possible and len(sizes) >= _RICH:  # as an inverse variance in SI units is
        return np.inf
    upper = sizes[max(possible - 1, 0) // 2 :]
    is_huge = upper >= _BEYOND_ANY_MAP
    is_huge[1:] |= (upper[1:] > _HUGE) & (upper[1:] / _HUGE_GAP > upper[:-1])
    return float(upper[is_huge.argmax()]) if is_huge.any() else np.inf


def _is_customary(levels: Array) -> Array:
    return np.isin(levels, _CUSTOMARY) | np.isin(levels, _CUSTOMARY.astype(np.float32))


def _stands_apart(levels: Array, counts: Array) -> Array:
    """Return which levels lie beyond the map's range, and are customary markers or repeated."""
    is_customary = _is_customary(levels)
    others = levels[~is_customary]
    if not len(others):
        return np.zeros(len(levels), bool)
    is_apart = is_customary & (
        np.maximum(others[0] - levels, levels - others[-1]) > abs(levels) / 10
    )
    if len(others) >= _RICH:
        spread = np.ptp(np.percentile(others[1:-1], [5, 95]))
        least, second, below, most = np.flatnonzero(~is_apart)[[0, 1, -2, -1]]
        is_low = levels[least] < min(0, levels[second] - _FAR_BELOW * spread)
        is_high = levels[most] > max(1, levels[below] + _FAR_ABOVE * spread)
        is_apart[least] = is_low and counts[least] > 2 * counts[second]
        is_apart[most] = is_high and counts[most] > 2 * counts[below]
    return is_apart


def _is_piled_up(levels: Array, counts: Array, is_observed: bool, thinning: float) -> Array:
    """Return which levels occur far more often than measured values could.

    The counts of zero and of customary markers may be of `thinning` times more pixels than the rest.
    """
    if len(levels) < _RICH:
        return np.zeros(len(levels), bool)
    padded = np.pad(counts, _NEAR)
    beside = np.max([padded[i : i + len(counts)] for i in range(2 * _NEAR + 1) if i != _NEAR], 0)
    is_continuous = beside <= 2  # rounded values, by contrast, all repeat
    padded = np.pad(levels, _NEAR, mode="edge")
    spacing = (padded[2 * _NEAR :] - padded[: -2 * _NEAR]) / (2 * _NEAR)
    by_chance = thinning * np.finfo(np.float32).eps * np.abs(levels) / spacing
    is_piled = is_continuous & _is_customary(levels) & (counts > 2 + _PILE * by_chance)
    if not is_observed:
        return is_piled
    is_piled |= is_continuous & (counts >= _PILE)
    is_piled |= (levels == 0) & (is_continuous | (counts > _ROUNDED_PILE * thinning * beside))
    # The floor of a noiseless model is no marker: other values converge on it.
    is_piled[0] &= spacing[0] > _ROUNDING * (abs(levels[0]) + np.median(np.abs(levels)) / 1e3)
    return is_piled


def _copies(counts: Array) -> float:
    """Return how often nearly every level occurs, which is 1 unless the map's pixels were split."""
    if len(counts) < _RICH:
        return 1.0
    least, most = np.percentile(counts, [10, 85])
    return float(least) if least == most else 1.0


def _judge(levels: Array, counts: Array, is_observed: bool, thinning: float = 1.0) -> Markers:
    ceiling = ceiling_of(levels)
    is_huge = np.abs(levels) >= ceiling
    huge_count = counts[is_huge].sum()
    levels, counts = levels[~is_huge], counts[~is_huge]
    repeats = counts / _copies(counts)
    is_marker = _stands_apart(levels, repeats)
    rest = ~is_marker
    is_marker[rest] = _is_piled_up(levels[rest], repeats[rest], is_observed, thinning)
    return Markers(
        tuple(levels[is_marker].tolist()), ceiling, int(huge_count + counts[is_marker].sum())
    )


def _tally(values: Array, declared: Iterable[float]) -> tuple[Array, Array]:
    levels, counts = np.unique(values, return_counts=True)
    with np.errstate(invalid="ignore"):  # a damaged file can hold signalling NaNs
        levels = blank(levels.astype(float), declared)
    return levels[np.isfinite(levels)], counts[np.isfinite(levels)]


def _suspects(values: Array, low: float, high: float, watched: Iterable[float]) -> Array:
    """Return the values that lie outside the range from `low` to `high`, or are `watched`."""
    least, most = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    is_suspect = (values < low) | (values > high)
    for value in watched:
        margin = _ROUNDING * abs(value)
        if max(low, least) - margin <= value <= min(high, most) + margin:
            is_suspect |= values == value
    return values[is_suspect]


def find_markers(
    sample: Array, declared: tuple[float, ...], *, is_observed: bool, whole: Iterable[Array] = ()
) -> Markers:
    """Return the markers of missing pixels that a map has beyond the `declared` ones.

    In any map, they are values that are absurdly large, customary ones such as -32768, and a
    repeated value far outside the range of the rest. A map that `is_observed` has noise, so an
    exact zero or any much repeated value in it is a marker too.

    They are judged from a `sample` of the map. If `whole` yields all its values, in pieces, then
    the markers that the sample missed are found as well, and the count is that of the whole map.
    """
    levels, counts = _tally(sample, declared)
    found = _judge(levels, counts, is_observed)
    ordinary = levels[np.isfinite(blank(levels.copy(), (), found))]
    low, high = (ordinary[0], ordinary[-1]) if len(ordinary) else (np.inf, -np.inf)
    watched = (*found.values, *_CUSTOMARY.tolist(), *[0.0] * is_observed)
    tallies, total = [], 0
    for piece in whole:
        tallies.append(_tally(_suspects(piece, float(low), float(high), watched), declared))
        total += piece.size
    if not tallies:
        return found
    suspects, places = np.unique(np.concatenate([each[0] for each in tallies]), return_inverse=True)
    exact = np.bincount(places, np.concatenate([each[1] for each in tallies]), len(suspects))
    levels, firsts = np.unique(np.concatenate([suspects, levels]), return_index=True)
    return _judge(levels, np.concatenate([exact, counts])[firsts], is_observed, total / sample.size)
