"""The harmonics from which spectra are estimated, and their exact response to the sky."""

import math

import numpy as np

from dustsep.products.spectra.coupling import coupling
from dustsep.products.spectra.large_scales import b_filter
from dustsep.products.spectra.transforms import (
    analysed,
    cross_power,
    filtered,
    from_real,
    synthesised,
    to_real,
)
from dustsep.products.spectra.weighting import Weighting
from dustsep.settings import Array
from dustsep.sky import harmonics


class PseudoHarmonics:
    """A `Weighting` in which T loses its weighted mean, and B is filtered up to `filtered_lmax`.

    The mean goes because a component's zero level is seldom known, and would leak into every bin.
    """

    def __init__(self, weighting: Weighting, modes: tuple[str, ...], filtered_lmax: int) -> None:
        self.weighting, self.modes, self.filtered_lmax = weighting, modes, filtered_lmax
        self._filter = b_filter(weighting, filtered_lmax) if filtered_lmax else None
        self._is_pure = harmonics.multipoles(weighting.lmax) > filtered_lmax

    def __call__(self, maps: Array) -> Array:
        """Return the harmonics (map, field, ℓm) of RING maps, which this may overwrite."""
        weighting, weights = self.weighting, self.weighting.weights
        if "T" in weighting.fields:
            maps[:, 0] -= (maps[:, 0] @ weights / weights.sum())[:, None]
        alm = weighting.plain(maps)
        if self._filter is not None:
            given = to_real(alm[:, -2:], math.isqrt(self._filter.shape[-1]) - 1)
            alm[:, -1] *= self._is_pure
            alm[:, -1] += from_real(
                np.tensordot(given, self._filter, ((1, 2), (1, 2))), weighting.lmax
            )
        if weighting.derivatives:
            alm[:, -1] += weighting.purity(maps) * self._is_pure
        return alm

    def _response(self, field: str, alm: Array, *, is_filtered: bool = False) -> dict[str, Array]:
        """Return how the sums of `alm` (sum, ℓm) times a field respond to each true field's a_ℓm.

        This leaves out the loss of the mean. `is_filtered` says that they have no pure multipole.
        """
        weighting = self.weighting
        spin, true = (0, "T") if field == "T" else (2, "EB")
        both = alm[:, None] * np.array([[each == field] for each in true])
        maps: Array | float = 0.0
        if field == "B" and weighting.derivatives and not is_filtered:
            maps = weighting.purity_adjoint(alm * self._is_pure)
        if field == "B" and self._filter is not None:
            given = np.tensordot(to_real(alm, self.filtered_lmax), self._filter, 1)
            both = both * self._is_pure + from_real(given, weighting.lmax)
        planes = synthesised(both, spin, weighting.nside, weighting.threads) * weighting.weights
        response = analysed(planes + maps, spin, weighting.lmax, weighting.threads)
        return dict(zip(true, response.swapaxes(0, 1), strict=True))

    def _add(self, into: Array, first: dict[str, Array], second: dict[str, Array]) -> None:
        """Add the covariance of two responses, summed over their first axis, to (true mode, ℓ)."""
        for one, these in first.items():
            for other, those in second.items():
                name = one + other if one + other in self.modes else other + one
                power = cross_power(these, those).sum(axis=0)
                into[self.modes.index(name)] += power * (2 * np.arange(len(power)) + 1)

    def coupling(self, rows: Array) -> Array:
        """Return the binned spectra for unit power, over (mode, bin, true mode, ℓ).

        `rows` is each bin's weight over ℓ.
        """
        by_mode, fields = np.array([rows] * len(self.modes)), self.weighting.fields
        with_b = [index for index, mode in enumerate(self.modes) if "B" in mode]
        by_mode[with_b, :, : self.filtered_lmax + 1] = 0
        result = coupling(self.weighting, self.modes, by_mode)
        for ell in range(2, self.filtered_lmax + 1):
            unit = from_real(np.eye((ell + 1) ** 2)[ell**2 :], self.weighting.lmax)
            responses = {field: self._response(field, unit, is_filtered=True) for field in fields}
            for index in with_b:
                own = np.zeros(result.shape[2:])
                self._add(own, *(responses[field] for field in self.modes[index]))
                result[index] += rows[:, ell, None, None] * own / (2 * ell + 1)
        if "T" in fields:
            self._take_out_mean(result, rows)
        return result

    def _take_out_mean(self, result: Array, rows: Array) -> None:
        """Correct a coupling for T's loss of the mean times the weights' own harmonics."""
        weighting = self.weighting
        alm = analysed(weighting.weights[None, None], 0, weighting.lmax, weighting.threads)[0]
        mean = alm / (4 * math.pi * weighting.weights.mean())
        for place, row in enumerate(rows):
            summed = filtered(alm, row / (2 * np.arange(len(row)) + 1))
            for field in weighting.fields:
                response = self._response(field, summed)
                if field == "T":
                    response["T"] = 2 * response["T"] - mean * (cross_power(alm, alm) @ row)
                self._add(result[self.modes.index("T" + field), place], {"T": -mean}, response)
