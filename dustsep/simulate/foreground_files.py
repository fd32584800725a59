"""Read the amplitude and index maps of a simulation's Galaxy from one FITS file."""

from pathlib import Path

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.model.laws import Dust, Law, PowerLaw
from dustsep.physics.bands import Band
from dustsep.settings import Array
from dustsep.simulate.foregrounds import DUST_GHZ, SYNCHROTRON_GHZ, Foreground
from dustsep.sky import sphere, spin
from dustsep.sky.map_files import FileMap, open_map
from dustsep.sky.settings import MapFile, Source
from dustsep.sky.stokes_files import open_planes

_LIMITS = {"DUST_BETA": (-5, 10), "DUST_T": (1, 1e4), "SYNC_BETA": (-10, 10)}


def _values(name: str, found: FileMap, nside: int) -> Array:
    """Return a column at the file's own nside, once it is known to serve for `nside`."""
    if found.frame != "galactic":
        raise UserError(f"its maps are {found.frame}. Rotate them to Galactic coordinates.")
    if found.nside < nside:
        raise UserError(f"its maps have nside {found.nside}. Lower dataset.nside to that or less.")
    values = found.read(slice(0, sphere.pixel_count(found.nside)))
    if not np.isfinite(values).all():
        raise UserError(f"{name} has missing pixels. Fill them: the Galaxy covers the whole sky.")
    return values


def _amplitudes(path: Path, name: str, ghz: float, nside: int) -> Array:
    """Return a component's I, Q and U at `nside`, in µK_RJ at `ghz`."""
    columns = {"column": f"{name}_I", "column_q": f"{name}_Q", "column_u": f"{name}_U"}
    source = MapFile.model_validate({"file": str(path), "find_missing": False} | columns)
    files = open_planes(source, None, "IQU", True, is_read_whole=True)
    if not (unit := files["I"].unit):
        raise UserError(f"{name}_I states no unit. Give it one, such as uK_RJ.")
    maps = np.array([_values(f"{name}_{plane}", each, nside) for plane, each in files.items()])
    angles = spin.angle_to_parent(files["I"].nside, slice(0, maps.shape[1]), nside)
    means = np.array([sphere.degrade(each, nside) for each in spin.turned(maps, angles)])
    return Band(name, ghz).conversion(unit, "uK_RJ") * means


def _index(path: Path, name: str, nside: int) -> Array:
    found = open_map(Source(file=str(path), column=name, find_missing=False), is_read_whole=True)
    values, (low, high) = _values(name, found, nside), _LIMITS[name]
    if not low <= values.min() <= values.max() <= high:
        raise UserError(f"{name} must lie between {low:g} and {high:g}.")
    return sphere.degrade(values, nside)


def read_foregrounds(path: Path, nside: int) -> dict[str, Foreground]:
    """Return `dust` and `sync`, with their amplitudes and indices averaged to `nside`."""

    def component(name: str, law: type[Law], ghz: float, keys: tuple[str, ...]) -> Foreground:
        amplitudes = _amplitudes(path, name, ghz, nside)
        indices = {key: _index(path, f"{name}_{key.upper()}", nside) for key in keys}
        means = {key: float(values.mean()) for key, values in indices.items()}
        return Foreground(law.model_validate(means | {"reference_ghz": ghz}), amplitudes, indices)

    with concerning("dataset.foregrounds.file"):
        return {
            "dust": component("DUST", Dust, DUST_GHZ, ("beta", "T")),
            "sync": component("SYNC", PowerLaw, SYNCHROTRON_GHZ, ("beta",)),
        }
