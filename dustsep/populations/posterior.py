"""A model of some points, as a density that the samplers can call."""

import numpy as np

from dustsep.cluster.team import SERIAL, Team, stop_if_abandoned
from dustsep.errors import UserError
from dustsep.kernels.lanes import WIDTH
from dustsep.populations.coordinates import Coordinates, chain_rule, log_density
from dustsep.populations.likelihood import Sample, log_likelihood, mean_shares, packed
from dustsep.populations.points import Points
from dustsep.populations.settings import Lines
from dustsep.settings import Array

_PIECE = (1 << 15) // WIDTH  # groups of points in one partial sum
_MIN_PIECES = 8
_WORTH_A_THREAD = 25_000  # points × lines; with fewer, threads only fight over the GIL
_OUTLIER_WIDTH = 10.0  # times the scatter about the rough line


class LinePosterior:
    def __init__(
        self,
        points: Points,
        model: Lines,
        team: Team = SERIAL,
        *,
        whole: "LinePosterior | None" = None,
    ) -> None:
        """With `whole`, this is a variation on it that keeps its priors and its rough line."""
        self.points, self.model, self.team = points, model, team
        if not whole and len(points) < 2:
            raise UserError(f"{len(points)} usable points are too few for a line.")
        self.coordinates: Coordinates = whole.coordinates if whole else Coordinates(model, points)
        if len(points) <= (count := self.coordinates.parameter_count):
            raise UserError(f"{len(points)} usable points cannot constrain {count} parameters.")
        self.line: tuple[float, float, float] = (
            whole.line if whole else points.rough_line(offset=model.offset)
        )
        self.sample = Sample(
            packed(
                points.x,
                points.y,
                points.variance_x,
                points.variance_y,
                self._outlier_density(),
                self.coordinates.level(points.x),
            ),
            points.weight,
            model.scatter == "proportional",
            self.coordinates.faint_x,
            1 / self.coordinates.x_span,
            model.outliers,
            model.has_trend,
            model.noise_projection == "paper",
        )

    def _outlier_density(self) -> Array:
        """A Cauchy distribution in t about the rough line: fixed, so that it can take no real line."""
        if not self.model.outliers:
            return np.zeros(len(self.points))
        slope, offset, scatter = self.line
        distance = (self.points.y - offset - slope * self.points.x) / (_OUTLIER_WIDTH * scatter)
        width = _OUTLIER_WIDTH * scatter * np.sqrt(self.points.stretch(slope))
        return 1 / (np.pi * width * (1 + distance**2))

    def team_for(self, tasks: int) -> Team:
        """Who should share this many tasks that each call the density over and over."""
        is_split_inside = (
            len(self.sample.values) >= _MIN_PIECES * _PIECE and self.team.threads > tasks
        )
        is_light = len(self.points) * self.model.populations < _WORTH_A_THREAD
        return SERIAL if is_light or is_split_inside else self.team

    def _evaluate(self, z: Array, prior: float) -> tuple[float, Array]:
        stop_if_abandoned()
        groups, layout = len(self.sample.values), self.coordinates.layout
        if groups < _MIN_PIECES * _PIECE:
            return log_density(z, layout, self.sample, prior)
        table = self.coordinates.tables(z)

        def work(first: int, last: int, partials: Array) -> None:
            for piece in range(first, last):
                end = min(groups, (piece + 1) * _PIECE)
                log_likelihood(self.sample, table, piece * _PIECE, end, partials[piece])

        return chain_rule(
            z, layout, table, self.team.total(work, -(-groups // _PIECE), table.shape), prior
        )

    def __call__(self, z: Array) -> tuple[float, Array]:
        """The log of likelihood × normalised prior, and its gradient."""
        return self._evaluate(z, 1.0)

    def likelihood(self, z: Array) -> tuple[float, Array]:
        return self._evaluate(z, 0.0)

    def shares(self, positions: Array) -> tuple[Array, Array]:
        """Responsibilities, and t² over its variance, averaged over some draws.

        Both are over (line, point), with a last row for the outliers if the model has them.
        """
        groups = len(self.sample.values)
        tables = self.coordinates.tables(positions)
        shares, chi2 = np.zeros((2, self.model.populations + self.model.outliers, groups * WIDTH))
        self.team.map(
            lambda first: mean_shares(
                self.sample, tables, first, min(groups, first + _PIECE), shares, chi2
            ),
            range(0, groups, _PIECE),
        )
        return shares[:, : len(self.points)], chi2[:, : len(self.points)]
