"""How weights on the sky mix multipoles, and E with B (MASTER; Hivon et al. 2002).

The weights are taken as they act, at the pixels' centres, and so have power up to twice the highest
multipole. The coupling is then exact for any mask, and holds the pixels' own aliasing and whatever
E the pure B modes still let through. Its sums over 3j symbols are integrals of Wigner's d
functions, which Gauss-Legendre quadrature gives exactly.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import product

import ducc0
import numpy as np

from dustsep.products.spectra.transforms import analysed, cross_power
from dustsep.products.spectra.weighting import Term, Weighting
from dustsep.settings import Array
from dustsep.sky import sphere

_VALUES_AT_ONCE = 1 << 20  # of one d function


def wigner_d(theta: Array, lmax: int, m: int, n: int) -> Array:
    """Return d^ℓ_mn over (ℓ, θ), by its recurrence in ℓ."""
    first, odd, even = max(abs(m), abs(n)), abs(m - n), abs(m + n)
    d, cosine = np.zeros((lmax + 2, len(theta))), np.cos(theta)
    d[first] = np.sin(theta / 2) ** odd * np.cos(theta / 2) ** even
    d[first] *= (-1) ** max(m - n, 0) * math.sqrt(math.comb(odd + even, odd))
    below = 0.0
    for ell in range(first, lmax):
        above = math.sqrt(((ell + 1) ** 2 - m * m) * ((ell + 1) ** 2 - n * n)) / (ell + 1)
        step = (2 * ell + 1) * (cosine - m * n / max(ell * (ell + 1), 1))
        d[ell + 1], below = (step * d[ell] - below * d[ell - 1]) / above, above
    return d[:-1]


def _weight_harmonics(term: Term, lmax: int, threads: int) -> Array:
    """Return the gradient and the curl harmonics of a term's weights."""
    if np.isrealobj(term.weights):
        alm = analysed(term.weights[None, None], 0, lmax, threads)[0, 0]
        return np.array([alm, 0 * alm])
    planes, order = np.array([[term.weights.real, term.weights.imag]]), 2 - term.spin
    return (-1) ** order * analysed(planes, order, lmax, threads)[0] * [[1], [-1]]


def _carriers(field: str) -> dict[str, list[tuple[int, int]]]:
    """Return what carries each true field into this one, where ℓ + ℓ′ + L is even and where odd.

    Each entry is the weights' gradient (0) or curl (1), and a sign.
    """
    same = [(0, 1), (1, 1)]
    if field == "T":
        return {"T": same}
    return (
        {"E": same, "B": [(1, -1), (0, 1)]} if field == "E" else {"B": same, "E": [(1, 1), (0, -1)]}
    )


def _add_terms(
    result: Array,
    modes: tuple[str, ...],
    mode: str,
    terms: tuple[Term, Term],
    power: Array,
    rows: Array,
    d: Callable[[int, int], Array],
    quadrature: Array,
) -> None:
    """Add what two terms give to a mode's coupling, which is over (bin, true mode, ℓ)."""
    count, (one, other) = rows.shape[1], terms
    spin, other_spin = (0 if field == "T" else 2 for field in mode)
    for parity in (1, -1):
        seen = rows * one.factor * other.factor @ d(one.spin, parity * other.spin)[:count]
        weights = d(spin - one.spin, parity * (other_spin - other.spin))
        true = d(spin, parity * other_spin)[:count]
        for (first, these), (second, those) in product(*(_carriers(f).items() for f in mode)):
            even, odd = (s * t * power[i, j] for (i, s), (j, t) in zip(these, those, strict=True))
            name = first + second if first + second in modes else second + first
            correlation = (even + parity * odd) @ weights * quadrature
            result[:, modes.index(name)] += seen * correlation @ true.T


def coupling(weighting: Weighting, modes: tuple[str, ...], rows: Array) -> Array:
    """Return the weighted map's binned spectra for unit power, over (mode, bin, true mode, ℓ).

    `rows` has the bins' weights over (mode, bin, ℓ).
    """
    lmax, terms = 2 * weighting.lmax, weighting.terms(weighting.fields[-1])
    alm = [_weight_harmonics(term, lmax, weighting.threads) for term in terms]
    powers = {
        (i, j): np.array([cross_power(part, alm[j]) for part in alm[i]])
        * (2 * np.arange(lmax + 1) + 1)
        for i, j in product(range(len(terms)), repeat=2)
    }
    theta, areas = ducc0.misc.GL_thetas(lmax + 1), ducc0.misc.GL_weights(lmax + 1, 1)
    result = np.zeros((*rows.shape[:2], len(modes), rows.shape[2]))
    for part in sphere.chunks(len(theta), _VALUES_AT_ONCE // lmax):
        d = cache(partial(wigner_d, theta[part], lmax))
        for own, mode, bins in zip(result, modes, rows, strict=True):
            for (i, one), (j, other) in product(*(enumerate(weighting.terms(f)) for f in mode)):
                _add_terms(own, modes, mode, (one, other), powers[i, j], bins, d, areas[part])
    return result * (2 * np.arange(rows.shape[2]) + 1) / (32 * math.pi**2)
