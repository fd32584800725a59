"""Gauss-Newton steps on a field objective, between which the smoothness is learned."""

from typing import NamedTuple

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.varying.objective import FieldObjective, Point
from dustsep.inference.varying.smoothness import Smoothness
from dustsep.likelihood.varying.likelihood import Position
from dustsep.sampling.sparse_gaussian import SparseGaussian
from dustsep.settings import Array

_MAX_STEPS, _MAX_SOLVES = 60, 5
_HELD = 1e10  # times an unknown's own stiffness
_STRIDES = (1.0, 0.3, 0.08, 0.02)
_ENOUGH_A_CELL, _ENOUGH_OF_A_MISFIT = 2e-5, 1e-4  # of χ² left to gain


class Reached(NamedTuple):
    """Where a descent ended."""

    position: Position
    smoothness: Smoothness
    converged: bool


class Step(NamedTuple):
    """A Newton step within the bounds, with the fall in -2 ln(posterior) that it promises."""

    change: Array
    promise: float
    gaussian: SparseGaussian
    trust: Array


def newton_step(objective: FieldObjective, point: Point, smoothness: Smoothness) -> Step:
    """Solve for the step. What would pass a bound or its reach is held there, and the rest solved again."""
    trust = np.where(objective.has_prior, point.trust, 1.0)
    gradient, stiffness = (
        objective.gradient(point, smoothness, trust),
        objective.stiffness(point, smoothness, trust),
    )
    least = np.maximum(objective.low - point.unknowns, -objective.reach)
    most = np.minimum(objective.high - point.unknowns, objective.reach)
    is_held = np.where(gradient < 0, most, -least) <= 1e-10 * np.abs(point.unknowns)
    change = np.zeros(len(gradient))
    for _ in range(_MAX_SOLVES):
        springs = _HELD * stiffness * is_held
        gaussian = objective.gaussian(point, smoothness, trust, springs)
        wanted = np.where(is_held, change, gaussian.solve(springs * change - gradient))
        change = np.clip(wanted, least, most)
        is_held |= change != wanted
        promise = float(-gradient @ change)
        if stiffness @ (wanted - change) ** 2 <= 0.05 * abs(promise):
            break
    return Step(change, abs(promise), gaussian, trust)


def _rise(
    objective: FieldObjective, start: Point, end: Point, smoothness: Smoothness, trust: Array
) -> float:
    """The change of -2 ln(posterior), less the part of the data's pull that is not trusted."""
    cells = slice(objective.cells)
    distrusted = ((1 - trust) * (start.gradient + end.gradient)[cells]) @ (
        end.unknowns - start.unknowns
    )[cells]
    return float(objective.total(end, smoothness) - objective.total(start, smoothness) - distrusted)


def _advance(
    objective: FieldObjective, point: Point, step: Step, smoothness: Smoothness, slack: float
) -> Point | None:
    for stride in _STRIDES:
        trial = objective.moved(point, stride * step.change)
        if _rise(objective, point, trial, smoothness, step.trust) < slack:
            return trial
        if np.isfinite(trial.value):
            # A step along a curved valley climbs its side, and the next may bring it down again.
            trial = objective.moved(trial, newton_step(objective, trial, smoothness).change)
            if _rise(objective, point, trial, smoothness, step.trust) < slack:
                return trial
    return None


def _learned(
    objective: FieldObjective, point: Point, step: Step, smoothness: Smoothness
) -> Smoothness:
    if not objective.links.size:
        return smoothness
    scatter = objective.expected_roughness(step.gaussian.covariances())
    determined = smoothness.precisions * (objective.prior_roughness(point, smoothness) - scatter)
    reached = np.clip(point.unknowns + step.change, objective.low, objective.high)
    return smoothness.learned(determined, objective.roughness(reached), objective.sharing)


def descend(
    objective: FieldObjective, point: Point, smoothness: Smoothness, tolerance: float
) -> tuple[Point, Smoothness, bool]:
    """Return the minimum, its smoothness, and whether it was reached."""
    if not np.isfinite(point.value):
        raise UserError("at the model's own values, two components have the same spectrum.")
    problem, local = objective.problem, point.position.local
    for _ in range(_MAX_STEPS):
        scale = max(1.0, point.sums.chi2 / max(problem.pixel_dof, 1))
        enough = scale * (tolerance + _ENOUGH_A_CELL * objective.cells)
        enough += (
            _ENOUGH_OF_A_MISFIT
            * max(0, point.sums.chi2 - 1.1 * problem.pixel_dof)
            * bool(objective.links.size)
        )
        step = newton_step(objective, point, smoothness)
        learned = _learned(objective, point, step, smoothness)
        slack = 1e-10 * point.value + 1e-6 * len(local) * problem.region_pixels
        moved = (
            _advance(objective, point, step, smoothness, slack) if step.promise > enough else None
        )
        if moved is None and learned is smoothness:
            break
        point, smoothness = moved or point, learned
    return point, smoothness, step.promise < 100 * enough
