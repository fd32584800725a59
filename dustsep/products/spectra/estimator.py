"""Estimate binned angular spectra of maps that share a mask and a beam."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from dustsep.errors import UserError
from dustsep.products.spectra import bins
from dustsep.products.spectra.apodisation import apodised
from dustsep.products.spectra.large_scales import FILTERED_LMAX
from dustsep.products.spectra.pseudo import PseudoHarmonics
from dustsep.products.spectra.transforms import cross_power, filtered, from_real
from dustsep.products.spectra.weighting import FIELDS, Weighting
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

MODES = {"I": ("TT",), "QU": ("EE", "BB", "EB"), "IQU": ("TT", "EE", "BB", "TE", "TB", "EB")}

_FAINTEST_WINDOW = 0.02  # by default, bins end where the beam and pixel leave this of a harmonic
_LOST_WINDOW = 1e-6
_LEAST_EIGENVALUE = 1e-3  # of the bins' coupling, scaled to a unit diagonal
_SKIES = 100
_VALUES_AT_ONCE = 1 << 19


class UnresolvedBins(UserError):
    """The mask's coupling cannot be undone."""


def highest_multipole(window: Array, level: float = _LOST_WINDOW) -> int:
    """Return the last ℓ before a window falls to `level`, by default too low to be undone."""
    return max(2, int(np.argmax(np.append(window[2:], 0) < level)) + 1)


def usual_lmax(window: Array, nside: int) -> int:
    """Return the ℓ up to which neither the pixels nor the window spoil a spectrum."""
    return min(2 * nside, highest_multipole(window, _FAINTEST_WINDOW))


class SpectrumEstimator:
    """Pseudo-C_ℓ bandpowers, with the mask's coupling, the beam and the pixel window undone.

    `mask` is NESTED. A boolean one is apodised over `apodise_deg`, and floats are the weights as
    they are. `window` is the beam times the pixel window, from ℓ = 0 to `band_limit`, beyond which
    the sky is taken to have no power; that is 3 nside - 1 by default. Bin i holds
    `edges[i]` ≤ ℓ < `edges[i + 1]`. By default the bins are as narrow at low ℓ as the mask allows,
    and end at `lmax`, or 2 nside.

    With `purify`, B holds nothing that could be E (Smith 2006), and the multipoles up to
    `filtered_lmax` use the far more precise filter of `large_scales`.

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
        band_limit: int | None = None,
        apodise_deg: float | None = None,
        purify: bool = True,
        filtered_lmax: int = FILTERED_LMAX,
        threads: int = 1,
    ) -> None:
        self.stokes, self.modes, self.nside = stokes, MODES[stokes], sphere.nside_of(mask)
        self.band_limit = limit = band_limit or 3 * self.nside - 1
        self.weights = apodised(mask, apodise_deg, threads) if mask.dtype == bool else 1.0 * mask
        if not (self.weights.any() and (self.weights >= 0).all()):
            raise UserError("The mask of a spectrum must keep a pixel, and have no weight below 0.")
        self.window = np.ones(limit + 1) if window is None else window[: limit + 1]
        self.is_pure = purify and stokes != "I" and bool(np.ptp(self.weights))
        self._ring_order = sphere.to_ring(np.arange(len(mask)))

        alm = harmonics.analyse(self.weights, limit, threads)
        narrowest = bins.narrowest_width(cross_power(alm, alm))
        self.edges = self._chosen_edges(edges, lmax, narrowest)
        if narrowest > max(2, self.edges[-1] - self.edges[0]):
            raise UnresolvedBins(
                f"The mask is too small to resolve anything up to ℓ = {self.edges[-1] - 1}."
            )
        # Power outside the bins leaks into them, so it is estimated too, and then dropped.
        below = bins.growing_edges(2, self.edges[0], narrowest)[:-1]
        above = bins.growing_edges(self.edges[-1], limit + 1, narrowest)[1:]
        every = np.array([*below, *self.edges, *above])
        weighting = Weighting(self.weights, stokes, limit, self.is_pure, threads)
        self._harmonics = PseudoHarmonics(
            weighting, self.modes, min(filtered_lmax, limit) * self.is_pure
        )

        members = bins.membership(every, limit)
        self._rows = members / members.sum(axis=1, keepdims=True)
        coupled = self._harmonics.coupling(self._rows)
        shown = slice(len(below), len(below) + len(self.edges) - 1)
        beamed = members * np.maximum(self.window, _LOST_WINDOW) ** 2
        self._decoupling = _inverse(coupled @ beamed.T)[:, shown]
        # Over (mode, bin, true mode, ℓ), for a sky before its beam.
        self.bandpower_windows = np.tensordot(self._decoupling, coupled, 2) * self.window**2

    def _chosen_edges(self, edges: Sequence[int] | None, lmax: int | None, narrowest: int) -> Array:
        highest = highest_multipole(self.window)
        if edges is None:
            last = min(lmax or usual_lmax(self.window, self.nside), highest)
            edges = bins.growing_edges(2, last + 1, narrowest)
        if len(edges) < 2 or edges[0] < 2 or edges[-1] > highest + 1 or min(np.diff(edges)) < 1:
            raise UserError(
                f"The edges of the bins must rise from 2 or more to {highest + 1} at most, "
                "as the pixels and the beam leave nothing beyond."
            )
        return np.array(edges)

    @property
    def ell(self) -> Array:
        """The mean multipole of each bin."""
        return (self.edges[:-1] + self.edges[1:] - 1) / 2

    @property
    def window_shares(self) -> Array:
        """The share of each bandpower window's size that lies in its own bin, over (mode, bin)."""
        own = np.abs(np.einsum("mbml->mbl", self.bandpower_windows))
        return (own * bins.membership(self.edges, self.band_limit)).sum(axis=2) / own.sum(axis=2)

    def transform(self, maps: Array) -> Array:
        """Return the weighted harmonics of NESTED maps (..., plane, pixel), as (..., field, ℓm).

        The fields are T, E and B, as far as the Stokes parameters give them. The transform is
        linear, and ignores T's zero level and whatever lies where the weight is 0.
        """
        stack = maps.reshape(-1, len(self.stokes), len(self.weights))
        is_used = self._harmonics.weighting.weights > 0
        alm = np.empty((*stack.shape[:2], len(harmonics.multipoles(self.band_limit))), complex)
        for part in sphere.chunks(len(stack), max(1, _VALUES_AT_ONCE // len(is_used))):
            ring = np.where(is_used, stack[part].take(self._ring_order, axis=-1), np.float64(0))
            alm[part] = self._harmonics(ring)
        return alm.reshape(*maps.shape[:-2], *alm.shape[1:])

    @property
    def field_pairs(self) -> list[tuple[int, int]]:
        """The places of each mode's two fields."""
        fields = FIELDS[self.stokes]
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
        return self._decoupled(np.stack(powers, axis=-2) @ self._rows.T)

    def _decoupled(self, powers: Array) -> Array:
        return np.tensordot(powers, self._decoupling, ((-2, -1), (2, 3)))

    def binned(self, theory: Mapping[str, Array]) -> Array:
        """Return the mean of `spectra` over skies with these C_ℓ, over (mode, bin).

        `theory` has C_ℓ from ℓ = 0 by mode, before the beam. What it lacks is taken as 0.
        """
        result = np.zeros(self.bandpower_windows.shape[:2])
        for index, mode in enumerate(self.modes):
            cl = np.asarray(theory.get(mode, ()))[: self.band_limit + 1]
            result += self.bandpower_windows[:, :, index, : len(cl)] @ cl
        return result

    def variance(self, draws: Array) -> Array:
        """Return the variance of the spectra of a Gaussian field, from draws of its `transform`.

        It is twice that of the cross-spectrum of two draws, and every pair of them gives one.
        """
        ell = harmonics.multipoles(self.band_limit)
        scale = np.where(np.arange(len(ell)) > self.band_limit, 2, 1) / (2 * ell + 1)
        count, pairs = len(draws), np.triu_indices(len(draws), 1)
        powers = np.empty((len(pairs[0]), len(self.modes), len(self._rows)))
        for place, row in enumerate(self._rows):
            held = np.flatnonzero(row[ell])
            own = (draws.take(held, axis=-1) * np.sqrt(scale * row[ell])[held]).view(float)
            for mode, (i, j) in enumerate(self.field_pairs):
                products = own[:, i] @ own[:, j].T
                powers[:, mode, place] = (products + products.T)[pairs] / 2
        return 2 * (self._decoupled(powers) ** 2).sum(axis=0) / math.comb(count, 2)

    def sample_variance(
        self, theory: Mapping[str, Array], draws: int = _SKIES, seed: int = 0
    ) -> Array:
        """Return the variance of `spectra` over Gaussian skies with these C_ℓ, by drawing some.

        `theory` is as for `binned`. The variance holds what E adds to that of B.
        """
        fields, limit = FIELDS[self.stokes], self.band_limit
        power = np.zeros((limit + 1, len(fields), len(fields)))
        for mode, (i, j) in zip(self.modes, self.field_pairs, strict=True):
            cl = np.asarray(theory.get(mode, ()))[: limit + 1]
            power[: len(cl), i, j] = power[: len(cl), j, i] = cl
        values, axes = np.linalg.eigh(power * self.window[:, None, None] ** 2)
        roots = axes * np.sqrt(np.maximum(values, 0))[:, None] @ axes.swapaxes(1, 2)
        roots = np.repeat(roots, 2 * np.arange(limit + 1) + 1, axis=0)
        random, weighting = stream(seed, "skies for spectra"), self._harmonics.weighting

        def draw() -> Array:
            real = np.einsum("aij,ja->ia", roots, random.standard_normal(roots.shape[1::-1]))
            maps = weighting.synthesised(from_real(real, limit)[None])
            return self._harmonics(maps)[0].astype(np.complex64)

        return self.variance(np.array([draw() for _ in range(draws)]))

    @cached_property
    def mode_counts(self) -> Array:
        """The effective number ν of modes over (mode, bin), for white spectra of equal power.

        An auto-spectrum has the variance 2C²/ν, and TE has (TT EE + TE²)/ν. It is good to about
        3%, or 20% where ν is near 1.
        """
        white = {2 * field: np.ones(self.band_limit + 1) for field in FIELDS[self.stokes]}
        power = self.binned(white)
        products = [power[i] * power[j] * (1 + (i == j)) for i, j in self.field_pairs]
        return products / self.sample_variance(white)

    def recoloured(self, maps: Array, windows: Array) -> Array:
        """Return NESTED maps (map, plane, pixel) with each field's harmonics times a window.

        `windows` is over (field, ℓ). Its last values, which hold beyond its end, are applied to
        the pixels themselves, and must be the same for E and B.
        """
        weighting, ring = self._harmonics.weighting, maps.take(self._ring_order, axis=-1)
        rest = filtered(weighting.analysed(ring), windows - windows[:, -1:])
        result = np.empty(maps.shape)
        result[..., self._ring_order] = ring * windows[:, -1:] + weighting.synthesised(rest)
        return result


def _inverse(coupled: Array) -> Array:
    """Invert the bins' coupling, which is over (mode, bin, mode, bin)."""
    matrix = coupled.reshape(math.prod(coupled.shape[:2]), -1)
    diagonal = np.diag(matrix)[:, None]
    if not diagonal.all() or abs(np.linalg.eigvals(matrix / diagonal)).min() < _LEAST_EIGENVALUE:
        raise UnresolvedBins("The mask is too small to tell these bins, or E and B, apart.")
    return (np.linalg.inv(matrix / diagonal) / diagonal.T).reshape(coupled.shape)
