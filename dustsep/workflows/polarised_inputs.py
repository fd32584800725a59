"""Settle which of a dataset's bands and maps serve when it has Q and U."""

from contextlib import suppress

from dustsep.errors import UserError
from dustsep.sky.settings import FactorFromData, FileDataset, MapFile
from dustsep.sky.stokes_files import convention_of, map_columns


def _has_polarisation(source: MapFile, polarised: bool | None, root: str | None) -> bool | None:
    """Return whether a map has Q and U, or None if its file cannot say."""
    with suppress(UserError):  # the checks of the files report it
        return "Q" in map_columns(source, root, polarised)
    return None


def _convention_notes(dataset: FileDataset) -> list[str]:
    sources = {
        name: (band.map, not band.nside and band.polarised) for name, band in dataset.bands.items()
    }
    sources |= {f"maps.{name}": (entry, entry.polarised) for name, entry in dataset.maps.items()}
    silent = []
    for name, (source, polarised) in sources.items():
        with suppress(UserError):  # the checks of the files report it
            is_polarised = _has_polarisation(source, polarised, dataset.root)
            silent += [name] * bool(is_polarised and not convention_of(source, dataset.root))
    return [
        f"Taken to follow HEALPix's convention for U, as their files state no POLCCONV: "
        f"{', '.join(silent)}. If one follows the IAU's, give it `convention: IAU`."
    ] * bool(silent)


def for_polarisation(dataset: FileDataset, notes: list[str]) -> FileDataset:
    """Return the dataset less what its `stokes` cannot use, and add to the `notes` what that is."""
    bands, maps, root = dict(dataset.bands), dict(dataset.maps), dataset.root
    for name, entry in maps.items():
        if isinstance(entry.factor, FactorFromData):  # the regression is on an intensity
            maps[name] = entry.model_copy(update={"polarised": False})
    notes += _convention_notes(dataset.model_copy(update={"maps": maps}))
    lacking = [
        name
        for name, band in bands.items()
        if not band.nside and _has_polarisation(band.map, band.polarised, root) is False
    ]
    if len(lacking) == sum(not band.nside for band in bands.values()):
        raise UserError(
            f"dataset.stokes is {dataset.stokes}, but no full-resolution band has Q and U. If their "
            "columns have unusual names, give each map's `column_q` and `column_u`."
        )
    if dataset.stokes == "IQU":
        notes += [f"Without Q and U, and so fitted in I alone: {', '.join(lacking)}."] * bool(
            lacking
        )
        return dataset.model_copy(update={"maps": maps})
    notes += [f"Left out, as they have no Q and U: {', '.join(lacking)}."] * bool(lacking)
    unused = [
        name
        for name, entry in maps.items()
        if (name in dataset.subtracted or isinstance(entry.factor, FactorFromData))
        and _has_polarisation(entry, entry.polarised, root) is False
    ]
    notes += [f"Left out, as they bear only on the intensity: {', '.join(unused)}."] * bool(unused)
    bands = {
        name: band.model_copy(
            update={
                "subtract": tuple(each for each in band.subtract if each not in unused),
                "zodiacal_light": None,
            }
        )
        for name, band in bands.items()
        if name not in lacking
    }
    maps = {name: entry for name, entry in maps.items() if name not in unused}
    return dataset.model_copy(update={"bands": bands, "maps": maps})
