"""How far the fit moves when an assumption about the instrument is shifted."""

from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

import numpy as np

from dustsep.inference.best import Best
from dustsep.inference.objective import Objective
from dustsep.inference.problem import PointFit, Problem
from dustsep.model.laws import PLANE_MONOPOLES
from dustsep.model.sky_model import SkyModel
from dustsep.products.settings import Systematics
from dustsep.settings import Array

_TOLERANCE = 1e-3


class Effect(NamedTuple):
    """What one shift does to the vector of parameters and to χ², and whether the fit stays physical."""

    name: str
    change: Array
    chi2_change: float
    physical: bool


def _offsets(sky: SkyModel, vector: Array, settings: Systematics) -> dict[str, Array]:
    """What each shift adds to the held values and the priors' means."""
    layout, bands = sky.parameters, sky.bands
    gain, centre, co, level = np.zeros((4, len(vector)))
    is_held_545 = [
        band.gain is not None and abs(band.frequency_ghz / 545 - 1) < 0.1 for band in bands
    ]
    gain[layout.gain] = vector[layout.gain] * is_held_545
    centre[layout.shift] = [band.bandpass is not None for band in bands]
    signs = {band.name: (-1) ** number for number, band in enumerate(bands)}
    co[layout.line] = [
        each.value * signs[each.key] * (each.owner not in PLANE_MONOPOLES)
        for each in layout.entries[layout.line]
    ]
    dust = sky.matrix(vector)[: len(sky.free)][sky.is_dust[: len(sky.free)]].sum(axis=0)
    level[layout.monopole] = dust * ~sky.has_free_monopole
    units = {"gain_545": gain, "bandpass_centre": centre, "co_response": co, "zero_level": level}
    return {
        name: unit * amount
        for name, unit in units.items()
        if (amount := getattr(settings, name))
        and (unit.any() or (unit is level and "I" in sky.holdings.stokes))
    }


def systematics(problem: Problem, best: Best, settings: Systematics) -> Iterator[Effect]:
    """Refit all that was fitted, on the compressed sky, once for each shift that applies."""

    def refit(offset: Array, lowered: float) -> PointFit:
        space, held = copy(best.space), best.point.vector + offset
        space.mean = space.mean + offset[space.places]
        objective = Objective(problem.sky, best.point.guide, space, held, problem.oversampling)
        found = objective.minimise(space.position(held[None]), _TOLERANCE, problem.dof)
        return problem.fit_points(
            objective.vectors(space.ordered(found.position)), lowered=lowered
        )[0]

    offsets = _offsets(problem.sky, best.vector, settings)
    jobs = [(0 * best.vector, 0.0)]
    jobs += [
        (offset, settings.zero_level * (name == "zero_level")) for name, offset in offsets.items()
    ]
    before, *after = problem.team.map(lambda job: refit(*job), jobs)
    for (name, offset), fit in zip(offsets.items(), after, strict=True):
        offset[best.space.places] = 0
        yield Effect(
            name, fit.vector - before.vector - offset, fit.chi2 - before.chi2, fit.physical
        )
