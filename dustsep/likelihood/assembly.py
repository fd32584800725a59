"""Joining a model to a prepared dataset, and refusing one that does not suit it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.likelihood.design import MAX_FREE, MAX_TEMPLATES
from dustsep.model.instrument import Instrument
from dustsep.model.laws import (
    PLANE_MONOPOLES,
    QUADRUPOLE,
    Cmb,
    Law,
    Line,
    PlaneMonopole,
    with_quadrupole,
)
from dustsep.model.parameters import Bounds, band_parameters
from dustsep.model.planes import ONE, Template
from dustsep.model.sky_model import SkyModel
from dustsep.physics.bands import Band
from dustsep.settings import Array
from dustsep.sky.layers import MapInfo
from dustsep.sky.prepared import ResolutionGroup
from dustsep.sky.stokes import plane_name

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


def _template_names(law: Law, stokes: str) -> dict[str, str]:
    """The maps that a component needs, by plane."""
    planes = [plane for plane in stokes if law.template and (plane == "I" or law.polarised)]
    return {plane: plane_name(str(law.template), plane) for plane in planes}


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
        if not (info := maps.get(law.template) or maps.get(plane_name(law.template, "Q"))):
            raise UserError(
                f"model.components.{name} needs the template `{law.template}`, which is not under "
                f"dataset.maps. Add it there, or drop the component with '~model.components.{name}'."
            )
        with concerning(f"dataset.maps.{law.template}"):
            info.template_factor(law.unit)
    _check_bands(bands, components, free)


def _template(name: str, law: Law, group: ResolutionGroup) -> Template:
    maps, wanted = group.map_info, _template_names(law, group.stokes)
    if missing := [plane for plane, each in wanted.items() if each not in maps]:
        raise UserError(
            f"model.components.{name} needs {' and '.join(missing)} of the map `{law.template}`, which "
            f"has none. Give that map those planes, or change model.components.{name}.polarised."
        )
    rows = {plane: list(maps).index(each) for plane, each in wanted.items()}
    return Template(rows, maps[next(iter(wanted.values()))].template_factor(law.unit))


def plane_monopoles(group: ResolutionGroup) -> dict[str, PlaneMonopole]:
    """The components that stand for the monopoles of Q and U, where some band has one."""
    return {
        name: PlaneMonopole.model_validate({"plane": plane})
        for index, (name, plane) in enumerate(PLANE_MONOPOLES.items())
        if plane in group.stokes
        and any(band.polarised_monopoles[index] != 0 for band in group.bands)
    }


def _plane_weights(group: ResolutionGroup) -> Array:
    """Each band's typical weight in each plane, and 0 where it lacks that plane."""
    weights = np.zeros((len(group.stokes), len(group.bands)))
    weights[0] = replace(group, planes=group.planes[:1]).typical_weights
    for plane, band in product(range(1, len(weights)), range(len(group.bands))):
        if (own := group.planes[plane : plane + 1, :, band : band + 1])[..., 1, :].any():
            alone = replace(group, planes=own, bands=group.bands[band : band + 1])
            weights[plane, band] = alone.typical_weights[0]
    return weights


def sky_model_of(
    group: ResolutionGroup,
    components: Mapping[str, Law],
    low: ResolutionGroup | None = None,
    dust_temperatures: Bounds | None = None,
) -> SkyModel:
    """The model of a dataset's bands, with the kinematic quadrupole if its maps still hold that."""
    check_model(group.bands, group.map_info, components)
    bands, stokes, count = group.bands, group.stokes, len(group.bands)
    low_bands = low.bands[count:] if low else ()
    if any(band.gain is None for band in low_bands):
        raise UserError(
            "a band with an `nside` of its own calibrates the others. Give its `gain` as a number."
        )
    taken = {*PLANE_MONOPOLES, *(plane_name(name, plane) for name in components for plane in "QU")}
    for name in sorted(taken.intersection(components)) if stokes != "I" else ():
        raise UserError(f"{name} names a map of Q or U. Call the component something else.")
    if "I" not in stokes:
        bands = tuple(replace(band, monopole=0.0) for band in bands)
        for name in [name for name, law in components.items() if not law.polarised]:
            raise UserError(f"{name} is unpolarised, and the maps have only Q and U. Drop it.")
    weights = np.pad(_plane_weights(group), ((0, 0), (0, len(low_bands))))
    weights[0, count:] = low.typical_weights[count:] if low else []
    laws = with_quadrupole(components, QUADRUPOLE in group.map_info and "I" in stokes)
    templates = {name: _template(name, law, group) for name, law in laws.items() if law.template}
    for name, law in plane_monopoles(group).items():
        laws[name], templates[name] = law, Template({law.plane: ONE}, 1.0)
    sky = SkyModel(bands + low_bands, weights, count, laws, templates, dust_temperatures, stokes)
    for index, plane in enumerate(stokes):
        if names := sky.confused(sky.matrix(sky.parameters.start), index):
            where = "" if plane == "I" else " in Q and U, where `polarised: false` drops one"
            raise UserError(
                f"these bands cannot tell {' and '.join(names)} apart{where}. {_REMEDY}"
            )
    return sky
