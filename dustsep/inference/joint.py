"""HMC over spectral parameters, template scales, gains and monopoles, with amplitudes integrated out.

θ is written as the stand-in sky's best θ for the spectral parameters, plus a whitened offset. That
takes out the steep, curved ridge between the two. The stand-in sky steers each trajectory, and one
pass over the real sky judges its end, so the draws are from the exact posterior.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dustsep.inference.anchor import SOFTEST_WALL, Anchor, inside_bounds
from dustsep.inference.calibration import Solved
from dustsep.inference.gibbs import ComponentSampler, Posterior
from dustsep.inference.minima import Minimum
from dustsep.inference.problem import Problem
from dustsep.inference.spectral import Profile, Space
from dustsep.sampling.density import Gaussian, covariance_root
from dustsep.sampling.diagnostics import Diagnostics, diagnose
from dustsep.sampling.hmc import Hmc, run_chain
from dustsep.sampling.streams import stream
from dustsep.settings import Array

_STRIDE_AT_BOUNDS = 4


class Joint(ComponentSampler):
    kind: Literal["joint"] = "joint"
    parameters: tuple[str, ...] | None = None  # by default, T and β of the free dust
    bounds: dict[str, tuple[float, float]] = {}
    warmup: Annotated[int, Field(ge=20, le=1_000_000)] = 30
    rms_draws: Annotated[int, Field(ge=2, le=100_000)] = 200  # whose maps' scatter joins the rms


@dataclass(frozen=True, eq=False)
class JointChain:
    values: Array  # (draw, parameter)
    theta: Array  # with the zero levels applied
    chi2: Array
    physical: Array
    divergences: int


class JointSampler:
    def __init__(self, problem: Problem, space: Space, best: Minimum, anchor: Anchor) -> None:
        from scipy.interpolate import CubicSpline

        self.problem, self.space, self.best, self._anchor = problem, space, best, anchor
        self.profile = Profile(problem.quick, space, problem.group.noise_oversampling)
        self.profile.tilt, self._size = best.tilt, len(space.names)
        basis = problem.calibrator(best.parameters).basis
        widening = np.sqrt(problem.group.noise_oversampling)
        self._offsets = basis @ np.linalg.inv(np.linalg.cholesky(anchor.hessian)).T * widening
        self._centre = basis @ anchor.offset
        self._judged = dict[bytes, tuple[Array, float, bool]]()
        # z = y + shear(y[softest]) straightens the ridge, and keeps volumes.
        shape, ridge = best.shape, anchor.ridge
        slope = shape.root @ shape.root[anchor.softest] / shape.widths[anchor.softest] ** 2
        bends = (
            ridge
            - shape.centre
            - np.outer(ridge[:, anchor.softest] - shape.centre[anchor.softest], slope)
        )
        along = ridge[:, anchor.softest]
        self._shape = inside_bounds(self.profile, shape.centre) if best.at_bounds else shape
        # Its last column is what the stand-in's log posterior lacks along the ridge.
        self._shear = CubicSpline([0, 1], np.zeros((2, self._size + 1)))
        if len(ridge) > 4 and best.is_stationary:
            self._shear = CubicSpline(along, np.column_stack([bends, anchor.corrections]))
            # The posterior along the ridge may be far wider than its curvature at the peak says.
            mean = np.average(along, weights=np.exp(anchor.heights))
            width = np.sqrt(np.average((along - mean) ** 2, weights=np.exp(anchor.heights)))
            extra = max(width**2 - shape.widths[anchor.softest] ** 2, 0) * np.outer(slope, slope)
            self._shape = Gaussian(
                shape.centre + slope * (mean - shape.centre[anchor.softest]),
                np.linalg.cholesky(shape.root @ shape.root.T + extra),
            )

        # Hard walls would need tiny steps. These only steer: `_exact` refuses what ends beyond them.
        self.profile.walls = np.maximum(2 / self._shape.widths, SOFTEST_WALL)
        self._shape = replace(self._shape, centre=np.clip(self._shape.centre, 1e-9, 1 - 1e-9))

    def _bent(self, position: Array) -> Array:
        return (
            position[..., : self._size] + self._shear(position[..., self._anchor.softest])[..., :-1]
        )

    def _steering(self, position: Array) -> tuple[float, Array]:
        value, gradient = self.profile(self._bent(position))
        offset = position[self._size :]
        along = position[self._anchor.softest]
        gradient[self._anchor.softest] += np.append(gradient, 1) @ self._shear(along, 1)
        return value + self._shear(along)[-1] - offset @ offset / 2, np.concatenate(
            [gradient, -offset]
        )

    def _exact(self, position: Array) -> float:
        problem, z = self.problem, self._bent(position)
        if not np.isfinite(log_prior := self.space.log_prior(z)):
            return -np.inf
        _, theta, model = self.profile.solution(z)
        theta = theta + self._centre + self._offsets @ position[self._size :]
        calibrator = problem.calibrator_of(model)
        sums = calibrator.sweep(
            problem.skies, theta, problem.team, requests=problem.statistics.requests
        )
        solved = Solved(theta, sums.chi2, True, sums, self._anchor.hessian, 1)
        fit = problem.describe(self.space.parameters(z), calibrator, solved, correlate=False)
        value = self.profile.scale * sums.chi2 + log_prior
        self._judged[np.float64(value).tobytes()] = (
            np.append(fit.monopole, theta[len(fit.gain) :]),
            sums.chi2,
            fit.physical,
        )
        return value

    def chain(self, settings: Joint, seed: int, index: int) -> JointChain:
        size = self._size + self._offsets.shape[1]
        centre, root = np.zeros(size), np.eye(size)
        centre[: self._size] = self._shape.centre
        root[: self._size, : self._size] = self._shape.root
        # At a bound, the posterior is far from Gaussian, and many trajectories end outside it.
        stride, target = (_STRIDE_AT_BOUNDS, 0.9) if self.best.at_bounds else (1, 0.7)
        draws, warmup = (
            min(stride * count, 1_000_000) for count in (max(settings.draws, 20), settings.warmup)
        )
        hmc = Hmc(draws=draws, warmup=warmup, target_acceptance=target)
        self._judged = {}
        chain = run_chain(
            self._steering, Gaussian(centre, root), hmc, stream(seed, "joint", index), self._exact
        )
        theta, chi2, physical = map(
            np.array,
            zip(
                *(self._judged[value.tobytes()] for value in chain.log_densities[::stride]),
                strict=True,
            ),
        )
        return JointChain(
            self.space.values(self._bent(chain.positions[::stride])),
            theta,
            chi2,
            physical,
            -(-chain.divergences // stride),
        )


@dataclass(frozen=True, eq=False)
class JointDraws:
    """Over (chain, draw)."""

    parameters: dict[str, Array]
    chi2: Array
    physical: Array
    diagnostics: Diagnostics


def gather(
    problem: Problem,
    names: list[str],
    chains: list[JointChain],
    at_best: Posterior,
    settings: Joint,
    seed: int,
) -> tuple[Posterior, JointDraws]:
    values = np.array([each.values for each in chains])
    theta = np.array([each.theta for each in chains])
    theta += at_best.level_scatter(theta[..., 0].size, stream(seed, "levels")).reshape(theta.shape)
    flat_values = values.reshape(-1, len(names))
    flat_theta = theta.reshape(-1, theta.shape[-1])
    variations = []
    for index in np.linspace(
        0, len(flat_theta) - 1, min(settings.rms_draws, len(flat_theta))
    ).astype(int):
        parameters = dict(zip(names, flat_values[index].tolist(), strict=True))
        variations.append(
            (
                parameters,
                problem.sky.at(parameters).design(
                    problem.sky.gains(flat_theta[index]), flat_theta[index]
                ),
            )
        )
    spread = covariance_root(np.atleast_2d(np.cov(flat_theta.T)))
    watched = np.concatenate([values, theta[..., len(problem.sky.bands) :]], axis=2)
    draws = JointDraws(
        dict(zip(names, np.moveaxis(values, 2, 0), strict=True)),
        np.array([each.chi2 for each in chains]),
        np.array([each.physical for each in chains]),
        diagnose(watched, sum(each.divergences for each in chains)),
    )
    acceptance = float((np.diff(values[..., 0], axis=1) != 0).mean())
    return replace(
        at_best, draws=theta, spread=spread, acceptance=acceptance, variations=tuple(variations)
    ), draws
