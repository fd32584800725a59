"""The derivatives of χ² in any parameters, summed over every pixel."""

from typing import NamedTuple

import numpy as np

from dustsep.cluster.team import Team
from dustsep.kernels.functions import add_to
from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import (
    WIDTH,
    Lanes,
    Scratch,
    element,
    has_bits,
    load,
    repeat,
    scratch,
    total,
    where,
)
from dustsep.likelihood.design import Design, Pixels
from dustsep.likelihood.pixel_solve import ROW, Solution, new_solution, residual, solve, substitute
from dustsep.settings import Array

_PIECE = 1 << 14
_MAX_PIECES = 1024


class Directions(NamedTuple):
    """The mixing matrix's derivatives at one point, as in `Mixing`."""

    by_component: Array
    by_band: Array
    spans: Array  # (parameter, 2): the range of bands in which `by_band` is not zero
    residual_share: float  # 1 for the exact curvature, or 0 for that of Gauss and Newton


@inline
def _add_curvature(
    design: Design,
    solution: Solution,
    directions: Directions,
    sources: Scratch,
    pulls: Scratch,
    counts: Lanes,
    work: Scratch,
    sums: Array,
) -> None:
    """With J the model's derivative and C its coupling to the amplitudes, add JᵀWJ - CᵀN⁻¹C."""
    by_component, by_band, spans, residual_share = directions
    free, coupling, solved = len(design.free), scratch(ROW), scratch(ROW)
    for i in range(len(spans)):
        lever = pull = repeat(0.0)
        for k in range(by_component.shape[1]):
            lever += sources[k] * by_component[i, k]
        for k in range(free):
            coupling[k] = repeat(0.0)
        for band in range(spans[i, 0], spans[i, 1]):
            pull += pulls[band] * by_band[i, band]
            weighted = solution.weight[band] * lever * by_band[i, band]
            for k in range(free):
                coupling[k] += weighted * design.response[band, k]
        for k in range(free):
            coupling[k] -= pull * (residual_share * by_component[i, element(design.free, k)])
        substitute(design.free, solution.factor, coupling, solved)
        work[(free + 1) * i + free] = lever
        for k in range(free):
            work[(free + 1) * i + k] = coupling[k]
            solved[k] = where(counts, solved[k], 0.0)
        for j in range(i + 1):
            value = repeat(0.0)
            for band in range(max(spans[i, 0], spans[j, 0]), min(spans[i, 1], spans[j, 1])):
                both = lever * work[(free + 1) * j + free] * solution.weight[band]
                value += both * (by_band[i, band] * by_band[j, band])
            for k in range(free):
                value -= solved[k] * work[(free + 1) * j + k]
            add_to(sums, i * len(spans) + j, value)


@kernel
def _derivative_sums(
    pixels: Pixels, design: Design, mask: int, first: int, last: int, directions: Directions
) -> Array:
    bands, free, size = len(design.monopole), len(design.free), len(directions.spans)
    rows = free + len(design.templates) + 1
    solution = new_solution(scratch(bands), scratch(bands))
    sources, pulls, work = scratch(rows), scratch(bands), scratch((free + 1) * size)
    result = np.empty(size * size + rows * bands + 1)
    sums = np.zeros(len(result) * WIDTH)
    for start in range(first, last, WIDTH):
        counts = has_bits(pixels.flags, start, mask)
        if total(where(counts, 1.0, 0.0)) == 0:
            continue
        solve(pixels, design, start, solution)
        for k in range(free):
            sources[element(design.free, k)] = where(counts, solution.amplitude[k], 0.0)
        for k in range(len(design.templates)):
            sources[free + k] = where(counts, solution.template[k], 0.0)
        sources[rows - 1], chi2 = where(counts, 1.0, 0.0), repeat(0.0)
        for band in range(bands):
            difference = where(counts, residual(design, solution, band), 0.0)
            pulls[band] = pull = solution.weight[band] * difference
            chi2 += pull * difference
            for k in range(rows):
                add_to(sums, size * size + k * bands + band, pull * sources[k])
        add_to(sums, len(result) - 1, chi2)
        _add_curvature(design, solution, directions, sources, pulls, counts, work, sums)
    for index in range(len(result)):
        result[index] = total(load(sums, index * WIDTH))
    return result


def pixel_derivatives(
    pixels: Pixels, design: Design, mask: int, directions: Directions, team: Team
) -> tuple[float, Array, Array]:
    """χ², the pulls and the curvature of χ²/2, on the pixels that have the bits of `mask`.

    The pulls are -∂(χ²/2)/∂(mixing matrix), over (component, band).
    """
    count, size = len(pixels.flags), len(directions.spans)
    step = _PIECE * -(-count // (_PIECE * _MAX_PIECES))
    length = size * size + directions.by_component.shape[1] * len(design.monopole) + 1

    def piece(index: int) -> Array:
        last = min((index + 1) * step, count)
        return np.asarray(_derivative_sums(pixels, design, mask, index * step, last, directions))

    sums = team.total_of(piece, -(-count // step), (length,))
    lower = sums[: size * size].reshape(size, size)
    pulls = sums[size * size : -1].reshape(-1, len(design.monopole))
    return sums[-1], pulls, lower + np.tril(lower, -1).T
