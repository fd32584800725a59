"""The paper's mixture of lines in one pair, whose likelihood is a density in the distance t.

The scale of t depends on the slope, so this likelihood can bias slopes and invent populations.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np
from scipy.special import expit

from dustsep.cluster.team import SERIAL, Team
from dustsep.populations.paper.coordinates import chain_rule, log_density, tables_at
from dustsep.populations.paper.likelihood import (
    BRIGHT,
    FRACTION,
    LINK,
    OFFSET,
    SLOPE,
    TILT,
    VARIANCE,
    Sample,
    add_shares,
    likelihood_sums,
)
from dustsep.populations.paper.points import Plane
from dustsep.populations.paper.priors import NAMES, PaperPriors
from dustsep.populations.points import Points
from dustsep.populations.posterior import Posterior, packed
from dustsep.populations.settings import Lines
from dustsep.sampling.maxima import Maximum, climb
from dustsep.settings import Array

_OUTLIER_WIDTH = 10.0  # times the scatter about the rough line
_STARTS_PER_EXTRA_LINE = 10
_TYPICAL_POINTS = 4096
_PILED_SIGMAS = 2.0


class PaperPosterior(Posterior):
    """With `priors`, this is a variation on another posterior that keeps its priors."""

    _tables = staticmethod(tables_at)
    _sums = staticmethod(likelihood_sums)
    _chain_rule = staticmethod(chain_rule)
    _all_steps = staticmethod(log_density)
    _add_shares = staticmethod(add_shares)

    def __init__(
        self, points: Points, model: Lines, team: Team = SERIAL, priors: PaperPriors | None = None
    ) -> None:
        self.plane = plane = Plane.of(points)
        self.priors = priors = priors or PaperPriors(model, plane)
        size = model.populations * len(priors.columns) + model.outliers
        super().__init__(
            points, model, team, len(priors.columns), size - (FRACTION in priors.columns)
        )
        self.layout, (slope, offset, scatter) = priors.layout, priors.rough_line
        # A Cauchy distribution in t about the rough line: fixed, so that it can take no real line.
        distance = (plane.y - offset - slope * plane.x) / (_OUTLIER_WIDTH * scatter)
        width = _OUTLIER_WIDTH * scatter * np.sqrt(plane.stretch(slope))
        outlier = math.sqrt(2 / math.pi) / (width * (1 + distance**2))
        self.sample = Sample(
            packed([*points.values, *points.variance, outlier, priors.level(plane.x)], np.float64),
            points.weight,
            model.scatter == "proportional",
            priors.faint_x,
            1 / priors.x_span,
            model.outliers,
            model.has_trend,
            model.noise_projection == "paper",
        )
        self.fitted = [NAMES[column] for column in priors.columns]
        self.fitted += ["outlier_fraction"] * model.outliers
        self.widths = np.ones(size)
        self.by_line(self.widths)[:, SLOPE] = scatter / (
            scatter + abs(slope) * np.abs(plane.x).max()
        )
        if model.offset:
            self.by_line(self.widths)[:, OFFSET] = min(1, scatter / model.priors.offset_limit)

    def thinned(self, count: int) -> Self:
        return type(self)(self.points.thinned(count), self.model, priors=self.priors)

    def values(self, positions: Array) -> dict[str, Array]:
        return self.priors.values(self.tables(positions))

    def from_cube(self, cube: Array) -> Array:
        return self.priors.from_cube(cube)

    def starts(self, random: np.random.Generator) -> Iterator[Array]:
        """Yield lines that share the rough one's offset, centre or slope, and differ in the rest."""
        points = self.plane
        lines = self.model.populations
        slope, offset, scatter = self.priors.rough_line
        slope = slope or scatter / points.x.std()
        variance = scatter**2 * float(np.median(points.stretch(slope)))
        faint, middle, bright = np.quantile(points.x, [0.02, 0.5, 0.9])
        base = np.tile([slope, offset, variance, variance, 0.7, 1.0], (lines, 1))
        if lines > 1:  # the last line all but empty, and as the prior would have it
            rows = base.copy()
            wide = points.total_variance
            level = self.model.priors.offset_mean
            rows[:, SLOPE] += 0.1 * scatter / points.x.std() * np.arange(lines)
            rows[-1] = [1.0, level, wide, wide, 0.0, 1 / len(points.x)]
            yield self.priors.position(rows)
            rows[-1] = [0.0, points.y.mean(), points.y.var(), points.y.var(), 0.7, 0.05]  # and flat
            yield self.priors.position(rows)
            residuals = points.y - slope * points.x
            for level in np.quantile(residuals, [0.1, 0.9]) if self.model.offset else ():
                rows = base.copy()  # a thin last line along either edge of the others
                rows[:, SLOPE] += 0.1 * scatter / points.x.std() * np.arange(lines)[::-1]
                rows[-1] = [slope, level, variance / 30, variance / 30, 0.7, 0.25]
                yield self.priors.position(rows)
        for attempt in range(3 + _STARTS_PER_EXTRA_LINE * (lines - 1)):
            rows = base.copy()
            rows[:, LINK] = (0.7, 0.0, 0.95)[attempt % 3]
            rows[:, FRACTION] = np.sort(random.dirichlet(np.ones(lines)))[::-1] + 0.01
            reach = scatter * np.exp(random.uniform(0, 2)) * (lines > 1 or attempt > 0)
            turn = reach * random.normal(size=lines) / max(bright - faint, points.x.std())
            turn[0] /= 3
            rows[:, SLOPE] += turn
            if self.model.offset:
                rows[:, OFFSET] -= turn * (faint, middle)[attempt % 2]
                rows[1:, OFFSET] += reach * random.normal(size=lines - 1) * (attempt % 4 == 3)
            rows[1:, VARIANCE] *= np.exp(random.uniform(-1, (1, 7)[attempt % 3 == 0], lines - 1))
            rows[:, BRIGHT] = rows[:, VARIANCE] * 2
            yield self.priors.position(rows)

    def is_admissible(self, position: Array) -> bool:
        """A line must not fall flat, and so measure t in another direction than the rest.

        Where x is noisier than y, t runs along x for any ordinary slope, but along y for a flat
        line. The likelihood is a density in t, so such a line gains by the change of unit alone.
        """
        slopes, usual = self.values(position)["slope"], self.priors.rough_line[0]
        flattest = float(np.abs(slopes).min())
        if len(slopes) == 1 or flattest > 0.01 * abs(usual):
            return True
        typical = self.plane.thinned(_TYPICAL_POINTS)
        return bool(np.median(typical.stretch(usual) / typical.stretch(flattest)) <= 2)

    def likeliest(self, maximum: Maximum) -> Maximum:
        """The paper's tables give the maximum of the likelihood, inside the prior."""
        return climb(self.likelihood, maximum.position, self.widths, tolerance=1e-4)

    def at_bounds(self, positions: Array) -> list[str]:
        found, units = [], expit(positions)
        labels = [
            (f"{NAMES[VARIANCE if column == BRIGHT else column]} of population {line}", column)
            for line in range(self.model.populations)
            for column in self.priors.columns
        ] + [("the outlier fraction", -1)] * self.model.outliers
        for (label, column), mean, width in zip(
            labels, units.mean(axis=0), units.std(axis=0), strict=True
        ):
            if column in (FRACTION, LINK, TILT) or width > 0.15:  # the prior's own width is 0.29
                continue
            # No scatter, or no outliers, is a finding and not the prior's doing.
            if mean < _PILED_SIGMAS * width and column not in (VARIANCE, BRIGHT, -1):
                found.append(f"{label} is at its lower prior bound")
            if 1 - mean < _PILED_SIGMAS * width:
                found.append(f"{label} is at its upper prior bound")
        return found

    def slope_range(self, position: Array) -> Array:
        """The scatter follows the noise, so this refits with all noise in x, and then in y."""
        slopes = np.full((2, self.model.populations), np.nan)
        values, typical = self.values(position), self.plane.thinned(_TYPICAL_POINTS)
        main = float(values["slope"][values["fraction"].argmax()])
        places = [i for i, column in enumerate(self.priors.columns) if column in (VARIANCE, BRIGHT)]
        for index, axis in enumerate("xy" if places else ""):
            moved = replace(self.points, variance=self.plane.noise_along(axis, main))
            turned, start = type(self)(moved, self.model, self.team, self.priors), position.copy()
            for line, slope in zip(self.by_line(start), values["slope"], strict=True):
                ratio = turned.plane.thinned(_TYPICAL_POINTS).stretch(slope) / typical.stretch(
                    slope
                )
                # The same scatter.
                line[places] = np.minimum(line[places] + np.log(np.median(ratio)), 5)
            found = climb(turned, start, self.widths, tolerance=0.01)
            slopes[index] = self.values(found.position)["slope"]
        return slopes
