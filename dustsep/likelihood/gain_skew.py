"""How χ² departs from a parabola in the gains and monopoles, on the compressed sky.

A change of the calibration lowers χ² by Σ yᵀN⁻¹y when the amplitudes follow it, where y is its pull
on a pixel's amplitudes. All else in χ² is exactly quadratic. The lanes here hold different changes.
"""

import numpy as np

from dustsep.kernels.algebra import multiply, pad, padded_zeros
from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import WIDTH, Lanes, Scratch, load, repeat, scratch, store
from dustsep.likelihood.compressed import CompressedSky, Groups, empty_solution, solve_group
from dustsep.settings import Array


@inline
def _factorise(whitened: Array, changes: Scratch, normal: Scratch) -> None:
    """The changed normal matrix as U D Uᵀ: U below the diagonal, 1/D on it, and D Uᵀ above it."""
    gains, free = len(whitened), whitened.shape[1] - 1
    for i in range(free):
        for j in range(i + 1):
            normal[free * j + i] = repeat(1.0 * (i == j))
        for g in range(gains):
            growth = changes[g] * (changes[g] + 2.0) * (whitened[g, i] * whitened[g, free])
            for j in range(i + 1):
                normal[free * j + i] += growth * whitened[g, j]
        for j in range(i + 1):
            value = normal[free * j + i]
            for k in range(j):
                value -= normal[free * j + k] * normal[free * k + i]
            normal[free * j + i] = value
            normal[free * i + j] = value * normal[free * j + j] if j < i else repeat(1.0) / value


@inline
def _with_map(products: Array, changes: Scratch, h: int) -> Lanes:
    """From a row of `gram`, the sum of its products with the changed map that pull `h` follows."""
    gains = len(products) // 2
    if h == gains:
        return repeat(products[h])
    return products[h] - changes[h] * products[gains + 1 + h] + changes[gains + h] * products[gains]


@inline
def _absorbed(whitened: Array, gram: Array, changes: Scratch, normal: Scratch, y: Scratch) -> Lanes:
    """What Σ yᵀN⁻¹y has beyond second order.

    A gain's pull follows the map residual - (1 + δg) signal - δm, and the monopoles' follows -1.
    `gram` has the sums of products of those maps before any change, and then of the signals.
    `whitened` is L⁻¹AᵀW with a row for each fitted gain, and the bands' 1/weight in a last column.
    `changes` has their relative gains and monopoles, and then the pull of all monopoles together.
    """
    gains, free = len(whitened), whitened.shape[1] - 1
    solved, scaled = free * (gains + 1), 2 * free * (gains + 1)  # where `y` has U⁻¹y and D⁻¹U⁻¹y
    _factorise(whitened, changes, normal)
    total = repeat(0.0)
    for g in range(gains + 1):
        for i in range(free):
            value = changes[g] * whitened[g, i] if g < gains else changes[2 * gains + i]
            y[free * g + i] = value
            for k in range(i):
                value -= normal[free * i + k] * y[solved + free * g + k]
            y[solved + free * g + i] = value
            y[scaled + free * g + i] = value * normal[free * i + i]
        for h in range(g + 1):
            plain = overlap = repeat(0.0)
            for i in range(free):
                plain += y[free * g + i] * y[free * h + i]
                overlap += y[solved + free * g + i] * y[scaled + free * h + i]
            sums = _with_map(gram[g], changes, h)
            if g < gains:
                sums -= changes[g] * _with_map(gram[gains + 1 + g], changes, h)
                sums += changes[gains + g] * _with_map(gram[gains], changes, h)
            total += (overlap * sums - plain * gram[g, h]) * (1.0 + (h < g))
    return total


@kernel
def _skew(
    groups: Groups, matrices: Array, gain_bands: Array, steps: Array, mixtures: Array, out: Array
) -> None:
    found, gains = empty_solution(groups, matrices.shape[1]), len(gain_bands)
    root, projector, sources, residuals, _ = found
    free, count, size = len(root), out.shape[1], 2 * gains + len(root)
    changes, normal, y = scratch(size), scratch(free * free), scratch(3 * free * (gains + 1))
    whitened, maps = np.empty((gains, free + 1)), np.empty((2 * gains + 1, groups.data.shape[2]))
    by_step, mixed = padded_zeros(size, steps.shape[2]), padded_zeros(size, count)
    for item in range(len(matrices)):
        matrix = matrices[item]
        for g, band in enumerate(gain_bands):
            for step in range(steps.shape[2]):
                by_step[g, step] = steps[item, g, step]
                by_step[gains + g, step] = steps[item, gains + band, step]
        multiply(by_step, mixtures, mixed[: 2 * gains])
        for group in range(len(groups.sign)):
            data, weight = groups.data[group], groups.weight[group]
            solve_group(matrix, groups, group, found)
            for g, band in enumerate(gain_bands):
                for i in range(free):
                    whitened[g, i] = projector[i, band]
                whitened[g, free] = 1 / weight[band] if weight[band] else 0.0
                for point in range(maps.shape[1]):
                    constant, residual = sources[-1, point], residuals[band, point]
                    signal = data[band, point] - residual - matrix[-1, band] * constant
                    maps[g, point], maps[gains + 1 + g, point] = residual - signal, signal
                    maps[gains, point] = -constant
            gram = np.dot(maps, maps.T)
            multiply(projector, steps[item, gains:], by_step[2 * gains :])
            multiply(by_step[2 * gains :], mixtures, mixed[2 * gains :])
            for start in range(0, count, WIDTH):
                for i in range(size):
                    changes[i] = load(mixed, i * count + start)
                absorbed = _absorbed(whitened, gram, changes, normal, y)
                place = item * count + start
                store(out, place, load(out, place) - absorbed * groups.sign[group])


def beyond_parabola(
    sky: CompressedSky, matrices: Array, gain_bands: Array, steps: Array, mixtures: Array
) -> Array:
    """What χ² has beyond second order about each matrix, over (point, column of `steps @ mixtures`).

    `steps` is (point, row, step). Its rows are the relative changes of the fitted gains, and then
    the changes of every monopole. The number of mixtures is a multiple of `WIDTH`.
    """
    out = np.zeros((len(steps), mixtures.shape[1]))
    _skew(sky.groups, matrices, gain_bands, pad(steps), np.ascontiguousarray(mixtures), out)
    return out
