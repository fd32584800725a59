"""The hot loop: χ² at the best amplitudes, its gradient in monopoles and gains, and map sums."""

from typing import NamedTuple

import numpy as np

from dustsep.cluster.team import Team
from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import (
    WIDTH,
    Lanes,
    Scratch,
    element,
    has_bits,
    is_all,
    load,
    repeat,
    scratch,
    store,
    total,
    where,
)
from dustsep.likelihood.design import GAIN, MONOPOLE, REGION, SOLVABLE, Design, Pixels
from dustsep.likelihood.pixel_solve import (
    ROW,
    Solution,
    is_determined,
    less_monopole,
    new_solution,
    residual,
    solve,
    variances,
)
from dustsep.settings import Array

SLAB = 4096  # pixels in one partial sum; their amplitudes stay in the second-level cache
OWN_MASKS = (REGION, MONOPOLE, GAIN)
ONE_MASK = (REGION, REGION, REGION)
_MAX_INFLATION = 1e13
_TABLE_WIDTH = SLAB + WIDTH  # rows a power of two apart would evict each other


class Requests(NamedTuple):
    """Sums of the best-fit maps. Rows number the amplitudes, then their variances, then maps."""

    comparisons: Array  # (x row, y row, flag bits): n, Σx, Σy, Σxx, Σxy, Σyy where y is present
    cells: Array  # (row, flag bits, pixels in a cell, offset in the output): sums over cells

    def cell_count(self, pixels: int) -> int:
        """The length of the output that holds the sums over cells."""
        return int((pixels // self.cells[:, 2]).sum())


NO_REQUESTS = Requests(np.zeros((0, 3), np.int64), np.zeros((0, 4), np.int64))


class PassSums(NamedTuple):
    """What one read of the sky gives: χ², its gradient, and the sums that were requested."""

    chi2: float
    undetermined: int  # solvable pixels that this model cannot solve; counted with requests only
    gradient: Array  # of χ²/2, in every band's monopole and then the log of each fitted gain
    comparisons: Array
    cells: Array


@inline
def _tabulate(
    pixels: Pixels, design: Design, solution: Solution, start: int, table: Array
) -> Lanes:
    """Keep the amplitudes and their variances, and count the pixels that have none."""
    free, variance = len(design.free), scratch(ROW)
    variances(design.free, solution.factor, variance)
    for column in range(free):
        place = element(design.free, column) * _TABLE_WIDTH + (start & (SLAB - 1))
        store(table, place, solution.amplitude[column])
        store(table, place + free * _TABLE_WIDTH, variance[column])
    failed = where(is_determined(design, solution, variance, _MAX_INFLATION), 0.0, 1.0)
    return where(has_bits(pixels.flags, start, SOLVABLE), failed, 0.0)


@inline
def _add_pulls(
    design: Design, solution: Solution, counts: Lanes, is_masked: bool, gradient: Scratch
) -> Lanes:
    """Add to the gradient in the monopoles, and return χ²."""
    chi2 = repeat(0.0)
    for band in range(len(design.monopole)):
        difference = residual(design, solution, band)
        pull = solution.weight[band] * difference
        chi2 += pull * difference
        gradient[band] -= where(counts, pull, 0.0) if is_masked else pull
    return chi2


@inline
def _add_gradient(
    pixels: Pixels,
    design: Design,
    solution: Solution,
    start: int,
    masks: tuple[int, int, int],
    gradient: Scratch,
) -> Lanes:
    """Add these pixels to the gradient, and return their χ²."""
    counts = has_bits(pixels.flags, start, masks[1])
    if is_all(counts):  # compiled on its own, as AVX2 pays for each `where`
        chi2 = _add_pulls(design, solution, counts, False, gradient)
    else:
        chi2 = _add_pulls(design, solution, counts, True, gradient)
    counts = has_bits(pixels.flags, start, masks[2])
    for index in range(len(design.gain_bands)):
        band = np.uintp(design.gain_bands[index])
        difference = residual(design, solution, band)
        signal = less_monopole(pixels, design, start, design.gain_bands[index]) - difference
        pull = solution.weight[band] * difference * signal
        gradient[len(design.monopole) + index] -= where(counts, pull, 0.0)
    return where(has_bits(pixels.flags, start, masks[0]), chi2, 0.0)


@inline
def _compare(
    pixels: Pixels, table: Array, first: int, last: int, request: Array, out: Array
) -> None:
    x_row, y_row, bits = request[0], request[1], request[2]
    n = sx = sy = sxx = sxy = syy = repeat(0.0)
    for start in range(first, last, WIDTH):
        x = load(table, x_row * _TABLE_WIDTH + start - first)
        if y_row < len(table):
            y = load(table, y_row * _TABLE_WIDTH + start - first)
        else:
            y = load(pixels.maps, (y_row - len(table)) * pixels.maps.shape[1] + start)
        counts = has_bits(pixels.flags, start, bits) & (y < np.inf)
        x, y = where(counts, x, 0.0), where(counts, y, 0.0)
        n, sx, sy = n + where(counts, 1.0, 0.0), sx + x, sy + y
        sxx, sxy, syy = sxx + x * x, sxy + x * y, syy + y * y
    out[0], out[1], out[2] = total(n), total(sx), total(sy)
    out[3], out[4], out[5] = total(sxx), total(sxy), total(syy)


@inline
def _bin(pixels: Pixels, table: Array, first: int, last: int, request: Array, out: Array) -> None:
    row, bits, size, offset = request[0], request[1], request[2], request[3]
    for cell in range(first // size, last // size):
        value = 0.0
        if size < WIDTH:
            for pixel in range(cell * size, (cell + 1) * size):
                value += table[row, pixel - first] if pixels.flags[pixel] & bits else 0.0
        else:
            lanes = repeat(0.0)
            for start in range(cell * size, (cell + 1) * size, WIDTH):
                x = load(table, row * _TABLE_WIDTH + start - first)
                lanes += where(has_bits(pixels.flags, start, bits), x, 0.0)
            value = total(lanes)
        out[offset + cell] = value


@kernel
def sweep(
    pixels: Pixels,
    design: Design,
    masks: tuple[int, int, int],
    requests: Requests,
    cells: Array,
    first_slab: int,
    last_slab: int,
    partials: Array,
) -> None:
    """Fill a row of `partials` for each slab: χ², the unsolved pixels, the gradient, the sums."""
    bands = len(design.monopole)
    size = bands + len(design.gain_bands)
    solution = new_solution(scratch(bands), scratch(bands))
    gradient = scratch(size)
    is_tabulating = len(requests.comparisons) + len(requests.cells) > 0
    table = np.empty((2 * len(design.free) * is_tabulating, _TABLE_WIDTH))
    for slab in range(first_slab, last_slab):
        first, last = slab * SLAB, min((slab + 1) * SLAB, len(pixels.flags))
        chi2 = undetermined = repeat(0.0)
        for index in range(size):
            gradient[index] = repeat(0.0)
        for start in range(first, last, WIDTH):
            solve(pixels, design, start, solution)
            chi2 += _add_gradient(pixels, design, solution, start, masks, gradient)
            if is_tabulating:
                undetermined += _tabulate(pixels, design, solution, start, table)
        out = partials[slab]
        out[0], out[1] = total(chi2), total(undetermined)
        for index in range(size):
            out[2 + index] = total(gradient[index])
        for index, request in enumerate(requests.comparisons):
            _compare(pixels, table, first, last, request, out[2 + size + 6 * index :])
        for request in requests.cells:
            _bin(pixels, table, first, last, request, cells)


def pixel_pass(
    pixels: Pixels,
    design: Design,
    team: Team,
    *,
    masks: tuple[int, int, int] = OWN_MASKS,
    requests: Requests = NO_REQUESTS,
) -> PassSums:
    """One read of the sky. `masks` are the flag bits for χ², the monopoles and the gains."""
    bands, count = len(design.monopole), len(pixels.flags)
    end = 2 + bands + len(design.gain_bands)
    cells = np.zeros(requests.cell_count(count) if len(requests.cells) else 0)
    sums = team.total(
        lambda *share: sweep(pixels, design, masks, requests, cells, *share),
        -(-count // SLAB),
        (end + 6 * len(requests.comparisons),),
        also=[cells],
    )
    return PassSums(sums[0], int(sums[1]), sums[2:end], sums[end:].reshape(-1, 6), cells)
