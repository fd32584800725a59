"""The hot loop: the log likelihood of a mixture of lines, and its gradient.

For slope m, with r = y - b - m x and noise variances a and c in x and y, a point's distance from
the line is t² = r² E / H², where H = γ + m²α and E = γ² + m²α². (α, γ) = (a, c) measures it in the
mixture paper's direction; (0, 1) is along y and (1, 0) along x. The variance of t is G / H², with
G = E (c + m²a + W u²) + V H², where W is the variance of the slope and u = x - pivot.
"""

import math
from typing import NamedTuple

import numpy as np

from dustsep.kernels.functions import exp
from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import (
    WIDTH,
    Lanes,
    Scratch,
    exponent,
    load,
    log,
    mantissa,
    repeat,
    scratch,
    sqrt,
    store,
    total,
    where,
    zeros,
)
from dustsep.settings import Array

# The columns of a table with a row for each line. A last row holds the outliers' FRACTION.
SLOPE, OFFSET, VARIANCE, SPREAD, PIVOT, FRACTION = range(6)
COLUMNS = 6
ALONG_NOISE, ALONG_X, ALONG_Y = range(3)

# A point's values, in the order in which `Sample.values` holds them.
_X, _Y, _VARIANCE_X, _VARIANCE_Y, _COUNTS, _OUTLIER = range(6)
_ROWS = 6
# For each line, a scratch holds the point's derivatives in the first five columns, then these.
_CHI2, _HEIGHT = 5, 6
_TERMS = 7
_LN2, _LN_ROOT_TWO_PI = math.log(2), math.log(2 * math.pi) / 2


class Sample(NamedTuple):
    values: Array  # (group of points, row, lane)
    direction: int
    has_spread: bool
    has_outliers: bool
    uses_paper_noise: bool


def packed(
    x: Array, y: Array, variance_x: Array, variance_y: Array, outlier_density: Array
) -> Array:
    """`Sample.values`, padded with copies of the last point that count for nothing."""
    rows = np.array([x, y, variance_x, variance_y, np.ones(len(x)), outlier_density])
    rows[_OUTLIER] *= math.exp(_LN_ROOT_TWO_PI)
    rows = np.pad(rows, ((0, 0), (0, -len(x) % WIDTH)), mode="edge")
    rows[_COUNTS, len(x) :] = 0
    # On a cache line's edge, or every load would straddle two.
    room = np.empty(rows.size + 8)
    values = room[-room.ctypes.data % 64 // 8 :][: rows.size].reshape(-1, _ROWS, WIDTH)
    values[:] = rows.reshape(_ROWS, -1, WIDTH).transpose(1, 0, 2)
    return values


@inline
def _value(sample: Sample, group: int, row: int) -> Lanes:
    return load(sample.values, (group * _ROWS + row) * WIDTH)


@inline
def _line_terms(sample: Sample, group: int, table: Array, line: int, terms: Scratch) -> Lanes:
    """Fill the line's part of `terms`, and return t² over its variance."""
    x, a, c = (
        _value(sample, group, _X),
        _value(sample, group, _VARIANCE_X),
        _value(sample, group, _VARIANCE_Y),
    )
    m, first = table[line, SLOPE], line * _TERMS
    alpha, gamma = a, c
    if sample.direction != ALONG_NOISE:
        alpha = repeat(1.0 if sample.direction == ALONG_X else 0.0)
        gamma = 1.0 - alpha
    r = _value(sample, group, _Y) - table[line, OFFSET] - m * x
    h, alpha_squared = gamma + m * m * alpha, alpha * alpha
    e, h_squared = gamma * gamma + m * m * alpha_squared, h * h
    along_y, along_t = c + m * m * a, repeat(table[line, VARIANCE])
    noise_slope = e * a  # the noise's part in ∂G/∂(m²)
    if sample.uses_paper_noise:
        inverse = 1.0 / e
        projected = (m * m * alpha_squared * a + c * c * c) * inverse
        along_y, along_t = repeat(0.0), along_t + projected
        noise_slope = h_squared * alpha_squared * (a - projected) * inverse
    u = x - table[line, PIVOT]
    if sample.has_spread:
        along_y += table[line, SPREAD] * u * u
    g = e * along_y + along_t * h_squared
    # One root and one division give 1/G, 1/H and the Gaussian's height.
    inverse = 1.0 / (g * h_squared)
    over_g = inverse * h_squared
    pull = e * r * over_g
    chi2 = pull * r
    excess = (chi2 - 1.0) * over_g  # twice ∂ln L/∂G
    g_slope = alpha_squared * along_y + noise_slope + 2.0 * along_t * h * alpha
    by_square = 2.0 * alpha * inverse * g * h + excess * g_slope - r * r * alpha_squared * over_g
    terms[first + SLOPE] = pull * x + m * by_square
    terms[first + OFFSET], terms[first + VARIANCE] = pull, 0.5 * excess * h_squared
    if sample.has_spread:
        terms[first + SPREAD] = 0.5 * excess * e * u * u
        terms[first + PIVOT] = -table[line, SPREAD] * excess * e * u
    terms[first + _CHI2] = chi2
    terms[first + _HEIGHT] = table[line, FRACTION] * h_squared * sqrt(inverse)
    return chi2


@inline
def _mix(sample: Sample, group: int, table: Array, terms: Scratch) -> tuple[Lanes, Lanes]:
    """Make each height the line's share of a sum, and return (sum, χ²): L ∝ sum × exp(-χ²/2)."""
    lines = len(table) - 1
    nearest = repeat(0.0 if sample.has_outliers else np.inf)
    for line in range(lines):
        chi2 = _line_terms(sample, group, table, line, terms)
        nearest = where(chi2 < nearest, chi2, nearest)
    if lines == 1 and not sample.has_outliers:
        return terms[_HEIGHT], nearest
    heights = repeat(0.0)
    if sample.has_outliers:
        heights = terms[lines * _TERMS + _HEIGHT] = table[lines, FRACTION] * _value(
            sample, group, _OUTLIER
        )
    for line in range(lines):
        terms[line * _TERMS + _HEIGHT] *= exp(0.5 * (nearest - terms[line * _TERMS + _CHI2]))
        heights += terms[line * _TERMS + _HEIGHT]
    return heights, nearest


@kernel
def log_likelihood(sample: Sample, table: Array, first: int, last: int, out: Array) -> None:
    """Over a range of groups, put ∂ln L/∂table in `out`, by ln FRACTION in that column.

    ln L itself goes in `out[-1, 0]`, where the outliers have no slope.
    """
    lines = len(table) - 1
    terms, sums = scratch(len(table) * _TERMS), zeros(len(table) * COLUMNS)
    product, powers, rest = repeat(1.0), repeat(0.0), repeat(0.0)
    for group in range(first, last):
        heights, nearest = _mix(sample, group, table, terms)
        counts = _value(sample, group, _COUNTS)
        # Multiplying, with the exponents kept apart, saves a logarithm for each point.
        product *= where(counts > 0.0, heights, 1.0)
        powers, product = powers + exponent(product), mantissa(product)
        scale = counts / heights
        rest += (
            counts * (0.5 * nearest + _LN_ROOT_TWO_PI) + 0.0 * scale
        )  # NaN, if the sum was 0 or NaN
        for line in range(lines):
            share = terms[line * _TERMS + _HEIGHT] * scale
            sums[line * COLUMNS + FRACTION] += share
            for column in range(SPREAD):
                sums[line * COLUMNS + column] += share * terms[line * _TERMS + column]
            if sample.has_spread:
                for column in range(SPREAD, FRACTION):
                    sums[line * COLUMNS + column] += share * terms[line * _TERMS + column]
        if sample.has_outliers:
            sums[lines * COLUMNS + FRACTION] += terms[lines * _TERMS + _HEIGHT] * scale
    for line in range(len(table)):
        for column in range(COLUMNS):
            out[line, column] = total(sums[line * COLUMNS + column])
    out[lines, 0] = total(log(product) + powers * _LN2 - rest)


@kernel
def mean_shares(
    sample: Sample, tables: Array, first: int, last: int, shares: Array, chi2: Array
) -> None:
    """Over some tables, average each point's responsibilities and its t² over its variance."""
    rows, count = tables.shape[1] - (not sample.has_outliers), shares.shape[1]
    terms = zeros(tables.shape[1] * _TERMS)
    for group in range(first, last):
        for draw in range(len(tables)):
            scale = (1.0 / len(tables)) / _mix(sample, group, tables[draw], terms)[0]
            for row in range(rows):
                place = row * count + group * WIDTH
                store(shares, place, load(shares, place) + terms[row * _TERMS + _HEIGHT] * scale)
                store(
                    chi2,
                    place,
                    load(chi2, place) + terms[row * _TERMS + _CHI2] * (1.0 / len(tables)),
                )
