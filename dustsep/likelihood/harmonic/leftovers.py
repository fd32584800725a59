"""Gains and monopoles, from what the amplitudes cannot absorb of a change in each.

The amplitudes are always fitted on the whole sky, as a masked solve converges very slowly. The
residuals are then made orthogonal to those leftovers inside the region alone. With equal beams
this is the pixel solver's masked fit.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dustsep.likelihood.harmonic.equations import Equations
from dustsep.likelihood.harmonic.system import System
from dustsep.settings import Array

_ABSORBED_TO = 0.002  # the χ² left to absorb, over that of the leftover

Solver = Callable[[Equations, Array, float], Array]  # of a right side, to a χ² left


@dataclass(frozen=True, eq=False)
class Calibration:
    """θ holds every band's monopole and then the fitted gains, and moves within `basis`.

    The monopoles are those of the intensity. A band's planes share its gain.
    """

    theta: Array
    held_gain: Array
    gain_bands: Array
    basis: Array  # (θ, direction). Its directions should be about independent.
    prior_mean: Array | float = 0.0  # of θ
    prior_precision: Array | float = 0.0

    @property
    def prior_pull(self) -> Array:
        """The gradient of the priors' χ²/2 along the basis."""
        return (self.prior_precision * (self.theta - self.prior_mean)) @ self.basis

    @property
    def prior_curvature(self) -> Array:
        """The curvature of the priors' χ²/2 along the basis."""
        return self.basis.T * self.prior_precision @ self.basis

    def split(self, theta: Array, held: Array | float = 0.0) -> tuple[Array, Array]:
        """Each band's monopole and gain."""
        bands = len(self.held_gain)
        gain = held * np.ones(bands)
        gain[self.gain_bands] = theta[bands:]
        return theta[:bands], gain

    @property
    def gain(self) -> Array:
        """Every band's gain, held or fitted."""
        return self.split(self.theta, self.held_gain)[1]

    def shifts(self, step: Array, system: System, signals: list[Array]) -> list[Array]:
        """What a step in θ adds to each group's maps."""
        monopole, gain = self.split(step)
        return [
            monopole[group.members, None] * group.monopole + gain[group.members, None] * signal
            for group, signal in zip(system.groups, signals, strict=True)
        ]


class Leftovers:
    """What is left of each direction of the calibration once the amplitudes have followed it."""

    def __init__(
        self, equations: Equations, calibration: Calibration, coefficients: Array, solve: Solver
    ) -> None:
        self.equations, self.calibration, self.system = equations, calibration, equations.system
        self._signals = self.system.signals(coefficients)
        size = calibration.basis.shape[1]
        self.absorbed = np.zeros((size, *coefficients.shape), complex)
        products = np.zeros((size, size))
        for column, step in enumerate(calibration.basis.T):
            absorbed = self.absorbed[column]
            absorbed += equations.inverse.absorbed(*calibration.split(step), coefficients)
            while True:
                left = equations.less_observed(
                    calibration.shifts(step, self.system, self._signals), absorbed
                )
                pairs = zip(self.system.groups, left, strict=True)
                goal = _ABSORBED_TO * sum(
                    np.vdot(group.noise.weigh(each), each) for group, each in pairs
                )
                change = solve(
                    equations, equations.right_side(left, -self.system.prior * absorbed), goal
                )
                if not change.any():
                    break
                absorbed += change
            products[column] = self.pull(left, absorbed)
        # Each row saw only the columns before it whole.
        self.curvature = np.tril(products) + np.tril(products, -1).T

    def pull(self, maps: list[Array], coefficients: Array) -> Array:
        """Each leftover's product with residual maps in the region, and with the prior's own."""
        system, sums = self.system, np.zeros((2, len(self.equations.gain)))
        inside = [group.region * values for group, values in zip(system.groups, maps, strict=True)]
        for group, signal, values in zip(system.groups, self._signals, inside, strict=True):
            weighted = group.noise.weigh(values)
            sums[0, group.members] = group.monopole.ravel() @ weighted.sum(axis=-1)
            sums[1, group.members] = np.einsum("sbp,sbp->b", weighted, signal)
        direct = np.append(sums[0], sums[1, self.calibration.gain_bands]) @ self.calibration.basis
        through = self.equations.right_side(inside, -system.prior * coefficients)
        return direct - self.absorbed.view(float).reshape(len(direct), -1) @ through
