"""The joint posterior's shape about its best point: its ridge, and the bounds that cut it."""

from dataclasses import dataclass

import numpy as np

from dustsep.inference.calibration import positive_part
from dustsep.inference.minima import Minimum
from dustsep.inference.problem import Problem
from dustsep.inference.spectral import Profile, Space
from dustsep.likelihood.design import REGION
from dustsep.sampling.density import Gaussian
from dustsep.sampling.maxima import climb
from dustsep.settings import Array

_ANCHOR_STEPS = 5
SOFTEST_WALL = 20.0
_RIDGE_POINTS, _RIDGE_DROP = 25, 12.0


@dataclass(frozen=True, eq=False)
class Anchor:
    """What is measured once about the best point, for every chain."""

    hessian: Array  # of the real sky, in θ
    offset: Array  # its best θ less the stand-in's
    softest: int  # the coordinate that is least constrained
    ridge: Array  # (point, coordinate): the best z along it
    heights: Array  # the real sky's log posterior there, less the peak's
    corrections: Array  # that, less the stand-in's


def _trace_ridge(profile: Profile, shape: Gaussian, softest: int) -> Array:
    """The ridge can curve too much for one Gaussian, as it does when nearby dust is freed."""
    others = np.arange(len(shape.centre)) != softest
    along = shape.root @ shape.root[softest] / shape.widths[softest]  # 1σ along the straight ridge
    points = [shape.centre]
    for direction in (1, -1) if others.any() else ():
        before = shape.centre - direction * along
        z = shape.centre
        peak = profile(shape.centre)[0]
        for _ in range(_RIDGE_POINTS):
            before, z = z, 2 * z - before

            def across(rest: Array, z: Array = z) -> tuple[float, Array]:
                z[others] = rest
                value, gradient = profile(z.copy())
                return value, gradient[others]

            found = climb(across, z[others], 1e-4, reach=0.15)
            z[others] = found.position
            if not (0 <= z[softest] <= 1 and np.isfinite(found.log_density)):
                break
            points.append(z)
            if found.log_density < peak - _RIDGE_DROP:
                break
    return np.array(sorted(points, key=lambda z: z[softest]))


def inside_bounds(profile: Profile, peak: Array) -> Gaussian:
    """The shape of a posterior that a bound cuts."""
    profile.walls = np.full(len(peak), SOFTEST_WALL)
    shape, push = profile.shape_at(peak), np.abs(profile(peak)[1])
    for index in np.flatnonzero(np.minimum(peak, 1 - peak) < shape.widths):
        # From a wall it falls off as a half Gaussian, or sooner if it is pressed against it.
        covariance, width = shape.root @ shape.root.T, shape.widths[index]
        reach, along = 1 / (1.25 / width + push[index]), covariance[index] / width**2
        inward = np.clip(shape.centre[index], reach, 1 - reach) - shape.centre[index]
        covariance -= (width**2 - reach**2) * np.outer(along, along)
        shape = Gaussian(shape.centre + inward * along, np.linalg.cholesky(covariance))
    return shape


def measure_anchor(problem: Problem, space: Space, best: Minimum) -> Anchor:
    profile = Profile(problem.quick, space, problem.group.noise_oversampling)
    calibrator = problem.calibrator(best.parameters)
    theta = profile.solution(best.shape.centre)[1]
    profile.tilt = best.tilt
    softest = int(np.argmax(best.shape.widths))
    offset = np.zeros(calibrator.basis.shape[1])
    for _ in range(_ANCHOR_STEPS):
        here = theta + calibrator.basis @ offset
        hessian = positive_part(calibrator.hessian(problem.skies, here, REGION, problem.team))
        gradient = calibrator.basis.T @ calibrator.sweep(problem.skies, here, problem.team).gradient
        offset -= (step := np.linalg.solve(hessian, gradient))
        if step @ gradient < 100:  # in χ²; from so near, one step lands
            break
    ridge = _trace_ridge(profile, best.shape, softest)
    heights = np.array([profile.scale * problem.fit(space.parameters(z)).chi2 for z in ridge])
    corrections = heights - [profile(z)[0] for z in ridge]
    is_known = np.isfinite(heights)
    ridge, heights, corrections = ridge[is_known], heights[is_known], corrections[is_known]
    return Anchor(
        hessian,
        offset,
        softest,
        ridge,
        heights - heights.max(),
        corrections - corrections[heights.argmax()],
    )
