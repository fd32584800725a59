"""What every fit of fields to one sky shares."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dustsep.cluster.team import Team
from dustsep.inference.problem import Problem
from dustsep.inference.zero_levels import ZeroLevels
from dustsep.likelihood.design import REGION, Pixels, read_only
from dustsep.model.laws import Law
from dustsep.model.sky_model import SkyModel
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import BLOCK


@dataclass(frozen=True, eq=False)
class FieldProblem:
    """A model and the pixels that it is fitted to, all at one resolution."""

    sky: SkyModel
    pixels: Pixels
    team: Team
    oversampling: float = 1.0
    map_names: tuple[str, ...] = ()

    @classmethod
    def of(cls, problem: Problem) -> "FieldProblem":
        """The same model and pixels as a fit with constant spectra, less any low-resolution bands."""
        sky = problem.sky.with_components(problem.sky.components)
        return cls(
            sky, problem.pixels, problem.team, problem.oversampling, tuple(problem.group.map_info)
        )

    def with_components(self, components: Mapping[str, Law]) -> "FieldProblem":
        """Another model of the same pixels."""
        return replace(self, sky=self.sky.with_components(components))

    def thinned(self, count: int) -> "FieldProblem":
        """With about `count` pixels left in the region, in blocks all over the sky."""
        if self.region_pixels < 2 * count:
            return self
        flags = self.pixels.flags.reshape(-1, BLOCK)
        kept = np.flatnonzero((flags & REGION).any(axis=1))[:: (self.region_pixels // count) | 1]
        maps = self.pixels.maps.reshape(-1, len(flags), BLOCK)[:, kept].reshape(
            -1, len(kept) * BLOCK
        )
        planes, correlations = self.pixels.planes.take(kept, axis=1), self.pixels.correlations
        correlations = correlations[kept] if correlations.size else correlations
        pixels = Pixels(planes, np.ascontiguousarray(maps), flags[kept].ravel(), correlations)
        return replace(self, pixels=read_only(pixels))

    @cached_property
    def region(self) -> Array:
        """Whether each pixel counts in χ²."""
        return self.pixels.flags & REGION > 0

    @cached_property
    def region_pixels(self) -> int:
        """How many do."""
        return int(np.count_nonzero(self.region))

    @cached_property
    def pixel_dof(self) -> int:
        """The values in the region, less its amplitudes."""
        region, planes = self.region.reshape(-1, 1, BLOCK), self.pixels.planes
        parts = sphere.chunks(len(region), 512)
        values = sum(np.count_nonzero((planes[:, part, :, 1] > 0) & region[part]) for part in parts)
        return int(values) - self.region_pixels * len(self.sky.holdings.names)

    def levels(self, varying: Iterable[str], *, fits_varying: bool) -> ZeroLevels:
        """The rules for the zero levels, where these components' spectra vary."""
        return ZeroLevels(
            self.sky, self.pixels, list(self.map_names), varying, fits_varying=fits_varying
        )
