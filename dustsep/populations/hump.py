"""One hump that may be skewed or heavy-tailed, and whose centre and width follow brightness.

It is the sinh-arcsinh distribution of Jones and Pewsey 2009: with t = (value - centre) / width,
sinh(δ asinh t - ε) is a standard normal. It has a single peak for every skew ε and tail weight δ.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from dustsep.populations.points import spread_sample
from dustsep.sampling.maxima import climb
from dustsep.settings import Array

_CENTRE_DEGREE, _WIDTH_DEGREE = 4, 2
_SAMPLE = 20_000
_SHARED = 4  # parameters that a Gaussian line has too: two each for the centre and the width


class Hump(NamedTuple):
    """A fitted hump. With every parameter at 0 it is the standard normal."""

    standard: Array  # t at each point
    skew: float
    tail: float
    gain: float  # in ln L over the standard normal
    parameters: int  # beyond those of a Gaussian line

    def from_normal(self, normal: Array) -> Array:
        """Return the t that each standard normal value stands for."""
        return np.asarray(np.sinh((np.arcsinh(normal) + self.skew) / self.tail))


def _log_likelihood(
    z: Array, values: Array, by_centre: Array, by_width: Array
) -> tuple[float, Array, Array]:
    """Return ln L less its 2π, its gradient, and t."""
    log_width, tail = z[len(by_centre) : -2] @ by_width, math.exp(z[-1])
    per_width = np.exp(-log_width)
    t = (values - z[: len(by_centre)] @ by_centre) * per_width
    angle, stretch = np.arcsinh(t), np.sqrt(1 + t * t)
    sinh = np.sinh(tail * angle - z[-2])
    cosh = np.sqrt(1 + sinh * sinh)
    value = (np.log(cosh / stretch) - sinh * sinh / 2 - log_width).sum() + len(t) * z[-1]
    by_angle = sinh / cosh - sinh * cosh
    by_t = (by_angle * tail - t / stretch) / stretch
    shape = [-by_angle.sum(), tail * (by_angle @ angle) + len(t)]
    return (
        value,
        np.concatenate([-by_centre @ (by_t * per_width), -by_width @ (by_t * t + 1), shape]),
        t,
    )


@np.errstate(over="ignore", invalid="ignore")
def fit_hump(values: Array, level: Array) -> Hump:
    """Fit values of about unit variance, at points of these brightness levels."""
    by_centre = legvander(2 * (level - level.min()) / (np.ptp(level) or 1) - 1, _CENTRE_DEGREE).T
    arrays = (values, by_centre, by_centre[: _WIDTH_DEGREE + 1])
    sample = [
        np.ascontiguousarray(each[..., spread_sample(len(values), _SAMPLE)]) for each in arrays
    ]

    def density(z: Array) -> tuple[float, Array]:  # with a standard normal prior
        value, gradient, _ = _log_likelihood(z, *sample)
        return value - z @ z / 2, gradient - z

    start = np.zeros(len(by_centre) + _WIDTH_DEGREE + 3)
    best = climb(density, start, 1.0, tolerance=0.1, reach=0.7, max_steps=25).position
    value, _, standard = _log_likelihood(best, *arrays)
    return Hump(
        standard, best[-2], math.exp(best[-1]), value + values @ values / 2, len(best) - _SHARED
    )
