"""The one error to quote for each parameter, and what it adds to the maps.

It is the posterior's rms about the best point, so it covers the noise, every nuisance parameter
and the ridges between them. It is widened where the jackknife or χ² shows more scatter than noise,
reaches any rival minimum that fits as well, and includes the bias from any misfit that was found.
"""

from dataclasses import dataclass

import numpy as np

from dustsep.inference.jackknife import LocalErrors
from dustsep.inference.landscape import Landscape
from dustsep.inference.misfit import Misfit
from dustsep.inference.objective import Objective
from dustsep.inference.problem import Problem
from dustsep.inference.ridges import resampled
from dustsep.inference.search import DELTA_CHI2, Minimum
from dustsep.likelihood.compressed import CompressedSky
from dustsep.model.parameters import Space
from dustsep.settings import Array

LIMIT_ERRORS = 2.0  # from a value at its bound to the limit that is quoted

_CORRELATED_EXCESS = 1.4  # of the jackknife's variance in all directions; noise gives 1 ± 0.1
_CHANCE_EXCESS = 2.5  # the same for one parameter, which a few bright regions can give
_WARMER = 1.3  # less widening than this scales the errors, and spares a second posterior
_FEW_DRAWS = 20.0
_NEAREST_RIVAL = 1.9  # in errors; one that is worse by Δχ² lies √Δχ² errors away at most
_TAIL_SHARE, _TAIL_REACH = 0.1, 1.5


@dataclass(frozen=True, eq=False)
class Errors:
    """Arrays are over the vector of parameters. They are 0 for what was held."""

    quoted: Array
    noise: Array  # from the curvature alone
    jackknife: Array  # NaN if there was none
    widening: float  # of the variance, for a poor fit
    misfit: Misfit
    # (plane, free map, source, source): a pixel's variance gains sourcesᵀ C sources.
    map_covariance: Array
    map_moves: Array  # (move, plane, free map, source): independent 1σ changes, from the parameters


class Widening:
    """How much the variances must grow where the sky scatters more than its noise."""

    def __init__(
        self, local: LocalErrors, misfit: Misfit, reduced_chi2: float, space: Space
    ) -> None:
        self.local, self.misfit = local, misfit
        self.is_poor = (
            bool(misfit.causes) or misfit.noise_factor > 1 or local.excess > _CORRELATED_EXCESS
        )
        ratios = np.nan_to_num(local.jackknife / local.noise, nan=1.0) ** 2
        ratios = np.where(self.is_poor | (ratios > _CHANCE_EXCESS), ratios, 1.0)
        self.factors = np.maximum(ratios, max(1.0, reduced_chi2))  # for each coordinate
        of_interest = space.is_spectral if space.is_spectral.any() else np.ones(len(space), bool)
        self.typical = float(np.median(self.factors[of_interest])) if len(space) else 1.0
        self.temperature = self.typical if self.typical > _WARMER else 1.0


def _map_changes(problem: Problem, best: Array, vectors: Array) -> Array:
    """How the free maps at each vector differ from those at the best, over (vector, plane, map, source)."""
    sky = problem.sky
    matrices = sky.matrix(np.vstack([best, vectors]))[..., : sky.main_count]
    changes, planes = (matrices[0] - matrices[1:]).swapaxes(1, 2), range(len(sky.plane_weights))
    return np.stack([sky.estimators(matrices[1:], plane) @ changes for plane in planes], axis=1)


def _bias(problem: Problem, space: Space, best: Minimum, misfit: Misfit) -> Array:
    """Where the fit ends if the misfit's causes are added to the sky once more, which doubles their bias."""
    if not (len(space) and isinstance(best.guide, CompressedSky)):
        return best.vector
    free, causes = len(problem.sky.free), misfit.causes
    signals = np.transpose([each.spectrum * each.rms * (not each.is_template) for each in causes])
    known = np.zeros((len(problem.sky.templated) + 1, len(causes)))
    for column, each in enumerate(causes):
        if each.is_template:
            known[each.source - free, column] = each.rms
    objective = Objective(
        problem.sky, best.guide.plus(signals, known), space, best.vector, problem.oversampling
    )
    found = objective.minimise(space.position(best.vector[None]), 0.05, problem.dof)
    return objective.vectors(space.ordered(found.position))[0]


def _posterior_scatter(
    landscape: Landscape, best: Minimum, is_poor: bool
) -> tuple[Array, Array, list[Minimum]]:
    """Vectors and their weights; and the rivals that count. Positivity is a prior only for a good fit."""
    draws, physical = landscape.draws, landscape.draws.where(landscape.physical)
    is_restricted = best.fit.physical and not is_poor and physical.effective > _FEW_DRAWS
    weights = (physical if is_restricted else draws).weights
    if not weights.any():  # pressed against several bounds at once, so every proposal fell outside
        weights = np.full(len(weights), 1 / len(weights))
    rivals = [
        each
        for each in landscape.found.minima
        if landscape.excess(each) - landscape.excess(best) < DELTA_CHI2
        and (each.fit.physical or not is_restricted)
    ]
    return landscape.objective.vectors(draws.position[weights > 0]), weights[weights > 0], rivals


def _tamed(moves: Array, sources: Array) -> Array:
    """Equally weighted changes of the maps, with the farthest of them drawn in.

    Where two spectra all but coincide the maps are boundless, and a few such draws would set the rms.
    """
    sizes = np.linalg.norm(moves @ sources, axis=-1, keepdims=True) + 1e-300
    return moves * np.minimum(1, _TAIL_REACH * np.quantile(sizes, 1 - _TAIL_SHARE, axis=0) / sizes)


def _map_covariance(problem: Problem, centre: Array, moves: Array, misfit: Misfit) -> Array:
    """What some independent changes of the maps, and the misfit's own emission, add to their variance."""
    covariance = moves.transpose(1, 2, 3, 0) @ moves.transpose(1, 2, 0, 3)
    for plane, own in enumerate(covariance):
        estimator = problem.sky.estimators(problem.sky.matrix(centre), plane)
        for cause in misfit.causes:
            own[:, cause.source, cause.source] += (cause.size * estimator @ cause.spectrum) ** 2
    return covariance


def quoted_errors(
    problem: Problem,
    space: Space,
    best: Minimum,
    widening: Widening,
    steps: Array,
    landscape: Landscape | None,
    rms_draws: int,
) -> Errors:
    """`steps` are independent 1σ changes of the levelled vector that no `landscape` accounts for.

    The maps' errors come from `rms_draws` draws of the posterior.
    """
    centre, levels, misfit = best.fit.vector, problem.levels, widening.misfit
    factors = np.full(len(centre), widening.typical)
    factors[space.places] = widening.factors
    variance, weights = (steps**2).sum(axis=0) * factors, np.full(len(steps), widening.typical)
    moves = _map_changes(problem, centre, centre + steps)
    if landscape:
        vectors, drawn, rivals = _posterior_scatter(landscape, best, widening.is_poor)
        changes = levels.follow(vectors, centre) - centre
        variance += drawn @ changes**2 * np.maximum(factors / widening.temperature, 1)
        for each in rivals:
            gap = max(_NEAREST_RIVAL**2, landscape.excess(each) - landscape.excess(best))
            variance = np.maximum(variance, (each.fit.vector - centre) ** 2 / gap)
        drawn_moves = _map_changes(
            problem, centre, centre + changes[np.repeat(*resampled(drawn, rms_draws, 0.5))]
        )
        moves = np.vstack([moves, _tamed(drawn_moves, misfit.sources)])
        weights = np.append(
            weights, np.full(rms_draws, widening.typical / widening.temperature / rms_draws)
        )
    if misfit.causes:
        bias = levels.follow(_bias(problem, space, best, misfit)[None], centre)
        moves, weights = (
            np.vstack([moves, _map_changes(problem, centre, bias)]),
            np.append(weights, 1),
        )
        variance += (bias[0] - centre) ** 2
    quoted, (noise, jackknife) = np.sqrt(variance), np.zeros((2, len(centre)))
    ranges = [each.bounds[1] - each.bounds[0] for each in space.entries]
    quoted[space.places] = np.minimum(quoted[space.places], ranges)
    noise[space.places], jackknife[space.places] = widening.local.noise, widening.local.jackknife
    moves *= np.sqrt(weights)[:, None, None, None]
    covariance = _map_covariance(problem, centre, moves, misfit)
    return Errors(quoted, noise, jackknife, widening.typical, misfit, covariance, moves)
