"""The posterior at the best point, by whichever sampler was chosen, with its chains on all ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from dustsep.inference.anchor import measure_anchor
from dustsep.inference.gibbs import ComponentSampler, Posterior, sample_point
from dustsep.inference.gibbs_plain import GibbsPlain, plain_chain
from dustsep.inference.joint import Joint, JointDraws, JointSampler, gather
from dustsep.inference.minima import Minimum, find_minima
from dustsep.inference.problem import Problem
from dustsep.inference.spectral import Space, default_parameters
from dustsep.results.run_folder import CHECKPOINTS
from dustsep.sampling.density import covariance_root
from dustsep.sampling.diagnostics import Diagnostics, diagnose
from dustsep.workflows.checkpoints import share_resumably
from dustsep.workflows.context import Context

Drawn = TypeVar("Drawn")


@dataclass(frozen=True, eq=False)
class BestPoint:
    parameters: dict[str, float]
    posterior: Posterior
    diagnostics: Diagnostics | None = None  # of chains whose draws are not independent
    joint: JointDraws | None = None
    minima: list[Minimum] = field(default_factory=list)


def _chains(
    count: int, chain: Callable[[int], Drawn], folder: Path, context: Context
) -> list[Drawn]:
    return list(
        share_resumably(
            "Sampling chains", range(count), chain, folder / CHECKPOINTS, context
        ).values()
    )


def _plain(
    problem: Problem,
    parameters: dict[str, float],
    settings: GibbsPlain,
    seed: int,
    folder: Path,
    context: Context,
) -> BestPoint | None:
    short = settings.model_copy(update={"draws": min(settings.draws, 250)})
    blocked = context.world.from_root(lambda: sample_point(problem, parameters, short, seed))
    draws = np.array(
        _chains(
            settings.chains,
            lambda index: plain_chain(problem, blocked, settings, seed, index),
            folder,
            context,
        )
    )
    if not context.world.is_root:
        return None
    diagnostics = diagnose(draws[..., np.ptp(draws, axis=(0, 1)) > 0])
    # Chains that have not mixed would understate every error, so those stay the blocked sampler's.
    spread = (
        covariance_root(np.atleast_2d(np.cov(np.concatenate(draws).T)))
        if diagnostics.converged
        else blocked.spread
    )
    return BestPoint(
        parameters, replace(blocked, draws=draws, spread=spread, acceptance=1.0), diagnostics
    )


def _joint(
    problem: Problem,
    parameters: dict[str, float],
    settings: Joint,
    seed: int,
    folder: Path,
    context: Context,
) -> BestPoint | None:
    problem, world = problem.variation(parameters), context.world
    space = Space(
        problem, settings.parameters or default_parameters(problem.sky.components), settings.bounds
    )
    minima = world.from_root(lambda: find_minima(problem, space))
    sampler = JointSampler(
        problem,
        space,
        minima[0],
        world.from_root(lambda: measure_anchor(problem, space, minima[0])),
    )
    chains = _chains(
        settings.chains, lambda index: sampler.chain(settings, seed, index), folder, context
    )
    if not world.is_root:
        return None
    parameters = parameters | minima[0].parameters
    at_best = sample_point(problem, parameters, settings.model_copy(update={"draws": 10}), seed)
    posterior, draws = gather(problem, space.names, chains, at_best, settings, seed)
    return BestPoint(parameters, posterior, draws.diagnostics, draws, minima)


def sample_best(
    problem: Problem,
    parameters: dict[str, float],
    settings: ComponentSampler,
    seed: int,
    folder: Path,
    context: Context,
) -> BestPoint | None:
    """Every rank calls this with the grid's best point, and rank 0 gets the result."""
    if isinstance(settings, Joint):
        return _joint(problem, parameters, settings, seed, folder, context)
    if isinstance(settings, GibbsPlain):
        return _plain(problem, parameters, settings, seed, folder, context)
    with problem.team.spread_over(context.world):
        posterior = sample_point(problem, parameters, settings, seed)
    return BestPoint(parameters, posterior) if context.world.is_root else None
