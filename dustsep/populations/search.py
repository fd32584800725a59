"""Finding a mixture's maxima. The posterior is narrow and has several, so many starts are tried."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dustsep.errors import UserError
from dustsep.populations.posterior import Posterior
from dustsep.sampling.density import Gaussian
from dustsep.sampling.maxima import Maximum, climb, distinct_in_any_order, glide
from dustsep.settings import Array

MANY_COORDINATES = 40  # beyond this, the curvature is too costly to take at every step

_THINNED = 4096  # points that the starts are climbed on
_SAME = 1.0  # maxima closer than this many σ are one
_HOPELESS = 50.0  # a rough maximum this far below the best, on all the points, is not polished


@dataclass(frozen=True, eq=False)
class Search:
    """The maxima of one model."""

    maxima: list[Maximum]  # of the posterior, the one with the most mass first
    likeliest: Maximum  # the best fit, with its ln L
    flat_excess: float  # ln L above that, at a maximum that is not admissible; or NaN


def nearest_labelling(
    relabellings: Array, shape: Gaussian, positions: Array
) -> tuple[Array, Array]:
    """Return each of the positions relabelled to lie nearest to a Gaussian, and its distance in σ."""
    best, distance = positions, np.full(len(positions), np.inf)
    for order in relabellings:
        trial = np.linalg.norm(shape.whiten(positions[:, order]), axis=1)
        best = np.where((trial < distance)[:, None], positions[:, order], best)
        distance = np.minimum(trial, distance)
    return best, distance


def _climb_roughly(thinned: Posterior, start: Array) -> Maximum:
    if thinned.size <= MANY_COORDINATES:
        return climb(thinned, start, thinned.widths, tolerance=0.01, max_steps=60)
    widths = np.diag(thinned.widths / math.sqrt(len(thinned.points)))
    position = glide(thinned, Gaussian(start, widths), 120)
    return Maximum(thinned(position)[0], Gaussian(position, 10 * widths))


def _polish(posterior: Posterior, rough: Sequence[Maximum], count: int) -> list[Maximum]:
    """Climb on all the points from the highest, and from the heaviest: an empty line is low but wide."""
    heights = {each: posterior(each.position)[0] for each in rough}
    starts = sorted(rough, key=lambda each: -heights[each])[:count]
    if posterior.size <= MANY_COORDINATES:
        starts += sorted(rough, key=lambda each: -each.log_mass)[:1]
        return [
            climb(posterior, each.position, posterior.widths, tolerance=1e-4)
            for each in dict.fromkeys(starts)
        ]
    # A fit to a few of the points falls short on all of them, by an amount that varies.
    slack = _HOPELESS + math.sqrt(posterior.size) * len(posterior.points) / _THINNED
    return posterior.team_for(count).map(
        lambda each: climb(
            posterior, each.position, each.shape.root, reach=1.0, max_steps=12, glide_steps=40
        ),
        [each for each in starts[: count // 2] if heights[each] > heights[starts[0]] - slack],
    )


def search(
    posterior: Posterior, random: np.random.Generator, fewer: Callable[[], Maximum] | None = None
) -> Search:
    """Climb from every start on a thinned sample, and from the best results on all the points.

    `fewer` gives the best maximum of the same model with one population less, if that is needed.
    """
    thinned, orders = posterior.thinned(_THINNED), posterior.relabellings
    team = posterior.team_for(1) if posterior.size > MANY_COORDINATES else thinned.team
    rough = team.map(lambda start: _climb_roughly(thinned, start), thinned.starts(random))
    if not (rough := distinct_in_any_order(rough, orders, _SAME)):
        raise UserError(
            "the likelihood is zero at every start. Check the units, the noise and the priors."
        )
    odd = [each for each in rough if not thinned.is_admissible(each.position)]
    polished = _polish(posterior, [each for each in rough if each not in odd], 6)
    maxima = distinct_in_any_order(polished + _polish(posterior, odd, 1), orders, _SAME)
    heights = {each: posterior.likelihood(each.position)[0] for each in maxima}
    maxima = [each for each in maxima if thinned.is_admissible(each.position)] or maxima
    highest = max(heights[each] for each in maxima)
    peaks = [posterior.likeliest(each) for each in maxima if heights[each] > highest - 5]
    likeliest = max(peaks, key=lambda each: each.log_density)
    excess = max(heights.values()) - likeliest.log_density
    maxima += posterior.with_empty_line(fewer) if fewer else []
    return Search(
        sorted(maxima, key=lambda each: -each.log_mass), likeliest, excess if excess > 1 else np.nan
    )
