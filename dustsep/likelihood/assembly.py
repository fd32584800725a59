"""Joining a model to a prepared dataset, and refusing one that does not suit it."""

from collections.abc import Mapping, Sequence

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.likelihood.design import MAX_FREE, MAX_TEMPLATES
from dustsep.model.instrument import Instrument
from dustsep.model.laws import QUADRUPOLE, Cmb, Law, Line, with_quadrupole
from dustsep.model.parameters import Bounds, band_parameters
from dustsep.model.sky_model import SkyModel, Template
from dustsep.physics.bands import Band
from dustsep.sky.layers import MapInfo
from dustsep.sky.prepared import ResolutionGroup

_REMEDY = (
    "Use more bands (such as single horns), give a component a `template` (such as a CO map), "
    "or drop one with '~model.components.<name>'."
)


def _check_bands(bands: Sequence[Band], components: Mapping[str, Law], free: list[str]) -> None:
    if len(bands) <= len(free):
        raise UserError(
            f"{len(bands)} bands cannot test a model with {len(free)} free components "
            f"({', '.join(free)}): χ² would be 0 everywhere. {_REMEDY}"
        )
    gains = [each for each in band_parameters(bands) if each.role == "gain"]
    if all(each.is_fitted and not each.prior.sigma for each in gains):
        raise UserError(
            "every band has `gain: fit`, which leaves the overall scale free. "
            "Give at least one band's gain as a number, or a prior with a `sigma`."
        )
    lines = [name for name, law in components.items() if isinstance(law, Line)]
    for band in bands:
        # Dropping the CO lines from a model is ordinary; naming a line that never was is not.
        for name in band.line_responses.keys() - {*lines, "co10", "co21", "co32"}:
            raise UserError(f"dataset.bands.{band.name}.co_response: the model has no line {name}.")
    for name, column in zip(components, Instrument(bands).mixing_matrix(components).T, strict=True):
        if not np.isfinite(column).all():
            raise UserError(
                f"model.components.{name}: its law is not finite in every band, or is zero at its "
                "`reference_ghz`."
            )
        law = components[name]
        if isinstance(law, Cmb) and (name in free or law.fit) and not column.any():
            raise UserError(
                f"every band has `has_cmb: false`, so none can measure the component {name}. "
                f"Drop it with '~model.components.{name}'."
            )
        if name in free and not column.any():
            raise UserError(
                f"no band sees the component {name}. Give the bands a `bandpass` or "
                f"`co_response`, or drop it with '~model.components.{name}'."
            )


def check_model(
    bands: Sequence[Band], maps: Mapping[str, MapInfo], components: Mapping[str, Law]
) -> None:
    """Refuse a model that does not suit the dataset, as far as can be told without its pixels."""
    free = [name for name, law in components.items() if law.template is None]
    if len(free) > MAX_FREE or len(components) - len(free) >= MAX_TEMPLATES:
        raise UserError(
            f"model.components: the limits are {MAX_FREE} free components and "
            f"{MAX_TEMPLATES - 1} with templates."
        )
    for name, law in components.items():
        if law.template is None:
            continue
        if law.template not in maps:
            raise UserError(
                f"model.components.{name} needs the template `{law.template}`, which is not under "
                f"dataset.maps. Add it there, or drop the component with '~model.components.{name}'."
            )
        with concerning(f"dataset.maps.{law.template}"):
            maps[law.template].template_factor(law.unit)
    _check_bands(bands, components, free)


def sky_model_of(
    group: ResolutionGroup,
    components: Mapping[str, Law],
    low: ResolutionGroup | None = None,
    dust_temperatures: Bounds | None = None,
) -> SkyModel:
    """The model of a dataset's bands, with the kinematic quadrupole if its maps still hold that."""
    check_model(group.bands, group.map_info, components)
    count, maps = len(group.bands), group.map_info
    low_bands = low.bands[count:] if low else ()
    if any(band.gain is None for band in low_bands):
        raise UserError(
            "a band with an `nside` of its own calibrates the others. Give its `gain` as a number."
        )
    weights = np.append(group.typical_weights, low.typical_weights[count:] if low else [])
    laws = with_quadrupole(components, QUADRUPOLE in maps)
    templates = {
        name: Template(list(maps).index(law.template), maps[law.template].template_factor(law.unit))
        for name, law in laws.items()
        if law.template
    }
    sky = SkyModel(group.bands + low_bands, weights, count, laws, templates, dust_temperatures)
    if names := sky.confused(sky.matrix(sky.parameters.start)):
        raise UserError(f"these bands cannot tell {' and '.join(names)} apart. {_REMEDY}")
    return sky
