"""The log likelihood of lines in band space, and its gradient.

Given its reference band, a pixel's true brightness has mean e and variance v. Its other bands are
then Gaussian, with mean b + m e and covariance

    T + diag(noise) + v m mᵀ + s u uᵀ + (e - pivot)² Q.

T is the population's scatter plus the least noise of any pixel, s u uᵀ is the noise of a subtracted
CMB map, and Q is the spread of the slopes in the one-population rival. A population's odds
are fraction × exp(tilt × level), where the level rises with brightness.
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

MAX_BANDS = 10  # beside the reference
MEAN, VARIANCE, SHARED, LEVEL, COUNTS, FIRST_BAND = range(6)  # then each band's value and noise
_TRIANGLE = MAX_BANDS * (MAX_BANDS + 1) // 2
_WIDENING = 1 + 1e-11  # an empty line roams to scatters that are singular within rounding
_LN2 = math.log(2)


class BandSample(NamedTuple):
    values: Array  # (group of points, row, lane)
    shared: tuple[float, ...]  # u. Its length is part of the Numba type, so the small loops unroll.
    has_spread: bool


class BandLines(NamedTuple):
    """Over population and then band. Matrices are lower triangles, row by row."""

    slope: Array
    offset: Array
    scatter: Array  # T
    spread: Array  # Q
    pivot: Array
    fraction: Array
    tilt: Array


@inline
def _at(i: int, j: int) -> int:
    return i * (i + 1) // 2 + j if j <= i else j * (j + 1) // 2 + i


@inline
def _value(sample: BandSample, group: int, row: int) -> Lanes:
    return load(sample.values, (group * sample.values.shape[1] + row) * WIDTH)


@inline
def _invert(matrix: Scratch, shared: tuple[float, ...]) -> Lanes:
    """Replace a matrix by minus its inverse, by sweeps, and return 1 / its determinant."""
    size, column, product = len(shared), scratch(MAX_BANDS), repeat(1.0)
    for k in range(size):
        for i in range(size):
            column[i] = matrix[_at(i, k)]
        inverse = 1.0 / column[k]
        product *= inverse
        for i in range(size):
            scaled = column[i] * inverse
            for j in range(i + 1):
                matrix[_at(i, j)] -= scaled * column[j]
        for i in range(size):
            matrix[_at(i, k)] = column[i] * inverse
        matrix[_at(k, k)] = 0.0 - inverse
    return product


@inline
def _line_terms(
    sample: BandSample, group: int, lines: BandLines, line: int, terms: Scratch
) -> None:
    """From the line's place on: twice ∂ln L/∂covariance, then ∂ln L/∂mean, χ² and the height."""
    size = len(sample.shared)
    pairs = size * (size + 1) // 2
    first, slope = line * (pairs + size + 2), lines.slope[line]
    matrix = scratch(_TRIANGLE)
    residual = scratch(MAX_BANDS)
    pull = scratch(MAX_BANDS)
    mean = _value(sample, group, MEAN)
    variance = _value(sample, group, VARIANCE)
    shared = _value(sample, group, SHARED)
    for i in range(size):
        residual[i] = (
            _value(sample, group, FIRST_BAND + 2 * i) - lines.offset[line, i] - slope[i] * mean
        )
        along, across = variance * slope[i], shared * sample.shared[i]
        for j in range(i + 1):
            matrix[_at(i, j)] = (
                lines.scatter[line, _at(i, j)] + along * slope[j] + across * sample.shared[j]
            )
        noise = _value(sample, group, FIRST_BAND + 2 * i + 1)
        matrix[_at(i, i)] = matrix[_at(i, i)] * _WIDENING + noise
    if sample.has_spread:
        lever = mean - lines.pivot[line]
        for index in range(pairs):
            matrix[index] += lever * lever * lines.spread[line, index]
    height, chi2 = sqrt(_invert(matrix, sample.shared)), repeat(0.0)
    for i in range(size):
        pull[i] = repeat(0.0)
        for j in range(size):
            pull[i] -= matrix[_at(i, j)] * residual[j]
        chi2 += pull[i] * residual[i]
    for i in range(size):
        terms[first + pairs + i] = pull[i]
        for j in range(i + 1):
            terms[first + _at(i, j)] = matrix[_at(i, j)] + pull[i] * pull[j]
    terms[first + pairs + size], terms[first + pairs + size + 1] = chi2, height


@inline
def _add_gradient(
    sample: BandSample,
    group: int,
    lines: BandLines,
    line: int,
    share: Lanes,
    terms: Scratch,
    sums: Scratch,
) -> None:
    size = len(sample.shared)
    pairs = size * (size + 1) // 2
    first, out = line * (pairs + size + 2), line * (2 * (size + pairs) + 3)
    mean = _value(sample, group, MEAN)
    variance = _value(sample, group, VARIANCE)
    for i in range(size):
        along = repeat(0.0)
        for j in range(size):
            along += terms[first + _at(i, j)] * lines.slope[line, j]
        sums[out + i] += share * (terms[first + pairs + i] * mean + variance * along)
        sums[out + size + i] += share * terms[first + pairs + i]
    for index in range(pairs):
        sums[out + 2 * size + index] += share * terms[first + index]
    if sample.has_spread:
        lever = mean - lines.pivot[line]
        for i in range(size):
            for j in range(i + 1):
                moment = share * lever * terms[first + _at(i, j)]
                sums[out + 2 * size + pairs + _at(i, j)] += moment * lever
                sums[out + 2 * (size + pairs)] -= moment * (
                    (1 + (j < i)) * lines.spread[line, _at(i, j)]
                )


@kernel
def band_likelihood(sample: BandSample, lines: BandLines, shares: Array) -> tuple[float, Array]:
    """ln L less its 2π; and for each line, the derivatives by the fields of `BandLines` in a row.

    Those by the matrices are doubled, and the fraction is taken in its log. Each point's
    responsibilities are added to `shares`, unless that is empty.
    """
    size, count = len(sample.shared), len(lines.fraction)
    pairs = size * (size + 1) // 2
    step, width = pairs + size + 2, 2 * (size + pairs) + 3
    terms = scratch(count * step)
    sums = zeros(count * width)
    odds = scratch(count)
    product, powers, rest = repeat(1.0), repeat(0.0), repeat(0.0)
    for group in range(len(sample.values)):
        nearest = repeat(np.inf)
        heights = repeat(0.0)
        counts = _value(sample, group, COUNTS)
        level, all_odds = _value(sample, group, LEVEL), repeat(0.0)
        for line in range(count):
            _line_terms(sample, group, lines, line, terms)
            odds[line] = lines.fraction[line] * exp(lines.tilt[line] * level)
            all_odds += odds[line]
            chi2 = terms[(line + 1) * step - 2]
            nearest = where(chi2 < nearest, chi2, nearest)
        for line in range(count):
            odds[line] /= all_odds
            terms[(line + 1) * step - 1] *= odds[line] * exp(
                0.5 * (nearest - terms[(line + 1) * step - 2])
            )
            heights += terms[(line + 1) * step - 1]
        product *= where(counts > 0.0, heights, 1.0)
        powers, product = powers + exponent(product), mantissa(product)
        rest += 0.5 * counts * nearest
        scale = counts / heights
        for line in range(count):
            share = terms[(line + 1) * step - 1] * scale
            _add_gradient(sample, group, lines, line, share, terms, sums)
            excess = share - counts * odds[line]
            sums[(line + 1) * width - 2] += excess
            sums[(line + 1) * width - 1] += excess * level
            if shares.size:
                place = line * shares.shape[1] + group * WIDTH
                store(shares, place, load(shares, place) + share)
    out = np.empty((count, width))
    for line in range(count):
        for index in range(width):
            out[line, index] = total(sums[line * width + index])
    return (total(log(product) + powers * _LN2 - rest) if np.isfinite(out[0, -1]) else -np.inf), out
