"""`task=simulate`: a simulated sky as FITS files, with the dataset YAML that describes them."""

import hashlib
import json
import os
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import yaml

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.results.leftovers import CHECKPOINTS
from dustsep.results.locks import LOCK_NAME, check_lockable, locked
from dustsep.results.ownership import refuse_foreign
from dustsep.results.run_folder import code_checksum, new_folder
from dustsep.simulate.noise import covariance_of
from dustsep.simulate.observation import Observation
from dustsep.simulate.settings import Simulation
from dustsep.simulate.skies import observation_of
from dustsep.sky.layers import Layer
from dustsep.sky.map_writing import POLARISATION_CARDS, write_maps
from dustsep.sky.spin import covariance_rows
from dustsep.sky.stokes import plane_name
from dustsep.workflows.checkpoints import share_resumably
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.inputs import checksums, resolved

_DATASET = Path("conf", "dataset", "simulated.yaml")
_PARTS = ("maps", "bandpasses", "conf", "truth.fits", "truth.json")  # all that is written
# The files are made among the checkpoints, in a folder that is renamed once they are all there.
_DRAFT, _WHOLE = "draft", "whole"


def _check_room(folder: Path, checkpoints: Path) -> None:
    """Refuse a folder in which the user has put something in the place of a part still to come."""
    whole = checkpoints / _WHOLE
    places = [folder / name for name in (os.listdir(whole) if whole.exists() else _PARTS)]
    refuse_foreign(folder, filter(os.path.lexists, places), ", or choose another `output`")


def _claim(folder: Path, settings: Simulation, stack: ExitStack) -> Path:
    """The folder of this simulation's checkpoints, which marks its files as unfinished."""
    for key, path in settings.files().items():
        if not path.is_file():
            raise UserError(f"{key}: the file {path} is missing.")
    observation_of(settings).check_files()  # now, so that a fault leaves the folder empty
    identity = [settings.model_dump_json(), checksums(settings.files()), code_checksum()]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    checkpoints = folder / f"{CHECKPOINTS}-{digest}"
    if any(folder.glob("*")) and not checkpoints.exists():
        raise UserError(
            f"{folder} is not empty, and simulated files could replace yours. Choose another `output`."
        )
    _check_room(folder, checkpoints)
    check_lockable(folder)
    checkpoints.mkdir(parents=True, exist_ok=True)
    stack.enter_context(locked(folder / LOCK_NAME))
    for part in ("maps", "bandpasses", _DATASET.parent):
        (checkpoints / _DRAFT / part).mkdir(parents=True, exist_ok=True)
    return checkpoints


def _write_planes(path: Path, layer: Layer, stokes: str, unit: str) -> None:
    """Write the planes that a layer has, and their covariances, under Planck's names."""
    columns = {
        f"{plane}_STOKES": (values, unit)
        for plane, values in zip(stokes, np.atleast_2d(layer.values), strict=True)
    }
    for row, values in zip(covariance_rows(stokes), covariance_of(layer), strict=True):
        columns[f"{row}_COV"] = values, f"({unit})^2"
    columns = {name: column for name, column in columns.items() if np.isfinite(column[0]).any()}
    write_maps(path, columns, POLARISATION_CARDS if "Q_STOKES" in columns else None)


def _write_layer(observation: Observation, folder: Path, key: str) -> dict[str, Any]:
    """Write one band or map, and return its entry in the dataset."""
    layer, name = observation.observed(key), key.partition(".")[2]
    about, file = layer.about, f"maps/{key.replace('.', '_')}.fits"
    stokes = "I" if layer.values.ndim == 1 else observation.settings.stokes
    # Without a `column`, the planes and their covariances are found by their names.
    described: dict[str, Any] = {"file": file}
    noise = {"file": file, "kind": "variance"}
    if not isinstance(about, Band):
        if layer.values.ndim > 1:
            _write_planes(folder / file, layer, stokes, about.unit or "")
        else:
            columns = {name.upper(): (layer.values, about.unit or "")}
            if layer.variance is not None:
                columns["VARIANCE"] = (layer.variance, f"({about.unit})^2")
            write_maps(folder / file, columns)
            described["column"], noise["column"] = name.upper(), "VARIANCE"
        extras = {"fwhm_arcmin": about.blur_arcmin, "noise": layer.variance is not None and noise}
        sharp = {"fwhm_arcmin": 0.0} if observation.settings.real_beams else {}
        return described | sharp | {key: value for key, value in extras.items() if value}
    _write_planes(folder / file, layer, stokes, about.unit.name)
    if stokes == "I" or np.isnan(layer.values[-1]).all():
        described["column"], noise["column"] = "I_STOKES", "II_COV"
    monopoles = [plane_name("monopole", plane) for plane in {"I", *stokes}]
    entry = observation.settings.bands[name].model_dump(
        include={"frequency_ghz", "gain", "co_response", "nside", "fwhm_arcmin", *monopoles}
    )
    if not about.has_cmb:
        entry["has_cmb"] = False
    if spectrum := observation.settings.bands[name].noise_spectrum:
        entry["noise_spectrum"] = spectrum.model_dump(mode="json", exclude_none=True)
    entry["fwhm_arcmin"] = observation.widths[name]
    entry["map"], entry["noise"] = described, noise
    if about.bandpass:
        entry["bandpass"] = {"file": f"bandpasses/{name}.txt"}
        samples = np.column_stack([about.bandpass.ghz, about.bandpass.transmission])
        np.savetxt(folder / entry["bandpass"]["file"], samples, "%.10g", header="GHz transmission")
    return {key: value for key, value in entry.items() if value not in ({}, None)}


def _write_truth(observation: Observation, folder: Path) -> None:
    if maps := observation.true_maps():
        columns = {name.upper(): column for name, column in maps.items()}
        cards = POLARISATION_CARDS if "Q" in observation.settings.stokes else None
        write_maps(folder / "truth.fits", columns, cards)
    (folder / "truth.json").write_text(json.dumps(observation.truth(), indent=1), encoding="utf-8")


def _write_dataset(
    settings: Simulation, entries: dict[str, dict[str, Any]], folder: Path, draft: Path
) -> None:
    dataset: dict[str, Any] = {"root": str(folder.absolute()), "nside": settings.nside}
    dataset["stokes"] = settings.stokes
    dataset |= {"kinematic_quadrupole": settings.kinematic_quadrupole, "bands": {}, "maps": {}}
    for key, entry in entries.items():
        section, _, name = key.partition(".")
        dataset[section][name] = entry
    text = yaml.safe_dump(dataset, sort_keys=False, default_flow_style=None, allow_unicode=True)
    (draft / _DATASET).write_text(text, encoding="utf-8")


def _move_into_place(folder: Path, checkpoints: Path) -> None:
    _check_room(folder, checkpoints)
    for part in list((checkpoints / _WHOLE).iterdir()):
        part.rename(folder / part.name)
    shutil.rmtree(checkpoints, ignore_errors=True)


def simulate(config: RunConfig, context: Context) -> Path:
    """Write the simulated sky into an empty folder, or finish it there, and return the folder."""
    if not isinstance(config.dataset, Simulation):
        raise UserError("task=simulate needs a simulated dataset, such as dataset=sim.")
    settings, world = cast(Simulation, resolved(config)[0]), context.world
    folder = world.from_root(lambda: config.folder or new_folder())
    with ExitStack() as stack:
        checkpoints = world.from_root(lambda: _claim(folder, settings, stack))
        draft, whole = checkpoints / _DRAFT, checkpoints / _WHOLE
        if not world.from_root(whole.exists):
            observation = observation_of(settings, context.team.threads, checkpoints)
            work = partial(_write_layer, observation, draft)
            entries = share_resumably("Simulating", observation.keys, work, checkpoints, context)
            if world.is_root:
                _write_truth(observation, draft)
                _write_dataset(settings, entries, folder, draft)
                draft.rename(whole)
        world.from_root(lambda: _move_into_place(folder, checkpoints))
    context.say(
        f"Wrote {folder}. To fit it: dustsep --config-dir {folder / 'conf'} dataset={_DATASET.stem}"
    )
    return folder
