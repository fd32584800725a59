"""Coordinates in which a skewed posterior is nearly Gaussian.

Each coordinate is z = centre + width × (u + κu²/2 + … + κ⁴u⁵/5), which begins the series of a logarithm.
It rises everywhere and has no bound, and κ is chosen to cancel the third derivative of the log density in u.
"""

import math
from dataclasses import dataclass

import numpy as np

from dustsep.kernels.jit import kernel
from dustsep.sampling.density import Density, Gaussian
from dustsep.settings import Array

_PROBE = 1.5  # in σ
_MAX_SKEW = 0.45
_CENTRING_PAIRS = 30


@kernel
def unwarp(u: Array, terms: Array, z: Array) -> float:
    """Fill `z` for one position, and return the log of the Jacobian."""
    log_jacobian = 0.0
    for i in range(len(u)):
        centre, width, bend = terms[0, i], terms[1, i], terms[2, i] * u[i]
        z[i] = centre + width * u[i] * (
            1 + bend * (1 / 2 + bend * (1 / 3 + bend * (1 / 4 + bend / 5)))
        )
        log_jacobian += math.log(width * (1 + bend * (1 + bend * (1 + bend * (1 + bend)))))
    return log_jacobian


@dataclass(frozen=True, eq=False)
class Warp:
    """`shape` approximates the posterior in u."""

    terms: Array  # (centre, width and κ; coordinate)
    shape: Gaussian

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def about(cls, density: Density, peak: Gaussian, random: np.random.Generator) -> "Warp":
        """Measure the skew about a maximum, and then how far the mean lies from it."""
        correlation = peak.root / peak.widths[:, None]
        sums = [
            (density(peak.centre + step)[1] + density(peak.centre - step)[1]) @ step
            for step in _PROBE * correlation @ peak.root.T
        ]
        skew = np.clip(np.nan_to_num(np.array(sums) / (3 * _PROBE**3)), -_MAX_SKEW, _MAX_SKEW)
        terms, centre = np.array([peak.centre, peak.widths, skew]), np.zeros(len(skew))
        warped = cls(terms, Gaussian(centre, correlation)).warped(density)
        # The gradient's mean over the Gaussian says where a better one lies.
        steps = random.standard_normal((_CENTRING_PAIRS, len(skew))) @ correlation.T
        shift = np.mean([warped(step)[1] for step in (*steps, *-steps)], axis=0) @ correlation
        is_sound = bool(np.abs(shift).max() < 1)
        return cls(terms, Gaussian(correlation @ shift if is_sound else centre, correlation))

    def warped(self, density: Density) -> Density:
        """Return the same distribution as a density in u."""
        width, skew = self.terms[1:]

        def in_u(u: Array) -> tuple[float, Array]:
            z, bend = np.empty_like(u), skew * u
            log_jacobian = unwarp(u, self.terms, z)
            slope = 1 + bend * (1 + bend * (1 + bend * (1 + bend)))
            rise = 1 + bend * (2 + bend * (3 + 4 * bend))
            value, gradient = density(z)
            return value + log_jacobian, gradient * width * slope + skew * rise / slope

        return in_u

    def restored(self, draws: Array, log_densities: Array) -> tuple[Array, Array]:
        """Return draws of u as draws of z, each with its log density there."""
        positions = np.empty_like(draws)
        jacobians = [unwarp(u, self.terms, z) for u, z in zip(draws, positions, strict=True)]
        return positions, log_densities - jacobians
