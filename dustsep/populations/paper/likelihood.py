"""The paper's log likelihood of a mixture of lines, and its gradient.

For slope m, with r = y - b - m x and noise variances a and c in x and y, let h = c + m²a and
e = c² + m²a². A point's distance from the line is t² = r² e / h², and the variance of t is
e / h + V, written w / h. With proportional scatter, V is a quadratic in x: where u runs from 0 at a
faint x to 1 at a bright one, it is VARIANCE (1 - u)² + 2 LINK u (1 - u) + BRIGHT u².
With a trend, a line's odds are FRACTION × exp(TILT × level), where the level rises with x.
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
    prefetch,
    repeat,
    scratch,
    sqrt,
    store,
    total,
    where,
    zeros,
)
from dustsep.populations.posterior import COUNTS
from dustsep.settings import Array

# The columns of a table with a row for each line. A last row holds the outliers' FRACTION.
SLOPE, OFFSET, VARIANCE, BRIGHT, LINK, FRACTION, TILT = range(7)
COLUMNS = 7

# A point's values, in the order in which `Sample.values` holds them.
_X, _Y, _VARIANCE_X, _VARIANCE_Y, _OUTLIER, _LEVEL = range(COUNTS + 1, COUNTS + 7)
_ROWS = 7
# For each line and group, a scratch holds three derivatives of ln L in their columns, then these.
_CHI2, _HEIGHT, _ODDS = 3, 4, 5
_TERMS = 6
# Each step runs over this many groups before the next, so that their slow divisions overlap.
_RUN = 8
_AHEAD, _CACHE_LINE = 4 * _RUN, 8  # in groups, and in values
_LN2, _LN_ROOT_TWO_PI = math.log(2), math.log(2 * math.pi) / 2


class Sample(NamedTuple):
    """The points, as the kernels read them. The outliers' density is multiplied by √2π."""

    values: Array  # (group of points, row, lane)
    weight: float
    has_spread: bool
    faint_x: float
    per_x: float  # du/dx
    has_outliers: bool
    has_trend: bool
    uses_paper_noise: bool


@inline
def _value(sample: Sample, group: int, row: int) -> Lanes:
    return load(sample.values, (group * _ROWS + row) * WIDTH)


@inline
def _fetch(sample: Sample, group: int) -> None:
    """The rows that this model reads. The processor's own guess stumbles over those it skips."""
    for offset in range(0, _ROWS * WIDTH, _CACHE_LINE):
        if offset < _OUTLIER * WIDTH or sample.has_outliers or sample.has_trend:
            prefetch(sample.values, group * _ROWS * WIDTH + offset)


@inline
def _place(line: int, index: int) -> int:
    return (line * _RUN + index) * _TERMS


@inline
def _brightness(sample: Sample, group: int) -> Lanes:
    return (_value(sample, group, _X) - sample.faint_x) * sample.per_x


@inline
def _line_terms(
    sample: Sample, first: int, count: int, table: Array, line: int, terms: Scratch
) -> None:
    m, offset, fraction = table[line, SLOPE], table[line, OFFSET], table[line, FRACTION]
    faint, bright, link = table[line, VARIANCE], table[line, BRIGHT], table[line, LINK]
    for index in range(count):
        group, at = first + index, _place(line, index)
        x = _value(sample, group, _X)
        a = _value(sample, group, _VARIANCE_X)
        c = _value(sample, group, _VARIANCE_Y)
        r, a_squared = _value(sample, group, _Y) - offset - m * x, a * a
        h, e, variance = c + m * m * a, c * c + m * m * a_squared, repeat(faint)
        if sample.has_spread:
            u = _brightness(sample, group)
            variance += u * (2 * (link - faint) + u * (faint + bright - 2 * link))
        w, w_slope = e + variance * h, a_squared + variance * a  # the slope is in m²
        if sample.uses_paper_noise:
            noise = (m * m * a_squared * a + c * c * c) / e
            w = (noise + variance) * h
            w_slope = (noise + variance) * a + h * a_squared * (a - noise) / e
        inverse = 1.0 / (h * w)
        pull = e * r * inverse
        chi2, over_w = pull * r, h * inverse
        excess, aw = chi2 * over_w - over_w, a * w
        by_square = (aw + aw * chi2 - r * r * a_squared) * inverse + excess * w_slope
        terms[at + SLOPE], terms[at + OFFSET] = pull * x + m * by_square, pull
        terms[at + VARIANCE] = excess * h  # twice the derivative
        terms[at + _CHI2] = chi2
        terms[at + _HEIGHT] = fraction * h * sqrt(inverse)


@inline
def _tilt(sample: Sample, first: int, count: int, table: Array, terms: Scratch) -> None:
    """Give each line its fraction at these points' brightness, and keep that as a share of all lines'."""
    lines = len(table) - 1
    for index in range(count):
        level, whole = _value(sample, first + index, _LEVEL), repeat(table[0, FRACTION])
        terms[_place(0, index) + _ODDS] = repeat(1.0)  # the others' are relative to it
        for line in range(1, lines):
            odds = exp((table[line, TILT] - table[0, TILT]) * level)
            terms[_place(line, index) + _ODDS] = odds
            whole += table[line, FRACTION] * odds
        scale = 1.0 / whole
        for line in range(lines):
            at = _place(line, index)
            terms[at + _HEIGHT] *= (1.0 - table[lines, FRACTION]) * terms[at + _ODDS] * scale
            terms[at + _ODDS] *= table[line, FRACTION] * scale


@inline
def _add_trend_gradient(
    sample: Sample,
    first: int,
    count: int,
    table: Array,
    terms: Scratch,
    scales: Scratch,
    sums: Scratch,
) -> None:
    lines = len(table) - 1
    per_fraction = 1.0 / (1.0 - table[lines, FRACTION])
    for index in range(count):
        level, members = _value(sample, first + index, _LEVEL), repeat(0.0)
        for line in range(lines):
            members += terms[_place(line, index) + _HEIGHT] * scales[index]
        for line in range(lines):
            at, row = _place(line, index), line * COLUMNS
            expected = members * terms[at + _ODDS]
            sums[row + TILT] += level * (terms[at + _HEIGHT] * scales[index] - expected)
            sums[row + FRACTION] += members * (table[line, FRACTION] * per_fraction) - expected


@inline
def _mix(
    sample: Sample, group: int, index: int, table: Array, terms: Scratch
) -> tuple[Lanes, Lanes]:
    """Make each height the line's part of a sum, and return (sum, χ²): L ∝ sum × exp(-χ²/2)."""
    lines, one, two = len(table) - 1, _place(0, index), _place(1, index)
    if lines == 1 and not sample.has_outliers:
        return terms[one + _HEIGHT], terms[one + _CHI2]
    if lines == 2 and not sample.has_outliers:  # the nearer line's exponential is 1
        is_first = terms[one + _CHI2] < terms[two + _CHI2]
        farther = exp(where(is_first, 0.5, -0.5) * (terms[one + _CHI2] - terms[two + _CHI2]))
        terms[one + _HEIGHT] *= where(is_first, 1.0, farther)
        terms[two + _HEIGHT] *= where(is_first, farther, 1.0)
        return terms[one + _HEIGHT] + terms[two + _HEIGHT], where(
            is_first, terms[one + _CHI2], terms[two + _CHI2]
        )
    nearest, heights = repeat(np.inf), repeat(0.0)
    if sample.has_outliers:
        nearest = repeat(0.0)
        heights = table[lines, FRACTION] * _value(sample, group, _OUTLIER)
        terms[_place(lines, index) + _HEIGHT] = heights
    for line in range(lines):
        chi2 = terms[_place(line, index) + _CHI2]
        nearest = where(chi2 < nearest, chi2, nearest)
    for line in range(lines):
        at = _place(line, index)
        terms[at + _HEIGHT] *= exp(0.5 * (nearest - terms[at + _CHI2]))
        heights += terms[at + _HEIGHT]
    return heights, nearest


@inline
def _add_gradient(
    sample: Sample,
    first: int,
    count: int,
    line: int,
    terms: Scratch,
    scales: Scratch,
    sums: Scratch,
) -> None:
    members = slope = offset = variance = by_u = by_u_squared = repeat(0.0)
    for index in range(count):
        at = _place(line, index)
        share = terms[at + _HEIGHT] * scales[index]
        members, variance = members + share, variance + share * terms[at + VARIANCE]
        slope, offset = slope + share * terms[at + SLOPE], offset + share * terms[at + OFFSET]
        if sample.has_spread:
            u = _brightness(sample, first + index)
            moment = share * terms[at + VARIANCE] * u
            by_u, by_u_squared = by_u + moment, by_u_squared + moment * u
    row = line * COLUMNS
    sums[row + FRACTION] += members
    sums[row + SLOPE] += slope
    sums[row + OFFSET] += offset
    sums[row + VARIANCE] += 0.5 * (variance + by_u_squared) - by_u
    sums[row + BRIGHT] += 0.5 * by_u_squared
    sums[row + LINK] += by_u - by_u_squared


@kernel
def likelihood_sums(sample: Sample, table: Array, first: int, last: int, out: Array) -> None:
    """Over a range of groups, put ∂ln L/∂table in `out`, by ln FRACTION in that column.

    ln L itself goes in `out[-1, 0]`, where the outliers have no slope.
    """
    lines = len(table) - 1
    terms = zeros(_place(lines + 1, 0))
    scales = scratch(_RUN)
    sums = zeros(table.size)
    product, powers, rest = repeat(1.0), repeat(0.0), repeat(0.0)
    for start in range(first, last, _RUN):
        count = min(_RUN, last - start)
        for line in range(lines):
            _line_terms(sample, start, count, table, line, terms)
        if sample.has_trend:
            _tilt(sample, start, count, table, terms)
        for index in range(count):
            heights, nearest = _mix(sample, start + index, index, table, terms)
            counts = _value(sample, start + index, COUNTS)
            _fetch(sample, start + index + _AHEAD)
            # Multiplying, with the exponents kept apart, saves a logarithm for each point.
            product *= where(counts > 0.0, heights, 1.0)
            powers, product = powers + exponent(product), mantissa(product)
            scales[index] = counts / heights
            rest += counts * (0.5 * nearest + _LN_ROOT_TWO_PI)
        for line in range(lines + sample.has_outliers):
            _add_gradient(sample, start, count, line, terms, scales, sums)
        if sample.has_trend:
            _add_trend_gradient(sample, start, count, table, terms, scales, sums)
    for line in range(len(table)):
        for column in range(COLUMNS):
            out[line, column] = total(sums[line * COLUMNS + column])
    is_sound = np.isfinite(out[0, FRACTION])  # the mantissa hides a sum that was 0 or NaN
    out[lines, 0] = total(log(product) + powers * _LN2 - rest) if is_sound else -np.inf
    out *= sample.weight


@kernel
def add_shares(
    sample: Sample, tables: Array, first: int, last: int, shares: Array, chi2: Array
) -> None:
    """Over some tables, average each point's responsibilities and its t² over its variance."""
    lines, each = tables.shape[1] - 1, 1.0 / len(tables)
    terms = zeros(_place(lines + 1, 0))
    for start in range(first, last, _RUN):
        count = min(_RUN, last - start)
        for table in tables:
            for line in range(lines):
                _line_terms(sample, start, count, table, line, terms)
            if sample.has_trend:
                _tilt(sample, start, count, table, terms)
            for index in range(count):
                scale = each / _mix(sample, start + index, index, table, terms)[0]
                for line in range(len(shares)):
                    place = line * shares.shape[1] + (start + index) * WIDTH
                    at = _place(line, index)
                    store(shares, place, load(shares, place) + terms[at + _HEIGHT] * scale)
                    store(chi2, place, load(chi2, place) + terms[at + _CHI2] * each)
