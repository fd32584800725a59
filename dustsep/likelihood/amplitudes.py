"""Amplitude maps for a range of pixels: best fit or drawn, and their variances."""

import numpy as np

from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import WIDTH, Scratch, element, load, scratch, sqrt, store, where
from dustsep.kernels.unroll import unrolled
from dustsep.likelihood.design import Design, Pixels
from dustsep.likelihood.pixel_solve import (
    ROW,
    Solution,
    is_determined,
    new_solution,
    solve,
    variances,
)
from dustsep.settings import Array

_NOTHING = np.zeros((0, 0))


@unrolled
def _add_scatter(size: int, factor: Scratch, scaled: Scratch, amplitude: Scratch) -> None:
    """amplitude += L⁻ᵀ scaled, whose covariance is N⁻¹ if that of `scaled` is D⁻¹."""
    work = [scaled[i] for i in range(size)]
    for i in reversed(range(size)):
        amplitude[i] += work[i]
        for j in range(i):
            work[j] -= factor[ROW * i + j] * work[i]


@inline
def scatter_amplitudes(
    design: Design, solution: Solution, normals: Array, offset: int, scaled: Scratch
) -> None:
    """Make the best-fit amplitudes a draw, from a column of standard normal values for each pixel."""
    for k in range(len(design.free)):
        scaled[k] = load(normals, k * normals.shape[1] + offset) * sqrt(
            solution.factor[ROW * k + k]
        )
    _add_scatter(design.free, solution.factor, scaled, solution.amplitude)


@kernel
def _amplitudes(
    pixels: Pixels,
    design: Design,
    first: int,
    limit: float,
    normals: Array,
    out: Array,
) -> None:
    bands, free, count = len(design.monopole), len(design.free), out.shape[2]
    solution = new_solution(scratch(bands), scratch(bands))
    variance, scaled = scratch(ROW), scratch(ROW)
    for offset in range(0, count, WIDTH):
        solve(pixels, design, first + offset, solution)
        variances(design.free, solution.factor, variance)
        is_good = is_determined(design, solution, variance, limit)
        if len(normals):
            scatter_amplitudes(design, solution, normals, offset, scaled)
        for k in range(free):
            place = element(design.free, k) * count + offset
            store(out, place, where(is_good, solution.amplitude[k], np.nan))
            store(out, free * count + place, where(is_good, variance[k], np.nan))


def amplitudes(
    pixels: Pixels,
    design: Design,
    part: slice,
    *,
    random: np.random.Generator | None = None,
    max_inflation: float = np.inf,
) -> tuple[Array, Array]:
    """Amplitudes and variances over (component, pixel), for whole blocks of pixels.

    The variances are from noise alone. With `random`, the amplitudes are drawn about their best fit.
    """
    out = np.empty((2, len(design.free), part.stop - part.start))
    normals = random.standard_normal(out.shape[1:]) if random else _NOTHING
    _amplitudes(pixels, design, part.start, max_inflation, normals, out)
    return out[0], out[1]
