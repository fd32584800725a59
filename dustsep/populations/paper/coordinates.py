"""The unbounded coordinates z in which the paper's mixture is searched and sampled, and the prior in them.

Each line has the same run of coordinates, so relabelling only reorders z. A bounded parameter is a
logistic function of its coordinate. Fractions are the softmax of one coordinate for each line;
the sum of those, which changes nothing, is given a standard normal prior, as is each tilt.
"""

import math
from typing import NamedTuple

import numpy as np

from dustsep.kernels.jit import inline, kernel
from dustsep.populations.paper.likelihood import (
    BRIGHT,
    COLUMNS,
    FRACTION,
    LINK,
    OFFSET,
    SLOPE,
    TILT,
    VARIANCE,
    Sample,
    likelihood_sums,
)
from dustsep.settings import Array


class Layout(NamedTuple):
    """Bounds are of the angle for SLOPE, of a correlation for LINK, of outliers for FRACTION."""

    lines: int
    columns: Array  # of the table: those that have a coordinate in each line
    low: Array
    high: Array
    offset_prior: Array  # mean, σ, and the log of its normalisation
    has_outliers: bool


@inline
def _logistic(z: float) -> float:
    return 1.0 / (1.0 + math.exp(-z))


@inline
def _fill_table(z: Array, layout: Layout, table: Array) -> None:
    width, weights = len(layout.columns), 0.0
    outliers = layout.high[FRACTION] * _logistic(z[-1]) if layout.has_outliers else 0.0
    for line in range(layout.lines):
        table[line, FRACTION] = 1.0
        for place, column in enumerate(layout.columns):
            value, low = z[line * width + place], layout.low[column]
            if column == FRACTION:
                table[line, column] = math.exp(min(value, 300.0))
            elif column == TILT:
                table[line, column] = value
            else:
                table[line, column] = low + (layout.high[column] - low) * _logistic(value)
        table[line, SLOPE] = math.tan(table[line, SLOPE])
        table[line, LINK] *= math.sqrt(table[line, VARIANCE] * table[line, BRIGHT])
        weights += table[line, FRACTION]
    for line in range(layout.lines):
        table[line, FRACTION] *= (1.0 - outliers) / weights
    table[layout.lines, FRACTION] = outliers


@kernel
def tables_at(positions: Array, layout: Layout) -> Array:
    """The likelihood's table at each row of `positions`."""
    tables = np.zeros((len(positions), layout.lines + 1, COLUMNS))
    for index in range(len(positions)):
        _fill_table(positions[index], layout, tables[index])
    return tables


@inline
def _log_logistic_density(z: float) -> float:
    return -abs(z) - 2.0 * math.log1p(math.exp(-abs(z)))


@kernel
def chain_rule(
    z: Array, layout: Layout, table: Array, sums: Array, prior: float
) -> tuple[float, Array]:
    """ln L + `prior` × (the log prior of z), and its gradient, from the likelihood's sums."""
    lines, width = layout.lines, len(layout.columns)
    gradient, log_prior = np.empty(len(z)), 0.0
    members, outliers = sums[:lines, FRACTION].sum(), table[lines, FRACTION]
    has_fractions = layout.columns[-1] == FRACTION
    common = z[width - 1 : lines * width : width].mean()
    for line in range(lines):
        slope = table[line, SLOPE]
        for place, column in enumerate(layout.columns):
            index = line * width + place
            if column == FRACTION:
                share = table[line, FRACTION] / (1.0 - outliers)
                log_prior += math.log(share)
                gradient[index] = (
                    sums[line, column] - share * members + prior * (1 - lines * share - common)
                )
                continue
            if column == TILT:
                log_prior -= (z[index] ** 2 + math.log(2 * math.pi)) / 2
                gradient[index] = sums[line, column] - prior * z[index]
                continue
            unit, derivative = _logistic(z[index]), sums[line, column]
            span = layout.high[column] - layout.low[column]
            if column == SLOPE:
                derivative *= 1 + slope**2
            elif column == LINK:
                derivative *= math.sqrt(table[line, VARIANCE] * table[line, BRIGHT])
            elif column in (VARIANCE, BRIGHT) and table[line, LINK]:
                derivative += sums[line, LINK] * table[line, LINK] / (2 * table[line, column])
            elif column == OFFSET:
                pull = (table[line, OFFSET] - layout.offset_prior[0]) / layout.offset_prior[1]
                log_prior += layout.offset_prior[2] - pull**2 / 2
                derivative -= prior * pull / layout.offset_prior[1]
            log_prior += _log_logistic_density(z[index])
            gradient[index] = derivative * span * unit * _logistic(-z[index]) + prior * (
                1 - 2 * unit
            )
    if has_fractions:
        log_prior += math.lgamma(lines) + (math.log(lines / (2 * math.pi)) - lines * common**2) / 2
    if layout.has_outliers:
        unit = _logistic(z[-1])
        log_prior += _log_logistic_density(z[-1])
        by_log = sums[lines, FRACTION] - members * outliers / (1 - outliers)
        gradient[-1] = by_log * (1 - unit) + prior * (1 - 2 * unit)
    return sums[lines, 0] + (log_prior if prior else 0.0), gradient


@kernel
def log_density(z: Array, layout: Layout, sample: Sample, prior: float) -> tuple[float, Array]:
    """The three steps in one call, which matters when the points are few."""
    table, sums = np.zeros((2, layout.lines + 1, COLUMNS))
    _fill_table(z, layout, table)
    likelihood_sums(sample, table, 0, len(sample.values), sums)
    return chain_rule(z, layout, table, sums, prior)
