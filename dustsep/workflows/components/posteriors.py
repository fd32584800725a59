"""The posterior at the best point, by whichever sampler was chosen, with its chains on all ranks."""

from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import numpy as np

from dustsep.inference.best import Conditional, Explored
from dustsep.inference.errors import Errors
from dustsep.inference.gibbs_plain import plain_chain
from dustsep.inference.joint import JointChain, JointSampler, first_proposals
from dustsep.inference.problem import PointFit, Problem
from dustsep.inference.settings import ComponentSampler
from dustsep.model.parameters import Space
from dustsep.sampling.diagnostics import MIN_EFFECTIVE_DRAWS, Diagnostics, diagnose
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.workflows.checkpoints import share_resumably
from dustsep.workflows.context import Context

_JOINT_ATTEMPTS = 4


@dataclass(frozen=True, eq=False)
class BestPoint:
    """What every rank knows of the best point once its chains have run."""

    fit: PointFit
    errors: Errors
    draws: Array  # of the whole vector, over (chain, draw, parameter)
    rms: Array  # of the whole vector, from noise alone
    acceptance: float
    diagnostics: Diagnostics | None = None  # of chains whose draws are not independent
    joint: JointChain | None = None


def _plain(
    problem: Problem,
    best: BestPoint,
    blocked: Conditional,
    settings: ComponentSampler,
    seed: int,
    folder: Path | None,
    context: Context,
) -> BestPoint:
    work = partial(plain_chain, problem, blocked, settings, seed)
    chains = share_resumably("Sampling chains", range(settings.chains), work, folder, context)

    def gather() -> BestPoint:
        draws = np.array(list(chains.values()))
        diagnostics = diagnose(draws[..., best.rms > 0])
        # Chains that have not mixed would understate every error, so those stay the blocked sampler's.
        rms = draws.std(axis=(0, 1)) * (best.rms > 0) if diagnostics.converged else best.rms
        return replace(best, draws=draws, rms=rms, acceptance=1.0, diagnostics=diagnostics)

    return context.world.from_root(gather)


def _gathered(best: BestPoint, space: Space, chains: list[JointChain]) -> BestPoint:
    joint = JointChain(
        *(np.array([getattr(chain, each.name) for chain in chains]) for each in fields(JointChain))
    )
    watched = [
        place
        for place, each in zip(space.places, space.entries, strict=True)
        if each.role != "monopole"
    ]
    rms = (joint.vectors - best.fit.vector).std(axis=(0, 1))
    return BestPoint(
        best.fit,
        best.errors,
        joint.vectors,
        rms,
        float(joint.is_accepted.mean()),
        diagnose(joint.vectors[..., watched]),
        joint,
    )


def _joint(
    problem: Problem,
    best: BestPoint,
    explored: Explored | None,
    level_steps: Array,
    settings: ComponentSampler,
    seed: int,
    folder: Path | None,
    context: Context,
) -> BestPoint:
    """Chains that stick are run again, with proposals that have learned where that happened."""
    world = context.world
    proposals = world.from_root(
        lambda: (
            explored and explored.landscape and first_proposals(problem, explored.landscape, seed)
        )
    )
    assert proposals
    can_converge = (
        settings.chains > 1 and settings.chains * settings.draws >= 4 * MIN_EFFECTIVE_DRAWS
    )
    sampler = JointSampler(problem, proposals)

    def chain(job: str) -> JointChain:
        return sampler.chain(settings, level_steps, stream(seed, job))

    for attempt in range(_JOINT_ATTEMPTS if can_converge else 1):
        if best.joint:
            context.say("The chains stick, so they start again with better proposals")
            sampler = JointSampler(
                problem, world.from_root(partial(sampler.improved, best.joint, seed, attempt))
            )
        jobs = [f"joint-{attempt}-{index}" for index in range(settings.chains)]
        chains = share_resumably("Sampling chains", jobs, chain, folder, context, problem.team)
        best = world.from_root(partial(_gathered, best, proposals.space, list(chains.values())))
        if best.diagnostics and best.diagnostics.converged:
            break
    return best


def sample_best(
    problem: Problem,
    explored: Explored | None,
    settings: ComponentSampler,
    seed: int,
    folder: Path | None,
    context: Context,
) -> BestPoint:
    """Every rank calls this, and rank 0 brings what it has `explored`. Chains are kept in `folder`."""
    shared = context.world.from_root(
        lambda: explored and (explored.best.conditional, explored.best.errors)
    )
    assert shared
    blocked, errors = shared
    best = BestPoint(
        blocked.fit,
        errors,
        blocked.draws,
        np.linalg.norm(blocked.steps, axis=0),
        blocked.acceptance,
    )
    if settings.posterior == "joint":
        return _joint(problem, best, explored, blocked.level_steps, settings, seed, folder, context)
    if settings.posterior == "gibbs_plain":
        return _plain(problem, best, blocked, settings, seed, folder, context)
    return best
