"""The mixing matrix: what each band reads for one unit of each component."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from dustsep.model.laws import Law, Line, Tabulated
from dustsep.physics.bands import Band
from dustsep.physics.emission import MICRO, modified_blackbody
from dustsep.settings import Array


class Instrument:
    """A set of bands on one frequency grid, so that a spectrum is evaluated once for them all."""

    def __init__(self, bands: Sequence[Band]) -> None:
        self.bands = tuple(bands)
        self.nodes = np.unique(np.concatenate([band.quadrature[0] for band in bands]))
        self.weights = np.zeros((len(bands), len(self.nodes)))
        for row, band in zip(self.weights, bands, strict=True):
            nodes, weights = band.quadrature
            row[np.searchsorted(self.nodes, nodes)] = weights
        # Along a scan, most components stay as they are.
        self.column = lru_cache(maxsize=256)(self._column)

    def __reduce__(self) -> tuple[type["Instrument"], tuple[tuple[Band, ...]]]:
        return Instrument, (self.bands,)

    def _column(self, name: str, law: Law) -> Array:
        if isinstance(law, Line):
            column = np.array([band.line_response(name, law.frequency_ghz) for band in self.bands])
        elif isinstance(law, Tabulated):  # it has corners, which the short quadrature would miss
            column = np.array([band.response(law.spectrum) for band in self.bands])
        else:
            column = self.weights @ law.spectrum(self.nodes)
        return column * law.scale

    def mixing_matrix(self, components: Mapping[str, Law]) -> Array:
        """(band, component), in each band's unit, at unit gain, with templates' scales applied."""
        matrix = np.empty((len(self.bands), len(components)))
        for index, (name, law) in enumerate(components.items()):
            matrix[:, index] = self.column(name, law)
        return matrix

    def dust_responses(
        self, temperatures: Array, betas: Array, reference_ghz: float = 545.0
    ) -> Array:
        """(band, T, β) for 1 µK_RJ of a modified blackbody."""
        thermal = MICRO * modified_blackbody(self.nodes, temperatures[:, None], 0.0, reference_ghz)
        powers = (self.nodes[:, None] / reference_ghz) ** betas
        return np.array(
            [(thermal[:, row != 0] * row[row != 0]) @ powers[row != 0] for row in self.weights]
        )
