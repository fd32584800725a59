"""Sample any model by Hamiltonian Monte Carlo (HMC), given its log density and gradient.

The Hamiltonian is split about a Gaussian that approximates the posterior ("split HMC"). Motion
under the Gaussian is an exact rotation in phase space, and only the rest of the force is integrated
by kicks. A quarter turn gives an independent draw, so a posterior that is nearly Gaussian costs one
gradient for each draw. For any other posterior, the step shrinks as far as it needs to.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dustsep.sampling.density import Density, Gaussian
from dustsep.settings import Array, Settings

_TURN_RANGE = (0.4 * math.pi, 0.65 * math.pi)  # jittered, so that no length resonates
_LONGEST_STEP = _TURN_RANGE[1]
_MAX_STEPS = 48
_DIVERGENT_ERROR = 1000.0
_FARTHEST = 1e3  # in σ
_DISPERSION = 2.0  # of a chain's start, in σ

Exact = Callable[[Array], float]


class Hmc(Settings):
    """These settings give the number and length of the HMC chains.

    `draws` and `warmup` count the draws of each chain. During warm-up, the step is tuned so that a
    share `target_acceptance` of the trajectories is accepted.
    """

    kind: Literal["hmc"] = "hmc"
    chains: Annotated[int, Field(ge=2, le=1000)] = 4
    draws: Annotated[int, Field(ge=20, le=1_000_000)] = 1000
    warmup: Annotated[int, Field(ge=20, le=1_000_000)] = 100
    target_acceptance: Annotated[float, Field(gt=0.3, lt=1)] = 0.85


@dataclass(frozen=True, eq=False)
class Chain:
    """A chain holds its draws, the log density of each, and a count of divergent trajectories."""

    positions: Array  # (draw, coordinate)
    log_densities: Array
    divergences: int
    gradients: int  # the number evaluated, warm-up included


class Walker:
    """A walker is the moving state of one HMC chain, which starts about 2σ from `shape`'s centre.

    It keeps its position in the coordinates z that whiten the Gaussian `shape`, together with the
    part of the force that the Gaussian leaves over. `run_chain` describes `exact`.
    """

    def __init__(
        self,
        density: Density,
        shape: Gaussian,
        random: np.random.Generator,
        exact: Exact | None = None,
    ) -> None:
        self.exact = exact
        self.density, self.random, self.gradients = density, random, 0
        self.step, self.shape = _LONGEST_STEP, shape
        offset = _DISPERSION * random.standard_normal(len(shape.centre))
        peak = exact(shape.centre) if exact else density(shape.centre)[0]
        for _ in range(20):  # a start far up a wall that the Gaussian knows nothing of would stick
            self._move(offset)
            if peak - self.value < 5 * _DISPERSION**2 * len(offset):
                break
            offset = offset / 2

    def _evaluate(self, z: Array) -> tuple[float, Array]:
        self.gradients += 1
        value, gradient = self.density(self.shape.centre + self.shape.root @ z)
        return value, gradient @ self.shape.root + z

    def _move(self, z: Array) -> None:
        self.z, (self.steered, self.force) = z, self._evaluate(z)
        self.value = self._judged(z, self.steered)

    def _judged(self, z: Array, value: float) -> float:
        return self.exact(self.shape.centre + self.shape.root @ z) if self.exact else value

    def reshape(self, shape: Gaussian) -> None:
        """Split the Hamiltonian about a new Gaussian, keeping the walker's position."""
        position = self.shape.centre + self.shape.root @ self.z
        self.shape = shape
        self._move(shape.whiten(position))

    def _transition(self, momentum: Array, turn: float, threshold: float) -> float:
        """Follow one trajectory, apply the Metropolis test, and return the error in energy.

        That error is the integration's alone. It leaves out how `exact` differs from the density,
        which no shorter step would mend.
        """
        steps = math.ceil(turn / self.step)
        step, steps = turn / steps, min(steps, _MAX_STEPS)
        cosine, sine = math.cos(step), math.sin(step)
        z, kinetic = self.z, momentum @ momentum / 2
        momentum = momentum + step / 2 * self.force
        for remaining in range(steps - 1, -1, -1):
            z, momentum = cosine * z + sine * momentum, cosine * momentum - sine * z
            value, force = self._evaluate(z)
            if not (value > -math.inf and z @ z < _FARTHEST**2):
                return math.inf
            momentum += (step if remaining else step / 2) * force
        gained, judged = momentum @ momentum / 2 - kinetic, self._judged(z, value)
        error = float(gained + self.steered - value)
        if gained + self.value - judged < threshold:
            self.z, self.value, self.steered, self.force = z, judged, value, force
        return error if error < math.inf else math.inf

    def walk(self, count: int, target: float | None = None) -> Chain:
        """Make `count` draws from the current position, and return them as a chain.

        With a `target` acceptance rate the step adapts, and the draws are then only fit for
        warm-up.
        """
        momenta = self.random.standard_normal((count, len(self.z)))
        turns = self.random.uniform(*_TURN_RANGE, count).tolist()
        thresholds = self.random.standard_exponential(count).tolist()
        white = np.empty_like(momenta)
        values = np.empty(count)
        errors = np.empty(count)
        for draw in range(count):
            errors[draw] = error = self._transition(momenta[draw], turns[draw], thresholds[draw])
            white[draw], values[draw] = self.z, self.value
            if target:
                miss = math.exp(-max(error, 0)) - target - (error > _DIVERGENT_ERROR)
                step = self.step * math.exp(2 * miss / math.sqrt(draw + 4))
                self.step = min(step, _LONGEST_STEP)
        return Chain(
            self.shape.centre + white @ self.shape.root.T,
            values,
            int((errors > _DIVERGENT_ERROR).sum()),
            self.gradients,
        )


def run_chain(
    density: Density,
    shape: Gaussian,
    settings: Hmc,
    random: np.random.Generator,
    exact: Exact | None = None,
) -> Chain:
    """Warm up one chain from a dispersed start, and return its draws.

    `shape` is a Gaussian that approximates the posterior, usually from the curvature at a maximum.
    If it proves poor, warm-up replaces it by the mean and covariance of its own draws.

    `exact` may give the true log density, without a gradient. `density` then need only be close: it
    steers each trajectory, and `exact` decides whether its end is accepted.
    """
    walker = Walker(density, shape, random, exact)
    target = settings.target_acceptance
    with np.errstate(over="ignore", invalid="ignore"):
        walker.walk(settings.warmup, target)
        if walker.step < _LONGEST_STEP / 3:
            # The posterior is far from the Gaussian, so draws will describe it better.
            for length in (2, 3):
                count = max(length * settings.warmup, 10 * len(shape.centre))
                walker.reshape(Gaussian.of_draws(walker.walk(count, target).positions))
            walker.walk(settings.warmup, target)
        return walker.walk(settings.draws)
