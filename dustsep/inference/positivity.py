"""Judging the positivity of the dust maps at many points, from a copy of the sky in large cells."""

import numpy as np

from dustsep.inference.problem import Problem
from dustsep.inference.statistics import NEGATIVE_SIGMAS, POSITIVITY_NSIDE
from dustsep.kernels.algebra import multiply, padded_zeros
from dustsep.kernels.jit import kernel
from dustsep.kernels.lanes import WIDTH, load, repeat, total, where
from dustsep.likelihood.design import REGION, band_rows
from dustsep.model.planes import known_maps
from dustsep.settings import Array
from dustsep.sky import sphere

_PIECE = 1 << 12
_BLOCK = 16  # neighbouring cells that are judged together; a multiple of every `WIDTH`


def add_to_cells(sums: Array, values: Array, part: slice, pixel_count: int) -> None:
    """Add some NESTED pixels' values, over (row, pixel), to their cells in `sums`."""
    children = pixel_count // sums.shape[1]
    totals = values.reshape(len(values), -1, min(children, values.shape[1])) @ np.ones(
        min(children, values.shape[1])
    )
    sums[:, part.start // children :][:, : totals.shape[1]] += totals


def dust_weights(problem: Problem, matrices: Array, estimators: Array) -> Array:
    """Each free dust map as a combination of the full-resolution bands, the templates and 1."""
    sky, by_band = problem.sky, estimators[:, list(problem.statistics.dust.values())]
    by_known = -by_band @ matrices[:, len(sky.free) :, : sky.main_count].swapaxes(1, 2)
    return np.concatenate([by_band, by_known], axis=2)


def _in_blocks(values: Array) -> Array:
    """From (row, cell) to (block, row, cell), with zeros in the cells that fill the last block."""
    filled = np.pad(values, ((0, 0), (0, -values.shape[1] % _BLOCK)))
    return np.ascontiguousarray(filled.reshape(len(values), -1, _BLOCK).swapaxes(0, 1))


@kernel
def _count_negative(weights: Array, means: Array, limits: Array, counts: Array, out: Array) -> None:
    """Count each map's pixels in cells that lie below zero by more than its noise allows.

    `limits` has each band's part in the square of that, for a weight of 1.
    """
    values, squares = padded_zeros(len(weights), _BLOCK), weights**2
    for block in range(len(means)):
        multiply(weights, means[block], values)
        for row in range(len(weights)):
            for cell in range(0, _BLOCK, WIDTH):
                value, limit = load(values, row * _BLOCK + cell), repeat(0.0)
                below = where(value < 0, load(counts, block * _BLOCK + cell), 0)
                if total(below) == 0:
                    continue
                for band in range(limits.shape[1]):
                    place = (block * limits.shape[1] + band) * _BLOCK + cell
                    limit += load(limits, place) * squares[row, band]
                out[row] += total(where(value * value > limit, below, 0))


class CoarseSky:
    """The means of the bands and templates in each cell, over the region's pixels that have them all.

    With one weight for each band, a dust map is the same combination of those in every cell.
    """

    def __init__(self, problem: Problem) -> None:
        """It does not keep the `problem`, whose maps would then be sent to every rank with it."""
        group, sky = problem.group, problem.sky
        size = sky.main_count + len(sky.template_rows) + 1
        sums = np.zeros(
            (size + sky.main_count, sphere.pixel_count(min(group.nside, POSITIVITY_NSIDE)))
        )
        for part in sphere.chunks(group.pixel_count, _PIECE):
            if (in_region := problem.pixels.flags[part] & REGION > 0).any():
                data, weight = band_rows(problem.pixels, part)
                is_used = in_region & (weight > 0).all(axis=0)
                rows = [
                    data,
                    known_maps(group.maps, sky.template_rows, part),
                    is_used,
                    1 / np.where(is_used, weight, 1),
                ]
                add_to_cells(sums, np.where(is_used, np.vstack(rows), 0), part, group.pixel_count)
        sums = sums[:, sums[size - 1] > 0]
        counts, scale = sums[size - 1], NEGATIVE_SIGMAS**2 * problem.oversampling
        self._counts, self._means = _in_blocks(counts[None]), _in_blocks(sums[:size] / counts)
        self._limits = _in_blocks(scale * sums[size:] / counts**2)

    def negative_fractions(self, dust: Array) -> Array:
        """The part of the region that is clearly below zero, for each map in `dust_weights`."""
        weights, found = dust.reshape(-1, dust.shape[2]), np.zeros(dust.shape[:2])
        _count_negative(weights, self._means, self._limits, self._counts, found.reshape(-1))
        return found / max(self._counts.sum(), 1)

    def is_physical(
        self, problem: Problem, vectors: Array, levelled: Array, margin: float = 1.0
    ) -> Array:
        """Whether each vector is physical. `levelled` is one whose zero levels are exact.

        The negative fractions are multiplied by `margin` before they are judged.
        """
        matrices = problem.sky.matrix(problem.levels.follow(vectors, levelled))
        dust = dust_weights(problem, matrices, problem.sky.estimators(matrices))
        negative = self.negative_fractions(dust)
        return problem.is_physical(vectors, margin * negative * problem.is_judged)
