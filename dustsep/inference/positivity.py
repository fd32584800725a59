"""Judging the positivity of the dust maps at many points, from a copy of the sky in large cells."""

import numpy as np

from dustsep.inference.problem import Problem
from dustsep.inference.statistics import NEGATIVE_SIGMAS, POSITIVITY_NSIDE
from dustsep.likelihood.design import REGION, band_rows
from dustsep.settings import Array
from dustsep.sky import sphere

_PIECE = 1 << 12
_BATCH = 16  # points whose maps stay in the cache


def add_to_cells(sums: Array, values: Array, part: slice, pixel_count: int) -> None:
    """Add some NESTED pixels' values, over (row, pixel), to their cells in `sums`."""
    children = pixel_count // sums.shape[1]
    totals = values.reshape(len(values), -1, min(children, values.shape[1])) @ np.ones(
        min(children, values.shape[1])
    )
    sums[:, part.start // children :][:, : totals.shape[1]] += totals


class CoarseSky:
    """The means of the bands and templates in each cell, over the region's pixels that have them all.

    With one weight for each band, a dust map is the same combination of those in every cell.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, group, sky = problem, problem.group, problem.sky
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
                    group.maps[list(sky.template_rows), part],
                    is_used,
                    1 / np.where(is_used, weight, 1),
                ]
                add_to_cells(sums, np.where(is_used, np.vstack(rows), 0), part, group.pixel_count)
        sums = sums[:, sums[size - 1] > 0]
        self.counts = sums[size - 1]
        self.means, self.variances = sums[:size] / self.counts, sums[size:] / self.counts**2

    def negative_fractions(self, matrices: Array) -> Array:
        """The part of the region that is clearly below zero, over (point, free dust map)."""
        sky, rows = self.problem.sky, list(self.problem.statistics.dust.values())
        by_band = sky.estimators(matrices)[:, rows]
        by_known = -by_band @ matrices[:, len(sky.free) :, : sky.main_count].swapaxes(1, 2)
        by_input, shares = (
            np.concatenate([by_band, by_known], axis=2),
            self.counts / self.counts.sum(),
        )
        scale, fractions = (
            NEGATIVE_SIGMAS**2 * self.problem.oversampling,
            np.zeros(by_band.shape[:2]),
        )
        for part in sphere.chunks(len(matrices) * bool(rows), _BATCH):
            means = by_input[part].reshape(-1, len(self.means)) @ self.means
            cells = np.flatnonzero((means < 0).any(axis=0))
            limits = scale * by_band[part].reshape(len(means), -1) ** 2 @ self.variances[:, cells]
            is_negative = np.minimum(means[:, cells], 0) ** 2 > limits
            fractions[part] = (is_negative @ shares[cells]).reshape(-1, len(rows))
        return fractions

    def is_physical(self, vectors: Array, levelled: Array, margin: float = 1.0) -> Array:
        """Whether each vector is physical. `levelled` is one whose zero levels are exact.

        The negative fractions are multiplied by `margin` before they are judged.
        """
        problem = self.problem
        negative = self.negative_fractions(
            problem.sky.matrix(problem.levels.follow(vectors, levelled))
        )
        return problem.is_physical(vectors, margin * negative * problem.is_judged)
