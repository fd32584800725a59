"""How a user asks for a parameter to vary over the sky, and the field of values that results."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from dustsep.settings import Array, Count, Nside, Prior
from dustsep.sky.cells import Cells
from dustsep.sky.settings import Source

if TYPE_CHECKING:
    from dustsep.model.parameters import Parameter

MAX_CELLS = 800_000  # of all parameters, but for those that are free in each pixel
FIRST_NSIDE, FINEST_NSIDE = 4, 128  # of the patches that a fit chooses itself

LAYOUT_KEYS = ("nside", "clusters", "regions")
_WIDE = 0.25  # in a coordinate


class Fit(Prior):
    """A parameter's prior, and the cells of the sky in each of which it has a value.

    An `nside` of 0 is one value. `smooth` adds a prior on the differences between neighbouring
    cells, whose width is learned; alone, it also chooses the patches.
    """

    nside: Nside | Annotated[int, Field(ge=0, le=0, strict=True)] | None = None
    clusters: Annotated[Count, Field(le=MAX_CELLS)] | None = None
    regions: Source | None = None
    smooth: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_smooth_without_a_layout(cls, values: Any) -> Any:
        """`smooth: auto` is true unless the cells are given, which lets a preset give way to its user."""
        if isinstance(values, dict) and values.get("smooth") == "auto":
            return values | {"smooth": all(values.get(key) is None for key in LAYOUT_KEYS)}
        return values

    @model_validator(mode="after")
    def _has_one_layout(self) -> Self:
        if sum(each is not None for each in (self.nside, self.clusters, self.regions)) > 1:
            raise ValueError("give only one of `nside`, `clusters` and `regions`")
        if self.regions and not self.regions.file:
            raise ValueError("`regions` needs a `file`")
        return self

    @property
    def chooses_patches(self) -> bool:
        """Whether the fit is to find the resolution itself."""
        return self.smooth and (self.nside, self.clusters, self.regions) == (None,) * 3

    @property
    def varies(self) -> bool:
        """Whether the parameter has more than one value."""
        return self.nside != 0 and bool(self.nside or self.clusters or self.regions or self.smooth)


@dataclass(frozen=True, eq=False)
class SkyField:
    """A parameter with a value in each cell, or with no `cells` in each pixel on its own.

    Fits work in a coordinate that runs from -1 to 1 between the bounds, and is linear in the
    parameter or, for a dust's T, in its inverse.
    """

    place: int  # in the vector of parameters
    parameter: "Parameter"
    cells: Cells | None
    is_smooth: bool = False

    @property
    def varies(self) -> bool:
        """Whether there is more than one value."""
        return self.cells is None or self.cells.count > 1

    @cached_property
    def line(self) -> tuple[float, float]:
        """The value, or its inverse, at the coordinate 0, and its change from there to 1."""
        low, high = (
            1 / end if self.parameter.is_reciprocal else end for end in self.parameter.bounds
        )
        return (low + high) / 2, (high - low) / 2

    @property
    def mean(self) -> float:
        """The centre of the Gaussian prior."""
        return (
            self.parameter.value if self.parameter.prior.mean is None else self.parameter.prior.mean
        )

    @property
    def precision(self) -> float:
        """The inverse variance of the Gaussian prior, or 0 without one."""
        return float((self.parameter.prior.sigma or np.inf) ** -2)

    def with_prior(self, mean: float, sigma: float) -> "SkyField":
        """Return the same field with this Gaussian prior."""
        return replace(self, parameter=replace(self.parameter, prior=Prior(mean=mean, sigma=sigma)))

    def in_each_pixel(self, value: float) -> "SkyField":
        """Return it as a local field. If it has no Gaussian prior, it gets a wide one about `value`."""
        local = replace(self, cells=None, is_smooth=False)
        sigma = _WIDE * abs(float(self.slopes(np.array(self.coordinate(value)))))
        return local if self.precision else local.with_prior(value, sigma)

    def values(self, coordinates: Array) -> Array:
        """Return the parameter's values at some coordinates."""
        linear = self.line[0] + self.line[1] * coordinates
        return 1 / linear if self.parameter.is_reciprocal else linear

    def slopes(self, coordinates: Array) -> Array:
        """Return d(value) / d(coordinate)."""
        return self.line[1] * (
            -(self.values(coordinates) ** 2)
            if self.parameter.is_reciprocal
            else 1 + 0 * coordinates
        )

    def coordinate(self, value: float) -> float:
        """Return the coordinate of a value, moved inside the bounds."""
        linear = 1 / value if self.parameter.is_reciprocal else value
        return float(np.clip((linear - self.line[0]) / self.line[1], -1, 1))
