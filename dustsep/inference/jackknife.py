"""How far the fit moves when each region of the sky is left out, beside what noise alone would do."""

from typing import NamedTuple

import numpy as np

from dustsep.inference.objective import Objective
from dustsep.inference.problem import Problem
from dustsep.likelihood.compression import REGIONS, compress
from dustsep.model.parameters import Space
from dustsep.settings import Array

_MIN_REGIONS = 8
_FLAT_PRECISION = 12.0  # of a flat prior, over the square of its range


class LocalErrors(NamedTuple):
    """Errors of a space's parameters, with χ² taken as a parabola about its minimum."""

    noise: Array
    jackknife: Array  # NaN where too few regions lie in the mask
    excess: float  # the jackknife's variance over that of noise, averaged over all directions


def local_errors(
    problem: Problem, space: Space, vector: Array, *, with_jackknife: bool
) -> LocalErrors:
    """Each refit is one Newton step that ignores the bounds, so an error cannot collapse at one."""
    position = space.position(vector[None])
    flat = _FLAT_PRECISION / (space.high - space.low) ** 2

    def derivatives(without: int | None) -> tuple[Array, Array]:
        likelihood = problem.guide if without is None else compress(problem.coverage.sums, without)
        found = Objective(problem.sky, likelihood, space, vector, problem.oversampling)(position)
        return found.gradient[0], found.curvature[0] + np.diag(flat)

    gradient, curvature = derivatives(None)
    scale = np.sqrt(np.abs(np.diag(curvature)))
    values, axes = np.linalg.eigh(curvature / scale / scale[:, None])
    whitener = (axes / np.sqrt(np.abs(values) + 1e-16)).T / scale  # rows are independent 1σ steps
    slopes = np.abs(space.slopes(position)[0])
    noise = np.linalg.norm(whitener, axis=0) * slopes
    regions = [region for region in range(REGIONS) if problem.coverage.sums[0].sums[region].any()]
    if not (with_jackknife and problem.compressed and len(space) and len(regions) >= _MIN_REGIONS):
        return LocalErrors(noise, np.full(len(space), np.nan), 1.0)
    gradients, curvatures = map(np.array, zip(*problem.team.map(derivatives, regions), strict=True))
    # One region may hold nearly all that is known of a direction, and its step would be boundless.
    shares, turns = np.linalg.eigh(np.nan_to_num(whitener @ curvatures @ whitener.T))
    pulls = (np.nan_to_num(gradients - gradient) @ whitener.T)[:, None] @ turns
    white = ((pulls / np.sqrt(np.maximum(np.abs(shares), 0.05))[:, None]) @ turns.swapaxes(1, 2))[
        :, 0
    ]
    # No region can be left out of a prior, so the priors' share of the variance is added back.
    priors = whitener * np.sqrt(flat + space.precision * slopes**2)
    steps = np.vstack([white - white.mean(axis=0), priors.T])
    jackknife = np.linalg.norm(steps @ whitener, axis=0) * slopes
    return LocalErrors(noise, jackknife, float((steps**2).sum() / len(space)))
