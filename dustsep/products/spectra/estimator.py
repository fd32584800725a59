"""Estimate binned angular spectra of maps that share a mask and a beam."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from dustsep.errors import UserError
from dustsep.products.spectra import bins
from dustsep.products.spectra.apodisation import apodised
from dustsep.products.spectra.coupling import MODES, coupling
from dustsep.products.spectra.transforms import (
    analysed,
    cross_power,
    filtered,
    spin_factor,
    synthesised,
)
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

_FAINTEST_WINDOW = 0.02  # by default, bins end where the beam and pixel leave this of a harmonic


class SpectrumEstimator:
    """Pseudo-C_ℓ bandpowers, with the mask's coupling, the beam and the pixel window undone.

    `mask` is NESTED. A boolean one is apodised over `apodise_deg`, and floats are the weights as
    they are. `window` is the beam times the pixel window, for ℓ = 0 to 3 nside - 1. Bin i holds
    `edges[i]` ≤ ℓ < `edges[i + 1]`. By default the bins are as narrow at low ℓ as the mask allows,
    and end at `lmax`, or 2 nside. With `purify`, B holds nothing that could be E (Smith 2006).

    Spectra are C_ℓ in the square of the maps' unit, over (`modes`, bin).
    """

    def __init__(
        self,
        mask: Array,
        stokes: str,
        window: Array | None = None,
        edges: Sequence[int] | None = None,
        *,
        lmax: int | None = None,
        apodise_deg: float | None = None,
        purify: bool = True,
        threads: int = 1,
    ) -> None:
        self.stokes, self.modes, self.threads = stokes, MODES[stokes], threads
        self.nside = sphere.nside_of(mask)
        self.band_limit = limit = 3 * self.nside - 1
        self.weights = apodised(mask, apodise_deg, threads) if mask.dtype == bool else mask
        self.window = np.ones(limit + 1) if window is None else window[: limit + 1]
        self.is_pure = purify and stokes != "I" and bool(np.ptp(self.weights))
        self._nested = sphere.to_ring(np.arange(len(mask)))
        self._ring_weights = self.weights[self._nested]
        self._weight_alm = harmonics.analyse_exactly(self.weights, limit, threads, 3)
        weight_power = cross_power(self._weight_alm, self._weight_alm)

        narrowest = bins.narrowest_width(weight_power)
        if edges is None:
            seen = int(np.argmax(np.append(self.window, 0) < _FAINTEST_WINDOW)) - 1
            last = min(2 * self.nside, seen) if lmax is None else min(lmax, limit)
            edges = bins.growing_edges(2, last + 1, narrowest)
        self.edges = np.array(edges)
        if len(edges) < 2 or edges[0] < 2 or edges[-1] > limit + 1 or min(np.diff(edges)) < 1:
            raise UserError(
                f"The edges of the bins must rise, from 2 or more to {limit + 1} at most."
            )
        # Power outside the bins leaks into them, so it is estimated too, and then dropped.
        below = bins.growing_edges(2, edges[0], narrowest)[:-1]
        above = bins.growing_edges(edges[-1], limit + 1, narrowest)[1:]
        members = bins.membership(np.array([*below, *edges, *above]), limit)
        self._rows = members / members.sum(axis=1, keepdims=True)
        coupled = coupling(weight_power, self._rows, stokes, self.is_pure, threads)
        shown = slice(len(below), len(below) + len(edges) - 1)
        shapes = members.copy()
        shapes[shown] *= self.window**2
        size = len(self.modes) * len(members)
        inverse = np.linalg.inv((coupled @ shapes.T).reshape(size, size))
        self._decoupling = inverse.reshape(2 * (len(self.modes), len(members)))[:, shown]
        # Over (mode, bin, true mode, ℓ), for a sky before its beam.
        self.bandpower_windows = np.tensordot(self._decoupling, coupled, 2) * self.window**2

    @property
    def ell(self) -> Array:
        """The mean multipole of each bin."""
        return (self.edges[:-1] + self.edges[1:] - 1) / 2

    @cached_property
    def _derivatives(self) -> list[Array]:
        """The weights' conjugate derivatives of spin 1 and 2, as complex RING maps."""
        result = []
        for spin in (1, 2):
            alm = np.zeros((1, 2, len(self._weight_alm)), complex)
            alm[0, 0] = filtered(
                self._weight_alm, (-1) ** spin * spin_factor(spin, self.band_limit)
            )
            real, imaginary = synthesised(alm, spin, self.nside, self.threads)[0]
            result.append((real - 1j * imaginary) * (self._ring_weights > 0))
        return result

    @cached_property
    def _pure_factors(self) -> Array:
        """What multiplies the harmonics of the map times each of `_derivatives`, over (2, ℓ)."""
        first, second = (spin_factor(spin, self.band_limit) for spin in (1, 2))
        second[:2] = np.inf
        return np.array([2 * first, np.ones_like(first)]) / second

    def transform(self, maps: Array) -> Array:
        """Return the weighted harmonics of NESTED maps (..., plane, pixel), as (..., field, ℓm).

        The fields are T, E and B, as far as the Stokes parameters give them. The transform is
        linear, and ignores whatever lies where the weight is 0.
        """
        stack = maps.reshape(-1, len(self.stokes), len(self.weights))[..., self._nested]
        stack = np.where(self._ring_weights > 0, stack, np.float64(0))
        limit, threads, fields = self.band_limit, self.threads, []
        if "I" in self.stokes:
            fields.append(analysed(stack[:, :1] * self._ring_weights, 0, limit, threads))
        if "Q" in self.stokes:
            fields.append(analysed(stack[:, -2:] * self._ring_weights, 2, limit, threads))
        if self.is_pure:
            first, second = (
                each * (stack[:, -2] + 1j * stack[:, -1]) for each in self._derivatives
            )
            vector = analysed(np.stack([first.real, first.imag], 1), 1, limit, threads)[:, 1]
            scalar = analysed(second.imag[:, None], 0, limit, threads)[:, 0]
            fields[-1][:, 1] += filtered(vector, self._pure_factors[0])
            fields[-1][:, 1] += filtered(scalar, self._pure_factors[1])
        return np.concatenate(fields, axis=1).reshape(*maps.shape[:-2], len(self.stokes), -1)

    @property
    def field_pairs(self) -> list[tuple[int, int]]:
        """The places of each mode's two fields."""
        fields = self.stokes.translate(str.maketrans("IQU", "TEB"))
        return [(fields.index(one), fields.index(other)) for one, other in map(list, self.modes)]

    def spectra(self, first: Array, second: Array | None = None) -> Array:
        """Return the spectra of results of `transform`, over (..., mode, bin).

        Given two, this is their cross-spectrum, in which TE is the mean of TE and ET.
        """
        other, powers = first if second is None else second, []
        for i, j in self.field_pairs:
            power = cross_power(first[..., i, :], other[..., j, :])
            if i != j and second is not None:
                power = (power + cross_power(first[..., j, :], other[..., i, :])) / 2
            powers.append(power)
        return self._decoupled(np.stack(powers, axis=-2))

    def _decoupled(self, powers: Array) -> Array:
        return np.tensordot(powers @ self._rows.T, self._decoupling, ((-2, -1), (2, 3)))

    def binned(self, theory: Mapping[str, Array]) -> Array:
        """Return the mean of `spectra` over skies with these C_ℓ, over (mode, bin).

        `theory` has C_ℓ from ℓ = 0 by mode, before the beam. What it lacks is taken as 0.
        """
        result = np.zeros(self.bandpower_windows.shape[:2])
        for index, mode in enumerate(self.modes):
            cl = np.asarray(theory.get(mode, ()))[: self.band_limit + 1]
            result += self.bandpower_windows[:, :, index, : len(cl)] @ cl
        return result

    @cached_property
    def mode_counts(self) -> Array:
        """The effective number ν of modes over (mode, bin): an auto-spectrum's variance is 2C²/ν."""
        squares = self.weights**2
        share = squares.mean() ** 2 / (squares**2).mean()
        return np.tile(share * np.diff(self.edges**2), (len(self.modes), 1))
