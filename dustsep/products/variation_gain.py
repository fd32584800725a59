"""What a poor fit with constant spectra would gain if they varied over the sky."""

from collections.abc import Collection, Sequence

from dustsep.errors import UserError
from dustsep.inference.varying.fit import FieldFit
from dustsep.inference.varying.fitter import FieldFitter
from dustsep.inference.varying.problem import FieldProblem
from dustsep.model.laws import PowerLaw
from dustsep.model.variation import SkyField
from dustsep.settings import Array

_SAMPLE = 3000  # pixels


def trial_variation(
    problem: FieldProblem, starts: Sequence[Array], places: Collection[int]
) -> FieldFit | None:
    """Refit a sample of the sky with the free components' indices free in each pixel, if they have any.

    `places` are those of the fitted parameters. Any other index is that of a dust or a power law.
    """
    sky, fields = problem.sky, []
    entries, fitted = (
        sky.parameters.entries,
        [p for p in places if sky.parameters.entries[p].role != "monopole"],
    )
    for place, each in enumerate(entries[sky.parameters.spectral]):
        law = sky.components[each.owner]
        is_usual = law.is_dust or (isinstance(law, PowerLaw) and each.key == "beta")
        if each.owner in sky.free and (place in places or is_usual):
            fields.append(SkyField(place, each, None).in_each_pixel(starts[0][place]))
    if not fields:
        return None
    fitter = FieldFitter(
        problem.thinned(_SAMPLE), {*fitted} - {each.place for each in fields}, tolerance=10.0
    )
    try:
        return fitter.fit(fields, fitter.nearest(fields, starts))
    except UserError:  # a law of the user's cannot be taken over all of its range
        return None
