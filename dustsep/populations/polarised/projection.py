"""Each pixel's Q and U in every band, along and across the direction that the reference gives.

The likelihood is a density given the reference. So a direction that is taken from the reference
alone selects nothing in the other bands: their parts along it are signed, and their noise has no mean.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dustsep.errors import UserError
from dustsep.populations.points import Across, Points
from dustsep.populations.polarised.vectors import (
    direction_of,
    inverse,
    true_vectors,
    turned,
    turned_covariance,
)
from dustsep.settings import Array
from dustsep.sky.arrays import numbers

_LEAST_POINTS = 20


def covariance_of(variance: Array, correlation: Array | float) -> Array:
    """Return matrices over (2, 2, ...) from the variances of Q and U, and their coefficient."""
    cross = correlation * np.sqrt(variance[0] * variance[1])
    return np.array([[variance[0], cross], [cross, variance[1]]])


def _fitting(arrays: Mapping[str, Array], key: str, shape: tuple[int, ...]) -> Array:
    try:
        return np.broadcast_to(arrays[key], shape)
    except ValueError:
        raise UserError(f"{key} has shape {arrays[key].shape}, and needs {shape}.") from None


@dataclass(frozen=True, eq=False)
class PolarisedMaps:
    """Q and U of some axes, of which the first is the reference. They are NaN where missing."""

    values: Array  # (Q and U, axis, pixel)
    noise: Array  # (2, 2, axis, pixel), which no two axes share
    cmb_variance: Array | float = 0.0  # in each of Q and U, of what is left of the CMB
    cmb_response: Array | float = 0.0  # how much of that each axis has

    @classmethod
    def of_arrays(cls, **named: Any) -> "PolarisedMaps":
        """Check a user's `x` and `y`, with the `sigma_` and the `correlation_` of each."""
        arrays = {key: numbers(values, key) for key, values in named.items()}
        shape = arrays["x"].shape
        if len(shape) != 2 or shape[0] != 2 or arrays["y"].shape != shape:
            raise UserError(
                f'x has shape {shape} and y {arrays["y"].shape}. With stokes="QU" both need '
                "(2, points), with Q first."
            )
        noise = []
        for axis in "xy":
            sigma = _fitting(arrays, f"sigma_{axis}", shape)
            correlation = _fitting(arrays, f"correlation_{axis}", shape[1:])
            if (sigma < 0).any():
                raise UserError(f"sigma_{axis} is negative in places. It is an rms.")
            if (np.abs(correlation) >= 1).any():
                raise UserError(f"correlation_{axis} is a coefficient, between -1 and 1.")
            noise.append(covariance_of(sigma**2, correlation))
        return cls(np.stack([arrays["x"], arrays["y"]], axis=1), np.stack(noise, axis=2))

    def projected(
        self, pair: tuple[int, int] | None, gain_rms: tuple[float, ...] = (), **details: Any
    ) -> Points:
        """Return the points of the mixture. `details` are further fields of theirs."""
        cmb = np.broadcast_to(self.cmb_variance, self.values.shape[-1])
        is_whole = np.isfinite(self.values.sum(axis=0) + self.noise.sum(axis=(0, 1)) + cmb)
        seen = is_whole.all(axis=0) if pair else is_whole[0] & is_whole[1:].any(axis=0)
        if np.count_nonzero(self.values[:, 0, seen].any(axis=0)) < _LEAST_POINTS:
            raise UserError(f"fewer than {_LEAST_POINTS} usable points have any Q or U.")
        values = np.where(is_whole, self.values, np.nan)[..., seen]
        noise, cmb = self.noise[..., seen], cmb[seen]
        response = np.broadcast_to(self.cmb_response, len(is_whole))
        own, others = response[0], response[1:, None]

        whole_noise = noise[:, :, 0] + own**2 * cmb * np.eye(2)[..., None]
        true = true_vectors(values[:, 0], whole_noise)
        direction = direction_of(true.mean)

        def variances(covariance: Array) -> Array:
            return np.asarray(np.einsum("ii...->i...", turned_covariance(covariance, direction)))

        # The reference tells a little of its own CMB, which the other axes share.
        told = own * cmb * variances(inverse(whole_noise)) if own * cmb.max() else 0 * direction
        cmb_left = cmb * (1 - own * told)
        parts = turned(values[:, 1:] - others * own * cmb * true.pull[:, None], direction)
        part_noise = variances(noise[:, :, 1:]) + others**2 * cmb_left[:, None]
        true_variance = np.maximum(variances(true.covariance), 0)

        gains = np.array(gain_rms or np.zeros(len(response)))
        gains[0] = np.hypot(gains[0], true.scale_rms)
        points = Points.of_axes(
            np.vstack([np.hypot(*true.mean), parts[0]]),
            np.vstack([true_variance[0], part_noise[0]]),
            pair,
            gain_rms=tuple(gains),
            shared_variance=cmb_left[0],
            shared_response=response,
            noise_slope=response[1:] * told.mean(),
            across=Across(parts[1], part_noise[1], true_variance[1]),
            **details,
        )
        return replace(points, used=seen)
