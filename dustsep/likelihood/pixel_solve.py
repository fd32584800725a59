"""Solve for the amplitudes in `WIDTH` pixels at once, by weighted least squares.

Every pixel kernel inlines these functions. In each pixel the model is d = A a + F t + m, where d
holds the bands' data, a the free amplitudes, t the templates' values and m the monopoles. The
responses A and F include the gains. With the inverse variances W, the best amplitudes are a = N⁻¹
AᵀW (d - F t - m), where N = AᵀWA is the normal matrix.

"Dense" components are seen by most bands, and "lines", such as CO, by only a few.

Each loop over the bands does only as much as fits in the 16 registers of an AVX2 processor.
"""

from typing import NamedTuple

from dustsep.kernels.jit import inline
from dustsep.kernels.lanes import (
    REGISTERS,
    Lanes,
    Scratch,
    element,
    load,
    prefetch_near,
    repeat,
    scratch,
    where,
)
from dustsep.kernels.unroll import unrolled
from dustsep.likelihood.design import MAX_FREE, MAX_TEMPLATES, Design, Pixels
from dustsep.sky.prepared import BLOCK

ROW = MAX_FREE  # small matrices are flat, with element (i, j) at ROW * i + j
SQUARE = ROW * ROW
_AHEAD = 32  # pixels between those that are read and those that are fetched
_MOST_SUMS = REGISTERS - 2  # in one loop, which also holds a weight and a coefficient


class Solution(NamedTuple):
    """This holds the working room of `solve` and its results, with one pixel in each lane."""

    weight: Scratch  # per band
    cleaned: Scratch  # per band: data less monopole, templates and, once solved, lines
    template: Scratch
    normal: Scratch  # the lower triangle of N = AᵀWA
    projected: Scratch  # AᵀW (d - F t - m)
    amplitude: Scratch
    factor: Scratch  # N = L D Lᵀ: L below the diagonal, 1/D on it


@inline
def _place(pixels: Pixels, start: int, band: int) -> int:
    """Return where a band's data lie in the planes. Its weights lie `BLOCK` further on."""
    lane = start & (BLOCK - 1)
    return (start - lane) * 2 * pixels.planes.shape[2] + lane + 2 * BLOCK * band


@inline
def less_monopole(pixels: Pixels, design: Design, start: int, band: int) -> Lanes:
    """Return d - m in one band."""
    return load(pixels.planes, _place(pixels, start, band)) - design.monopole[band]


@inline
def _fill_dense_normal(pixels: Pixels, design: Design, start: int, into: Solution) -> None:
    """Read the weights, and fill the dense components' part of N."""
    bands, pairs = len(design.monopole), len(design.dense) * (len(design.dense) + 1) // 2
    rounds = (pairs + _MOST_SUMS - 1) // _MOST_SUMS
    size = (pairs + rounds - 1) // max(rounds, 1)
    sums, triangle = scratch(_MOST_SUMS), scratch(SQUARE)
    for turn in range(max(rounds, 1)):
        first = min(turn * size, pairs - size)
        for i in range(size):
            sums[i] = repeat(0.0)
        for band in range(bands):
            prefetch_near(pixels.planes, _place(pixels, start + _AHEAD, band) + BLOCK)
            into.weight[band] = weight = load(pixels.planes, _place(pixels, start, band) + BLOCK)
            for i in range(size):
                sums[i] += weight * design.products[band, first + i]
        for i in range(size):
            triangle[first + i] = sums[i]
    _unpack(design.dense, triangle, into.normal)


@unrolled
def _unpack(size: int, triangle: Scratch, matrix: Scratch) -> None:
    for i in range(size):
        for j in range(i + 1):
            matrix[ROW * i + j] = triangle[i * (i + 1) // 2 + j]


@inline
def _fill_line_normal(design: Design, into: Solution) -> None:
    """Fill the lines' rows of N, visiting only the bands that see them."""
    dense, row = len(design.dense), scratch(ROW)
    for i in range(dense, len(design.free)):
        first, diagonal = i * (i + 1) // 2, repeat(0.0)
        for j in range(dense):
            row[j] = repeat(0.0)
        for entry in range(design.line_counts[i - dense]):
            band = design.line_bands[i - dense, entry]
            diagonal += into.weight[band] * design.products[band, first + i]
            for j in range(dense):
                row[j] += into.weight[band] * design.products[band, first + j]
        into.normal[ROW * i + i] = diagonal
        for j in range(dense):
            into.normal[ROW * i + j] = row[j]
        for j in range(dense, i):
            shared = repeat(0.0)
            for entry in range(design.shared_counts[i - dense]):
                band = design.line_bands[i - dense, entry]
                shared += into.weight[band] * design.products[band, first + j]
            into.normal[ROW * i + j] = shared


@inline
def _clean(pixels: Pixels, design: Design, start: int, into: Solution) -> None:
    """Read the data, and subtract the monopoles and templates."""
    for i in range(len(design.templates)):
        first = element(design.templates, i) * pixels.maps.shape[1] + start
        into.template[i] = load(pixels.maps, first)
        prefetch_near(pixels.maps, first + _AHEAD)
    for band in range(len(design.monopole)):
        prefetch_near(pixels.planes, _place(pixels, start + _AHEAD, band))
        cleaned = less_monopole(pixels, design, start, band)
        for i in range(len(design.templates)):
            cleaned -= into.template[i] * design.template_response[band, i]
        into.cleaned[band] = cleaned


@inline
def _project(design: Design, into: Solution) -> None:
    """Fill the right side of the normal equations."""
    dense, sums = len(design.dense), scratch(ROW)
    for i in range(dense):
        sums[i] = repeat(0.0)
    for band in range(len(design.monopole)):
        weighted = into.weight[band] * into.cleaned[band]
        for i in range(dense):
            sums[i] += weighted * design.response[band, i]
    for i in range(dense):
        into.projected[i] = sums[i]
    for i in range(dense, len(design.free)):
        value = repeat(0.0)
        for entry in range(design.line_counts[i - dense]):
            band = design.line_bands[i - dense, entry]
            value += into.weight[band] * into.cleaned[band] * design.response[band, i]
        into.projected[i] = value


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
    """Set `result` to N⁻¹ `right`, by forward and back substitution in N = L D Lᵀ."""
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
    """Set `result` to the diagonal of N⁻¹, which is the noise variance of each amplitude."""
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
    """Return an unfilled `Solution`. `weight` and `cleaned` each need room for every band."""
    templates = scratch(MAX_TEMPLATES)
    normal = scratch(SQUARE)
    factor = scratch(SQUARE)
    return Solution(weight, cleaned, templates, normal, scratch(ROW), scratch(ROW), factor)


@inline
def solve(pixels: Pixels, design: Design, start: int, into: Solution) -> None:
    """Find the best amplitudes of the `WIDTH` pixels from `start`, and put them in `into`."""
    dense = len(design.dense)
    _fill_dense_normal(pixels, design, start, into)
    _fill_line_normal(design, into)
    _factorise(design.free, into.normal, into.factor)  # its divisions run beside the next loop
    _clean(pixels, design, start, into)
    _project(design, into)
    substitute(design.free, into.factor, into.projected, into.amplitude)
    for i in range(dense, len(design.free)):
        for entry in range(design.line_counts[i - dense]):
            band = design.line_bands[i - dense, entry]
            into.cleaned[band] -= into.amplitude[i] * design.response[band, i]


@inline
def residual(design: Design, solution: Solution, band: int) -> Lanes:
    """Return the data less the model in one band, d - A a - F t - m, in the band's unit."""
    value = solution.cleaned[band]
    for i in range(len(design.dense)):
        value -= solution.amplitude[i] * design.response[band, i]
    return value


@inline
def signal(design: Design, solution: Solution, band: int) -> Lanes:
    """Return the model A a + F t in one band, which includes its gain but not its monopole."""
    value = repeat(0.0)
    for i in range(len(design.free)):
        value += solution.amplitude[i] * design.response[band, i]
    for i in range(len(design.templates)):
        value += solution.template[i] * design.template_response[band, i]
    return value


@inline
def is_determined(design: Design, solution: Solution, variance: Scratch, limit: float) -> Lanes:
    """Return, for each lane, whether the data tell the components apart.

    Fitting the other components inflates the variance of amplitude i by the factor (N⁻¹)ᵢᵢ Nᵢᵢ. A
    pixel passes if the sum of these factors is below `limit`. `variance` is the diagonal of N⁻¹.
    """
    inflation = repeat(0.0)
    for i in range(len(design.free)):
        ratio = variance[i] * solution.normal[ROW * i + i]
        inflation += where(ratio > 0.5, ratio, limit)  # below 1 only by rounding, or NaN
    return inflation < limit
