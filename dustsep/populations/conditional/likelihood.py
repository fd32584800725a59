"""The hot loop: the log likelihood of lines in band space, and its gradient.

Given its reference band, a pixel's true brightness has a mean e and a variance v. In a population,
its other bands are then Gaussian, with the mean b + m e and the covariance

    T + g D + v m mᵀ + s u uᵀ + diag(noise).

T is the scatter of the faintest pixels and T + D that of the brightest, as g rises from 0 to 1.
s u uᵀ is the noise of a subtracted CMB map. A population's odds are exp(logit + tilt × level).

A table has a row for each line: b, m, the lower triangles of T, D and m mᵀ, the logit and the tilt.
Its last row has the outliers' logit. The odds' normalisation is left to the caller.
"""

import math
from typing import Any, NamedTuple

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
from dustsep.kernels.unroll import unrolled
from dustsep.populations.posterior import COUNTS, RUN
from dustsep.settings import Array

MAX_BANDS = 10  # beside the reference
LOGIT, TILT = -2, -1

# A point's values. Each band's residual and noise follow.
_MEAN, _GROWTH, _VARIANCE, _SHARED, _LEVEL, _OUTLIER, _FIRST_BAND = range(COUNTS + 1, COUNTS + 8)
_ROWS = _FIRST_BAND + 2 * MAX_BANDS
# For each line and group, a scratch holds these, and then the derivatives by the mean and by T.
_CHI2, _HEIGHT, _POWER, _PULLS = range(4)
_TERMS = _PULLS + MAX_BANDS * (MAX_BANDS + 3) // 2
_LN2 = math.log(2)


class Sample(NamedTuple):
    """The points, as the kernels read them."""

    values: Array  # (group of points, row, lane)
    bands: tuple[int, ...]  # its length is part of the Numba type, so the small loops unroll
    shared: Array  # the lower triangle of u uᵀ
    has_outliers: bool
    has_gradient: bool  # whether it is wanted, as it doubles the cost


@unrolled
def _gaussian_terms(size: int, point: Any, row: Any, shared: Any, terms: Any, at: Any) -> None:
    """Store χ², 1/det C, the pulls C⁻¹r, and twice the derivative of ln L by C, from C = L D Lᵀ."""
    pairs = [(i, j) for i in range(size) for j in range(i + 1)]
    scaled, lower, inverse = dict[Any, Any](), dict[Any, Any](), list[Any]()
    for index, (i, j) in enumerate(pairs):
        faint, growth, along = (row[2 * size + part * len(pairs) + index] for part in range(3))
        value = point[_GROWTH] * growth + faint + point[_VARIANCE] * along
        if size > 1:  # one band has the shared noise in its own
            value = value + point[_SHARED] * shared[index]
        for k in range(j):
            value = value - scaled[i, k] * lower[j, k]
        if j < i:
            scaled[i, j], lower[i, j] = value, value * inverse[j]
        else:
            inverse.append(1.0 / (value + point[_FIRST_BAND + 2 * i + 1]))
    white: list[Any] = []
    undone = {}  # minus the inverse of L, below its diagonal
    for i in range(size):
        white.append(point[_FIRST_BAND + 2 * i] - row[i] - point[_MEAN] * row[size + i])
        for j in range(i):
            white[i] = white[i] - lower[i, j] * white[j]
            undone[i, j] = lower[i, j]
            for k in range(j + 1, i):
                undone[i, j] = undone[i, j] - lower[i, k] * undone[k, j]
    pulls = [white[i] * inverse[i] for i in range(size)]
    chi2, height = white[0] * pulls[0], inverse[0]
    for i in range(1, size):
        chi2, height = chi2 + white[i] * pulls[i], height * inverse[i]
    terms[at + _CHI2], terms[at + _HEIGHT] = chi2, height
    for j in range(size):
        for i in range(j + 1, size):
            pulls[j] = pulls[j] - undone[i, j] * pulls[i]
        terms[at + (_PULLS + j)] = pulls[j]
    weighted = {(i, j): value * inverse[i] for (i, j), value in undone.items()}
    for index, (i, j) in enumerate(pairs):
        value = pulls[i] * pulls[j] + weighted[i, j] if j < i else pulls[i] * pulls[i] - inverse[i]
        for k in range(i + 1, size):
            value = value - weighted[k, i] * undone[k, j]
        terms[at + (_PULLS + size + index)] = value


@inline
def _run(sample: Sample) -> int:
    """Each step runs over this many groups before the next, so that their slow divisions overlap."""
    return RUN if len(sample.bands) == 1 else RUN // 2 if len(sample.bands) < 5 else RUN // 4


@inline
def _place(sample: Sample, line: int, index: int) -> int:
    size = len(sample.bands)
    return (line * _run(sample) + index) * (_PULLS + size + size * (size + 1) // 2)


@inline
def _value(sample: Sample, group: int, row: int) -> Lanes:
    return load(sample.values, (group * (_FIRST_BAND + 2 * len(sample.bands)) + row) * WIDTH)


@inline
def _absolute(value: Lanes) -> Lanes:
    return where(value < 0.0, 0.0 - value, value)


@inline
def _line_terms(
    sample: Sample, first: int, table: Array, terms: Scratch, has_gradient: bool
) -> None:
    """Give each line a height and a power, so that its part of L is height × exp(power)."""
    point, own, lines = scratch(_ROWS), scratch(_TERMS), len(table) - 1
    for line in range(lines):
        row = table[line]
        logit, tilt = row[LOGIT], row[TILT]
        for index in range(_run(sample)):
            at = _place(sample, line, index)
            for place in range(_FIRST_BAND + 2 * len(sample.bands)):
                point[place] = _value(sample, first + index, place)
            if has_gradient:
                _gaussian_terms(sample.bands, point, row, sample.shared, terms, at)
                chi2, height = terms[at + _CHI2], terms[at + _HEIGHT]
            else:  # the compiler drops the work for whatever is not read from `own`
                _gaussian_terms(sample.bands, point, row, sample.shared, own, 0)
                chi2, height = own[_CHI2], own[_HEIGHT]
            if len(sample.bands) > 1:  # rounding can give an all but singular line negative pivots
                chi2, height = _absolute(chi2), _absolute(height)
            terms[at + _CHI2], terms[at + _HEIGHT] = chi2, sqrt(height)
            terms[at + _POWER] = logit + tilt * point[_LEVEL] - 0.5 * chi2
    for index in range(_run(sample) if sample.has_outliers else 0):
        at = _place(sample, lines, index)
        terms[at + _HEIGHT] = repeat(1.0)
        terms[at + _POWER] = table[lines, LOGIT] + _value(sample, first + index, _OUTLIER)


@inline
def _mix(sample: Sample, index: int, kinds: int, terms: Scratch) -> tuple[Lanes, Lanes]:
    """Make each height a part of a sum, and return (sum, power), with L = sum × exp(power)."""
    one, two = _place(sample, 0, index), _place(sample, 1, index)
    if kinds == 1:
        return terms[one + _HEIGHT], terms[one + _POWER]
    if kinds == 2:  # the nearer line's exponential is 1
        gap = terms[one + _POWER] - terms[two + _POWER]
        farther = exp(0.0 - _absolute(gap))
        first = terms[one + _HEIGHT] * where(gap > 0.0, 1.0, farther)
        second = terms[two + _HEIGHT] * where(gap > 0.0, farther, 1.0)
        terms[one + _HEIGHT], terms[two + _HEIGHT] = first, second
        return first + second, where(gap > 0.0, terms[one + _POWER], terms[two + _POWER])
    highest, heights = terms[one + _POWER], repeat(0.0)
    for line in range(1, kinds):
        power = terms[_place(sample, line, index) + _POWER]
        highest = where(power > highest, power, highest)
    for line in range(kinds):
        at = _place(sample, line, index)
        terms[at + _HEIGHT] *= exp(terms[at + _POWER] - highest)
        heights += terms[at + _HEIGHT]
    return heights, highest


@inline
def _add_gradient(
    sample: Sample, first: int, line: int, terms: Scratch, scales: Scratch, sums: Scratch
) -> None:
    size, run = len(sample.bands), _run(sample)
    pairs = size * (size + 1) // 2
    row, end = line * (2 * size + 3 * pairs + 2), (line + 1) * (2 * size + 3 * pairs + 2)
    weights = scratch(4 * RUN)
    members = by_level = repeat(0.0)
    for index in range(run):
        share = terms[_place(sample, line, index) + _HEIGHT] * scales[index]
        weights[4 * index] = share
        for feature in range(3):
            weights[4 * index + 1 + feature] = share * _value(
                sample, first + index, _MEAN + feature
            )
        members, by_level = (
            members + share,
            by_level + share * _value(sample, first + index, _LEVEL),
        )
    sums[end + LOGIT] += members
    sums[end + TILT] += by_level
    for band in range(size):
        offset, slope = sums[row + band], sums[row + size + band]
        for index in range(run):
            pull = terms[_place(sample, line, index) + _PULLS + band]
            offset, slope = (
                offset + weights[4 * index] * pull,
                slope + weights[4 * index + 1] * pull,
            )
        sums[row + band], sums[row + size + band] = offset, slope
    for pair in range(pairs):
        at = row + 2 * size + pair
        faint, growth, along = sums[at], sums[at + pairs], sums[at + 2 * pairs]
        for index in range(run):
            excess = terms[_place(sample, line, index) + _PULLS + size + pair]
            faint += weights[4 * index] * excess
            growth += weights[4 * index + 2] * excess
            along += weights[4 * index + 3] * excess
        sums[at], sums[at + pairs], sums[at + 2 * pairs] = faint, growth, along


@kernel
def likelihood_sums(sample: Sample, table: Array, first: int, last: int, out: Array) -> None:
    """Over a range of groups, put ∂ln L/∂table in `out`, doubled for the matrices.

    ln L itself, less its constant, goes in `out[-1, 0]`, where the outliers have no offset.
    """
    lines, columns = len(table) - 1, table.shape[1]
    terms = zeros(_place(sample, lines + 1, 0))
    scales = scratch(RUN)
    sums = zeros(table.size)
    product, powers, rest = repeat(1.0), repeat(0.0), repeat(0.0)
    for start in range(first, last, _run(sample)):
        if sample.has_gradient:  # a constant flag gives each case a loop of its own
            _line_terms(sample, start, table, terms, True)
        else:
            _line_terms(sample, start, table, terms, False)
        for index in range(_run(sample)):
            heights, power = _mix(sample, index, lines + sample.has_outliers, terms)
            counts = _value(sample, start + index, COUNTS)
            # Multiplying, with the exponents kept apart, saves a logarithm for each point.
            product *= where(counts > 0.0, heights, 1.0)
            powers, product = powers + exponent(product), mantissa(product)
            scales[index] = counts / heights if sample.has_gradient else heights
            is_sound = (heights > 0.0) & (heights < math.inf)  # the mantissa would hide it
            rest += where(is_sound, counts * power, -math.inf)
        for line in range((lines + sample.has_outliers) * sample.has_gradient):
            _add_gradient(sample, start, line, terms, scales, sums)
    for line in range(lines + 1):
        for column in range(columns):
            out[line, column] = total(sums[line * columns + column])
    out[lines, 0] = total(log(product) + powers * _LN2 + rest)


@kernel
def add_shares(
    sample: Sample, tables: Array, first: int, last: int, shares: Array, chi2: Array
) -> None:
    """Over some tables, average each point's responsibilities and its χ² about each line."""
    each = 1.0 / len(tables)
    terms = zeros(_place(sample, tables.shape[1], 0))
    for start in range(first, last, _run(sample)):
        for table in tables:
            _line_terms(sample, start, table, terms, False)
            for index in range(_run(sample)):
                scale = each / _mix(sample, index, len(shares), terms)[0]
                for line in range(len(shares)):
                    place = line * shares.shape[1] + (start + index) * WIDTH
                    at = _place(sample, line, index)
                    store(shares, place, load(shares, place) + terms[at + _HEIGHT] * scale)
                    store(chi2, place, load(chi2, place) + terms[at + _CHI2] * each)
