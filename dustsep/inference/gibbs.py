"""The blocked Gibbs sampler: draw gains and monopoles with the amplitudes integrated out, then
draw the amplitudes given them.

The first block's posterior is exp(-χ²/2). Proposals come from its exact Gaussian approximation.
The stand-in sky supplies what that leaves out, for a Metropolis test that costs no pixel pass.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dustsep.cluster.team import SERIAL
from dustsep.inference.calibration import Calibrator, positive_part
from dustsep.inference.problem import PointFit, Problem
from dustsep.likelihood.design import GAIN, MONOPOLE, REGION, Design
from dustsep.likelihood.pixel_curvature import Curvature
from dustsep.sampling.density import covariance_root
from dustsep.sampling.streams import stream
from dustsep.settings import Array, Settings

_BEST_TOLERANCE = 1e-4
_GAUSSIAN_ACCEPTANCE = 0.9


class ComponentSampler(Settings):
    chains: Annotated[int, Field(ge=1, le=1000)] = 4
    draws: Annotated[int, Field(ge=10, le=1_000_000)] = 250
    map_draws: Annotated[int, Field(ge=0, le=10_000)] = 2


class Gibbs(ComponentSampler):
    kind: Literal["gibbs"] = "gibbs"


@dataclass(frozen=True, eq=False)
class Posterior:
    """θ is every band's monopole and then the fitted gains, with the zero levels applied."""

    point: PointFit
    calibrator: Calibrator
    theta: Array
    spread: Array  # rows are independent 1σ shifts of θ
    draws: Array  # (chain, draw, θ)
    acceptance: float
    levelled: Array  # takes a step in θ to one that keeps the zero-level rules
    level_noise: Array  # the rows of `spread` that come from noise in those rules' own sums
    # Where spectral parameters were drawn too: some draws, whose scatter then replaces `spread` in maps.
    variations: tuple[tuple[dict[str, float], Design], ...] = ()

    def level_scatter(self, count: int, random: np.random.Generator) -> Array:
        return random.standard_normal((count, len(self.level_noise))) @ self.level_noise

    @property
    def design(self) -> Design:
        return self.calibrator.design(self.theta)


def _covariance(problem: Problem, calibrator: Calibrator, theta: Array, own: Curvature) -> Array:
    """Of θ within the basis. Split masks define no posterior, so they get the sandwich estimate."""
    monopole = calibrator.basis.T @ own.hessian @ calibrator.basis
    if not problem.survey.is_split:
        return np.linalg.inv(positive_part(monopole))
    gain, shared = (
        calibrator.hessian(problem.skies, theta, mask, problem.team)
        for mask in (GAIN, GAIN | MONOPOLE)
    )
    first = slice(0, calibrator.monopole_count)
    rest = slice(calibrator.monopole_count, None)
    shared[first, first], shared[rest, rest] = monopole[first, first], gain[rest, rest]
    bread = np.linalg.inv(np.vstack([monopole[first], gain[rest]]))
    return np.asarray(bread @ shared @ bread.T)


def _non_gaussian_chi2(
    problem: Problem, calibrator: Calibrator, theta: Array, steps: Array
) -> Array:
    """What χ² has beyond second order, at each of `steps` from θ."""
    skies = [problem.stand_in]
    centre = calibrator.sweep(skies, theta, SERIAL)
    hessian = calibrator.curvature(skies, theta, REGION, SERIAL).hessian
    chi2 = np.array([calibrator.sweep(skies, theta + step, SERIAL).chi2 for step in steps])
    chi2[((theta + steps)[:, len(problem.sky.bands) :] <= 0).any(axis=1)] = np.inf
    quadratic = centre.chi2 + 2 * steps @ centre.gradient + ((steps @ hessian) * steps).sum(axis=1)
    return np.asarray(chi2 - quadratic)


def _metropolis(excess_chi2: Array, random: np.random.Generator) -> Array:
    """Which proposal an independence sampler holds at each draw."""
    held = np.arange(len(excess_chi2))
    thresholds = 2 * random.standard_exponential(len(held))
    for draw in range(1, len(held)):
        if not excess_chi2[draw] < excess_chi2[held[draw - 1]] + thresholds[draw]:
            held[draw] = held[draw - 1]
    return held


def sample_point(
    problem: Problem, parameters: Mapping[str, float], settings: ComponentSampler, seed: int
) -> Posterior:
    """The posterior of the gains and monopoles at these spectral parameters."""
    calibrator = problem.calibrator(parameters)
    solved = problem.calibrate(parameters, calibrator, _BEST_TOLERANCE)
    point = problem.describe(parameters, calibrator, solved)
    bands = len(point.gain)
    theta = np.concatenate([point.monopole, solved.theta[bands:]])
    own = calibrator.curvature(problem.skies, theta, MONOPOLE, problem.team, problem.levels.weights)
    oversampling = problem.group.noise_oversampling
    spread = (
        covariance_root(oversampling * _covariance(problem, calibrator, theta, own))
        @ calibrator.basis.T
    )
    # The zero-level rules hold in every draw, so the monopoles follow the levels and their noise.
    follow = np.zeros((len(problem.sky.free), len(theta)))
    moved = calibrator.model.response * (point.gain * problem.sky.has_free_monopole)[:, None]
    follow[:, :bands] = (moved @ problem.levels.shifter(calibrator)).T
    levelled = np.eye(len(theta)) + own.probe_slopes.T @ follow
    level_noise = covariance_root(oversampling * own.probe_covariance) @ follow

    draws, held = [], []
    for chain in range(settings.chains):
        random = stream(seed, "gibbs", *sorted(map(str, parameters.items())), chain)
        steps = random.standard_normal((settings.draws, len(spread))) @ spread
        excess = np.zeros(settings.draws)
        if len(problem.sky.gain_bands) and not problem.survey.is_split:
            excess = _non_gaussian_chi2(problem, calibrator, theta, steps) / oversampling
        held.append(_metropolis(excess, random))
        noise = random.standard_normal((settings.draws, len(level_noise))) @ level_noise
        draws.append(theta + steps[held[-1]] @ levelled + noise)
    acceptance = float(np.mean(held == np.arange(settings.draws)))
    spread = np.vstack([spread @ levelled, level_noise])
    if acceptance < _GAUSSIAN_ACCEPTANCE:
        spread = covariance_root(np.cov(np.concatenate(draws).T))
    return Posterior(
        point,
        calibrator,
        theta,
        np.ascontiguousarray(spread),
        np.array(draws),
        acceptance,
        levelled,
        level_noise,
    )
