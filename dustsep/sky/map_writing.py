"""Write HEALPix maps as FITS files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from astropy.io import fits

from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.arrays import UNSEEN


def write_maps(
    path: Path,
    columns: Mapping[str, tuple[Array, str]],
    cards: Mapping[str, str | float] | None = None,
) -> None:
    """Write NESTED Galactic maps, each with its unit, as float32 with UNSEEN where missing."""
    described = []
    for name, (values, unit) in columns.items():
        width = min(1024, len(values) // 12)
        filled = np.nan_to_num(values.astype(np.float32), False, UNSEEN, np.inf, -np.inf).reshape(
            -1, width
        )
        described.append(fits.Column(name, f"{width}E", unit=unit, array=filled))
    table = fits.BinTableHDU.from_columns(described)
    table.header.update(
        PIXTYPE="HEALPIX",
        ORDERING="NESTED",
        COORDSYS="G",
        NSIDE=sphere.nside_of(values),
        FIRSTPIX=0,
        LASTPIX=len(values) - 1,
        INDXSCHM="IMPLICIT",
        OBJECT="FULLSKY",
        BAD_DATA=UNSEEN,
        **(cards or {}),
    )
    table.writeto(path, overwrite=True)
