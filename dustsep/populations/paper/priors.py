"""The paper's priors on one pair's points, and the parameters that its coordinates stand for."""

import math

import numpy as np
from scipy.special import erfinv, logit, ndtri

from dustsep.populations.brightness import brightness_level, centre_and_width, mean_fractions
from dustsep.populations.paper.coordinates import Layout
from dustsep.populations.paper.likelihood import (
    BRIGHT,
    COLUMNS,
    FRACTION,
    LINK,
    OFFSET,
    SLOPE,
    TILT,
    VARIANCE,
)
from dustsep.populations.paper.points import Plane
from dustsep.populations.settings import Lines
from dustsep.settings import Array

NAMES = ("slope", "offset", "variance", "spread", "pivot", "fraction", "tilt")
_TYPICAL_POINTS, _LEVELS = 63, 64


class PaperPriors:
    """The bounds follow the points' own spread, so a thinned sample takes those of the whole."""

    def __init__(self, model: Lines, plane: Plane) -> None:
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
        bounds[[VARIANCE, BRIGHT], 1] = priors.variance_limit * plane.total_variance
        bounds[[LINK, TILT]], bounds[FRACTION, 1] = (-1, 1), priors.outlier_limit
        faint, bright = np.quantile(plane.x, [0.1, 0.9])
        self.faint_x, self.x_span = float(faint), float(bright - faint or plane.x.std())
        self._centre, self._width = centre_and_width(plane.x)
        self._levels = np.quantile(self.level(plane.x), (np.arange(_LEVELS) + 0.5) / _LEVELS)
        self._typical = plane.thinned(_TYPICAL_POINTS)
        self.rough_line = plane.rough_line(offset=model.offset)
        self._offset_mass = math.erf(priors.offset_limit / priors.offset_sigma / math.sqrt(2))
        gaussian = priors.offset_sigma * math.sqrt(2 * math.pi) * self._offset_mass
        self.layout = Layout(
            model.populations,
            np.array(self.columns),
            bounds[:, 0].copy(),
            bounds[:, 1].copy(),
            np.array(
                [
                    priors.offset_mean,
                    priors.offset_sigma,
                    math.log(2 * priors.offset_limit / gaussian),
                ]
            ),
            model.outliers,
        )

    def level(self, x: Array) -> Array:
        """Return what the log odds follow at each x."""
        return brightness_level((x - self._centre) / self._width)

    def values(self, tables: Array) -> dict[str, Array]:
        """Return the parameters as users know them, over (..., population), the unfitted ones too."""
        values = {name: tables[..., :-1, column] for column, name in enumerate(NAMES)}
        faint, bright, link = (values.pop(name) for name in ("variance", "spread", "pivot"))
        values["variance"] = faint
        fraction, tilt = values["fraction"], values.pop("tilt")
        if self.model.has_trend:  # only the differences between tilts mean anything
            shares = mean_fractions(np.log(fraction), tilt, self._levels, np.ones(_LEVELS))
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
        """Return z for lines given as rows of a table, whose LINK is a correlation, less the TILT.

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
        """Return z for a point of the unit cube, which this maps onto the prior."""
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
