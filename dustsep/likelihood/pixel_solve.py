"""The weighted least-squares solve for one group of pixels, which every pixel kernel inlines."""

from typing import NamedTuple

from dustsep.kernels.jit import inline
from dustsep.kernels.lanes import (
    WIDTH,
    Lanes,
    Scratch,
    element,
    load,
    prefetch,
    repeat,
    scratch,
    where,
)
from dustsep.kernels.unroll import unrolled
from dustsep.likelihood.design import MAX_FREE, MAX_TEMPLATES, Design, Pixels

ROW = MAX_FREE  # small matrices are flat, with element (i, j) at ROW * i + j
SQUARE = ROW * ROW
_CACHE_LINE = 16  # float32 values


class Solution(NamedTuple):
    """Working room for `solve`, and its results."""

    weight: Scratch  # per band
    cleaned: Scratch  # per band: data less monopole, templates and, once solved, lines
    template: Scratch
    normal: Scratch  # the lower triangle of N = AᵀWA
    projected: Scratch  # AᵀW (d - F t - m)
    amplitude: Scratch
    factor: Scratch  # N = L D Lᵀ: L below the diagonal, 1/D on it


@inline
def _add_dense(pixels: Pixels, design: Design, start: int, into: Solution) -> None:
    """Clean the data, and fill the dense components' part of the normal equations."""
    _, bands, _, block = pixels.blocks.shape
    dense = len(design.dense)
    pairs = dense * (dense + 1) // 2
    normal, projected = scratch(SQUARE), scratch(ROW)
    for i in range(pairs):
        normal[i] = repeat(0.0)
    for i in range(dense):
        projected[i] = repeat(0.0)
    lane = start & (block - 1)
    first = (start - lane) * 2 * bands + lane
    # The next block is fetched in address order while this one is read across its bands.
    ahead = (start + block) * 2 * bands
    for band in range(bands):
        for line in range(2 * WIDTH // _CACHE_LINE):
            prefetch(pixels.blocks, ahead + 2 * WIDTH * band + _CACHE_LINE * line)
        cleaned = load(pixels.blocks, first + 2 * block * band) - design.monopole[band]
        weight = load(pixels.blocks, first + 2 * block * band + block)
        for i in range(len(design.templates)):
            cleaned -= into.template[i] * design.template_response[band, i]
        into.cleaned[band], into.weight[band] = cleaned, weight
        weighted = weight * cleaned
        for i in range(dense):
            projected[i] += weighted * design.response[band, i]
        for i in range(pairs):
            normal[i] += weight * design.products[band, i]
    _unpack(design.dense, normal, projected, into.normal, into.projected)


@unrolled
def _unpack(size: int, triangle: Scratch, vector: Scratch, matrix: Scratch, copy: Scratch) -> None:
    for i in range(size):
        copy[i] = vector[i]
        for j in range(i + 1):
            matrix[ROW * i + j] = triangle[i * (i + 1) // 2 + j]


@inline
def _add_lines(design: Design, into: Solution) -> None:
    """Fill the lines' rows of the normal equations, visiting only the bands that see them."""
    dense, free = len(design.dense), len(design.free)
    row = scratch(ROW)
    for i in range(dense, free):
        projected = repeat(0.0)
        for j in range(free):
            row[j] = repeat(0.0)
        for entry in range(design.line_counts[i - dense]):
            band = design.line_bands[i - dense, entry]
            weighted = into.weight[band] * design.response[band, i]
            projected += weighted * into.cleaned[band]
            for j in range(free):
                row[j] += weighted * design.response[band, j]
        into.projected[i] = projected
        for j in range(free):
            into.normal[ROW * i + j] = row[j]


@unrolled
def _factorise(size: int, normal: Scratch, factor: Scratch) -> None:
    work = {(i, j): normal[ROW * i + j] for i in range(size) for j in range(i + 1)}
    for j in range(size):
        factor[ROW * j + j] = inverse = 1.0 / work[j, j]
        for i in range(j + 1, size):
            factor[ROW * i + j] = multiplier = work[i, j] * inverse
            for k in range(j + 1, i + 1):
                work[i, k] -= multiplier * work[k, j]


@unrolled
def substitute(size: int, factor: Scratch, right: Scratch, result: Scratch) -> None:
    """result = N⁻¹ right."""
    work = [right[i] for i in range(size)]
    for j in range(size):
        for i in range(j + 1, size):
            work[i] -= factor[ROW * i + j] * work[j]
        work[j] *= factor[ROW * j + j]
    for i in reversed(range(size)):
        result[i] = work[i]
        for j in range(i):
            work[j] -= factor[ROW * i + j] * work[i]


@unrolled
def variances(size: int, factor: Scratch, result: Scratch) -> None:
    """result = the diagonal of N⁻¹."""
    for j in range(size):
        column: dict[int, Lanes] = {}  # of -L⁻¹, below the diagonal
        diagonal = factor[ROW * j + j]
        for i in range(j + 1, size):
            value = factor[ROW * i + j]
            for k, above in column.items():
                value -= factor[ROW * i + k] * above
            column[i] = value
            diagonal += value * value * factor[ROW * i + i]
        result[j] = diagonal


@inline
def new_solution(weight: Scratch, cleaned: Scratch) -> Solution:
    """Working room, around two scratches that hold a value for each band."""
    templates = scratch(MAX_TEMPLATES)
    normal = scratch(SQUARE)
    factor = scratch(SQUARE)
    return Solution(weight, cleaned, templates, normal, scratch(ROW), scratch(ROW), factor)


@inline
def solve(pixels: Pixels, design: Design, start: int, into: Solution) -> None:
    """Find the best amplitudes of pixels `start` to `start + WIDTH`."""
    dense = len(design.dense)
    for i in range(len(design.templates)):
        first = element(design.templates, i) * pixels.maps.shape[1] + start
        into.template[i] = load(pixels.maps, first)
    _add_dense(pixels, design, start, into)
    _add_lines(design, into)
    _factorise(design.free, into.normal, into.factor)
    substitute(design.free, into.factor, into.projected, into.amplitude)
    for i in range(dense, len(design.free)):
        for entry in range(design.line_counts[i - dense]):
            band = design.line_bands[i - dense, entry]
            into.cleaned[band] -= into.amplitude[i] * design.response[band, i]


@inline
def residual(design: Design, solution: Solution, band: int) -> Lanes:
    """Data less model in one band."""
    value = solution.cleaned[band]
    for i in range(len(design.dense)):
        value -= solution.amplitude[i] * design.response[band, i]
    return value


@inline
def signal(design: Design, solution: Solution, band: int) -> Lanes:
    """The model in one band, with its gain and without its monopole."""
    value = repeat(0.0)
    for i in range(len(design.free)):
        value += solution.amplitude[i] * design.response[band, i]
    for i in range(len(design.templates)):
        value += solution.template[i] * design.template_response[band, i]
    return value


@inline
def is_determined(design: Design, solution: Solution, variance: Scratch, limit: float) -> Lanes:
    """Whether fitting the other components inflates no variance by more than `limit`."""
    inflation = repeat(0.0)
    for i in range(len(design.free)):
        ratio = variance[i] * solution.normal[ROW * i + i]
        inflation += where(ratio > 0.5, ratio, limit)  # below 1 only by rounding, or NaN
    return inflation < limit


@inline
def sensitivities(design: Design, solution: Solution, into: Scratch, coupling: Scratch) -> None:
    """For each monopole and then each fitted gain, put -∂a/∂θ in a row of `into`.

    `coupling` gets the factor c in ∂²(χ²/2)/∂a∂θ = c A_b, where b is the parameter's band.
    """
    bands, free = len(design.gain), len(design.free)
    right, result = scratch(ROW), scratch(ROW)
    for band in range(bands):
        coupling[band] = solution.weight[band]
        for i in range(free):
            right[i] = solution.weight[band] * design.response[band, i]
        substitute(design.free, solution.factor, right, result)
        for i in range(free):
            into[free * band + i] = result[i]
    for index in range(len(design.gain_bands)):
        band = design.gain_bands[index]
        lever = (signal(design, solution, band) - residual(design, solution, band)) / design.gain[
            band
        ]
        coupling[bands + index] = lever * solution.weight[band]
        for i in range(free):
            into[free * (bands + index) + i] = lever * into[free * band + i]
