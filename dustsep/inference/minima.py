"""The minima of χ² in the spectral parameters: found on the stand-in sky, polished on the real one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.problem import PointFit, Problem
from dustsep.inference.spectral import Profile, Space, default_parameters
from dustsep.sampling.density import Gaussian
from dustsep.sampling.maxima import Maximum, distinct
from dustsep.settings import Array

_STARTS = 16
_POLISHED = 4
_MAX_POLISHES = 12
_RIVAL_CHI2 = 1000.0  # on the stand-in sky, times the reduced χ²


@dataclass(frozen=True, eq=False)
class Minimum:
    """Of the real sky's χ²."""

    parameters: dict[str, float]
    fit: PointFit
    shape: Gaussian  # in z
    tilt: Array
    widths: dict[str, float]  # from the curvature
    at_bounds: list[str]
    is_stationary: bool  # or else it is as far as a descent stayed physical


def _set_tilt(problem: Problem, profile: Profile, shape: Gaussian) -> None:
    """Give the stand-in's χ² the real one's gradient at the centre of `shape`."""
    root = shape.root * np.minimum(1, 0.01 / np.abs(shape.root).max(axis=0))
    gaps = []
    for z in np.vstack([shape.centre + root.T, shape.centre - root.T]):
        parameters = profile.space.parameters(z)
        exact = problem.calibrate(parameters, problem.calibrator(parameters), 1e-4)
        gaps.append(profile.scale * (exact.chi2 - profile.solution(z)[0]))
    profile.tilt = np.linalg.solve(
        root.T, np.nan_to_num(np.subtract(*np.split(np.array(gaps), 2))) / 2
    )


def polish(problem: Problem, profile: Profile, start: Array) -> Minimum:
    """Climb on the tilted stand-in. A move stands only if the real sky is better, and as physical."""
    space, z = profile.space, np.clip(start, 0, 1)
    fit, is_stationary = problem.fit(space.parameters(z)), False
    for _ in range(_MAX_POLISHES):
        _set_tilt(problem, profile, shape := profile.shape_at(z))
        goal = np.clip(profile.climb(z, shape.root).position, 0, 1)
        is_stationary = bool(
            np.linalg.norm(shape.whiten(goal)) < 3 * np.sqrt(max(1, fit.chi2 / fit.dof))
        )
        for share in 0.5 ** np.arange(1 if is_stationary else 6):
            trial = problem.fit(space.parameters(moved := space.ordered(z + share * (goal - z))))
            if trial.chi2 < fit.chi2 and trial.physical >= fit.physical:
                z, fit = moved, trial
                break
        if is_stationary or fit is not trial:
            break
    shape = profile.shape_at(z)
    tilt = profile.tilt
    profile.tilt = np.zeros(len(z))
    at_bounds = [
        name
        for name, gap in zip(space.names, np.minimum(z, 1 - z) / shape.widths, strict=True)
        if gap < 1
    ]
    widths = dict(zip(space.names, (shape.widths * np.abs(space.slopes(z))).tolist(), strict=True))
    return Minimum(
        space.parameters(z), fit, shape, tilt, widths, at_bounds, is_stationary and not at_bounds
    )


def _are_apart(first: Array, second: Array) -> bool:
    return bool(np.abs(first - second).max() > 0.02)


def _distinct(maxima: Sequence[Maximum]) -> list[Maximum]:
    return distinct(maxima, lambda kept, other: _are_apart(kept.position, other.position))


def _rough_maxima(profile: Profile, starts: Sequence[Array]) -> list[Maximum]:
    """Climb from each start on the stand-in sky."""
    maxima = []
    for start in starts:
        found = profile.climb(np.clip(start, 1e-3, 1 - 1e-3), tolerance=0.02, max_steps=60)
        maxima.append(
            replace(found, shape=replace(found.shape, centre=profile.space.ordered(found.position)))
        )
    return _distinct([profile.climb(each.position) for each in _distinct(maxima)[: 2 * _POLISHED]])


def _spread_starts(size: int) -> list[Array]:
    """Points that fill the prior evenly."""
    from scipy.stats import qmc

    return list(0.05 + 0.9 * qmc.Halton(size, scramble=False).random(_STARTS + 1)[1:])


def find_minima(problem: Problem, space: Space, more_starts: Sequence[Array] = ()) -> list[Minimum]:
    """The best physical minimum first, and then its rivals in order of χ²."""
    if not problem.has_stand_in:
        raise UserError(
            "too few pixels have all of the bands for a search of the spectral parameters. Use a grid."
        )
    oversampling = problem.group.noise_oversampling
    inner = [
        name for name in space.names if name in default_parameters(problem.sky.components)
    ] or space.names
    # The free maps' own spectra come first, as they have the rival minima. The rest then follow.
    places = [space.names.index(name) for name in inner]
    own = space.position(space.own)
    small = Profile(
        problem.quick,
        Space(
            problem,
            inner,
            {name: tuple(space.limits[place]) for name, place in zip(inner, places, strict=True)},
        ),
        oversampling,
    )
    maxima = _rough_maxima(
        small, [z[places] for z in (own, *more_starts)] + _spread_starts(len(inner))
    )
    if not maxima:
        raise UserError(
            "no start inside the prior gives a fit. Check the model's values and the bounds."
        )
    allowed = _RIVAL_CHI2 / 2 * max(1, maxima[0].log_density / small.scale / problem.dof)
    minima = []
    for each in maxima[:_POLISHED]:
        if each.log_density > maxima[0].log_density - allowed or inner != space.names:
            start = own.copy()
            start[places] = each.position
            minima.append(polish(problem, Profile(problem.quick, space, oversampling), start))
    lowest = np.nanmin([each.fit.chi2 for each in minima])
    minima = [each for each in minima if each.fit.chi2 < lowest + 2 * allowed * oversampling]
    minima.sort(key=lambda each: (not each.fit.physical, np.nan_to_num(each.fit.chi2, nan=np.inf)))
    return [
        each
        for index, each in enumerate(minima)
        if all(_are_apart(each.shape.centre, other.shape.centre) for other in minima[:index])
    ]
