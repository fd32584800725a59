"""Lines in band space, given the reference's brightness. A pair is the case of one band."""

import math
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
from scipy.special import ndtri

from dustsep.cluster.team import SERIAL, Team
from dustsep.populations.brightness import mean_fractions
from dustsep.populations.conditional.coordinates import Layout, chain_rule, log_density, tables_at
from dustsep.populations.conditional.frame import Frame
from dustsep.populations.conditional.likelihood import (
    LOGIT,
    TILT,
    Sample,
    add_shares,
    likelihood_sums,
)
from dustsep.populations.points import Points, spread_sample
from dustsep.populations.posterior import Posterior
from dustsep.populations.settings import Lines
from dustsep.sampling.diagnostics import EMPTY_POINTS
from dustsep.sampling.maxima import Maximum, climb
from dustsep.settings import Array

# Gaussian priors, as (mean, width). Lines and covariances are in units of the rough scatter.
# A wider prior on the roots leaves a long plateau towards no scatter, where chains would linger.
_LINE, _LOG_ROOT, _OFF_DIAGONAL = (0.0, 3.0), (-0.3, 1.0), (0.0, 1.0)
_LOGIT, _TILT, _OUTLIER_LOGIT = (0.0, 1.5), (0.0, 1.0), (-4.0, 2.0)
_FAR = 1e6


def _columns(model: Lines, bands: int, populations: int) -> Array:
    """The places in a line's whole row that this model fits."""
    pairs, is_mixed = bands * (bands + 1) // 2, model.fit_fractions and populations > 1
    is_fitted = [model.offset, True, model.scatter != "none", model.scatter == "proportional"]
    is_fitted += [is_mixed, is_mixed and model.fraction_trend]
    return np.flatnonzero(np.repeat(is_fitted, [bands, bands, pairs, pairs, 1, 1]))


def _levels(frame: Frame) -> Array:
    return np.array(np.unique(frame.level, return_counts=True))


class ConditionalPosterior(Posterior):
    """The likelihood is a density in the other maps, so any two models of them can be compared."""

    _tables = staticmethod(tables_at)
    _sums = staticmethod(likelihood_sums)
    _chain_rule = staticmethod(chain_rule)
    _all_steps = staticmethod(log_density)
    _add_shares = staticmethod(add_shares)

    def __init__(
        self, points: Points, model: Lines, team: Team = SERIAL, frame: Frame | None = None
    ) -> None:
        """Models that agree in `offset`, and in having scatter or not, may share a `frame`."""
        self.bands = bands = len(points.values) - 1
        self.columns = _columns(model, bands, model.populations)
        size = model.populations * len(self.columns) + model.outliers
        super().__init__(points, model, team, len(self.columns), size)
        self.frame = frame = frame or Frame.of(
            points, offset=model.offset, has_scatter=model.scatter != "none"
        )
        self._triangle = np.tril_indices(bands)
        triangle = [
            _LOG_ROOT if i == j else _OFF_DIAGONAL for i, j in zip(*self._triangle, strict=True)
        ]
        row = np.array([_LINE] * 2 * bands + triangle * 2 + [_LOGIT, _TILT])[self.columns]
        prior = np.vstack([row] * model.populations + [_OUTLIER_LOGIT] * model.outliers).T.copy()
        shared = np.outer(frame.shared_response, frame.shared_response)[self._triangle]
        self.sample = Sample(frame.packed, (0,) * bands, shared, model.outliers, True)
        self._without_gradient = self.sample._replace(has_gradient=False)
        self.layout = Layout(
            model.populations,
            self.columns,
            ("none", "constant", "proportional").index(model.scatter),
            frame.roots,
            frame.rough_slope - frame.noise_slope,
            frame.least_noise,
            prior,
            _levels(frame),
            points.weight,
            (points.weight * frame.log_constant, -np.log(math.sqrt(2 * math.pi) * prior[1]).sum()),
        )
        self.widths = np.ones(size)
        optional = {
            "offset": model.offset,
            "variance": model.scatter != "none",
            "variance_growth": model.scatter == "proportional",
            "tilt": model.has_trend,
            "fraction": model.fit_fractions and model.populations > 1,
            "outlier_fraction": model.outliers,
        }
        self.fitted = ["slope", *(name for name, is_fitted in optional.items() if is_fitted)]

    def thinned(self, count: int) -> Self:
        frame = self.frame.on(spread_sample(len(self.points), count))
        return type(self)(self.points.thinned(count), self.model, frame=frame)

    def patch_scores(self, position: Array, count: int) -> Array:
        scores = []
        for chosen in np.array_split(np.arange(len(self.points)), count):
            frame = self.frame.on(chosen)
            layout = self.layout._replace(levels=_levels(frame))
            scores.append(
                log_density(position, layout, self.sample._replace(values=frame.packed), 0.0)[1]
            )
        return np.array(scores)

    def log_density(self, z: Array) -> float:
        return self._evaluate(z, self._without_gradient, 1.0)[0]

    def from_cube(self, cube: Array) -> Array:
        return np.asarray(self.layout.prior[0] + self.layout.prior[1] * ndtri(cube))

    def _through(self, members: Array) -> Array:
        """The whole row of the line that least squares puts through some of the points."""
        frame = self.frame
        rms, x = frame.rough_rms[:, members], frame.x[members]
        columns = np.column_stack([np.full(len(x), float(self.model.offset)), x])
        left = frame.residuals[:, members] / rms
        lines = np.empty((2, self.bands))
        for band in range(self.bands):
            weighted = columns / rms[band, :, None]
            lines[:, band] = np.linalg.lstsq(weighted, left[band])[0]
            left[band] -= weighted @ lines[:, band]
        white = np.linalg.solve(frame.correlation_root, left)
        factor = np.linalg.cholesky(white @ white.T / len(x) + 0.02 * np.eye(self.bands))
        np.fill_diagonal(factor, np.log(np.diag(factor)))
        line = np.linalg.solve(frame.correlation_root, lines.T).T.ravel()
        odds = [math.log(len(x) / len(frame.x) * self.model.populations), 0.0]
        return np.concatenate([line, *[factor[self._triangle]] * 2, odds])

    def starts(self, random: np.random.Generator) -> Iterator[Array]:
        """Split the points along the directions in which they are widest, or least Gaussian."""
        count, scaled = self.model.populations, self.frame.residuals / self.frame.rough_rms
        widest = np.linalg.eigh(scaled @ scaled.T)[1].T[::-1] @ scaled
        white = np.clip(np.linalg.solve(self.frame.correlation_root, scaled), -5, 5)
        size = (white**2).sum(axis=0)
        skewed = (white @ size) @ white
        flattest = np.linalg.eigh((white * size) @ white.T)[1][:, 0] @ white
        crossing = widest[0] * (self.frame.x - np.median(self.frame.x))
        scores = [widest[0], skewed, -skewed, flattest, size, crossing, *widest[1:2]]
        for index in range(4 * count + 3 if count > 1 else 1):
            score = scores[index] if index < len(scores) else random.normal(size=len(white)) @ white
            shares = random.dirichlet(np.full(count, 1.5)) + 0.1 if index > 4 else np.ones(count)
            if index in (1, 2):  # most points in one line, and the others along one of their tails
                shares[0] = 3
            edges = (np.cumsum(shares)[:-1] / shares.sum() * len(score)).astype(int)
            parts = np.split(np.argsort(score), edges)
            if all(map(len, parts)):
                rows = [self._through(members)[self.columns] for members in parts]
                yield np.concatenate([*rows, [_OUTLIER_LOGIT[0]] * self.model.outliers])

    def with_empty_line(self, fewer: Callable[[], Maximum]) -> list[Maximum]:
        """A line with no points wanders over its prior, which the curvature at no true maximum shows.

        Most of that prior lies far from every point, so this climbs with the empty lines far away.
        """
        if "fraction" not in self.fitted:
            return []
        lines, (mean, width), best = self.model.populations, self.layout.prior, fewer()
        places = self.by_line(np.arange(self.size))
        shared = places[:-1, np.isin(self.columns, _columns(self.model, self.bands, lines - 1))]
        shared = np.append(shared, np.arange(places.size, self.size))
        start, root = mean.copy(), np.diag(width)
        start[shared], root[np.ix_(shared, shared)] = best.position, best.shape.root
        start[places[-1, -1 - self.model.has_trend]] = -math.log(len(self.points)) - 3
        away = np.zeros(self.size)
        away[places[self.values(start)["fraction"] * len(self.points) < EMPTY_POINTS, 0]] = _FAR

        def density(z: Array) -> tuple[float, Array]:
            (value, gradient), white = self.likelihood(z + away), (z - mean) / width
            return value + self.layout.constants[1] - white @ white / 2, gradient - white / width

        return [climb(density, start, root, tolerance=0.05, reach=width.max())]

    def _matrices(self, tables: Array) -> Array:
        """T, D and m mᵀ of some rows of tables, over (part, ..., band, band)."""
        triangles = tables[..., 2 * self.bands : LOGIT].reshape(*tables.shape[:-1], 3, -1)
        places = np.zeros((self.bands,) * 2, int)
        places[self._triangle] = np.arange(triangles.shape[-1])
        return np.moveaxis(triangles[..., np.maximum(places, places.T)], -3, 0)

    def means(self, position: Array, part: slice = slice(None)) -> Array:
        """Return each line's expected residuals in the frame, over (line, point, band)."""
        table = self.tables(position)[:-1, None]
        offset, slope = table[..., : self.bands], table[..., self.bands : 2 * self.bands]
        return np.asarray(offset + slope * self.frame.x[part, None])

    def covariances(self, position: Array, part: slice) -> Array:
        """Return the first line's covariance in the frame, over (point, band, band)."""
        frame, (faint, growth, along) = self.frame, self._matrices(self.tables(position)[0])
        shared = np.outer(frame.shared_response, frame.shared_response)
        features = np.column_stack([frame.growth[part], frame.x_variance[part], frame.shared[part]])
        noise = frame.noise[:, part].T[..., None] * np.eye(self.bands)
        return np.asarray(faint + np.tensordot(features, [growth, along, shared], 1) + noise)

    def band_slopes(self, positions: Array) -> Array:
        """Return each band's slope against the reference, over (..., line, band)."""
        frame, own = self.frame, self.tables(positions)[..., :-1, self.bands : 2 * self.bands]
        return np.asarray((frame.rough_slope + own) * frame.unit[1:] / frame.unit[0])

    def values(self, positions: Array) -> dict[str, Array]:
        """The variance is the scatter's mean over the points, and grows as (x - pivot)²."""
        frame, model, tables = self.frame, self.model, self.tables(positions)
        rows, unit = tables[..., :-1, :], frame.unit[1:]
        slope = self.band_slopes(positions)
        offset = frame.origin[1:] + unit * rows[..., : self.bands] - slope * frame.origin[0]
        faint, growth, along = self._matrices(rows) * np.outer(unit, unit)
        scatter = faint + frame.growth.mean() * growth - frame.least_x_variance * along
        scatter -= frame.least_noise * np.outer(unit, unit)
        growth /= np.ptp(frame.levers) * frame.unit[0] ** 2
        if self.points.pair:
            x, y = np.eye(self.bands + 1)[list(self.points.pair)]
            slope = (y[0] + slope @ y[1:]) / (x[0] + slope @ x[1:])
            across = y[1:] - slope[..., None] * x[1:]  # the residual y - slope × x
            values = {"slope": slope, "offset": (across * offset).sum(axis=-1)}
            for name, matrix in (("variance", scatter), ("variance_growth", growth)):
                values[name] = np.einsum("...i,...ij,...j", across, matrix, across)
        else:
            values = {"slope": slope, "offset": offset * model.offset, "covariance": scatter}
            for name, matrix in (("variance", scatter), ("variance_growth", growth)):
                values[name] = np.einsum("...ii->...i", matrix)
        fractions = mean_fractions(tables[..., LOGIT], tables[..., TILT], *self.layout.levels)
        values["fraction"] = fractions[..., :-1]
        values["tilt"] = rows[..., TILT] - rows[..., TILT].mean(axis=-1, keepdims=True)
        values["outlier_fraction"] = fractions[..., -1]
        optional = {"variance_growth", "tilt", "outlier_fraction"}.difference(self.fitted)
        return {name: each for name, each in values.items() if name not in optional}
