"""A pair's points as the paper sees them, with the distance from a line taken along the noise."""

from dataclasses import dataclass

import numpy as np

from dustsep.populations.points import Points, robust_line, spread_sample
from dustsep.settings import Array

_SAMPLE = 20_000


@dataclass(frozen=True, eq=False)
class Plane:
    """The points in the plane of x and y, with their noise."""

    x: Array
    y: Array
    variance_x: Array
    variance_y: Array

    @classmethod
    def of(cls, points: Points) -> "Plane":
        """Take the two axes of a pair."""
        return cls(*points.values, *points.variance)

    def thinned(self, count: int) -> "Plane":
        """Return at most `count` of the points."""
        chosen = spread_sample(len(self.x), count)
        return Plane(*(each[chosen] for each in (self.x, self.y, self.variance_x, self.variance_y)))

    def stretch(self, slope: float | Array) -> Array:
        """Return t² / r²: the squared distance along the noise's direction, over that along y."""
        across = slope**2 * self.variance_x
        return (across * self.variance_x + self.variance_y**2) / (across + self.variance_y) ** 2

    def noise_along(self, axis: str, slope: float) -> Array:
        """Return the variances of x and y if all noise about a line lay in "x", or in "y"."""
        whole = self.variance_y + slope**2 * self.variance_x
        return np.array([whole / slope**2, 0 * whole] if axis == "x" else [0 * whole, whole])

    def rough_line(self, *, offset: bool) -> tuple[float, float, float]:
        """Return a slope, an offset and the scatter in y, which outliers hardly move."""
        sample = self.thinned(_SAMPLE)
        floor = float(np.sqrt(np.median(sample.variance_y))) / 10 + 1e-12 * float(sample.y.std())
        return robust_line(sample.x, sample.y, floor, offset=offset)

    @property
    def total_variance(self) -> float:
        """var x + var y, which sets the scale of the prior on the scatter."""
        return float(self.x.var() + self.y.var())
