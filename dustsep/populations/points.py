"""The pixels that a mixture is fitted to, each with a value in two or more maps."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dustsep.errors import UserError
from dustsep.populations.brightness import true_brightness
from dustsep.settings import Array
from dustsep.sky.arrays import numbers

_MIN_SHARED = 50  # pixels that each of many bands must share with the reference
_MAD_TO_SIGMA = 1.4826


def spread_sample(count: int, size: int) -> Array:
    """Return at most `size` indices below `count`, in order, with no regard to any pattern."""
    if count <= size:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, size, replace=False))


def robust_line(
    x: Array, y: Array, floor: float, *, offset: bool, rms: Array | float = 1.0
) -> tuple[float, float, float]:
    """Return the slope, the offset and the scatter of a line that outliers hardly move.

    The scatter is in units of `rms`, and is at least `floor`.
    """
    columns = np.column_stack([x / rms, np.full(len(x), float(offset)) / rms])
    weights = np.ones(len(x))
    for _ in range(8):
        normal = columns.T * weights
        slope, level = np.linalg.lstsq(normal @ columns, normal @ (y / rms))[0]
        residual = (y - slope * x - level) / rms
        scatter = _MAD_TO_SIGMA * float(np.median(np.abs(residual))) + floor
        weights = 1 / (1 + (residual / (2.4 * scatter)) ** 2)
    return float(slope), float(level), scatter


class Across(NamedTuple):
    """The parts of Q and U that lie across each point's direction of polarisation."""

    values: Array  # (axis beside the reference, point)
    noise: Array  # likewise, as a variance
    true_variance: Array  # of the reference's true part, whose mean is 0


@dataclass(frozen=True, eq=False)
class Points:
    """The first axis is the reference, whose brightness the other axes follow.

    Polarised points have `across`, and their values lie along each point's direction. Their first
    axis then holds the mean and the variance of the reference's true value, and not what was seen.
    """

    values: Array  # (axis, point), NaN where missing
    variance: Array  # likewise, with the shared noise in it
    used: Array  # which of the pixels that were given these points are
    pair: tuple[int, int] | None  # the axes x and y of the slope to quote; None quotes every band's
    is_map: bool = False  # whether `used` is a NESTED map
    weight: float = 1.0  # of each point in ln L, which is below 1 where neighbours share a beam
    gain_rms: tuple[float, ...] = ()  # the relative error of each axis's calibration
    shared_variance: Array | float = 0.0  # of a map that was subtracted from every axis
    shared_response: Array | float = 0.0  # how much of that map each axis lost
    noise_slope: Array | float = 0.0  # of each other axis's noise against the reference's
    across: Across | None = None

    @classmethod
    def of_arrays(cls, x: Any, y: Any, sigma_x: Any, sigma_y: Any) -> "Points":
        """Check a user's pair of arrays. Each noise may be one number for all points."""
        named = {"x": x, "y": y, "sigma_x": sigma_x, "sigma_y": sigma_y}
        arrays = {key: numbers(values, key) for key, values in named.items()}
        shape = arrays["x"].shape
        for key, values in arrays.items():
            is_one_noise = key.startswith("sigma") and values.ndim == 0
            if len(shape) != 1 or (values.shape != shape and not is_one_noise):
                raise UserError(
                    f"x has shape {shape} and {key} {values.shape}: they need one length."
                )
        table = np.array(np.broadcast_arrays(*arrays.values()))
        if (table[2:, np.isfinite(table).all(axis=0)] < 0).any():
            raise UserError("the noise is negative in places. sigma_x and sigma_y are rms values.")
        return cls.of_axes(table[:2], table[2:] ** 2, (0, 1))

    @classmethod
    def of_axes(
        cls, values: Array, variance: Array, pair: tuple[int, int] | None, **details: Any
    ) -> "Points":
        """Keep the usable pixels of arrays over (axis, pixel). `details` are the other fields.

        A pair needs every axis in a pixel. With many bands, two are enough.
        """
        present = np.isfinite(values + variance)
        used = present.sum(axis=0) >= (len(values) if pair else 2)
        values, variance = np.where(present, values, np.nan)[:, used], variance[:, used]
        if not pair and (present & present[0]).sum(axis=1).min() < _MIN_SHARED:
            raise UserError(
                f"a band shares fewer than {_MIN_SHARED} pixels with the reference. Check model.bands."
            )
        if used.sum() < 2:
            raise UserError(f"{used.sum()} usable points are too few for a line.")
        if (variance == 0).all(axis=0).any():
            raise UserError(
                "some points have no noise in either x or y. One of the two needs some."
            )
        names = dict(zip(pair or (), "xy", strict=False))
        for axis in np.flatnonzero(np.nanmin(values, axis=1) == np.nanmax(values, axis=1)):
            raise UserError(
                f"{names.get(int(axis), 'a band')} is constant, so there is no slope to fit."
            )
        if np.ndim(shared := details.get("shared_variance", 0.0)):
            details["shared_variance"] = np.nan_to_num(shared[used])
        return cls(values, variance, used, pair, **details)

    def __len__(self) -> int:
        return self.values.shape[1]

    @cached_property
    def brightness(self) -> tuple[Array, Array]:
        """The mean and the variance of the reference's true value at each point."""
        if self.across:
            return self.values[0], self.variance[0]
        return true_brightness(self.values[0], self.variance[0])

    def within(self, region: Array) -> "Points":
        """Return the same points on a whole map, given that they came from its `region`."""
        used = region.copy()
        used[region] = self.used
        return replace(self, used=used)

    def thinned(self, count: int) -> "Points":
        """Return at most `count` of the points."""
        chosen = spread_sample(len(self), count)
        return replace(
            self,
            values=self.values[:, chosen],
            variance=self.variance[:, chosen],
            used=np.ones(len(chosen), bool),
            is_map=False,
            shared_variance=np.broadcast_to(self.shared_variance, len(self))[chosen],
            across=self.across and Across(*(each[..., chosen] for each in self.across)),
        )
