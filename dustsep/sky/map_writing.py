"""Write HEALPix maps as FITS files."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from astropy.io import fits

from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.arrays import UNSEEN

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺"
_PLAIN = str.maketrans(f"{_SUPERSCRIPTS}µμ−·×\xa0", "0123456789-+uu-.* ")
_KEYWORD_LENGTH = 8

POLARISATION_CARDS: dict[str, tuple[str | float, str]] = {
    "POLAR": (True, "the file has Q and U"),
    "POLCCONV": ("COSMO", "U has the other sign in IAU's convention"),
}


def _plain_unit(unit: str) -> str | None:
    """Spell a unit in ASCII, as FITS requires. One that cannot be so spelled is left out."""
    plain = re.sub(f"[{_SUPERSCRIPTS}]+", r"^\g<0>", unit).translate(_PLAIN)
    return plain if plain and plain.isascii() and plain.isprintable() else None


def _escaped(text: str) -> str:
    return text.encode("unicode_escape").decode()


def write_maps(
    path: Path,
    columns: Mapping[str, tuple[Array, str]],
    cards: Mapping[str, str | float | tuple[str | float, str]] | None = None,
) -> None:
    """Write NESTED Galactic maps, each with its unit, as float32 with UNSEEN where missing.

    `cards` gives further keywords of the header, each with a value, or a value and a comment. A
    file with Q or U needs `POLARISATION_CARDS` among them.
    """
    described = []
    for name, (values, unit) in columns.items():
        width = min(1024, len(values) // 12)
        filled = np.nan_to_num(values.astype(np.float32), False, UNSEEN, np.inf, -np.inf).reshape(
            -1, width
        )
        described.append(
            fits.Column(_escaped(name), f"{width}E", unit=_plain_unit(unit), array=filled)
        )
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
    )
    for key, card in (cards or {}).items():
        value, comment = card if isinstance(card, tuple) else (card, "")
        keyword, value = _escaped(key), _escaped(value) if isinstance(value, str) else value
        if len(keyword) > _KEYWORD_LENGTH:
            keyword = f"HIERARCH {keyword}"
        table.header.append((keyword, value, comment), end=True)
    table.writeto(path, overwrite=True)


def write_stokes(
    path: Path,
    planes: Mapping[str, Array],
    unit: str,
    cards: Mapping[str, str | float | tuple[str | float, str]] | None = None,
) -> None:
    """Write maps, keyed by "I", "Q" or "U", as the columns `I_STOKES` and so on of one file."""
    columns = {f"{plane}_STOKES": (values, unit) for plane, values in planes.items()}
    write_maps(path, columns, {**(cards or {}), **(POLARISATION_CARDS if "Q" in planes else {})})
