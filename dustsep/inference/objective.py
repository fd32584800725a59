"""What is minimised and sampled: a likelihood's χ² and the priors, in the coordinates of a space."""

import numpy as np

from dustsep.inference.optimiser import Minima, minimise
from dustsep.likelihood.protocol import Derivatives, Likelihood
from dustsep.model.parameters import Space
from dustsep.model.sky_model import SkyModel
from dustsep.settings import Array


def with_priors(
    found: Derivatives, space: Space, positions: Array, temperature: float
) -> Derivatives:
    """From χ² and its derivatives in the parameters to the objective and those in the coordinates."""
    value, gradient, curvature = found
    slopes, diagonal = space.slopes(positions), np.arange(len(space))
    pulls = space.precision * (space.values(positions) - space.mean)
    if temperature != 1:
        curvature = curvature / temperature
    if space.precision.any():
        curvature = curvature + np.diag(space.precision)
    if not space.is_linear:
        curvature = curvature * slopes[:, diagonal, None] * slopes[:, None]
    total = value / temperature + space.penalty(positions)
    return Derivatives(total, (gradient / temperature + pulls) * slopes, curvature)


class Objective:
    """χ² / temperature + the priors' penalty, which is -2 ln(posterior).

    The temperature is the number of pixels that count as one: more than 1 after smoothing, or where
    errors are widened for a poor fit. `held` has what is not in the space: one vector for all, or
    one for each start.
    """

    def __init__(
        self,
        sky: SkyModel,
        likelihood: Likelihood,
        space: Space,
        held: Array,
        temperature: float,
        responses: Array | None = None,
    ) -> None:
        """For a linear space, the `responses` at `held` may be given if they are known."""
        self.sky, self.likelihood, self.space = sky, likelihood, space
        self.held, self.temperature = np.atleast_2d(held), temperature
        self.responses = (
            sky.responses(self.held) if responses is None and space.is_linear else responses
        )

    def _rows(self, positions: Array, items: Array | None) -> Array:
        return items if items is not None and len(self.held) > 1 else np.zeros(len(positions), int)

    def vectors(self, positions: Array, items: Array | None = None) -> Array:
        """The whole vectors at these positions."""
        return self.space.vectors(positions, self.held[self._rows(positions, items)])

    def __call__(self, positions: Array, items: Array | None = None) -> Derivatives:
        known = None if self.responses is None else self.responses[self._rows(positions, items)]
        mixing = self.sky.mixing(self.vectors(positions, items), self.space, known)
        found = self.likelihood.derivatives(mixing)
        return with_priors(found, self.space, positions, self.temperature)

    def value(self, positions: Array) -> Array:
        """The objective alone, which costs far less than its derivatives."""
        chi2 = self.likelihood.chi2(self.sky.matrix(self.vectors(positions)))
        return chi2 / self.temperature + self.space.penalty(positions)

    def chi2(self, minima: Minima) -> Array:
        """The likelihood's own part of the values at some minima."""
        return (minima.value - self.space.penalty(minima.position)) * self.temperature

    def minimise(self, starts: Array, tolerance: float, dof: int, max_steps: int = 100) -> Minima:
        """Descend from some positions until `tolerance` times the reduced χ² is left, or less."""
        return minimise(
            self,
            starts,
            self.space,
            tolerance=tolerance / self.temperature,
            relative=tolerance / max(dof, 1),
            max_steps=max_steps,
            extrapolates=self.space.is_linear,
        )
