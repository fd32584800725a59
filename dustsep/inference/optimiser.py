"""The one optimiser: Newton's method in a trust region, within bounds, from many starts at once.

Each start goes its own way, so its result does not depend on the others in its batch.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from dustsep.kernels.algebra import factorise
from dustsep.kernels.jit import inline, kernel
from dustsep.likelihood.protocol import Derivatives
from dustsep.settings import Array

# From positions over (row, coordinate), and the number of the start that each row belongs to.
Function = Callable[[Array, Array], Derivatives]

_MAX_CORRECTIONS = 2
_LEAST_RADIUS = 1e-7
_RUNNING, _CONVERGED, _STUCK = range(3)
_VALUE, _RADIUS, _LENGTH, _PROMISE, _SAVING, _CORRECTIONS, _STATUS = range(7)


class Box(Protocol):
    """Each coordinate's bounds, and how far it may move in one step.

    Coordinates of infinite reach come last. The function is quadratic in them, and they are unbounded.
    """

    low: Array
    high: Array
    reach: Array


class Minima(NamedTuple):
    """Where each start ended. The value is NaN if the function has none at the start."""

    position: Array
    value: Array
    gradient: Array  # this and the curvature are at the best point that was evaluated
    curvature: Array
    converged: Array
    evaluations: Array


@inline
def _substitute(factor: Array, values: Array) -> None:
    """Replace `values` by L⁻¹ values."""
    for i in range(len(values)):
        for k in range(i):
            values[i] -= factor[i, k] * values[k]
        values[i] /= factor[i, i]


@inline
def _length(values: Array) -> float:
    squares = 0.0
    for i in range(len(values)):
        squares += values[i] ** 2
    return np.sqrt(squares)


@inline
def _damped_step(
    system: Array, is_held: Array, radius: float, factor: Array, work: Array, step: Array
) -> None:
    """Fill the part of `step` that is not held, damped until it is about `radius` long or less."""
    size, damping = len(step), 0.0
    for _ in range(60):
        for i in range(size):
            work[i] = 0.0 if is_held[i] else -system[i, -1]
            for j in range(size):
                if is_held[j] and not is_held[i]:
                    work[i] -= system[max(i, j), min(i, j)] * step[j]
            for j in range(i + 1):
                is_free = is_held[i] + is_held[j] == 0
                factor[i, j] = system[i, j] if is_free else 0.0
            factor[i, i] += 1.0 if is_held[i] else damping
        if not factorise(factor):
            damping = max(8 * damping, 0.01)
            continue
        _substitute(factor, work)
        for i in range(size - 1, -1, -1):
            work[i] /= factor[i, i]
            for k in range(i):
                work[k] -= factor[i, k] * work[i]
            step[i] = step[i] if is_held[i] else work[i]
        length = _length(work)
        if not length > 1.2 * radius:
            return
        _substitute(factor, work)  # for Newton's method on the damping, after Moré and Sorensen
        damping += (length / _length(work)) ** 2 * (length / radius - 1)
    for i in range(size):
        step[i] = np.nan


@kernel
def _step(
    position: Array, gradient: Array, curvature: Array, box: Array, radius: float, trial: Array
) -> tuple[float, float]:
    """Fill `trial`. Returns the saving that is predicted there, and the length in units of reach."""
    count, size, saving = len(position), 0, 0.0
    system = np.empty((count, count + 1))  # the lower triangle, and then the gradient
    for i in range(count):
        size += box[2, i] < np.inf
        system[i, -1] = gradient[i]
        for j in range(i + 1):
            system[i, j] = curvature[i, j]
    for k in range(count - 1, size - 1, -1):  # the quadratic coordinates follow the others exactly
        saving += system[k, -1] ** 2 / system[k, k]
        for i in range(k):
            ratio = system[k, i] / system[k, k]
            system[i, -1] -= ratio * system[k, -1]
            row, pivot_row = system[i], system[k]
            for j in range(i + 1):
                row[j] -= ratio * pivot_row[j]
    for i in range(size):
        system[i, -1] *= box[2, i]
        for j in range(i + 1):
            system[i, j] *= box[2, i] * box[2, j]
    step, work, is_held, factor = (
        np.zeros(size),
        np.zeros(size),
        np.zeros(size),
        np.empty((size, size)),
    )
    for _ in range(size + 1):  # the first to cross a bound is held there, and the rest solved again
        _damped_step(system, is_held, radius, factor, work, step)
        first, least_share = -1, 1.0
        for i in range(size):
            room = (box[int(step[i] > 0), i] - position[i]) / box[2, i]
            if step[i] and not is_held[i] and room / step[i] < least_share:
                first, least_share = i, room / step[i]
        if first < 0:
            break
        step[first], is_held[first] = step[first] * least_share, 1.0
    for i in range(size):
        saving -= step[i] * (2 * system[i, -1] + system[i, i] * step[i])
        for j in range(i):
            saving -= 2 * step[i] * system[i, j] * step[j]
        trial[i] = step[i] * box[2, i]
    for k in range(size, count):
        pull = system[k, -1]
        for j in range(k):
            pull += system[k, j] * trial[j]
        trial[k] = -pull / system[k, k]
    for i in range(count):
        trial[i] = min(max(position[i] + trial[i], box[0, i]), box[1, i])
    return saving, _length(step)


@kernel
def _advance(
    items: Array,
    found: Derivatives,
    best: Derivatives,
    positions: Array,
    trials: Array,
    states: Array,
    box: Array,
    allowed: Array,
    extrapolates: bool,
) -> None:
    """Judge each trial, and put the next one in its place."""
    for row, item in enumerate(items):
        state, trial, position = states[item], trials[item], positions[item]
        gradient, curvature = best.gradient[item], best.curvature[item]
        gained = state[_VALUE] - found.value[row]
        if gained > -0.1 * abs(allowed[row]):
            state[_VALUE] = best.value[item] = found.value[row]
            for i in range(len(position)):
                position[i], gradient[i] = trial[i], found.gradient[row, i]
                for j in range(len(position)):
                    curvature[i, j] = found.curvature[row, i, j]
            if gained > 0.5 * state[_PROMISE]:
                state[_RADIUS] = min(1.0, max(state[_RADIUS], 2 * state[_LENGTH]))
            elif gained < 0.2 * state[_PROMISE]:
                state[_RADIUS] = state[_LENGTH] / 2
            saving, length = _step(position, gradient, curvature, box, 1.0, trial)
            # The saving is predicted to about the factor by which the savings have been shrinking.
            doubt = min(1.0, np.sqrt(abs(saving) / state[_SAVING])) if extrapolates else 1.0
            state[_SAVING], state[_PROMISE], state[_LENGTH] = abs(saving), saving, length
            if abs(saving) * doubt < allowed[row]:
                state[_STATUS] = _CONVERGED
                continue
        elif gained > -np.inf and state[_CORRECTIONS] < _MAX_CORRECTIONS and not extrapolates:
            # A step along a curved valley climbs its side. A short one may bring it down again.
            state[_CORRECTIONS] += 1
            radius = state[_LENGTH] * 0.2 ** state[_CORRECTIONS]
            _step(trial.copy(), found.gradient[row], found.curvature[row], box, radius, trial)
            continue
        else:
            state[_RADIUS], state[_LENGTH] = min(state[_RADIUS], state[_LENGTH]) / 3, np.inf
        state[_CORRECTIONS] = 0
        if state[_VALUE] < np.inf and state[_LENGTH] > 1.2 * state[_RADIUS]:
            state[_PROMISE], state[_LENGTH] = _step(
                position, gradient, curvature, box, state[_RADIUS], trial
            )
        if not (
            state[_VALUE] < np.inf
            and abs(state[_PROMISE]) < np.inf
            and state[_RADIUS] > _LEAST_RADIUS
        ):
            state[_STATUS] = _STUCK


def minimise(
    function: Function,
    starts: Array,
    box: Box,
    *,
    tolerance: Array | float,
    relative: float = 0.0,
    max_steps: int = 100,
    min_steps: int = 1,
    extrapolates: bool = False,
) -> Minima:
    """Descend from each row of `starts` until less than the tolerance is left to gain.

    That is `tolerance`, or `relative` times the value if this is more. A function that is nearly
    quadratic can be `extrapolated`: its last step is then taken without being evaluated.
    """
    count, size = starts.shape
    positions, trials = np.array(starts, float, order="C"), np.array(starts, float, order="C")
    best = Derivatives(
        np.full(count, np.nan), np.zeros((count, size)), np.zeros((count, size, size))
    )
    states = np.tile([np.inf, 1.0, 0.0, 0.0, 0.0, 0.0, _RUNNING], (count, 1))
    limits = np.array([box.low, box.high, box.reach], float)
    items, evaluations = np.arange(count), np.zeros(count, int)
    tolerances = np.full(count, tolerance, float)
    for step in range(1, max_steps + 1):
        if not len(items):
            break
        found = function(trials[items], items)
        allowed = np.fmax(tolerances[items], relative * np.fmin(found.value, best.value[items]))
        allowed *= 1 if step >= min_steps else -1
        _advance(items, found, best, positions, trials, states, limits, allowed, extrapolates)
        evaluations[items] = step
        items = items[states[items, _STATUS] == _RUNNING]
    converged = states[:, _STATUS] == _CONVERGED
    if extrapolates:
        positions[converged] = trials[converged]
        best.value[converged] -= states[converged, _PROMISE]
    return Minima(positions, *best, converged, evaluations)
