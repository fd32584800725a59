"""The exact Hessian of χ²/2 in monopoles and gains, with the amplitudes at their best."""

from collections.abc import Callable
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
    load,
    repeat,
    scratch,
    store,
    total,
    where,
)
from dustsep.likelihood.design import Design, Pixels
from dustsep.likelihood.pixel_solve import (
    ROW,
    Solution,
    new_solution,
    sensitivities,
    signal,
    solve,
    substitute,
)
from dustsep.settings import Array

_PIECE = 1 << 14
_MAX_PIECES = 1024
NO_PROBES = np.zeros((0, 0))


class Curvature(NamedTuple):
    """Parameters are every band's monopole and then the fitted gains.

    A probe is a weighted sum z of one component's best-fit map.
    """

    hessian: Array
    probe_slopes: Array  # (component, parameter): ∂z/∂θ
    probe_covariance: Array  # of z, from noise at fixed θ


@inline
def _add(sums: Array, row: int, column: int, counts: Lanes, value: Lanes) -> None:
    place = (row * sums.shape[1] + column) * WIDTH
    before = load(sums, place)
    store(sums, place, where(counts, before + value, before))


@inline
def _add_hessian(
    design: Design,
    solution: Solution,
    slopes: Scratch,
    coupling: Scratch,
    counts: Lanes,
    sums: Array,
) -> None:
    bands, free = len(design.gain), len(design.free)
    slope = scratch(ROW)
    for i in range(bands + len(design.gain_bands)):
        for k in range(free):
            slope[k] = slopes[free * i + k]
        for j in range(i + 1):
            band = j if j < bands else design.gain_bands[j - bands]
            absorbed = repeat(0.0)
            for k in range(free):
                absorbed -= slope[k] * design.response[band, k]
            _add(sums, i, j, counts, absorbed * coupling[j])
        if i < bands:
            _add(sums, i, i, counts, solution.weight[i])
        else:
            band = design.gain_bands[i - bands]
            sky = signal(design, solution, band) / design.gain[band]
            _add(sums, i, band, counts, solution.weight[band] * sky)
            _add(sums, i, i, counts, solution.weight[band] * sky * sky)


@inline
def _add_probes(
    design: Design, solution: Solution, slopes: Scratch, probes: Scratch, counts: Lanes, sums: Array
) -> None:
    free, size = len(design.free), len(design.gain) + len(design.gain_bands)
    right, column = scratch(ROW), scratch(ROW)
    for k in range(free):
        row = size + element(design.free, k)
        for i in range(size):
            _add(sums, row, i, counts, 0.0 - probes[k] * slopes[free * i + k])
        for j in range(free):
            right[j] = probes[k] if j == k else repeat(0.0)
        substitute(design.free, solution.factor, right, column)
        for j in range(free):
            _add(sums, row, size + element(design.free, j), counts, probes[j] * column[j])


@kernel
def curvature_sums(
    pixels: Pixels, design: Design, mask: int, first: int, last: int, probes: Array
) -> Array:
    bands, free = len(design.gain), len(design.free)
    size = bands + len(design.gain_bands)
    solution = new_solution(scratch(bands), scratch(bands))
    probe = scratch(ROW)
    slopes, coupling = scratch(size * free), scratch(size)
    sums = np.zeros((size + free, size + free, WIDTH))
    for start in range(first, last, WIDTH):
        counts = has_bits(pixels.flags, start, mask)
        if total(where(counts, 1.0, 0.0)) == 0:
            continue
        solve(pixels, design, start, solution)
        sensitivities(design, solution, slopes, coupling)
        _add_hessian(design, solution, slopes, coupling, counts, sums)
        if len(probes):
            for k in range(free):
                probe[k] = load(probes, element(design.free, k) * probes.shape[1] + start - first)
            _add_probes(design, solution, slopes, probe, counts, sums)
    result = np.empty((size + free, size + free))
    for i in range(size + free):
        for j in range(i + 1):
            result[i, j] = result[j, i] = total(load(sums, (i * (size + free) + j) * WIDTH))
    return result


def curvature(
    pixels: Pixels,
    design: Design,
    mask: int,
    team: Team,
    probes: Callable[[slice], Array] | None = None,
) -> Curvature:
    """Sum over the pixels that have the bits of `mask`. `probes` gives (component, pixel) weights."""
    count = len(pixels.flags)
    size = len(design.gain) + len(design.gain_bands)
    step = _PIECE * -(-count // (_PIECE * _MAX_PIECES))

    def piece(index: int) -> Array:
        part = slice(index * step, min((index + 1) * step, count))
        weights = probes(part) if probes else NO_PROBES
        return np.asarray(curvature_sums(pixels, design, mask, part.start, part.stop, weights))

    sums = team.total_of(piece, -(-count // step), (size + len(design.free),) * 2)
    return Curvature(sums[:size, :size], sums[size:, :size], sums[size:, size:])
