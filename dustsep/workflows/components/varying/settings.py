"""Whether an analysis has varying spectra, what it then cannot have, and the points of its scans."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from pydantic import ValidationError

from dustsep.errors import UserError, concerning
from dustsep.inference.grid import Keep, Scan, scans_of
from dustsep.inference.varying.layouts import cell_count, check_cell_count
from dustsep.model.laws import Law, varying_fits
from dustsep.model.variation import LAYOUT_KEYS, Fit
from dustsep.workflows.config import Analysis, Components, HotColdMixture

MAX_POINTS = 10_000  # each is a whole fit


class ScanPoint(NamedTuple):
    """The layouts at one point of a scan, and the values that are held there, by name."""

    fits: dict[tuple[str, str], Fit]
    held: dict[str, float]


def is_varying(analysis: Analysis) -> bool:
    """Tell whether some parameter varies over the sky, in the model or in its scans."""
    model = analysis.model
    return isinstance(model, Components) and (
        bool(varying_fits(model.components)) or analysis.grid.scans_layouts
    )


def points_of(scan: Scan, components: Mapping[str, Law]) -> list[ScanPoint]:
    """Return a scan's points in C order."""
    points = []
    for values in product(*(each.tolist() for each in scan.axes.values())):
        point = ScanPoint(varying_fits(components), {})
        for axis, value in zip(scan.axes, values, strict=True):
            if axis not in scan.layouts:
                point.held[axis] = value
                continue
            name, key, kind = scan.layouts[axis]
            kept = (components[name].fit.get(key) or Fit()).model_dump(exclude={*LAYOUT_KEYS})
            try:
                point.fits[name, key] = Fit.model_validate(kept | {kind: value})
            except ValidationError:
                raise UserError(f"grid.scans.{scan.name}: {kind} cannot be {value}.") from None
        for name, key in point.fits:
            if f"{name}_{key}" in point.held:
                raise UserError(
                    f"grid.scans.{scan.name} scans the value of {name}'s {key}, which varies over the sky."
                )
        points.append(point)
    return points


def check_varying(analysis: Analysis) -> None:
    """Refuse the settings that only a fit with constant spectra can follow."""
    sampler, grid, laws = (
        analysis.component_sampler,
        analysis.grid,
        analysis.component_model.components,
    )
    refused = {
        "model=hotcold_mixture": isinstance(analysis.model, HotColdMixture),
        "any sampler but gibbs": (sampler.scan, sampler.posterior, sampler.native)
        != ("pixels", "gibbs", False),
        "grid=refine": grid.refine is not None,
        "grid.keep": grid.keep != Keep(),
        "separate masks for the gains or monopoles": analysis.mask.is_split,
    }
    if names := [name for name, is_asked in refused.items() if is_asked]:
        raise UserError(
            f"where a parameter varies over the sky, a fit cannot have {' or '.join(names)}."
        )
    scans = scans_of(grid, laws)
    if (count := sum(scan.size for scan in scans)) > MAX_POINTS:
        raise UserError(
            f"the grid has {count:,} points. Where spectra vary, the limit is {MAX_POINTS:,}."
        )
    for scan in scans:
        points_of(scan, laws)


def all_layouts(analysis: Analysis) -> list[dict[tuple[str, str], Fit]]:
    """Return the layouts of each fit that the run makes."""
    laws = analysis.component_model.components
    points = [point for scan in scans_of(analysis.grid, laws) for point in points_of(scan, laws)]
    return [point.fits for point in points] or [varying_fits(laws)]


def check_layouts(analysis: Analysis, nside: int) -> None:
    """Refuse layouts that are too fine for the maps, or for the solver."""
    for fits in all_layouts(analysis):
        counts = []
        for (name, key), fit in fits.items():
            with concerning(f"model.components.{name}.fit.{key}"):
                counts.append(cell_count(fit, nside))
        check_cell_count(counts)
