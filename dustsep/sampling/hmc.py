"""Sample any model by Hamiltonian Monte Carlo (HMC), given its log density and gradient.

The Hamiltonian is split about a Gaussian that approximates the posterior ("split HMC"). Motion
under the Gaussian is an exact rotation in phase space, and only the rest of the force is integrated
by kicks. A quarter turn gives an independent draw. A posterior that is nearly Gaussian needs no
kicks, and so no gradient: the chain coasts, and the Metropolis test keeps it exact. For any other
posterior, the step between kicks shrinks as far as it needs to.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dustsep.kernels.jit import kernel
from dustsep.sampling.density import Density, Gaussian
from dustsep.sampling.warp import Warp, unwarp
from dustsep.settings import Array, Settings

_TURN_RANGE = (0.4 * math.pi, 0.65 * math.pi)  # jittered, so that no length resonates
_LONGEST_STEP = _TURN_RANGE[1]
_MAX_STEPS = 48
_DIVERGENT_ERROR = 1000.0
_FARTHEST = 1e3  # in σ
_DISPERSION = 2.0  # of a chain's start, in σ
# Below the first, kicks pay for themselves. Below the second, a draw takes two turns.
_LEAST_ACCEPTANCE, _AMPLE_ACCEPTANCE = 0.5, 0.82
_LONGEST_STALL = 30  # a longer one shows a tail that the Gaussian lacks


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
    gradients: int  # the evaluations of the density, warm-up included


class Walker:
    """A walker is the moving state of one HMC chain, which starts about 2σ from `shape`'s centre.

    It keeps its position in the coordinates z that whiten the Gaussian `shape`, together with the
    part of the force that the Gaussian leaves over.
    """

    def __init__(self, density: Density, shape: Gaussian, random: np.random.Generator) -> None:
        self.density, self.random, self.gradients = density, random, 0
        self.step, self.longest_step, self.shape = _LONGEST_STEP, _LONGEST_STEP, shape
        offset = _DISPERSION * random.standard_normal(len(shape.centre))
        peak = density(shape.centre)[0]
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
        self.z, (self.value, self.force) = z, self._evaluate(z)

    def reshape(self, shape: Gaussian) -> None:
        """Split the Hamiltonian about a new Gaussian, keeping the walker's position."""
        position = self.shape.centre + self.shape.root @ self.z
        self.shape = shape
        self._move(shape.whiten(position))

    def _transition(self, momentum: Array, turn: float, threshold: float) -> float:
        """Follow one trajectory, apply the Metropolis test, and return the error in energy."""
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
        error = float(momentum @ momentum / 2 - kinetic + self.value - value)
        if error < threshold:
            self.z, self.value, self.force = z, value, force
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
                self.step = min(step, self.longest_step)
        return Chain(
            self.shape.centre + white @ self.shape.root.T,
            values,
            int((errors > _DIVERGENT_ERROR).sum()),
            self.gradients,
        )


@kernel
def _rotate(now: Array, momentum: Array, turn: float, terms: Array, new: Array, z: Array) -> float:
    """Fill `new` and `z`, and return what must be added to the log density to give its excess.

    The rows of a state are its whitened position and its u. `terms` ends with the Gaussian's centre.
    """
    cosine, sine, squares = math.cos(turn), math.sin(turn), 0.0
    for i in range(len(z)):
        new[0, i] = cosine * now[0, i] + sine * momentum[0, i]
        new[1, i] = terms[-1, i] + cosine * (now[1, i] - terms[-1, i]) + sine * momentum[1, i]
        squares += new[0, i] ** 2
    return float(unwarp(new[1], terms, z) + squares / 2)


def _coast(
    log_density: Callable[[Array], float], warp: Warp, settings: Hmc, random: np.random.Generator
) -> Chain | None:
    """Run a chain with no kicks, or return None as soon as that proves to be poor."""
    centre, root = warp.shape.centre, warp.shape.root
    now, new, terms = (
        np.zeros((2, len(centre))),
        np.empty((2, len(centre))),
        np.vstack([warp.terms, centre]),
    )
    position, value, excess, stall, moves = centre, -math.inf, -math.inf, 0, 1
    now[1] = centre
    for count in (settings.warmup, settings.draws):
        white = random.standard_normal((count * moves, len(centre)))
        momenta, held, accepted = np.stack([white, white @ root.T], axis=1), [], 0
        turns = random.uniform(*_TURN_RANGE, len(white)).tolist()
        thresholds = random.standard_exponential(len(white)).tolist()
        for momentum, turn, threshold, z in zip(momenta, turns, thresholds, white, strict=True):
            rest, own, stall = (
                _rotate(now, momentum, turn, terms, new, z),
                log_density(z),
                stall + 1,
            )
            if own + rest > excess - threshold:
                now, new, position, value, excess, stall = new, now, z, own, own + rest, 0
                accepted += 1
            if stall > _LONGEST_STALL * moves:
                return None
            held.append((position, value))
        if accepted < _LEAST_ACCEPTANCE * len(white):
            return None
        positions, values = map(np.array, zip(*held[moves - 1 :: moves], strict=True))
        moves = 1 if accepted > _AMPLE_ACCEPTANCE * len(white) else 2
    return Chain(positions, values, 0, settings.warmup + len(white))


def _kick(density: Density, shape: Gaussian, settings: Hmc, random: np.random.Generator) -> Chain:
    """Warm up a chain from a dispersed start. If `shape` proves poor, its own draws replace that."""
    walker, target = Walker(density, shape, random), settings.target_acceptance
    walker.step = walker.longest_step = _LONGEST_STEP / 3  # longer ones would miss a heavy tail
    walker.walk(settings.warmup, target)
    if walker.step < _LONGEST_STEP / 5:
        for length in (2, 3):
            count = max(length * settings.warmup, 10 * len(shape.centre))
            walker.reshape(Gaussian.of_draws(walker.walk(count, target).positions))
        walker.walk(settings.warmup, target)
    return walker.walk(settings.draws)


@np.errstate(over="ignore", invalid="ignore")
def run_chain(
    density: Density,
    log_density: Callable[[Array], float],
    warp: Warp,
    settings: Hmc,
    random: np.random.Generator,
) -> Chain:
    """Warm up one chain, and return its draws. `log_density` is `density` without its gradient."""
    if chain := _coast(log_density, warp, settings, random):
        return chain
    chain = _kick(warp.warped(density), warp.shape, settings, random)
    restored = warp.restored(chain.positions, chain.log_densities)
    return Chain(*restored, chain.divergences, chain.gradients)
