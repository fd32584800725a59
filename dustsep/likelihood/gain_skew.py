"""How χ² departs from a parabola in the gains and monopoles, on the compressed sky.

A change of the calibration lowers χ² by Σ yᵀN⁻¹y when the amplitudes follow it, where y is its pull
on a pixel's amplitudes. All else in χ² is exactly quadratic. The lanes here hold different changes.
"""

import numpy as np

from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import WIDTH, Lanes, Scratch, load, repeat, scratch, store
from dustsep.likelihood.compressed import CompressedSky, Groups, solve_group
from dustsep.settings import Array


@inline
def _absorbed(
    whitened: Array, gram: Array, changes: Scratch, order: float, normal: Scratch, y: Scratch
) -> Lanes:
    """Σ yᵀN⁻¹y in full if `order` is 1, or to second order if it is 0.

    `whitened` is L⁻¹AᵀW with a row for each fitted gain, and the bands' 1/weight in a last column.
    `gram` has the sums of products of those bands' residuals, their signals, and the constant.
    `changes` has their relative gains and monopoles, and then the pull of all monopoles together.
    """
    gains, free = len(whitened), whitened.shape[1] - 1
    for i in range(free):
        for j in range(i + 1):
            value = repeat(1.0 * (i == j))
            for g in range(gains if order else 0):
                size = whitened[g, i] * whitened[g, j] * whitened[g, free]
                value += changes[g] * (changes[g] + 2.0) * size
            for k in range(j):
                value -= normal[free * i + k] * normal[free * j + k] * normal[free * k + k]
            normal[free * i + j] = value / normal[free * j + j] if j < i else value
    total = repeat(0.0)
    for g in range(gains + 1):
        for i in range(free):
            value = changes[g] * whitened[g, i] if g < gains else changes[2 * gains + i]
            for k in range(i if order else 0):
                value -= normal[free * i + k] * y[2 * (free * g + k)]
            y[2 * (free * g + i)] = value
            y[2 * (free * g + i) + 1] = value / normal[free * i + i] if order else value
        for h in range(g + 1):
            overlap = sums = repeat(0.0)
            for i in range(free):
                overlap += y[2 * (free * g + i)] * y[2 * (free * h + i) + 1]
            for a in range(3 if g < gains else 1):
                row, first = _term(changes, gains, g, a, order)
                for b in range(3 if h < gains else 1):
                    column, second = _term(changes, gains, h, b, order)
                    sums += first * second * gram[row, column]
            total += overlap * sums * (1.0 + (h < g))
    return total


@inline
def _term(changes: Scratch, gains: int, g: int, term: int, order: float) -> tuple[int, Lanes]:
    """A gain's pull follows residual - (1 + δg) signal - δm. This gives a term's row and factor."""
    if g == gains:
        return 2 * gains, repeat(-1.0)
    if term == 0:
        return g, repeat(1.0)
    if term == 1:
        return gains + g, -1.0 - order * changes[g]
    return 2 * gains, -order * changes[gains + g]


@kernel
def _skew(groups: Groups, matrices: Array, gain_bands: Array, steps: Array, out: Array) -> None:
    free, gains = matrices.shape[1] - groups.known.shape[1], len(gain_bands)
    bands, count = matrices.shape[2], out.shape[1]
    changes, normal = scratch(2 * gains + free), scratch(free * free)
    y = scratch(2 * free * (gains + 1))
    whitened, rows = np.empty((gains, free + 1)), np.empty((2 * gains + 1, groups.data.shape[2]))
    for item in range(len(matrices)):
        for group in range(len(groups.sign)):
            data, weight = groups.data[group], groups.weight[group]
            _, projector, sources, residuals = solve_group(
                matrices[item], data, groups.known[group], weight
            )
            for g, band in enumerate(gain_bands):
                for i in range(free):
                    whitened[g, i] = projector[i, band]
                whitened[g, free] = 1 / weight[band] if weight[band] else 0.0
                for point in range(rows.shape[1]):
                    constant, residual = sources[-1, point], residuals[band, point]
                    rows[g, point], rows[-1, point] = residual, constant
                    rows[gains + g, point] = (
                        data[band, point] - residual - matrices[item, -1, band] * constant
                    )
            gram, own = np.dot(rows, rows.T), steps[item]
            pulls = np.dot(projector, own[gains : gains + bands])
            for start in range(0, count, WIDTH):
                for g, band in enumerate(gain_bands):
                    changes[g] = load(own, g * count + start)
                    changes[gains + g] = load(own, (gains + band) * count + start)
                for i in range(free):
                    changes[2 * gains + i] = load(pulls, i * count + start)
                value = load(out, item * count + start)
                for order in range(2):
                    absorbed = _absorbed(whitened, gram, changes, 1.0 * order, normal, y)
                    value += absorbed * (groups.sign[group] * (1 - 2 * order))
                store(out, item * count + start, value)


def beyond_parabola(sky: CompressedSky, matrices: Array, gain_bands: Array, steps: Array) -> Array:
    """What χ² has beyond second order about each matrix, over (point, step).

    `steps` is (point, row, step). Its rows are the relative changes of the fitted gains, and then
    the changes of every monopole. The number of steps is a multiple of `WIDTH`.
    """
    out = np.zeros((len(steps), steps.shape[2]))
    _skew(sky.groups, matrices, gain_bands, np.ascontiguousarray(steps), out)
    return out
