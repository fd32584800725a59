"""Are two dusts needed, or would one do whose temperature varies over the sky?

Both have two values in each pixel. They are compared by χ² plus twice the number of values that the
data determine, which is Stein's estimate of the error of a prediction. Where the dust is faint, T
cannot take up as much noise as a second amplitude does, and this allows for that.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dustsep.inference.varying.fit import FieldFit
from dustsep.inference.varying.fitter import FieldFitter
from dustsep.inference.varying.problem import FieldProblem
from dustsep.inference.varying.stages import fit_fields
from dustsep.model.parameters import Parameters
from dustsep.model.variation import SkyField
from dustsep.products.single_dust import one_dust_fields, with_one_dust
from dustsep.settings import Array
from dustsep.sky.cells import patches

_SAMPLE = 3000  # pixels, on which a clear case is settled
_LEAST_GAIN, _SIGMAS = 50.0, 3.0


class TwoDusts(NamedTuple):
    """The fit with two dusts, as the comparison needs it."""

    layout: Parameters
    starts: Sequence[Array]  # from which a rival might begin
    places: Collection[int]  # of all that was fitted
    score: Callable[
        [FieldProblem], tuple[float, float]
    ]  # its χ² and degrees of freedom on some pixels
    fields: Sequence[SkyField] = ()


class Comparison(NamedTuple):
    """`gain` is how much better two dusts fit than the best `rival`, and `needed` what would settle it."""

    gain: float
    needed: float
    rival: FieldFit

    @property
    def needs_two(self) -> bool:
        """Whether the data ask for two dusts."""
        return self.gain > self.needed


def _rival(
    problem: FieldProblem, two: TwoDusts, starts: list[Array], *, varies_beta: bool, is_sample: bool
) -> FieldFit:
    layout, (temperature, beta) = problem.sky.parameters, one_dust_fields(problem.sky)
    moved = layout.places_of(two.layout, {*two.places, *(each.place for each in two.fields)})
    fields = [
        temperature,
        beta if varies_beta else replace(beta, cells=patches(0, len(problem.region))),
    ]
    fields += [replace(each, place=moved[each.place]) for each in two.fields if each.place in moved]
    places = [
        p
        for p in moved.values()
        if layout.entries[p].role != "monopole" and all(p != f.place for f in fields)
    ]
    fitter = FieldFitter(problem, places, tolerance=1.0)
    vector = fitter.nearest(fields, starts) if len(starts) > 1 else starts[0]
    return (
        fitter.fit(fields, vector, fits_levels=True)
        if is_sample
        else fit_fields(fitter, fields, vector)
    )


def _compared(
    problem: FieldProblem, two: TwoDusts, start: Array | None, *, is_sample: bool
) -> Comparison:
    sky = problem.sky
    others = {n: law for n, law in sky.components.items() if n in sky.templates or not law.is_dust}
    one, (chi2, dof) = problem.with_components(with_one_dust(others)), two.score(problem)
    layout, misfit, scores = one.sky.parameters, max(1.0, chi2 / max(dof, 1)), {}
    starts = [layout.carried(two.layout, each) for each in two.starts] if start is None else [start]
    needed = _LEAST_GAIN + _SIGMAS * np.sqrt(2 * problem.region_pixels / problem.oversampling)
    needed *= misfit * problem.oversampling
    for varies_beta in (False, True):
        rival = _rival(one, two, starts, varies_beta=varies_beta, is_sample=is_sample)
        scores[rival] = rival.chi2 - chi2 - 2 * misfit * (rival.dof - dof)
        if min(misfit, rival.misfit) < 1 + _SIGMAS * np.sqrt(
            2 * problem.oversampling / max(dof, 1)
        ):
            break
    best = min(scores, key=scores.__getitem__)
    return Comparison(scores[best], float(needed), best)


def compare_with_one_dust(problem: FieldProblem, two: TwoDusts) -> Comparison:
    """Fit the rival to a sample of the sky; and then to all of it, unless two dusts have clearly won."""
    if two.fields:  # their cells need the whole sky
        return _compared(problem, two, None, is_sample=False)
    first = _compared(problem.thinned(_SAMPLE), two, None, is_sample=True)
    return (
        first if first.needs_two else _compared(problem, two, first.rival.vector, is_sample=False)
    )
