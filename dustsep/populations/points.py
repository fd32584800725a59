"""The points of a scatter plot, checked, with a first look at the line through them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from dustsep.errors import UserError
from dustsep.settings import Array
from dustsep.sky.arrays import numbers

_SAMPLE = 20_000
_LEVELS = 64
_MAD_TO_SIGMA = 1.4826


def brightness_level(deviation: Array) -> Array:
    """What a population's log odds follow: brightness in σ, kept within ±3 against bright outliers."""
    return deviation / np.sqrt(1 + deviation**2 / 9)


def typical_levels(levels: Array) -> Array:
    """A few that stand for all the points' in an average."""
    return np.quantile(levels, (np.arange(_LEVELS) + 0.5) / _LEVELS)


def mean_fractions(log_odds: Array, tilt: Array, typical: Array) -> Array:
    """Over (..., population): the fractions averaged over the typical levels."""
    return softmax(log_odds[..., None] + tilt[..., None] * typical, axis=-2).mean(axis=-1)


@dataclass(frozen=True, eq=False)
class Points:
    x: Array
    y: Array
    variance_x: Array
    variance_y: Array
    used: Array  # which of the values given these are
    weight: float = 1.0  # of each in ln L: below 1 where neighbours share a beam

    @classmethod
    def checked(cls, x: Any, y: Any, sigma_x: Any, sigma_y: Any) -> "Points":
        """Leave out what is missing. A noise may be one number for all."""
        named = {"x": x, "y": y, "sigma_x": sigma_x, "sigma_y": sigma_y}
        arrays = {key: numbers(values, key) for key, values in named.items()}
        shape = arrays["x"].shape
        for key, values in arrays.items():
            if len(shape) != 1 or (
                values.shape != shape and not (key[0] == "s" and values.ndim == 0)
            ):
                raise UserError(
                    f"x has shape {shape} and {key} {values.shape}: they need one length."
                )
        table = np.array(np.broadcast_arrays(*arrays.values()))
        used = np.isfinite(table).all(axis=0)
        table = table[:, used]
        if (table[2:] < 0).any():
            raise UserError("the noise is negative in places. sigma_x and sigma_y are rms values.")
        if (table[2:] == 0).all(axis=0).any():
            raise UserError(
                "some points have no noise in either x or y. One of the two needs some."
            )
        for key, values in zip("xy", table, strict=False):
            if len(values) > 1 and values.min() == values.max():
                raise UserError(f"{key} is constant, so there is no slope to fit.")
        return cls(table[0].copy(), table[1].copy(), table[2] ** 2, table[3] ** 2, used)

    def __len__(self) -> int:
        return len(self.x)

    def thinned(self, count: int) -> "Points":
        """At most `count` of them, chosen with no regard to any pattern in their order."""
        if len(self) <= count:
            return self
        chosen = np.sort(np.random.default_rng(0).choice(len(self), count, replace=False))
        arrays = (self.x, self.y, self.variance_x, self.variance_y)
        x, y, variance_x, variance_y = (values[chosen] for values in arrays)
        return Points(x, y, variance_x, variance_y, np.ones(count, bool), self.weight)

    def stretch(self, slope: float | Array) -> Array:
        """t² / r²: the squared distance along the noise's direction, over that along y."""
        across = slope**2 * self.variance_x
        return (across * self.variance_x + self.variance_y**2) / (across + self.variance_y) ** 2

    def with_noise_along(self, axis: str, slope: float) -> "Points":
        """The noise about a line of this slope, moved into "x" or "y". The scatter follows it."""
        whole = self.variance_y + slope**2 * self.variance_x
        none = np.zeros(len(self))
        in_x, in_y = (whole / slope**2, none) if axis == "x" else (none, whole)
        return Points(self.x, self.y, in_x, in_y, self.used, self.weight)

    def rough_line(self, *, offset: bool) -> tuple[float, float, float]:
        """Slope, offset and the scatter in y, which outliers hardly move."""
        sample = self.thinned(_SAMPLE)
        columns = np.column_stack([sample.x, np.full(len(sample), float(offset))])
        weights = np.ones(len(sample))
        floor = float(np.sqrt(np.median(sample.variance_y))) / 10 + 1e-12 * float(sample.y.std())
        for _ in range(8):
            normal = columns.T * weights
            slope, level = np.linalg.lstsq(normal @ columns, normal @ sample.y)[0]
            residual = sample.y - slope * sample.x - level
            scatter = _MAD_TO_SIGMA * float(np.median(np.abs(residual))) + floor
            weights = 1 / (1 + (residual / (2.4 * scatter)) ** 2)
        return float(slope), float(level), scatter

    @cached_property
    def total_variance(self) -> float:
        return float(self.x.var() + self.y.var())
