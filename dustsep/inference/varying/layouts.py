"""From a model's `fit` keys to its fields."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.model.laws import SCALE
from dustsep.model.parameters import Parameters
from dustsep.model.variation import FIRST_NSIDE, MAX_CELLS, Fit, SkyField
from dustsep.settings import Array
from dustsep.sky import cells, sphere
from dustsep.sky.cells import Cells


def cell_count(fit: Fit, nside: int) -> int:
    """Return how many cells a parameter starts with, as far as its settings tell; or 0 if it is local."""
    if fit.nside and fit.nside > nside:
        raise UserError(f"nside is {fit.nside}, which is finer than the dataset's {nside}.")
    return (
        0
        if fit.nside == nside and not fit.smooth
        else fit.clusters or sphere.pixel_count(fit.nside or 0) or 1
    )


def check_cell_count(counts: Iterable[int]) -> None:
    """Refuse more cells than the sparse solve can hold."""
    if (count := sum(counts)) > MAX_CELLS:
        raise UserError(
            f"the varying parameters have {count:,} cells, and the limit is {MAX_CELLS:,}. Lower their "
            "`nside`. A value in every pixel, without `smooth`, has no limit."
        )


def _cells(fit: Fit, region: Array) -> Cells | None:
    nside = sphere.nside_of(region)
    if fit.clusters:
        return cells.clusters(fit.clusters, region)
    if fit.regions:
        return cells.regions(fit.regions, nside)
    if fit.chooses_patches:
        return cells.patches(min(FIRST_NSIDE, nside), len(region))
    return cells.patches(fit.nside or 0, len(region)) if cell_count(fit, nside) else None


def fields_of(
    layout: Parameters, places: Collection[int], fits: Mapping[tuple[str, str], Fit], region: Array
) -> tuple[list[SkyField], list[int]]:
    """Return the fields, and the places of those whose patches the fit is to choose.

    A component that has one of `fits` has its other fitted `places` as fields too, with one cell.
    """
    fields, chosen, owners = [], [], {owner for owner, _ in fits}
    for place, each in enumerate(layout.entries[layout.spectral]):
        fit = fits.get((each.owner, each.key), Fit(nside=0))
        if (each.owner, each.key) in fits or (
            place in places and each.owner in owners and each.key != SCALE
        ):
            with concerning(f"model.components.{each.owner}.fit.{each.key}"):
                own = _cells(fit, np.asarray(region))
            fields.append(
                SkyField(place, each, own, fit.smooth and own is not None and own.count > 1)
            )
            chosen += [place] * fit.chooses_patches
    check_cell_count(each.cells.count for each in fields if each.cells)
    return fields, chosen
