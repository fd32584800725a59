"""A whole fit of fields: their resolution, and what else the data ask to be freed."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dustsep.inference.varying.descent import Reached, newton_step
from dustsep.inference.varying.fit import FieldFit
from dustsep.inference.varying.fitter import FieldFitter
from dustsep.inference.varying.objective import FieldObjective
from dustsep.inference.varying.smoothness import Smoothness
from dustsep.likelihood.varying.likelihood import Position
from dustsep.model.parameters import Space
from dustsep.model.variation import FINEST_NSIDE, MAX_CELLS, SkyField
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.cells import patches

# The shares of their values that the data must determine for patches to be halved, or quartered.
_RESOLVED, _WELL_RESOLVED = 0.04, 0.5
_TOLERABLE_MISFIT = 2.0
_DECISIVE, _FOR_EACH = 25.0, 3.0  # the fall in χ² that frees some parameters
_ABSURD = 16.0  # what each of those may add to the priors' penalty

Stage = tuple[FieldObjective, Reached]


def _finer(fields: Sequence[SkyField], factors: Mapping[int, int]) -> list[SkyField] | None:
    """The fields, with the nside of those at some places multiplied; or None if none can be finer."""
    finer, room = list(fields), MAX_CELLS - sum(each.cells.count for each in fields if each.cells)
    for index, field in enumerate(fields):
        if old := field.cells if factors.get(field.place, 1) > 1 else None:
            nside = min(
                old.nside * factors[field.place], FINEST_NSIDE, math.isqrt(old.pixel_count // 12)
            )
            if 0 < (added := sphere.pixel_count(nside) - old.count) <= room:
                finer[index], room = (
                    replace(field, cells=patches(nside, old.pixel_count)),
                    room - added,
                )
    return None if finer == list(fields) else finer


def _averaged(fit: FieldFit, objective: FieldObjective) -> Reached:
    """A start that has a fit's values, with its local fields averaged where they now have cells."""
    old, position, region = fit.objective, fit.point.position, objective.problem.region
    local = dict(zip((each.place for each in old.likelihood.local), position.local, strict=True))
    cells = {
        each.place: position.cells[part] for each, part in zip(old.fields, old.parts, strict=True)
    }
    for field, layout in zip(objective.fields, objective.likelihood.layouts, strict=True):
        if field.place in local:
            cells[field.place] = layout.means(local.pop(field.place), region)
    joined = np.concatenate([cells[each.place] for each in objective.fields])
    left = np.array(list(local.values()), np.float32).reshape(-1, len(region))
    return Reached(Position(position.vector, joined, left), Smoothness.first(len(cells)), False)


def _smooth_start(
    fitter: FieldFitter, fields: Sequence[SkyField], vector: Array, chosen: Collection[int]
) -> Stage:
    """Start smooth fields from a fit in each pixel, on the largest patches that can follow that.

    On bright sky, patches that are too large leave a misfit that would throw all else far off.
    """
    loose = [each.in_each_pixel(vector[each.place]) if each.is_smooth else each for each in fields]
    problem, entries = fitter.problem, fitter.problem.sky.parameters.entries
    calibration = [place for place in fitter.places if entries[place].role != "spectral"]
    first = FieldFitter(problem, calibration, fitter.remember, tolerance=1.0).fit(loose, vector)
    while True:
        objective = fitter.objective(fields, vector)
        start, finer = _averaged(first, objective), _finer(fields, dict.fromkeys(chosen, 2))
        if finer is None:
            return objective, start
        point = objective.evaluate(start.position)
        saving = newton_step(objective, point, start.smoothness).promise * problem.oversampling
        if point.sums.chi2 - saving < _TOLERABLE_MISFIT * first.misfit * problem.pixel_dof:
            return objective, start
        fields = finer


def _refined(fitter: FieldFitter, fit: FieldFit, chosen: Collection[int]) -> Stage | None:
    """Go on with finer patches for those of the `chosen` fields that the data resolve."""
    old, position, factors = fit.objective, fit.point.position, {}
    for index, (field, part) in enumerate(zip(old.fields, old.parts, strict=True)):
        if field.place in chosen:
            share = fit.used_dof[index] / np.count_nonzero(old.region_counts[part])
            factors[field.place] = 4 if share > _WELL_RESOLVED else 2 if share > _RESOLVED else 1
    if not (fields := _finer(old.likelihood.fields, factors)):
        return None
    new = fitter.objective(fields, position.vector)
    repeats = np.diff(new.likelihood.edges) // np.diff(old.likelihood.edges)
    cells = np.repeat(position.cells, repeats[old.owners])
    return new, Reached(position._replace(cells=cells), fit.smoothness, False)


def _freed(fitter: FieldFitter, fit: FieldFit, wider: FieldObjective) -> FieldFit:
    """The fit with more global parameters, if the data ask for them."""
    added, position, space = (
        len(wider.space) - len(fit.objective.space),
        fit.point.position,
        wider.space,
    )
    if added <= 0:
        return fit
    needed = _DECISIVE + _FOR_EACH * added
    if newton_step(wider, wider.evaluate(position), fit.smoothness).promise < needed * fit.misfit:
        return fit
    other = fitter.converge(wider, Reached(position, fit.smoothness, False))
    new = Space(space.parameters, {*space.places} - {*fit.objective.space.places})
    is_better = 2 * (other.ln_evidence - fit.ln_evidence) > needed * other.misfit
    # Shifts far outside their priors have taken up some other fault.
    return other if is_better and new.penalty(new.position(other.vector)) < _ABSURD * added else fit


def fit_fields(
    fitter: FieldFitter,
    fields: Sequence[SkyField],
    vector: Array,
    chosen: Collection[int] = (),
    optional: Sequence[Sequence[int]] = (),
) -> FieldFit:
    """Fit from a vector's values.

    The fields at the `chosen` places get ever finer patches while the data resolve them. Each
    `optional` group of places is freed if the data ask for it.
    """
    fits_levels, more = False, list[int]()
    if any(each.is_smooth for each in fields):
        fit = fitter.converge(*_smooth_start(fitter, fields, vector, chosen))
        while stage := _refined(fitter, fit, chosen):
            del fit  # its factors are large
            fit = fitter.converge(*stage)
    else:
        fit = fitter.fit(fields, vector)
        # A smoothness prior would raise a level without end, as that makes every change look smaller.
        if fitter.problem.sky.has_free_monopole.any():
            wider = fitter.objective(fields, vector, fits_levels=True)
            fit = _freed(fitter, fit, wider)
            fits_levels = fit.objective is wider
    for group in optional:
        wider = fitter.objective(
            fit.objective.likelihood.fields, vector, [*more, *group], fits_levels=fits_levels
        )
        fit = _freed(fitter, fit, wider)
        more += group if fit.objective is wider else []
    return fit
