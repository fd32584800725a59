"""The unbounded coordinates z in which a mixture is searched and sampled, and the prior in them.

Each line has the same run of coordinates, so relabelling only reorders z. A bounded parameter is a
logistic function of its coordinate. Fractions are the softmax of one coordinate for each line;
the sum of those, which changes nothing, is given a standard normal prior, as is each tilt.
"""

import math
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy.special import erfinv, logit, ndtri

from dustsep.kernels.jit import inline, kernel
from dustsep.populations.likelihood import (
    BRIGHT,
    COLUMNS,
    FRACTION,
    LINK,
    OFFSET,
    SLOPE,
    TILT,
    VARIANCE,
    Sample,
    log_likelihood,
)
from dustsep.populations.points import Points, brightness_level, mean_fractions, typical_levels
from dustsep.populations.settings import Lines
from dustsep.settings import Array

NAMES = ("slope", "offset", "variance", "spread", "pivot", "fraction", "tilt")
_TYPICAL_POINTS = 63
_SIGMAS_IN_SPAN = 2.563  # from the 10th to the 90th percentile of a Gaussian


class Layout(NamedTuple):
    """Bounds are of the angle for SLOPE, of a correlation for LINK, of outliers for FRACTION."""

    lines: int
    columns: Array  # of the table: those that have a coordinate in each line
    low: Array
    high: Array
    offset_prior: Array  # mean, σ, and the log of its normalisation
    has_outliers: bool


@inline
def _logistic(z: float) -> float:
    return 1.0 / (1.0 + math.exp(-z))


@inline
def _fill_table(z: Array, layout: Layout, table: Array) -> None:
    width, weights = len(layout.columns), 0.0
    outliers = layout.high[FRACTION] * _logistic(z[-1]) if layout.has_outliers else 0.0
    for line in range(layout.lines):
        table[line, FRACTION] = 1.0
        for place, column in enumerate(layout.columns):
            value, low = z[line * width + place], layout.low[column]
            if column == FRACTION:
                table[line, column] = math.exp(min(value, 300.0))
            elif column == TILT:
                table[line, column] = value
            else:
                table[line, column] = low + (layout.high[column] - low) * _logistic(value)
        table[line, SLOPE] = math.tan(table[line, SLOPE])
        table[line, LINK] *= math.sqrt(table[line, VARIANCE] * table[line, BRIGHT])
        weights += table[line, FRACTION]
    for line in range(layout.lines):
        table[line, FRACTION] *= (1.0 - outliers) / weights
    table[layout.lines, FRACTION] = outliers


@kernel
def tables_at(positions: Array, layout: Layout) -> Array:
    """The likelihood's table at each row of `positions`."""
    tables = np.zeros((len(positions), layout.lines + 1, COLUMNS))
    for index in range(len(positions)):
        _fill_table(positions[index], layout, tables[index])
    return tables


@inline
def _log_logistic_density(z: float) -> float:
    return -abs(z) - 2.0 * math.log1p(math.exp(-abs(z)))


@kernel
def chain_rule(
    z: Array, layout: Layout, table: Array, sums: Array, prior: float
) -> tuple[float, Array]:
    """ln L + `prior` × (the log prior of z), and its gradient, from the likelihood's sums."""
    lines, width = layout.lines, len(layout.columns)
    gradient, log_prior = np.empty(len(z)), 0.0
    members, outliers = sums[:lines, FRACTION].sum(), table[lines, FRACTION]
    has_fractions = layout.columns[-1] == FRACTION
    common = z[width - 1 : lines * width : width].mean()
    for line in range(lines):
        slope = table[line, SLOPE]
        for place, column in enumerate(layout.columns):
            index = line * width + place
            if column == FRACTION:
                share = table[line, FRACTION] / (1.0 - outliers)
                log_prior += math.log(share)
                gradient[index] = (
                    sums[line, column] - share * members + prior * (1 - lines * share - common)
                )
                continue
            if column == TILT:
                log_prior -= (z[index] ** 2 + math.log(2 * math.pi)) / 2
                gradient[index] = sums[line, column] - prior * z[index]
                continue
            unit, derivative = _logistic(z[index]), sums[line, column]
            span = layout.high[column] - layout.low[column]
            if column == SLOPE:
                derivative *= 1 + slope**2
            elif column == LINK:
                derivative *= math.sqrt(table[line, VARIANCE] * table[line, BRIGHT])
            elif column in (VARIANCE, BRIGHT) and table[line, LINK]:
                derivative += sums[line, LINK] * table[line, LINK] / (2 * table[line, column])
            elif column == OFFSET:
                pull = (table[line, OFFSET] - layout.offset_prior[0]) / layout.offset_prior[1]
                log_prior += layout.offset_prior[2] - pull**2 / 2
                derivative -= prior * pull / layout.offset_prior[1]
            log_prior += _log_logistic_density(z[index])
            gradient[index] = derivative * span * unit * _logistic(-z[index]) + prior * (
                1 - 2 * unit
            )
    if has_fractions:
        log_prior += math.lgamma(lines) + (math.log(lines / (2 * math.pi)) - lines * common**2) / 2
    if layout.has_outliers:
        unit = _logistic(z[-1])
        log_prior += _log_logistic_density(z[-1])
        by_log = sums[lines, FRACTION] - members * outliers / (1 - outliers)
        gradient[-1] = by_log * (1 - unit) + prior * (1 - 2 * unit)
    return sums[lines, 0] + (log_prior if prior else 0.0), gradient


@kernel
def log_density(z: Array, layout: Layout, sample: Sample, prior: float) -> tuple[float, Array]:
    """The three steps in one call, which matters when the points are few."""
    table, sums = np.zeros((2, layout.lines + 1, COLUMNS))
    _fill_table(z, layout, table)
    log_likelihood(sample, table, 0, len(sample.values), sums)
    return chain_rule(z, layout, table, sums, prior)


class Coordinates:
    def __init__(self, model: Lines, points: Points) -> None:
        self.model, priors = model, model.priors
        is_fitted = {
            SLOPE: True,
            OFFSET: model.offset,
            VARIANCE: model.scatter != "none",
            BRIGHT: model.scatter == "proportional",
            LINK: model.scatter == "proportional",
            TILT: model.has_trend,
            FRACTION: model.fit_fractions and model.populations > 1,
        }
        self.columns = [column for column, fitted in is_fitted.items() if fitted]
        bounds = np.zeros((COLUMNS, 2))
        bounds[SLOPE] = np.clip(priors.slope_angle, -math.pi / 2, math.pi / 2)
        bounds[OFFSET] = priors.offset_mean + np.array([-1, 1]) * priors.offset_limit
        bounds[[VARIANCE, BRIGHT], 1] = priors.variance_limit * points.total_variance
        bounds[[LINK, TILT]], bounds[FRACTION, 1] = (-1, 1), priors.outlier_limit
        faint, bright = np.quantile(points.x, [0.1, 0.9])
        self.faint_x = float(faint)
        self.x_span = float(bright - faint or points.x.std())
        self._levels = typical_levels(self.level(points.x)) if model.has_trend else None
        self._typical = points.thinned(_TYPICAL_POINTS)
        self._offset_mass = math.erf(priors.offset_limit / priors.offset_sigma / math.sqrt(2))
        norm = (
            2
            * priors.offset_limit
            / (priors.offset_sigma * math.sqrt(2 * math.pi) * self._offset_mass)
        )
        self.layout = Layout(
            model.populations,
            np.array(self.columns),
            bounds[:, 0].copy(),
            bounds[:, 1].copy(),
            np.array([priors.offset_mean, priors.offset_sigma, math.log(norm)]),
            model.outliers,
        )
        self.size = model.populations * len(self.columns) + model.outliers
        self.parameter_count = self.size - (FRACTION in self.columns)
        self.relabellings = np.array(
            [self.reordering(o) for o in permutations(range(model.populations))]
        )

    def level(self, x: Array) -> Array:
        return brightness_level(((x - self.faint_x) / self.x_span - 0.5) * _SIGMAS_IN_SPAN)

    def reordering(self, order: Array | tuple[int, ...]) -> Array:
        """The indices of z that put the lines in this order."""
        places = np.arange(self.size)
        by_line = places[: self.size - self.model.outliers].reshape(self.model.populations, -1)
        by_line[:] = by_line[list(order)]
        return places

    def by_line(self, positions: Array) -> Array:
        """z over (..., line, fitted column)."""
        own = positions[..., : self.size - self.model.outliers]
        return own.reshape(*positions.shape[:-1], self.model.populations, -1)

    def tables(self, positions: Array) -> Array:
        tables = tables_at(np.ascontiguousarray(positions).reshape(-1, self.size), self.layout)
        return tables.reshape(*positions.shape[:-1], *tables.shape[1:])

    def values(self, positions: Array) -> dict[str, Array]:
        """The parameters as users know them, over (..., population), the unfitted ones too."""
        tables = self.tables(positions)
        values = {name: tables[..., :-1, column] for column, name in enumerate(NAMES)}
        faint, bright, link = (values.pop(name) for name in ("variance", "spread", "pivot"))
        values["variance"] = faint
        if self._levels is None:
            del values["tilt"]
        else:  # only the differences between tilts mean anything
            fraction, tilt = values["fraction"], values["tilt"]
            shares = mean_fractions(np.log(fraction), tilt, self._levels)
            values["fraction"] = shares * fraction.sum(axis=-1, keepdims=True)
            values["tilt"] = tilt - tilt.mean(axis=-1, keepdims=True)
        if BRIGHT in self.columns:  # the same quadratic, as V + stretch × spread² × (x - pivot)²
            bend = np.maximum(faint + bright - 2 * link, 1e-14 * faint)
            stretch = np.median(self._typical.stretch(values["slope"][..., None]), axis=-1)
            values["variance"] = np.maximum(faint * bright - link**2, 0) / bend
            values["spread"] = np.sqrt(bend / stretch) / self.x_span
            values["pivot"] = self.faint_x + self.x_span * (faint - link) / bend
        return values | (
            {"outlier_fraction": tables[..., -1, FRACTION]} if self.model.outliers else {}
        )

    def position(self, rows: Array, outliers: float = 0.01) -> Array:
        """z of lines given as rows of a table, whose LINK is a correlation, less the TILT.

        It clips to the prior.
        """
        low, high = self.layout.low, self.layout.high
        rows = np.column_stack([rows, np.zeros(len(rows))])
        rows[:, SLOPE] = np.arctan(rows[:, SLOPE])
        floors = np.where(np.isin(np.arange(COLUMNS), (VARIANCE, BRIGHT)), 1e-30, 1e-9)
        z = logit(np.clip((rows - low) / (high - low), floors, 1 - 1e-4))
        z[:, FRACTION] = np.log(rows[:, FRACTION]) - np.log(rows[:, FRACTION]).mean()
        last = [logit(np.clip(outliers / high[FRACTION], 1e-9, 0.9))] * self.model.outliers
        return np.concatenate([z[:, self.columns].ravel(), last])

    def from_cube(self, cube: Array) -> Array:
        """z for a point of the unit cube, which this maps onto the prior."""
        lines, priors = self.model.populations, self.model.priors
        bounded = len(self.columns) - (FRACTION in self.columns)
        units = cube[: lines * bounded].reshape(lines, bounded).copy()
        if self.model.offset:
            pulls = math.sqrt(2) * erfinv((2 * units[:, OFFSET] - 1) * self._offset_mass)
            units[:, OFFSET] = 0.5 + pulls * priors.offset_sigma / (2 * priors.offset_limit)
        z = logit(units)
        if self.model.has_trend:
            z[:, -1] = ndtri(units[:, -1])
        if FRACTION in self.columns:
            # Breaking a stick by Beta(1, n) shares is flat on the simplex.
            left = np.log(cube[lines * bounded :][: lines - 1]) / np.arange(lines - 1, 0, -1)
            logs = np.append(np.log(-np.expm1(left)), 0) + np.append(0, np.cumsum(left))
            z = np.column_stack([z, logs - logs.mean()])
        return np.append(z, logit(cube[-1:])) if self.model.outliers else z.ravel()
