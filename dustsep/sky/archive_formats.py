"""Read public products that are not plain maps: FIRAS spectra and the Edenhofer dust cube."""

from pathlib import Path
from typing import Any

import numpy as np

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.physics.constants import CMB_TEMPERATURE, KELVIN_PER_GHZ
from dustsep.settings import Array
from dustsep.sky.fits_tables import (
    choose_column,
    choose_table,
    header_value,
    open_fits,
    read_column,
)

_FIRAS_FIRST_GHZ, _FIRAS_STEP_GHZ = (
    612.18729,
    13.604162,
)  # of the high band, if the header is silent
_CONTINUUM_CHANNELS = np.array([-5, -4, -3, 3, 4, 5])


def _named(table: Any, name: str) -> Array:
    return np.asarray(read_column(table, choose_column(table.columns.names, name)), float)


def _firas_channels(hdus: Any, table: Any, count: int) -> Array:
    first = float(header_value(hdus, table, "NU_ZERO") or _FIRAS_FIRST_GHZ)
    step = float(header_value(hdus, table, "DELTA_NU") or _FIRAS_STEP_GHZ)
    return first + step * np.arange(min(count, int(header_value(hdus, table, "NUM_FREQ") or count)))


def _firas_channel(channels: Array, ghz: float, tolerance: float, margin: int = 0) -> int:
    index = int(np.argmin(np.abs(channels - ghz)))
    if (
        abs(channels[index] - ghz) > tolerance * (channels[1] - channels[0])
        or not margin <= index < len(channels) - margin
    ):
        raise UserError(
            f"has no channel to use at {ghz:g} GHz. The nearest is at {channels[index]:.2f} GHz."
        )
    return index


def firas_map(hdus: Any, table: Any, ghz: float, *, is_line: bool) -> Array:
    """Return the FIRAS channel at `ghz` in MJy/sr, with one value for each row of the table.

    The CMB's monopole is subtracted. With `is_line`, the continuum is subtracted instead, as the
    mean of the channels three to five places away on each side. Pixels with no weight are NaN.
    """
    spectra = _named(table, "SPECTRUM")
    channels = _firas_channels(hdus, table, spectra.shape[1])
    index = _firas_channel(channels, ghz, 0.5 if is_line else 0.05, 5 * is_line)
    if is_line:
        values = spectra[:, index] - spectra[:, index + _CONTINUUM_CHANNELS].mean(axis=1)
    else:
        rayleigh_jeans = KELVIN_PER_GHZ * ghz / np.expm1(KELVIN_PER_GHZ * ghz / CMB_TEMPERATURE)
        values = spectra[:, index] - rayleigh_jeans * Band("firas", ghz).conversion(
            "K_RJ", "MJy/sr"
        )
    return np.where(_named(table, "WEIGHT") > 0, values, np.nan)


def firas_variance(spectra: Path, c_vector: Path, ghz: float) -> Array:
    """Return the noise variance of the FIRAS channel at `ghz`, in (MJy/sr)².

    It is C² / WEIGHT, where C is the channel's entry in the file `c_vector` and WEIGHT is a column
    of the file `spectra`. The pixels are in that file's order, and those with no weight are NaN.
    """
    with open_fits(spectra) as hdus:
        table = choose_table(hdus, None)
        weight = _named(table, "WEIGHT")
        channels = _firas_channels(hdus, table, _named(table, "SPECTRUM").shape[1])
        index = _firas_channel(channels, ghz, 0.05)
    with open_fits(c_vector) as hdus:
        sigmas = _named(choose_table(hdus, None), "C_VECTOR").ravel()
        if len(sigmas) < len(channels):
            raise UserError(
                f"has {len(sigmas)} channels, and the spectra {len(channels)}. Is it the other FIRAS band's?"
            )
    return sigmas[index] ** 2 / np.where(weight > 0, weight, np.nan)


def edenhofer_cube(hdus: Any) -> Any:
    """Return the FITS image of the Edenhofer cube's mean densities, of shape (shell, pixel)."""
    if "MEAN" not in hdus or hdus["MEAN"].header.get("NAXIS") != 2:
        raise UserError("has no image MEAN of shells and pixels, so it is not the Edenhofer cube.")
    return hdus["MEAN"]


def edenhofer_map(hdus: Any) -> Array:
    """Return the Edenhofer cube's extinction out to its last shell, in the file's pixel order.

    It is the sum over the shells of density times width, plus the integral over the inner sphere.
    """
    inner = [hdu for hdu in hdus if hdu.name.startswith("MEAN OF INTEGRATED INNER")]
    widths = np.diff(
        np.ravel(read_column(choose_table(hdus, "RADIAL PIXEL BOUNDARIES"), 0)).astype(float)
    )
    cube = edenhofer_cube(hdus)
    if not inner or len(widths) != cube.shape[0]:
        raise UserError("lacks the inner sphere's integral, or a boundary for each shell.")
    total = np.array(inner[0].data, float).ravel()
    for shell, width in enumerate(widths):
        total += width * cube.data[shell]
    return total
