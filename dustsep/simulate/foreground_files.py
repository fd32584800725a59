"""Read the amplitude and index maps of a simulation's Galaxy from one FITS file."""

from pathlib import Path

import numpy as np
from astropy.io import fits

from dustsep.errors import UserError, concerning
from dustsep.model.laws import Dust, Law, PowerLaw
from dustsep.physics.bands import Band
from dustsep.settings import Array
from dustsep.simulate.foregrounds import DUST_GHZ, SYNCHROTRON_GHZ, Foreground
from dustsep.sky import sphere
from dustsep.sky.map_files import open_map
from dustsep.sky.settings import Source

_LIMITS = {"DUST_BETA": (-5, 10), "DUST_T": (1, 1e4), "SYNC_BETA": (-10, 10)}


def _column(path: Path, name: str, nside: int, ghz: float | None = None) -> Array:
    """Return a column averaged to `nside`. An amplitude is converted to µK_RJ at `ghz`."""
    found = open_map(Source(file=str(path), column=name, find_missing=False), is_read_whole=True)
    if found.frame != "galactic":
        raise UserError(f"its maps are {found.frame}. Rotate them to Galactic coordinates.")
    if found.nside < nside:
        raise UserError(f"its maps have nside {found.nside}. Lower dataset.nside to that or less.")
    values = found.read(slice(0, sphere.pixel_count(found.nside)))
    if not np.isfinite(values).all():
        raise UserError(
            f"{name} has missing pixels. Fill them, as the Galaxy covers the whole sky."
        )
    if ghz:
        if not found.unit:
            raise UserError(f"{name} states no unit. Give it one, such as uK_RJ.")
        values *= Band(name, ghz).conversion(found.unit, "uK_RJ")
    elif not _LIMITS[name][0] <= values.min() <= values.max() <= _LIMITS[name][1]:
        raise UserError(f"{name} must lie within {list(_LIMITS[name])}.")
    return sphere.degrade(values, nside)


def read_foregrounds(path: Path, nside: int) -> dict[str, Foreground]:
    """Return `dust` and `sync`, with their amplitudes and indices averaged to `nside`."""

    def component(name: str, law: type[Law], ghz: float, keys: tuple[str, ...]) -> Foreground:
        amplitudes = np.array([_column(path, f"{name}_{plane}", nside, ghz) for plane in "IQU"])
        if str(fits.getheader(path, 1).get("POLCCONV", "")).strip().upper() == "IAU":
            amplitudes[2] *= -1
        indices = {key: _column(path, f"{name}_{key.upper()}", nside) for key in keys}
        means = {key: float(values.mean()) for key, values in indices.items()}
        return Foreground(law.model_validate(means | {"reference_ghz": ghz}), amplitudes, indices)

    with concerning("dataset.foregrounds.file"):
        return {
            "dust": component("DUST", Dust, DUST_GHZ, ("beta", "T")),
            "sync": component("SYNC", PowerLaw, SYNCHROTRON_GHZ, ("beta",)),
        }
