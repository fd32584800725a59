"""Bands with their calibration undone, and with the CMB map and the quadrupole taken off."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dustsep.model.instrument import Instrument
from dustsep.model.laws import QUADRUPOLE, KinematicQuadrupole
from dustsep.settings import Array
from dustsep.sky.prepared import CMB_MAP, ResolutionGroup


@dataclass(frozen=True, eq=False)
class TemplateCleaner:
    """This cleans a sum of bands. Each of its arrays has one value for each band.

    A band is divided by its entry in `gains`, whose relative rms is `gain_rms`. Then it loses
    `cmb_responses` times the stored CMB map, in the band's unit. `notes` tell the user what was
    found in the data and what was assumed.
    """

    group: ResolutionGroup
    gains: Array
    gain_rms: Array
    cmb_responses: Array
    notes: list[str]

    @cached_property
    def _responses(self) -> dict[str, Array]:
        responses = {CMB_MAP: self.cmb_responses}
        if info := self.group.map_info.get(QUADRUPOLE):
            law = KinematicQuadrupole()
            column = Instrument(self.group.bands).column(QUADRUPOLE, law)
            responses[QUADRUPOLE] = column * info.template_factor(law.unit)
        return responses

    def __call__(self, factors: Array) -> tuple[Array, Array]:
        """Return Σ factor × cleaned band, and its variance, which includes the CMB map's noise."""
        group = self.group
        values, variance = np.zeros((2, group.pixel_count))
        for index in np.flatnonzero(factors).tolist():
            (data, noise), scale = group.band_map(index), factors[index] / self.gains[index]
            values += scale * (data - (group.bands[index].monopole or 0))
            variance += scale**2 * noise
        for name, responses in self._responses.items():
            if scale := np.float64(factors @ responses):
                values -= scale * group.map(name)
                variance += scale**2 * group.map_variances.get(name, 0)
        return values, variance
