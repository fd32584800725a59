"""Draws of the spectral parameters, shifts, gains and monopoles together.

Each step of a chain makes several weighted draws on the compressed sky and proposes one of them,
which may lie in any maximum. One pass over the real sky judges it, so the chain has the exact
posterior. This is the multiple-try form of the independence sampler.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dustsep.inference.calibration import Calibrated
from dustsep.inference.landscape import Landscape
from dustsep.inference.objective import Objective
from dustsep.inference.problem import Problem
from dustsep.inference.ridges import Draws, Mixture, RidgeSampler
from dustsep.inference.settings import ComponentSampler
from dustsep.likelihood.compressed import CompressedSky
from dustsep.likelihood.pixel_pass import ONE_MASK
from dustsep.model.parameters import Space
from dustsep.sampling.evidence import log_sum_exp
from dustsep.sampling.streams import stream
from dustsep.settings import Array

_TRIES_PER_EFFECTIVE, _MAX_TRIES = 1.6, 40
_STEPS_AT_ONCE = 128
_NODES, _LEARNING_DRAWS = 200, 1500


class Proposals(NamedTuple):
    """What every chain proposes from. It is small, and goes to each rank."""

    space: Space
    held: Array
    guide: CompressedSky | None  # None stands for the real sky
    minima: Array
    mixture: Mixture
    tries: int


@dataclass(frozen=True, eq=False)
class JointChain:
    """One chain's draws, or several chains' with a first axis over them."""

    vectors: Array  # with the zero levels applied
    chi2: Array
    physical: Array
    is_accepted: Array


def _tries(efficiency: float) -> int:
    return int(min(np.ceil(_TRIES_PER_EFFECTIVE / (efficiency + 1e-9)), _MAX_TRIES))


def first_proposals(problem: Problem, landscape: Landscape, seed: int) -> Proposals:
    """The proposals that the errors were found with, unless those were widened for a poor fit."""
    if landscape.objective.temperature != problem.oversampling:
        landscape = Landscape(problem, landscape.found, problem.oversampling, seed)
    guide = landscape.lowest.guide
    return Proposals(
        landscape.found.space,
        landscape.lowest.vector,
        guide if isinstance(guide, CompressedSky) else None,
        landscape.minima,
        landscape.mixture,
        _tries(landscape.efficiency),
    )


class JointSampler:
    """Runs chains from some proposals, and improves those if the chains stick."""

    def __init__(self, problem: Problem, proposals: Proposals) -> None:
        self.problem, self.proposals = problem, proposals
        likelihood = proposals.guide or problem.exact
        self.objective = Objective(
            problem.sky, likelihood, proposals.space, proposals.held, problem.oversampling
        )
        self.sampler = RidgeSampler(self.objective, proposals.minima[0], problem.team)

    def improved(self, chains: JointChain, seed: int, attempt: int) -> Proposals:
        """With more nodes, some of them wherever the chains lingered, and twice the tries."""
        random, own = stream(seed, "joint", "learning", attempt), self.proposals
        positions = own.space.position(chains.vectors.reshape(-1, len(own.held)))
        pool = Draws(positions, np.zeros(len(positions)), np.zeros(len(positions)))
        mixture = self.sampler.learn(pool, pool.weights, own.minima, _NODES, random)
        pools = [pool]
        for _ in range(2):
            pools.append(self.sampler.draw(mixture, _LEARNING_DRAWS, random))
            weights = np.concatenate([each.weights for each in pools])
            mixture = self.sampler.learn(
                Draws.joined(pools), weights, own.minima, _NODES * (1 + attempt), random
            )
        return own._replace(mixture=mixture, tries=min(2 * own.tries, _MAX_TRIES * attempt))

    def _propose(self, count: int, random: np.random.Generator) -> tuple[JointChain, Array]:
        """Proposals as the real sky judges them, and the logs of their weights."""
        problem, space, tries = self.problem, self.proposals.space, self.proposals.tries
        draws = self.sampler.draw(self.proposals.mixture, count * tries, random)
        weights = draws.log_weight[: count * tries].reshape(count, tries)
        chosen = tries * np.arange(count) + (weights + random.gumbel(size=weights.shape)).argmax(
            axis=1
        )
        vectors, requests = (
            self.objective.vectors(draws.position[chosen]),
            problem.statistics.requests,
        )
        sums = problem.team.map(
            lambda matrix: problem.exact.sweep(matrix, ONE_MASK, requests),
            problem.sky.matrix(vectors),
        )
        chi2, ones = (
            np.array([np.nan if each.undetermined else each.chi2 for each in sums]),
            np.ones(count, int),
        )
        jacobian = problem.calibrator.equations(problem.guide, self.proposals.held[None])[1]
        with np.errstate(invalid="ignore"):
            fits = problem.describe(Calibrated(vectors, chi2, ones, jacobian[0 * ones], ones), sums)
        exact = chi2 / problem.oversampling + space.penalty(draws.position[chosen])
        log_weights = log_sum_exp(weights, axis=1) + (draws.value[chosen] - exact) / 2
        return JointChain(fits.vector, chi2, fits.physical, ones), np.nan_to_num(
            log_weights, nan=-np.inf, neginf=-np.inf
        )

    def chain(
        self, settings: ComponentSampler, level_steps: Array, random: np.random.Generator
    ) -> JointChain:
        """One chain. The `level_steps` give its monopoles the noise of the zero levels."""
        length = settings.warmup + settings.draws
        counts = map(len, np.array_split(np.arange(length), -(-length // _STEPS_AT_ONCE)))
        parts, weights = zip(*(self._propose(count, random) for count in counts), strict=True)
        held = metropolis(np.concatenate(weights), random)[settings.warmup :]
        vectors, chi2, physical = (
            np.concatenate([getattr(part, key) for part in parts])[held]
            for key in ("vectors", "chi2", "physical")
        )
        vectors += random.standard_normal((len(held), len(level_steps))) @ level_steps
        return JointChain(vectors, chi2, physical, held == np.arange(settings.warmup, length))


def metropolis(log_weights: Array, random: np.random.Generator) -> Array:
    """Which proposal an independence sampler holds at each step."""
    held, thresholds = np.arange(len(log_weights)), random.standard_exponential(len(log_weights))
    for step in range(1, len(held)):
        if not log_weights[step] + thresholds[step] > log_weights[held[step - 1]]:
            held[step] = held[step - 1]
    return held
