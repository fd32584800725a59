"""Finding a mixture's maxima. The posterior is narrow and has several, so many starts are tried."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dustsep.errors import UserError
from dustsep.populations.coordinates import Coordinates
from dustsep.populations.likelihood import (
    BRIGHT,
    FRACTION,
    LINK,
    OFFSET,
    SLOPE,
    VARIANCE,
)
from dustsep.populations.posterior import LinePosterior
from dustsep.sampling.density import Density, Gaussian
from dustsep.sampling.maxima import Maximum, climb, distinct_in_any_order
from dustsep.settings import Array

_THINNED = 4096  # points that the starts are climbed on
_STARTS_PER_EXTRA_LINE = 10
_POLISHED = 6
_SAME = 1.0  # maxima closer than this many σ are one


@dataclass(frozen=True, eq=False)
class Search:
    maxima: list[Maximum]  # of the posterior, the one with the most mass first
    likeliest: Maximum  # of the likelihood, inside the prior
    flat_excess: float  # ln L above that, at a maximum set aside by `_has_turned_flat`; or NaN


def _widths(posterior: LinePosterior) -> Array:
    """About how far each coordinate must move to take a line off its points."""
    coordinates, (slope, _, scatter) = posterior.coordinates, posterior.line
    widths = np.ones(coordinates.size)
    by_line = coordinates.by_line(widths)
    by_line[:, SLOPE] = scatter / (scatter + abs(slope) * np.abs(posterior.points.x).max())
    if posterior.model.offset:
        by_line[:, OFFSET] = min(1, scatter / posterior.model.priors.offset_limit)
    return widths


def _starts(posterior: LinePosterior, random: np.random.Generator) -> Iterator[Array]:
    """Lines that share the rough one's offset, centre or slope, and differ in the rest."""
    points = posterior.points
    lines = posterior.model.populations
    slope, offset, scatter = posterior.line
    slope = slope or scatter / points.x.std()
    variance = scatter**2 * float(np.median(points.stretch(slope)))
    faint, middle, bright = np.quantile(points.x, [0.02, 0.5, 0.9])
    base = np.tile([slope, offset, variance, variance, 0.7, 1.0], (lines, 1))
    if lines > 1:  # the last line all but empty, and as the prior would have it
        rows = base.copy()
        wide = points.total_variance
        level = posterior.model.priors.offset_mean
        rows[:, SLOPE] += 0.1 * scatter / points.x.std() * np.arange(lines)
        rows[-1] = [1.0, level, wide, wide, 0.0, 1 / len(points)]
        yield posterior.coordinates.position(rows)
        rows[-1] = [0.0, points.y.mean(), points.y.var(), points.y.var(), 0.7, 0.05]  # and flat
        yield posterior.coordinates.position(rows)
        residuals = points.y - slope * points.x
        for level in np.quantile(residuals, [0.1, 0.9]) if posterior.model.offset else ():
            rows = base.copy()  # a thin last line along either edge of the others
            rows[:, SLOPE] += 0.1 * scatter / points.x.std() * np.arange(lines)[::-1]
            rows[-1] = [slope, level, variance / 30, variance / 30, 0.7, 0.25]
            yield posterior.coordinates.position(rows)
    for attempt in range(3 + _STARTS_PER_EXTRA_LINE * (lines - 1)):
        rows = base.copy()
        rows[:, LINK] = (0.7, 0.0, 0.95)[attempt % 3]
        rows[:, FRACTION] = np.sort(random.dirichlet(np.ones(lines)))[::-1] + 0.01
        reach = scatter * np.exp(random.uniform(0, 2)) * (lines > 1 or attempt > 0)
        turn = reach * random.normal(size=lines) / max(bright - faint, points.x.std())
        turn[0] /= 3
        rows[:, SLOPE] += turn
        if posterior.model.offset:
            rows[:, OFFSET] -= turn * (faint, middle)[attempt % 2]
            rows[1:, OFFSET] += reach * random.normal(size=lines - 1) * (attempt % 4 == 3)
        rows[1:, VARIANCE] *= np.exp(random.uniform(-1, (1, 7)[attempt % 3 == 0], lines - 1))
        rows[:, BRIGHT] = rows[:, VARIANCE] * 2
        yield posterior.coordinates.position(rows)


def nearest_labelling(
    coordinates: Coordinates, shape: Gaussian, positions: Array
) -> tuple[Array, Array]:
    """Each of the positions relabelled to lie nearest to a Gaussian, and its distance in σ."""
    best, distance = positions, np.full(len(positions), np.inf)
    for order in coordinates.relabellings:
        trial = np.linalg.norm(shape.whiten(positions[:, order]), axis=1)
        best = np.where((trial < distance)[:, None], positions[:, order], best)
        distance = np.minimum(trial, distance)
    return best, distance


def _climb_closely(density: Density, posterior: LinePosterior, start: Array) -> Maximum:
    return climb(density, start, _widths(posterior), tolerance=1e-4)


def _has_turned_flat(posterior: LinePosterior, maximum: Maximum) -> bool:
    """Whether a line has fallen to zero slope, and so measures t in another direction than the rest.

    Where x is noisier than y, t runs along x for any ordinary slope, but along y for a flat line.
    The likelihood is a density in t, so such a line gains by the change of unit alone.
    """
    slopes = posterior.coordinates.values(maximum.position)["slope"]
    usual = posterior.line[0]
    flattest = float(np.abs(slopes).min())
    if len(slopes) == 1 or flattest > 0.01 * abs(usual):
        return False
    return bool(np.median(posterior.points.stretch(usual) / posterior.points.stretch(flattest)) > 2)


def _polish(posterior: LinePosterior, rough: Sequence[Maximum], count: int) -> list[Maximum]:
    """Climb on all the points from the highest, and from the heaviest: an empty line is low but wide."""
    starts = sorted(rough, key=lambda each: -posterior(each.position)[0])[:count]
    starts += sorted(rough, key=lambda each: -each.log_mass)[:1]
    return [_climb_closely(posterior, posterior, each.position) for each in dict.fromkeys(starts)]


def search(posterior: LinePosterior, random: np.random.Generator) -> Search:
    """Climb from every start on a thinned sample, and from the best results on all the points."""
    coordinates, widths = posterior.coordinates, _widths(posterior)
    thinned = LinePosterior(posterior.points.thinned(_THINNED), posterior.model, whole=posterior)
    rough = [
        climb(thinned, start, widths, tolerance=0.01, max_steps=60)
        for start in _starts(thinned, random)
    ]
    rough = distinct_in_any_order(rough, coordinates.relabellings, _SAME)
    if not rough:
        raise UserError(
            "the likelihood is zero at every start. Check the units, the noise and the priors."
        )
    turned = [each for each in rough if _has_turned_flat(thinned, each)]
    polished = _polish(posterior, [each for each in rough if each not in turned], _POLISHED)
    polished += _polish(posterior, turned, 1)
    maxima = distinct_in_any_order(polished, coordinates.relabellings, _SAME)
    heights = {each: posterior.likelihood(each.position)[0] for each in maxima}
    maxima = [each for each in maxima if not _has_turned_flat(thinned, each)] or maxima
    highest = max(heights[each] for each in maxima)
    contenders = [each.position for each in maxima if heights[each] > highest - 5]
    peaks = [_climb_closely(posterior.likelihood, posterior, position) for position in contenders]
    likeliest = max(peaks, key=lambda each: each.log_density)
    excess = max(heights.values()) - likeliest.log_density
    return Search(
        sorted(maxima, key=lambda each: -each.log_mass), likeliest, excess if excess > 1 else np.nan
    )


def slopes_by_direction(posterior: LinePosterior, position: Array) -> Array:
    """The slopes refitted with the scatter along x, and along y, over (direction, line)."""
    coordinates, slopes = posterior.coordinates, []
    values, points = coordinates.values(position), posterior.points
    main = float(values["slope"][values["fraction"].argmax()])
    places = [i for i, column in enumerate(coordinates.columns) if column in (VARIANCE, BRIGHT)]
    for axis in "xy":
        moved, start = points.with_noise_along(axis, main), position.copy()
        turned = LinePosterior(moved, posterior.model, posterior.team, whole=posterior)
        for line, slope in zip(coordinates.by_line(start), values["slope"], strict=True):
            ratio = moved.thinned(_THINNED).stretch(slope) / points.thinned(_THINNED).stretch(slope)
            # The same scatter.
            line[places] = np.minimum(line[places] + np.log(np.median(ratio)), 5)
        found = climb(turned, start, _widths(posterior), tolerance=0.01)
        slopes.append(coordinates.values(found.position)["slope"])
    return np.array(slopes)
