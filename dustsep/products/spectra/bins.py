"""Bins of multipoles. Bin i holds the ℓ from `edges[i]` up to, but without, `edges[i + 1]`."""

from itertools import pairwise

import numpy as np

from dustsep.settings import Array

_COUPLED_SHARE = 0.8


def narrowest_width(weight_power: Array) -> int:
    """Return the width in ℓ that weights with this angular spectrum can resolve."""
    shares = np.cumsum((2 * np.arange(len(weight_power)) + 1) * weight_power)
    return max(2, int(np.searchsorted(shares, _COUPLED_SHARE * shares[-1])))


def growing_edges(start: int, stop: int, narrowest: int) -> list[int]:
    """Return edges from `start` to `stop`, of bins that widen with ℓ."""
    edges = [start]
    while edges[-1] < stop:
        ell = edges[-1]
        width = max(narrowest, min(ell // 3, 10), ell // 10)
        edges.append(ell + width if ell + 1.7 * width <= stop else stop)
    return edges


def membership(edges: Array, lmax: int) -> Array:
    """Return 1 where a bin holds a multipole, over (bin, ℓ)."""
    ell = np.arange(lmax + 1)
    return np.array([(low <= ell) & (ell < high) for low, high in pairwise(edges)], float)
