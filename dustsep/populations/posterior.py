"""What the search, the samplers and the evidence know of a mixture, whatever its likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import permutations
from typing import Any, Self

import numpy as np

from dustsep.cluster.team import SERIAL, Team, stop_if_abandoned
from dustsep.errors import UserError
from dustsep.kernels.lanes import WIDTH
from dustsep.populations.points import Points
from dustsep.populations.settings import Lines
from dustsep.sampling.density import Density
from dustsep.sampling.maxima import Maximum
from dustsep.settings import Array

COUNTS = 0  # the row of a packed sample that is 1 for a point, and 0 for padding
RUN = 8  # a packed sample has a multiple of this many groups of lanes

_PIECE = (1 << 15) // WIDTH  # groups of points in one partial sum
_MIN_PIECES = 8
_WORTH_A_THREAD = 25_000  # points × lines × bands; with fewer, threads only fight over the GIL


def packed(rows: list[Array], dtype: type) -> Array:
    """Lay out `COUNTS` and then some rows over (group of points, row, lane), as the kernels read."""
    count = len(rows[0])
    groups = -(-count // (RUN * WIDTH)) * RUN
    # On a cache line's edge, or every load would straddle two.
    room: Array = np.empty(groups * (len(rows) + 1) * WIDTH + 64, dtype)
    values = room[-room.ctypes.data % 64 // room.itemsize :][: room.size - 64]
    values = values.reshape(groups, -1, WIDTH)
    values[:, COUNTS] = (np.arange(groups * WIDTH) < count).reshape(-1, WIDTH)
    for index, row in enumerate(rows, 1):
        values[:, index] = np.pad(row, (0, groups * WIDTH - count), mode="edge").reshape(-1, WIDTH)
    return values


class Posterior(ABC):
    """A mixture of lines on some points, as a density in unbounded coordinates z.

    Every line has the same run of coordinates, and the outliers' share has the last one. The
    density takes three compiled steps: from z to a table with a row for each line and one for the
    outliers, from the table to sums over the points, and from those sums back to z.
    """

    sample: Any  # the points as the kernels read them, with the field `values`
    layout: Any  # what the first and last steps need
    fitted: list[str]  # the names among `values` that are not held
    widths: Array  # about how far each coordinate may move before the density changes shape

    _tables: Callable[..., Array]
    _sums: Callable[..., None]
    _chain_rule: Callable[..., tuple[float, Array]]
    _all_steps: Callable[..., tuple[float, Array]]
    _add_shares: Callable[..., None]

    def __init__(self, points: Points, model: Lines, team: Team, per_line: int, free: int) -> None:
        """Of the coordinates, `free` are independent, and `per_line` belong to each line."""
        self.points, self.model, self.team = points, model, team
        self.size, self.parameter_count = model.populations * per_line + model.outliers, free
        if len(points) <= free:
            raise UserError(f"{len(points)} usable points cannot constrain {free} parameters.")
        self.relabellings = np.array(
            [self.reordering(order) for order in permutations(range(model.populations))]
        )

    @abstractmethod
    def thinned(self, count: int) -> Self:
        """Return the same model, with the same priors, on at most `count` of the points."""

    @abstractmethod
    def starts(self, random: np.random.Generator) -> Iterator[Array]:
        """Yield positions from which to climb."""

    @abstractmethod
    def values(self, positions: Array) -> dict[str, Array]:
        """Return the parameters as users know them, over (..., population) and then any bands."""

    @abstractmethod
    def from_cube(self, cube: Array) -> Array:
        """Map a point of the unit cube, which has `parameter_count` axes, onto the prior."""

    def is_admissible(self, position: Array) -> bool:
        """Tell whether a maximum may stand for the fit."""
        return True

    def likeliest(self, maximum: Maximum) -> Maximum:
        """Return the best fit near a maximum of the posterior, with its ln L."""
        return Maximum(self.likelihood(maximum.position)[0], maximum.shape)

    def with_empty_line(self, fewer: Callable[[], Maximum]) -> list[Maximum]:
        """Return any maxima, beyond those of `starts`, that add an empty line to the best of K - 1."""
        return []

    def patch_scores(self, position: Array, count: int) -> Array | None:
        """Return the gradient of ln L in each of some runs of the points, if errors should heed those."""
        return None

    def at_bounds(self, positions: Array) -> list[str]:
        """Describe each parameter whose draws are piled against an end of its prior."""
        return []

    def slope_range(self, position: Array) -> Array | None:
        """Return the slopes with the scatter along x and along y, if that choice changes them."""
        return None

    def by_line(self, positions: Array) -> Array:
        """Return a view of z over (..., line, coordinate)."""
        own = positions[..., : self.size - self.model.outliers]
        return own.reshape(*positions.shape[:-1], self.model.populations, -1)

    def reordering(self, order: Array | tuple[int, ...]) -> Array:
        """Return the indices of z that put the lines in this order."""
        places = np.arange(self.size)
        self.by_line(places)[:] = self.by_line(places)[list(order)]
        return places

    def tables(self, positions: Array) -> Array:
        """Return the likelihood's table at positions over (..., coordinate)."""
        tables = self._tables(np.ascontiguousarray(positions).reshape(-1, self.size), self.layout)
        return tables.reshape(*positions.shape[:-1], *tables.shape[1:])

    def team_for(self, tasks: int) -> Team:
        """Return the team that should share this many tasks, each of which calls the density often."""
        is_split_inside = (
            len(self.sample.values) >= _MIN_PIECES * _PIECE and self.team.threads > tasks
        )
        work = len(self.points) * self.model.populations * (len(self.points.values) - 1)
        return SERIAL if work < _WORTH_A_THREAD or is_split_inside else self.team

    def _evaluate(self, z: Array, sample: Any, prior: float) -> tuple[float, Array]:
        stop_if_abandoned()
        groups = len(self.sample.values)
        if groups < _MIN_PIECES * _PIECE:
            return self._all_steps(z, self.layout, sample, prior)
        table = self.tables(z)

        def work(first: int, last: int, partials: Array) -> None:
            for piece in range(first, last):
                end = min(groups, (piece + 1) * _PIECE)
                self._sums(sample, table, piece * _PIECE, end, partials[piece])

        sums = self.team.total(work, -(-groups // _PIECE), table.shape)
        return self._chain_rule(z, self.layout, table, sums, prior)

    def __call__(self, z: Array) -> tuple[float, Array]:
        """Return the log of likelihood × normalised prior, and its gradient."""
        return self._evaluate(z, self.sample, 1.0)

    def log_density(self, z: Array) -> float:
        """Return that log alone."""
        return self(z)[0]

    def likelihood(self, z: Array) -> tuple[float, Array]:
        """Return ln L and its gradient."""
        return self._evaluate(z, self.sample, 0.0)

    def shares(self, positions: Array) -> tuple[Array, Array]:
        """Return each point's responsibilities and its χ² about each line, averaged over draws.

        Both are over (line, point), with a last row for the outliers if the model has them.
        """
        groups, tables = len(self.sample.values), self.tables(positions)
        shares, chi2 = np.zeros((2, self.model.populations + self.model.outliers, groups * WIDTH))
        self.team.map(
            lambda first: self._add_shares(
                self.sample, tables, first, min(groups, first + _PIECE), shares, chi2
            ),
            range(0, groups, _PIECE),
        )
        return shares[:, : len(self.points)], chi2[:, : len(self.points)]

    def given_labels(self) -> tuple[Density, Callable[[Array], None]]:
        """Return the density when each point's line is known, and the function that sets the lines."""
        count = self.model.populations
        samples = [self.sample._replace(values=self.sample.values.copy()) for _ in range(count)]

        def set_labels(labels: Array) -> None:
            padding = (0, len(self.sample.values) * WIDTH - len(labels))
            padded = np.pad(labels, padding, constant_values=count).reshape(-1, WIDTH)
            for line, sample in enumerate(samples):
                sample.values[:, COUNTS] = padded == line

        def density(z: Array) -> tuple[float, Array]:
            table = self.tables(z)
            sums, own = np.zeros_like(table), np.empty_like(table[:2])
            for line, sample in enumerate(samples):
                self._sums(sample, table[[line, -1]], 0, len(sample.values), own)
                sums[line] = own[0]
                sums[-1] += own[1]
            return self._chain_rule(z, self.layout, table, sums, 1.0)

        return density, set_labels
