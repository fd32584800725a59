"""The harmonics of maps times weights, in which B may be kept pure."""

from typing import NamedTuple

import numpy as np

from dustsep.products.spectra.transforms import analysed, filtered, spin_factor, synthesised
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

FIELDS = {"I": "T", "QU": "EB", "IQU": "TEB"}


class Term(NamedTuple):
    """A map times a derivative of the weights is analysed with `spin`, and scaled by `factor`."""

    spin: int
    factor: Array  # over ℓ
    weights: Array  # RING; a derivative is complex, and its spin adds up with this one to 2


def _derivative_terms(weights: Array, lmax: int, threads: int) -> list[Term]:
    """Return what the weights' derivatives add to B to make it pure (Smith 2006)."""
    alm, terms = harmonics.analyse_exactly(weights, lmax, threads, 3), []
    divisor = spin_factor(2, lmax)
    divisor[:2] = np.inf
    for order, factor in ((1, 2 * spin_factor(1, lmax)), (2, 1)):
        gradient = filtered(alm, (-1) ** order * spin_factor(order, lmax))
        pair = np.array([[gradient, 0 * gradient]])
        real, imaginary = synthesised(pair, order, sphere.nside_of(weights), threads)[0]
        derivative = (real + 1j * imaginary) * (sphere.to_ring(weights) > 0)
        terms.append(Term(2 - order, factor / divisor, derivative))
    return terms


class Weighting:
    """The linear step from RING maps (map, plane, pixel) to harmonics (map, field, ℓm).

    The fields are T, E and B, as far as the Stokes parameters give them.
    """

    def __init__(self, weights: Array, stokes: str, lmax: int, is_pure: bool, threads: int) -> None:
        self.fields, self.lmax, self.threads = FIELDS[stokes], lmax, threads
        self.nside, self.weights = sphere.nside_of(weights), sphere.to_ring(weights)
        self.derivatives = _derivative_terms(weights, lmax, threads) if is_pure else []

    def terms(self, field: str) -> list[Term]:
        """Return the terms whose sum is a field."""
        plain = Term(0 if field == "T" else 2, np.ones(self.lmax + 1), self.weights)
        return [plain, *(self.derivatives if field == "B" else ())]

    def plain(self, maps: Array) -> Array:
        """Return the harmonics of the maps times the weights, with nothing taken out."""
        return self.analysed(maps * self.weights)

    def analysed(self, maps: Array) -> Array:
        """Return the T, E and B of maps as they are."""
        parts = [analysed(maps[:, :1], 0, self.lmax, self.threads)] if "T" in self.fields else []
        if "E" in self.fields:
            parts.append(analysed(maps[:, -2:], 2, self.lmax, self.threads))
        return np.concatenate(parts, axis=1)

    def synthesised(self, alm: Array) -> Array:
        """Return the maps that have this T, E and B."""
        parts = [synthesised(alm[:, :1], 0, self.nside, self.threads)] if "T" in self.fields else []
        if "E" in self.fields:
            parts.append(synthesised(alm[:, -2:], 2, self.nside, self.threads))
        return np.concatenate(parts, axis=1)

    def purity(self, maps: Array) -> Array:
        """Return what must be added to the B of `plain` to make it pure, over (map, ℓm)."""
        polarisation, parts = maps[:, -2] + 1j * maps[:, -1], []
        for spin, factor, derivative in self.derivatives:
            product = polarisation * derivative.conj()
            planes = np.stack([product.real, product.imag] if spin else [product.imag], axis=1)
            parts.append(filtered(analysed(planes, spin, self.lmax, self.threads)[:, -1], factor))
        return np.sum(parts, axis=0)

    def purity_adjoint(self, alm: Array) -> Array:
        """Return the Q and U that `purity` multiplies a map by, for harmonics over (map, ℓm)."""
        total = np.zeros((len(alm), len(self.weights)), complex)
        for spin, factor, derivative in self.derivatives:
            own = filtered(alm, factor)
            own = np.stack([0 * own, own] if spin else [own], axis=1)
            planes = synthesised(own, spin, self.nside, self.threads)
            total += derivative * (1j * planes[:, -1] + (planes[:, 0] if spin else 0))
        return np.stack([total.real, total.imag], axis=1)
