"""Describe other maps of a run's bands, such as data splits and noise simulations, as a dataset."""

from collections.abc import Mapping
from typing import Any

from dustsep.errors import UserError
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.settings import FileDataset, MapFile, OtherMaps
from dustsep.workflows.config import RunConfig
from dustsep.workflows.inputs import resolved

_NOTHING_REMOVED = {"subtract": (), "solar_dipole": False, "zodiacal_light": None}


def with_other_maps(config: RunConfig, maps: Mapping[str, MapFile], have_sky: bool) -> OtherMaps:
    """Return the run's dataset with the values of `maps`, less the low-resolution bands it lacks."""
    dataset = resolved(config)[0]
    if not isinstance(dataset, FileDataset):
        raise UserError(
            "a simulated dataset cannot take maps from files. Write it with task=simulate, and fit "
            "the dataset that this gives."
        )
    if unknown := [name for name in maps if name not in config.dataset.bands]:
        raise UserError(f"{unknown[0]} is not a band. The bands are {', '.join(dataset.bands)}.")
    bands = {name: band for name, band in dataset.bands.items() if name in maps or not band.nside}
    for name in bands:
        if name not in maps:
            raise UserError(f"the band {name} has no other map. Give one for each band.")
        if not (path := resolve_path(maps[name].file, dataset.root)).is_file():
            raise UserError(f"the other map of {name}, {path}, is missing.")
    changes: dict[str, Any] = {"other_maps": {name: maps[name] for name in bands}}
    if have_sky:
        subtracted = {each for band in bands.values() for each in band.subtract}
        unused = dataset.subtracted - subtracted
        changes["maps"] = {name: each for name, each in dataset.maps.items() if name not in unused}
    else:
        bands = {name: band.model_copy(update=_NOTHING_REMOVED) for name, band in bands.items()}
        changes |= {"maps": {}, "kinematic_quadrupole": False}
    return OtherMaps.model_validate(
        dict(dataset) | changes | {"bands": bands, "have_sky": have_sky}
    )


def split_maps(config: RunConfig) -> list[dict[str, MapFile]]:
    """Return the full-resolution bands' maps in each split that all of them have."""
    dataset = resolved(config)[0]
    if not isinstance(dataset, FileDataset):
        return []
    splits = {
        name: band.split_maps(dataset.root)
        for name, band in dataset.bands.items()
        if not band.nside
    }
    return [dict(zip(splits, maps, strict=True)) for maps in zip(*splits.values(), strict=False)]
