"""What the result holds for any point of a component fit, and the labels of its dimensions."""

from collections.abc import Sequence

import numpy as np

from dustsep.inference.problem import PointFit, Problem
from dustsep.model.laws import PLANE_MONOPOLES
from dustsep.results.layout import BAND_UNIT, BY_BAND
from dustsep.results.store import Store, Variable, labels, map_attributes
from dustsep.settings import Array
from dustsep.workflows.components.setup import ComponentSetup

POINT_FIELDS = {
    "chi2": Variable((), None, "1", "on the region, at the best-fit amplitudes"),
    "dof": Variable((), None),
    "physical": Variable((), None),
    "converged": Variable((), None, "1", "of the gains and monopoles"),
    "gain": Variable(("band",), None),
    "monopole": Variable(("band",), None, BAND_UNIT),
    "gain_rms": Variable(("band",), None, "1", "from the point's chain"),
    "monopole_rms": Variable(("band",), None, BAND_UNIT, "from the point's chain"),
    "r_hat": Variable((), None, "1", "the worst of any gain or monopole"),
    "correlation": Variable(("pair",), None, "1", "Pearson's, on the region"),
    "negative_fraction": Variable(("dust_map",), None, "1", "of the region; NaN where not judged"),
}


def point_variables(fit: PointFit) -> dict[str, Variable]:
    """The variables that every fitted point has."""
    return {name: field._replace(values=getattr(fit, name)) for name, field in POINT_FIELDS.items()}


def band_labels(problem: Problem, part: slice = slice(None)) -> dict[str, Variable]:
    """The names and units of the bands."""
    bands = problem.sky.bands[part]
    return {
        **labels("band", [band.name for band in bands]),
        BAND_UNIT: Variable(("band",), [band.unit.name for band in bands]),
    }


def point_labels(problem: Problem) -> dict[str, Variable]:
    """The labels of every dimension in `POINT_FIELDS`."""
    statistics = problem.statistics
    return (
        band_labels(problem)
        | labels("pair", statistics.pairs)
        | labels("dust_map", list(statistics.dust))
    )


def spectral_variables(
    problem: Problem,
    vectors: Array,
    dims: tuple[str, ...] = (),
    places: Sequence[int] | None = None,
) -> dict[str, Variable]:
    """A variable for each spectral parameter, or for those at some places, under its own name."""
    layout = problem.sky.parameters
    return {
        each.name: Variable(dims, vectors[..., place], each.unit)
        for place, each in enumerate(layout.entries[layout.spectral])
        if places is None or place in places
    }


def line_responses(problem: Problem, vector: Array) -> dict[str, Variable]:
    """Each band's response to each line, and any monopoles of Q and U."""
    layout, bands = problem.sky.parameters, [band.name for band in problem.sky.bands]
    table = {each.owner: np.zeros(len(bands)) for each in layout.entries[layout.line]}
    for each, value in zip(layout.entries[layout.line], vector[layout.line], strict=True):
        table[each.owner][bands.index(each.key)] = value
    node = {
        name: Variable(BY_BAND, table.pop(name) * vector[layout.gain], BAND_UNIT)
        for name in PLANE_MONOPOLES
        if name in table
    }
    responses = np.reshape(list(table.values()), (-1, len(bands)))
    return (
        node
        | labels("line", list(table))
        | {"line_response": Variable(("line", "band"), responses, BAND_UNIT, "to 1 K km/s")}
    )


def band_errors(problem: Problem, vector: Array, quoted: Array, rms: Array) -> dict[str, Variable]:
    """The bands' shifts, and their errors, from those to quote and those of the draws over the vector."""
    layout, to_quote, drawn = (
        problem.sky.parameters,
        "the error to quote",
        "of the draws in /posterior",
    )
    return {
        "gain_error": Variable(BY_BAND, quoted[layout.gain], "1", to_quote),
        "gain_rms": Variable(BY_BAND, rms[layout.gain], "1", drawn),
        "monopole_error": Variable(BY_BAND, quoted[layout.monopole], BAND_UNIT, to_quote),
        "monopole_rms": Variable(BY_BAND, rms[layout.monopole], BAND_UNIT, drawn),
        "band_shift": Variable(
            BY_BAND, vector[layout.shift], "1", "as a fraction of the frequency"
        ),
        "band_shift_error": Variable(BY_BAND, quoted[layout.shift]),
    }


def sky_variables(problem: Problem, efficiency: Array) -> dict[str, Variable]:
    """What `/best` says of the bands and the pixels that were fitted."""
    return {
        "frequency": Variable(BY_BAND, [band.frequency_ghz for band in problem.sky.bands], "GHz"),
        "efficiency": Variable(BY_BAND, efficiency, "1", "of the dust's variance explained"),
        "oversampling": Variable((), problem.oversampling, "1", "pixels to an independent one"),
        "region_pixels": Variable((), problem.coverage.region_pixels),
        "unsolved_pixels": Variable((), problem.coverage.unsolved_pixels, "1", "on the whole sky"),
    }


def store_masks(store: Store, setup: ComponentSetup) -> None:
    """Write `/masks`. Only rank 0 has them."""
    names = ("region", "gain", "monopole")
    masks = {name: Variable(("pixel",), getattr(setup.masks, name)) for name in names}
    store.write("masks", masks, map_attributes(setup.problem.group.nside))
