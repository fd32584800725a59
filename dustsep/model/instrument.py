"""What each band reads for one unit of each component, as stated or with its frequencies shifted."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from dustsep.model.laws import Cmb, Law, Line
from dustsep.physics.bands import MAX_SHIFT, Band
from dustsep.physics.emission import MICRO, modified_blackbody
from dustsep.settings import Array

# A response is a polynomial in the shift through these values. That is good to 1e-9 below 1 THz.
_SHIFT_NODES = chebyshev.chebpts1(7)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_SHIFT_NODES, len(_SHIFT_NODES) - 1))
_TO_SLOPE_SERIES = chebyshev.chebder(_TO_SERIES) / MAX_SHIFT


class _Quadrature(NamedTuple):
    nodes: Array  # in GHz
    weights: Any  # sparse, over (band, node)


def _shared(quadratures: Sequence[tuple[Array, Array]]) -> _Quadrature:
    from scipy.sparse import csr_array

    ghz, weights = map(np.concatenate, zip(*quadratures, strict=True))
    nodes, columns = np.unique(ghz, return_inverse=True)
    rows = np.repeat(np.arange(len(quadratures)), [len(each) for each, _ in quadratures])
    return _Quadrature(nodes, csr_array((weights, (rows, columns))))


class Instrument:
    """A set of bands on one frequency grid, so that a spectrum is evaluated once for them all."""

    def __init__(self, bands: Sequence[Band]) -> None:
        self.bands = tuple(bands)

    @cached_property
    def short(self) -> _Quadrature:
        """The few nodes that serve a smooth spectrum."""
        return _shared([band.quadrature for band in self.bands])

    @cached_property
    def _full(self) -> _Quadrature:
        return _shared([band.full_quadrature for band in self.bands])

    def read(self, spectra: Callable[[Array], Array], *, is_smooth: bool = True) -> Array:
        """The bands' readings, over (..., band), of spectra in K_RJ over (..., frequency)."""
        nodes, weights = self.short if is_smooth else self._full
        values = spectra(nodes)
        return (weights @ values.reshape(-1, len(nodes)).T).T.reshape(*values.shape[:-1], -1)

    def holds(self, law: Law) -> Array:
        """Whether each band's map holds a component. Only the CMB can have been taken off."""
        return np.array([band.has_cmb or not isinstance(law, Cmb) for band in self.bands])

    def column(self, name: str, law: Law) -> Array:
        """Each band's reading for one unit of a component's amplitude, without its scale."""
        if isinstance(law, Line):
            return np.array([band.line_response(name, law.frequency_ghz) for band in self.bands])
        return np.where(self.holds(law), self.read(law.spectrum, is_smooth=law.is_smooth), 0.0)

    def mixing_matrix(self, components: Mapping[str, Law]) -> Array:
        """(band, component), in each band's unit, at unit gain, with templates' scales applied."""
        matrix = np.empty((len(self.bands), len(components)))
        for index, (name, law) in enumerate(components.items()):
            matrix[:, index] = self.column(name, law) * law.scale
        return matrix

    def dust_responses(
        self, temperatures: Array, betas: Array, reference_ghz: float = 545.0
    ) -> Array:
        """The readings of 1 µK_RJ of a modified blackbody, over (band, T, β)."""
        nodes, weights = self.short
        thermal = MICRO * modified_blackbody(nodes, temperatures[:, None], 0.0, reference_ghz)
        powers = (nodes[:, None] / reference_ghz) ** betas
        return np.array(
            [(thermal[:, row != 0] * row[row != 0]) @ powers[row != 0] for row in weights.toarray()]
        )


class ShiftableInstrument(Instrument):
    """Copies of every band at a few shifts, between which any other shift is interpolated."""

    def __init__(self, bands: Sequence[Band]) -> None:
        super().__init__([b.shifted(MAX_SHIFT * node) for b in bands for node in _SHIFT_NODES])
        self._count = len(bands)

    @staticmethod
    def interpolators(shifts: Array) -> Array:
        """Weights of the copies, over (point, band, copy, 2): for a reading, and for its slope."""
        terms = chebyshev.chebvander(shifts / MAX_SHIFT, len(_SHIFT_NODES) - 1)
        return np.stack([terms @ _TO_SERIES, terms[..., :-1] @ _TO_SLOPE_SERIES], axis=-1)

    def interpolate(self, readings: Array, interpolators: Array) -> Array:
        """From the copies' readings over (point, row, copy of a band) to (2, point, row, band)."""
        by_band = readings.reshape(*readings.shape[:2], self._count, -1).swapaxes(1, 2)
        return (by_band @ interpolators).transpose(3, 0, 2, 1)
