"""Which inputs a run really has, and the name of their prepared form."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dustsep.errors import UserError
from dustsep.physics.units import parse_unit
from dustsep.simulate.observation import Observation
from dustsep.simulate.settings import Simulation
from dustsep.simulate.skies import observation_of
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.settings import AuxiliaryMap, BandFiles, FactorFromData, FileDataset
from dustsep.sky.stokes import plane_name
from dustsep.workflows.config import RunConfig

if TYPE_CHECKING:
    from dustsep.sky.loading import Files

_SHAPING_PACKAGES = ("physics", "model", "sky", "simulate", "sampling")
_FIT_ONLY: Any = {
    "bands": {
        "__all__": {
            "gain",
            "shift",
            "monopole",
            "monopole_q",
            "monopole_u",
            "co_response",
            "has_cmb",
            "noise_spectrum",
        }
    },
    "root": True,
}
_ZODIACAL_MAP = "zodi"  # how the name of a map of zodiacal light starts
_ALREADY_CORRECTED = "zodicorr"  # in the names of Commander's maps
_TINY = 1e-6  # a monopole or response in an SI or cgs unit is smaller than this


def _present_maps(dataset: FileDataset, notes: list[str]) -> dict[str, AuxiliaryMap]:
    maps, absent = {}, []
    for name, entry in dataset.maps.items():
        while entry.otherwise and not resolve_path(entry.file, dataset.root).is_file():
            notes.append(
                f"Substituted: {entry.otherwise.file} stands in for maps.{name}, as {entry.file} is missing."
            )
            entry = entry.otherwise
        if entry.optional and not resolve_path(entry.file, dataset.root).is_file():
            absent.append(name)
            continue
        maps[name] = entry
        notes += [f"maps.{name}: {entry.note}"] * bool(entry.note)
    # The model stands in for these, and has a note of its own.
    needed = {
        name
        for band in dataset.bands.values()
        for name in band.subtract
        if not (band.zodiacal_light and name.startswith(_ZODIACAL_MAP))
    }
    absent = [name for name in absent if name in needed or name not in dataset.subtracted]
    notes += [f"Left out, as their files are missing: {', '.join(absent)}."] * bool(absent)
    for name, entry in maps.items():
        if isinstance(factor := entry.factor, FactorFromData):
            beside = tuple(each for each in factor.beside if each in maps)
            maps[name] = entry.model_copy(
                update={"factor": factor.model_copy(update={"beside": beside})}
            )
    return maps


def _without_zodiacal_light_twice(
    bands: dict[str, BandFiles], notes: list[str]
) -> dict[str, BandFiles]:
    """Return the bands, with the model of zodiacal light dropped where a map does its work."""
    modelled, corrected, result = [], [], dict(bands)
    for name, band in bands.items():
        if not band.zodiacal_light:
            continue
        if _ALREADY_CORRECTED in Path(band.map.file).name.lower():
            corrected.append(name)
        elif not any(each.startswith(_ZODIACAL_MAP) for each in band.subtract):
            modelled.append(name)
            continue
        result[name] = band.model_copy(update={"zodiacal_light": None})
    if modelled:
        notes.append(f"zodipy's model of zodiacal light was removed from {', '.join(modelled)}.")
    if corrected:
        notes.append(
            f"No model of zodiacal light was removed from {', '.join(corrected)}, as their files' "
            f"names say `{_ALREADY_CORRECTED}`."
        )
    return result


def _calibration_as_read(band: BandFiles, dataset: FileDataset) -> dict[str, Any]:
    """Return a band's monopoles and line responses, if its map is converted to MJy/sr when read."""
    keys = (plane_name("monopole", plane) for plane in "IQU")
    monopoles = {key: value for key in keys if (value := getattr(band, key)) != "fit"}
    if not any(0 < abs(value) < _TINY for value in (monopoles | band.co_response).values()):
        return {}
    from dustsep.sky.stokes_files import open_planes  # astropy is slow to import

    with suppress(UserError):  # the checks of the files report it
        files = open_planes(band.map, dataset.root, dataset.stokes, band.polarised)
        unit = parse_unit(str(next(iter(files.values())).unit))
        scale = unit.scale / unit.workable.scale
        return {key: value * scale for key, value in monopoles.items()} | {
            "co_response": {line: value * scale for line, value in band.co_response.items()}
        }
    return {}


def resolved(config: RunConfig) -> tuple[FileDataset | Simulation, list[str]]:
    """The dataset with its substitutes, without its missing optional files; and notes that say so."""
    dataset = config.dataset
    notes = list(getattr(dataset, "notes", ()))
    if dataset.stokes == "QU":
        dataset = dataset.model_copy(update={"kinematic_quadrupole": False})  # it is unpolarised
        low = [name for name, each in dataset.bands.items() if each.nside]
        if low and dataset.use_low_resolution:
            notes.append(f"Left out, as low-resolution bands serve only in I: {', '.join(low)}.")
    if dataset.stokes == "QU" or not dataset.use_low_resolution:
        dataset = dataset.model_copy(
            update={"bands": {name: each for name, each in dataset.bands.items() if not each.nside}}
        )
    if not isinstance(dataset, FileDataset):
        return dataset, notes
    bands, maps = {}, _present_maps(dataset, notes)
    for name, band in dataset.bands.items():
        changes: dict[str, Any] = {
            "subtract": tuple(each for each in band.subtract if each in maps),
            **_calibration_as_read(band, dataset),
        }
        if (
            (bandpass := band.bandpass)
            and bandpass.optional
            and not resolve_path(bandpass.file, dataset.root).is_file()
        ):
            notes.append(
                f"Left out: the bandpass of {name}, as {bandpass.file} is missing. It has one frequency."
            )
            changes["bandpass"] = None
        bands[name] = band.model_copy(update=changes)
    if dataset.stokes != "I":
        from dustsep.workflows.polarised_inputs import for_polarisation  # astropy is slow to import

        dataset = for_polarisation(dataset.model_copy(update={"bands": bands, "maps": maps}), notes)
        bands, maps = dataset.bands, dataset.maps
    bands = _without_zodiacal_light_twice(bands, notes)
    sources = [
        each.model_copy(update={"file": str(resolve_path(each.file))})
        for each in config.mask.sources
    ]
    changes = {"bands": bands, "maps": maps, "source_masks": (*dataset.source_masks, *sources)}
    return dataset.model_copy(update=changes), notes


def files_of(dataset: FileDataset | Simulation) -> dict[str, Path]:
    return dataset.files()


def checksums(files: Mapping[str, Path]) -> dict[str, str]:
    """SHA-256 of each file, by the key that names it."""
    digests = {}
    for path in set(files.values()):
        with path.open("rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return {key: digests[path] for key, path in files.items()}


def cache_path(dataset: FileDataset | Simulation, cache: Path) -> Path:
    """Named by all that shapes the file: the settings, the inputs' identities and the code."""
    files = files_of(dataset)
    settings = dataset.model_dump(mode="json", exclude=_FIT_ONLY if files else None)
    if any(getattr(band, "zodiacal_light", None) for band in dataset.bands.values()):
        settings["zodipy"] = version("zodipy")
    # Unlike the modification time, the change time cannot be set back by a copy.
    stats = [
        (str(p), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in files.values()
    ]
    digest = hashlib.sha256(json.dumps([settings, stats]).encode())
    package = Path(__file__).parents[1]
    sources = [
        source for name in _SHAPING_PACKAGES for source in sorted((package / name).glob("*.py"))
    ]
    for source in (*sources, package / "workflows" / "preparation.py"):
        digest.update(source.read_bytes())
    return cache / "prepared" / f"{digest.hexdigest()[:24]}.h5"


def source_of(
    dataset: FileDataset | Simulation, threads: int = 1, scratch: Path | None = None
) -> "Files | Observation":
    """What makes the dataset's layers."""
    if isinstance(dataset, Simulation):
        return observation_of(dataset, threads, scratch)
    from dustsep.sky.loading import Files  # astropy is slow to import

    return Files(dataset, threads)
