"""The coordinates z of the conditional mixture, and their Gaussian prior.

A line's whole row is its offsets, its slopes, two triangles, its logit and its tilt, and z holds
those that the model fits. All are measured from the rough line in units of its scatter. The faint
and bright covariances are (R Λ)(R Λ)ᵀ, where R is the rough root and Λ is a triangle with its
diagonal in logs.
"""

import math
from typing import NamedTuple

import numpy as np

from dustsep.kernels.jit import inline, kernel
from dustsep.populations.conditional.likelihood import LOGIT, TILT, Sample, likelihood_sums
from dustsep.settings import Array

_WIDENING = 1 + 1e-11  # an empty line roams to covariances that are singular within rounding


class Layout(NamedTuple):
    """What turns z into the likelihood's table, and the likelihood's sums into the posterior."""

    lines: int
    columns: Array  # the places in a whole row that have a coordinate
    ends: int  # the covariances that are fitted: none, one for all pixels, or faint and bright
    roots: Array  # (faint, bright and typical; band; band)
    rough_slope: Array  # less `Frame.noise_slope`: what the reference's error is multiplied by
    least_noise: Array  # the covariance of a line with no scatter
    prior: Array  # (mean and width, coordinate)
    levels: Array  # (brightness level and its count of points, level)
    weight: float  # of each point
    constants: tuple[float, float]  # of ln L and of the log prior


@inline
def _spread_out(z: Array, layout: Layout, line: int, row: Array) -> None:
    for place, column in enumerate(layout.columns):
        row[column] = z[line * len(layout.columns) + place]


@inline
def _factor(root: Array, triangle: Array, factor: Array) -> None:
    """Set `factor` to R Λ."""
    factor[:] = 0.0
    for k in range(len(root)):
        for j in range(k + 1):
            entry = triangle[k * (k + 1) // 2 + j]
            entry = math.exp(entry) if j == k else entry
            for i in range(k, len(root)):
                factor[i, j] += root[i, k] * entry


@kernel
def _table(z: Array, layout: Layout) -> Array:
    size = len(layout.rough_slope)
    pairs = size * (size + 1) // 2
    table = np.zeros((layout.lines + 1, 2 * size + 3 * pairs + 2))
    row, factors = np.zeros(2 * size + 2 * pairs + 2), np.empty((2, size, size))
    for line in range(layout.lines):
        _spread_out(z, layout, line, row)
        out = table[line]
        out[LOGIT], out[TILT] = row[LOGIT], row[TILT]
        for end in range(layout.ends):
            _factor(layout.roots[end], row[2 * size + end * pairs :], factors[end])
        for i in range(size):
            for j in range(i + 1):
                out[i] += layout.roots[2, i, j] * row[j]
                out[size + i] += layout.roots[2, i, j] * row[size + j]
            for j in range(i + 1):
                at = 2 * size + i * (i + 1) // 2 + j
                out[at] = 0.0 if layout.ends else layout.least_noise[i, j]
                for end in range(layout.ends):
                    for k in range(j + 1):
                        out[at + end * pairs] += factors[end, i, k] * factors[end, j, k]
                    out[at + end * pairs] *= _WIDENING if i == j else 1.0
                out[at + pairs] -= out[at] if layout.ends == 2 else 0.0
                out[at + 2 * pairs] = (layout.rough_slope[i] + out[size + i]) * (
                    layout.rough_slope[j] + out[size + j]
                )
    has_outliers = len(z) > layout.lines * len(layout.columns)
    table[layout.lines, LOGIT] = z[-1] if has_outliers else -np.inf
    return table


@kernel
def tables_at(positions: Array, layout: Layout) -> Array:
    """Return the likelihood's table at each row of `positions`."""
    first = _table(positions[0], layout)
    tables = np.empty((len(positions), len(first), first.shape[1]))
    for index in range(len(positions)):
        tables[index] = _table(positions[index], layout)
    return tables


@inline
def _normalise_odds(table: Array, levels: Array, sums: Array, odds: Array) -> float:
    """Return the log of the odds' sum, added over the points, and take its gradient from `sums`."""
    result = 0.0
    for place in range(levels.shape[1]):
        level, count, whole = levels[0, place], levels[1, place], 0.0
        for line in range(len(odds)):
            odds[line] = math.exp(table[line, LOGIT] + table[line, TILT] * level)
            whole += odds[line]
        result += count * math.log(whole)
        for line in range(len(odds)):
            sums[line, LOGIT] -= count * odds[line] / whole
            sums[line, TILT] -= count * odds[line] / whole * level
    return result


@inline
def _entry(triangle: Array, i: int, j: int) -> float:
    value: float = triangle[max(i, j) * (max(i, j) + 1) // 2 + min(i, j)]
    return value


@inline
def _through_factor(
    root: Array, triangle: Array, doubled: Array, factor: Array, gradient: Array
) -> None:
    """From twice the derivatives G by a covariance, add those by Λ, which are Rᵀ G R Λ."""
    _factor(root, triangle, factor)
    for j in range(len(root)):
        for i in range(j, len(root)):
            pull = 0.0
            for k in range(j, len(root)):
                pull += _entry(doubled, i, k) * factor[k, j]
            for k in range(j, i + 1):
                gradient[k * (k + 1) // 2 + j] += root[i, k] * pull
        gradient[j * (j + 3) // 2] *= factor[j, j] / root[j, j]


@kernel
def chain_rule(
    z: Array, layout: Layout, table: Array, sums: Array, prior: float
) -> tuple[float, Array]:
    """Return ln L + `prior` × (the log prior), and its gradient. This changes `sums`."""
    size, width = len(layout.rough_slope), len(layout.columns)
    pairs, has_outliers = size * (size + 1) // 2, len(z) > layout.lines * width
    odds, gradient = np.empty(layout.lines + has_outliers), np.empty(len(z))
    value = sums[-1, 0] - _normalise_odds(table, layout.levels, sums, odds)
    row, by_row = np.zeros(2 * size + 2 * pairs + 2), np.empty(2 * size + 2 * pairs + 2)
    factor = np.empty((size, size))
    gradient[-1] = sums[-1, LOGIT]
    for line in range(layout.lines):
        _spread_out(z, layout, line, row)
        own, by_row[:] = sums[line], 0.0
        by_row[LOGIT], by_row[TILT] = own[LOGIT], own[TILT]
        for i in range(size):
            by_slope = own[size + i]
            for j in range(size):
                slope = layout.rough_slope[j] + table[line, size + j]
                by_slope += _entry(own[2 * size + 2 * pairs :], i, j) * slope
            for j in range(i + 1):
                by_row[j] += layout.roots[2, i, j] * own[i]
                by_row[size + j] += layout.roots[2, i, j] * by_slope
        for at in range(2 * size, 2 * size + pairs * (layout.ends == 2)):
            own[at] -= own[at + pairs]
        for end in range(layout.ends):
            at = 2 * size + end * pairs
            _through_factor(layout.roots[end], row[at:], own[at:], factor, by_row[at:])
        for place, column in enumerate(layout.columns):
            gradient[line * width + place] = by_row[column]
    value = layout.weight * value + layout.constants[0] + prior * layout.constants[1]
    for index in range(len(z)):
        white = (z[index] - layout.prior[0, index]) / layout.prior[1, index]
        value -= prior * white**2 / 2
        gradient[index] = layout.weight * gradient[index] - prior * white / layout.prior[1, index]
    return value if np.isfinite(value) else -np.inf, gradient


@kernel
def log_density(z: Array, layout: Layout, sample: Sample, prior: float) -> tuple[float, Array]:
    """Take the three steps in one call, which matters when the points are few."""
    table = _table(z, layout)
    sums = np.empty_like(table)
    likelihood_sums(sample, table, 0, len(sample.values), sums)
    return chain_rule(z, layout, table, sums, prior)
