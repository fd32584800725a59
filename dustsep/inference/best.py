"""The best point of a run: where it is, its errors, and the chain of its gains and monopoles."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.calibration import Calibrated
from dustsep.inference.errors import Errors, Widening, quoted_errors
from dustsep.inference.jackknife import local_errors
from dustsep.inference.landscape import Landscape
from dustsep.inference.misfit import find_misfit
from dustsep.inference.problem import PointFit, Problem
from dustsep.inference.search import Found, Minimum, anchored, find_minima
from dustsep.inference.settings import ComponentSampler
from dustsep.model.laws import SCALE
from dustsep.model.parameters import Bounds, Parameters, Space
from dustsep.settings import Array

_BEST_TOLERANCE = 1e-4
_GAUSSIAN_ACCEPTANCE = 0.9


class Freedom(NamedTuple):
    """What a search fits, and the groups of places in the vector that it may free as well."""

    space: Space
    optional: list[list[int]]


def freedom_of(
    problem: Problem,
    scanned: Mapping[str, Iterable[float]],
    bounds: Mapping[str, Bounds],
    *,
    frees_more: bool,
    has_fields: bool = False,
) -> Freedom:
    """All that has a `fit`, and the named parameters unless they are held.

    Their default bounds are widened to hold the values that were `scanned`, but not beyond the
    physical temperatures.
    """
    entries = list(problem.sky.parameters.entries)
    for place, each in enumerate(entries[problem.sky.parameters.spectral]):
        if each.name in scanned and each.is_fitted is None:
            each = replace(each, is_fitted=True)
        each = each if each.is_reciprocal else each.covering(scanned.get(each.name, ()))
        entries[place] = replace(each, bounds=bounds.get(each.name, each.bounds))
    layout = Parameters(entries)
    fitted = [*layout.places("spectral"), *layout.places("shift"), *layout.places("line")]
    optional = [[place] for place in layout.places("spectral", None) if entries[place].key == SCALE]
    optional += [layout.places("shift", None) + layout.places("line", None)]
    space = Space(layout, [*fitted, *problem.space.places])
    return Freedom(
        space, [group for group in optional if group and (fitted or has_fields) and frees_more]
    )


@dataclass(frozen=True, eq=False)
class Conditional:
    """The posterior of the gains and monopoles, with all else held at the best point."""

    fit: PointFit
    steps: Array  # rows are independent 1σ changes of the vector, with the zero levels applied
    level_steps: Array  # the last of those, which come from noise in the zero levels alone
    draws: Array  # (chain, draw, parameter)
    acceptance: float


def conditional(
    problem: Problem, vector: Array, settings: ComponentSampler, seed: int
) -> Conditional:
    """Converge the gains and monopoles, and run their chain with the real sky's curvature."""
    fit = problem.fit_points(vector[None], tolerance=_BEST_TOLERANCE)
    if not np.isfinite(fit.chi2[0]):
        raise UserError("at the best point, two components have the same spectrum.")
    jacobian = problem.calibrator.equations(problem.exact, fit.vector)[1]
    spread = problem.calibrator.spread(
        problem.exact, Calibrated(fit.vector, fit.chi2, fit.converged, jacobian, fit.passes)
    )
    gibbs = problem.gibbs(settings.chains, settings.draws, seed)
    chains = gibbs.run(fit.vector, problem.sky.matrix(fit.vector), fit.vector, spread)
    root = chains.root[0]
    steps, draws = np.zeros((root.shape[1], len(vector))), np.tile(fit.vector[0], (*gibbs.shape, 1))
    steps[:, gibbs.places] = root.T
    draws[..., gibbs.places] += gibbs.offsets(chains, 0)
    level_steps = steps[len(problem.space) :]
    if chains.acceptance[0] < _GAUSSIAN_ACCEPTANCE:
        steps = (draws - fit.vector[0]).reshape(-1, len(vector)) / np.sqrt(np.prod(gibbs.shape))
    return Conditional(fit[0], steps, level_steps, draws, float(chains.acceptance[0]))


@dataclass(frozen=True, eq=False)
class Best:
    """The best point. Without a search it is the given one, and has no rivals."""

    space: Space  # of all that was fitted
    freed: list[int]
    point: Minimum
    rivals: list[Minimum]
    conditional: Conditional
    errors: Errors

    @property
    def vector(self) -> Array:
        """The values of all parameters, with the zero levels applied."""
        return self.conditional.fit.vector

    @property
    def at_bounds(self) -> dict[int, int]:
        """The places of the parameters that lie on a bound, with the sign of the way inward."""
        entries = zip(self.space.places.tolist(), self.space.entries, strict=True)
        return {
            place: way for place, each in entries if (way := each.inward_from(self.vector[place]))
        }


class Explored(NamedTuple):
    """A best point, with what the joint sampler goes on from."""

    best: Best
    landscape: Landscape | None


def find_best(
    problem: Problem,
    freedom: Freedom,
    starts: Array,
    settings: ComponentSampler,
    seed: int,
    *,
    with_jackknife: bool = True,
) -> Explored:
    """Search from some vectors. If only gains and monopoles are free, the first is the best point."""
    if is_searched := not freedom.space.is_linear:
        found = find_minima(problem, freedom.space, starts, freedom.optional)
    else:
        own = conditional(problem, starts[0], settings, seed)
        point = Minimum(
            own.fit.vector, own.fit.chi2 / problem.oversampling, own.fit, True, problem.guide
        )
        found = Found(freedom.space, [point], np.empty((0, len(freedom.space))), [])
    point, space, landscape = found.minima[0], found.space, None
    misfit = find_misfit(problem, point.fit.vector)
    local = local_errors(problem, space, point.vector, with_jackknife=with_jackknife)
    widening = Widening(local, misfit, point.fit.chi2 / problem.dof, space)
    if is_searched:
        landscape = Landscape(problem, found, problem.oversampling * widening.temperature, seed)
        point = landscape.best()
        own = conditional(problem, point.vector, settings, seed)
    elif misfit.causes:
        point = replace(point, guide=anchored(problem, point.vector))
    # Split masks define no posterior, so their sandwich errors are added to that of the region.
    steps = own.level_steps if is_searched and not problem.coverage.is_split else own.steps
    errors = quoted_errors(
        problem, space, replace(point, fit=own.fit), widening, steps, landscape, settings.rms_draws
    )
    rivals = [each for each in found.minima if each is not point]
    return Explored(Best(space, found.freed, point, rivals, own, errors), landscape)
