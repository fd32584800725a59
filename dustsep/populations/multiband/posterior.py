"""Lines in band space, as a density that the samplers can call.

Each population's coordinates are its slopes, its offsets, the Cholesky factor of T with its diagonal
in logs, a logit and its tilt. The rival adds two such columns for Q, and the pivot.
Every prior is Gaussian.
"""

import math
from itertools import permutations
from typing import Any

import numpy as np

from dustsep.cluster.team import SERIAL, Team, stop_if_abandoned
from dustsep.errors import UserError
from dustsep.kernels.jit import kernel
from dustsep.kernels.lanes import WIDTH
from dustsep.populations.multiband.likelihood import COUNTS, BandLines, BandSample, band_likelihood
from dustsep.populations.multiband.points import MISSING, BandPoints
from dustsep.populations.points import mean_fractions, typical_levels
from dustsep.settings import Array

_SPREAD_RANK = 2  # T and β may both vary
_FAR = 1e6
_NO_SHARES = np.zeros((0, 0))


@kernel
def _factor(entries: Array, size: int, rank: int) -> Array:
    factor, index = np.zeros((size, rank)), 0
    for i in range(size):
        for j in range(min(i + 1, rank)):
            factor[i, j] = math.exp(entries[index]) if i == j else entries[index]
            index = index + 1
    return factor


@kernel
def _square(factor: Array, out: Array) -> None:
    for i in range(len(factor)):
        for j in range(i + 1):
            for k in range(factor.shape[1]):
                out[i * (i + 1) // 2 + j] += factor[i, k] * factor[j, k]


@kernel
def _through_factor(factor: Array, doubled: Array, out: Array) -> None:
    """From twice the derivatives by a matrix, to those by its factor's entries."""
    index = 0
    for i in range(len(factor)):
        for j in range(min(i + 1, factor.shape[1])):
            for k in range(len(factor)):
                out[index] += doubled[max(i, k) * (max(i, k) + 1) // 2 + min(i, k)] * factor[k, j]
            out[index] *= factor[i, i] if i == j else 1.0
            index += 1


@kernel
def _log_likelihood(rows: Array, sample: BandSample, shares: Array) -> tuple[float, Array]:
    size, count = len(sample.shared), len(rows)
    pairs = size * (size + 1) // 2
    logit = 2 * size + pairs
    fraction = np.exp(rows[:, logit] - rows[:, logit].max())
    scatter, spread = np.zeros((count, pairs)), np.zeros((count, pairs))
    for line in range(count):
        _square(_factor(rows[line, 2 * size :], size, size), scatter[line])
        if sample.has_spread:
            _square(_factor(rows[line, logit + 2 :], size, _SPREAD_RANK), spread[line])
    slope, offset = rows[:, :size].copy(), rows[:, size : 2 * size].copy()
    lines = BandLines(
        slope, offset, scatter, spread, rows[:, -1].copy(), fraction, rows[:, logit + 1].copy()
    )
    value, sums = band_likelihood(sample, lines, shares)
    gradient = np.zeros(rows.shape)
    for line in range(count):
        for index in range(2 * size):
            gradient[line, index] = sums[line, index]
        _through_factor(
            _factor(rows[line, 2 * size :], size, size),
            sums[line, 2 * size :],
            gradient[line, 2 * size :],
        )
        gradient[line, logit], gradient[line, logit + 1] = sums[line, -2], sums[line, -1]
        if sample.has_spread:
            _through_factor(
                _factor(rows[line, logit + 2 :], size, _SPREAD_RANK),
                sums[line, logit:],
                gradient[line, logit + 2 :],
            )
            gradient[line, -1] = sums[line, -3]
    return value, gradient


def _packed(points: BandPoints) -> Array:
    bands = np.stack([points.y, points.noise], axis=1).reshape(-1, len(points))
    rows = np.vstack(
        [points.x, points.x_variance, points.shared, points.level, np.ones(len(points)), bands]
    )
    rows = np.pad(rows, ((0, 0), (0, -len(points) % WIDTH)), mode="edge")
    rows[COUNTS, len(points) :] = 0
    return np.ascontiguousarray(rows.reshape(len(rows), -1, WIDTH).transpose(1, 0, 2))


class BandPosterior:
    def __init__(
        self, points: BandPoints, populations: int, team: Team = SERIAL, *, has_spread: bool = False
    ) -> None:
        self.team = team
        self.points = points
        self.populations = populations
        self.bands = len(points.y)
        self.sample = BandSample(
            _packed(points), tuple(points.shared_response.tolist()), has_spread
        )
        self._rows, self._columns = np.tril_indices(self.bands)
        is_diagonal = self._rows == self._columns
        reach = 10 + np.abs(points.rough_slope) / 2
        means: list[Any] = [
            points.rough_slope,
            np.zeros(self.bands),
            -1.0 * is_diagonal,
            [0.0, 0.0],
        ]
        widths: list[Any] = [reach, reach, np.full(len(is_diagonal), 3.0), [1.5, 1.0]]
        if has_spread:
            is_diagonal = is_diagonal[self._columns < _SPREAD_RANK]
            means = [*means, -2.0 * is_diagonal, [-1.0]]
            widths = [*widths, 1.0 + is_diagonal, [2.0]]
        self.prior_mean, self.prior_width = (
            np.tile(np.concatenate(each), populations) for each in (means, widths)
        )
        if len(points) <= len(self.prior_mean):
            raise UserError(
                f"{len(points)} usable pixels cannot constrain {len(self.prior_mean)} parameters."
            )
        missing = (points.noise >= MISSING).sum(axis=1)
        norms = (len(points) - missing) @ np.log(math.sqrt(2 * math.pi) * points.unit[1:])
        self._constant = points.weight * (missing.sum() * math.log(MISSING) / 2 - norms)
        self._constant -= np.log(math.sqrt(2 * math.pi) * self.prior_width).sum()
        places = np.arange(len(self.prior_mean)).reshape(populations, -1)
        self.relabellings = np.array(
            [places[list(order)].ravel() for order in permutations(range(populations))]
        )

    def __call__(self, z: Array, empty: int = 0) -> tuple[float, Array]:
        """The log of likelihood × normalised prior, and its gradient.

        The last `empty` lines count as lying far from every point, as most of their prior does.
        """
        stop_if_abandoned()
        rows = z.reshape(self.populations, -1).copy()
        if empty:
            rows[-empty:, self.bands : 2 * self.bands] += _FAR
        value, gradient = _log_likelihood(rows, self.sample, _NO_SHARES)
        white, weight = (z - self.prior_mean) / self.prior_width, self.points.weight
        return (
            weight * value + self._constant - white @ white / 2,
            weight * gradient.ravel() - white / self.prior_width,
        )

    def position(self, members: list[Array]) -> Array:
        """The lines that least squares puts through each set of points."""
        points = self.points
        rows = self.prior_mean.reshape(self.populations, -1).copy()
        rough = points.rough_residuals
        for row, chosen in zip(rows, members, strict=True):
            turn, offset = np.polyfit(points.x[chosen], rough[:, chosen].T, 1)
            left = rough[:, chosen] - np.outer(turn, points.x[chosen]) - offset[:, None]
            factor = np.linalg.cholesky(
                left @ left.T / len(chosen) / 2 + points.least_noise / 2 + 1e-9 * np.eye(self.bands)
            )
            np.fill_diagonal(factor, np.log(np.diag(factor)))
            own = np.concatenate(
                [
                    points.rough_slope + turn,
                    offset,
                    factor[self._rows, self._columns],
                    [math.log(len(chosen) / len(points))],
                ]
            )
            row[: len(own)] = own
        return rows.ravel()

    def shares(self, positions: Array) -> Array:
        """Responsibilities over (population, point), averaged over some draws."""
        shares = np.zeros((self.populations, len(self.sample.values) * WIDTH))
        for z in positions:
            _log_likelihood(z.reshape(self.populations, -1).copy(), self.sample, shares)
        return shares[:, : len(self.points)] / len(positions)

    def values(self, positions: Array) -> dict[str, Array]:
        """In the bands' own unit, over (..., population) and then bands."""
        rows = positions.reshape(*positions.shape[:-1], self.populations, -1)
        size = self.bands
        points = self.points
        logit, unit = 2 * size + len(self._rows), points.unit[1:]
        factor = np.zeros((*rows.shape[:-1], size, size))
        entries = rows[..., 2 * size : logit].copy()
        entries[..., self._rows == self._columns] = np.exp(
            entries[..., self._rows == self._columns]
        )
        factor[..., self._rows, self._columns] = entries
        slope = rows[..., :size] * unit / points.unit[0]
        return {
            "slope": slope,
            "offset": points.origin[1:]
            + unit * rows[..., size : 2 * size]
            - slope * points.origin[0],
            "scatter": (factor @ np.swapaxes(factor, -1, -2) - points.least_noise)
            * np.outer(unit, unit),
            "fraction": mean_fractions(
                rows[..., logit], rows[..., logit + 1], typical_levels(points.level)
            ),
        }
