"""Open a FITS file, and choose a table and a column in it."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from dustsep.errors import UserError, concerning


def is_fits(path: Path) -> bool:
    """Return whether a file's name marks it as FITS, which includes names such as `a.fits.gz`."""
    return bool({".fits", ".fit", ".fts"} & {suffix.lower() for suffix in path.suffixes})


def header_value(hdus: Any, table: Any, *names: str) -> str | None:
    """Return, as text, the value of the first of these keywords that has one, or else None.

    The table's header is searched before the primary header.
    """
    for header in (table.header, hdus[0].header):
        for name in names:
            if (value := header.get(name)) is not None and str(value).strip():
                return str(value).strip()
    return None


@contextmanager
def open_fits(path: Path) -> Iterator[Any]:
    """Open a FITS file, and yield its list of HDUs.

    Any failure to read them, here or inside the `with` block, raises a `UserError` that names the
    file.
    """
    with concerning(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        try:
            with fits.open(path) as hdus:
                yield hdus
        except (OSError, EOFError, zlib.error, fits.VerifyError) as error:
            cause = str(error).split(". ")[0]
            raise UserError(f"is damaged, cut short or not a FITS file ({cause}).") from None


def choose_table(hdus: Any, hdu: str | int | None) -> Any:
    """Return the table with the name or number `hdu`.

    If `hdu` is None, the file must have only one table, or only one with an NSIDE keyword.
    """
    if hdu is not None:
        try:
            table = hdus[hdu]
        except (KeyError, IndexError):
            names = ", ".join(each.name for each in hdus)
            raise UserError(f"has no HDU {hdu}. It has: {names}.") from None
        if not isinstance(table, fits.BinTableHDU | fits.TableHDU):
            raise UserError(f"HDU {hdu} is an image, not a table.")
        return table
    tables = [each for each in hdus if isinstance(each, fits.BinTableHDU | fits.TableHDU)]
    maps = [table for table in tables if "NSIDE" in table.header]
    if len(candidates := maps or tables) == 1:
        return candidates[0]
    if not tables:
        raise UserError("holds no table: it is cut short, or is an image and not a HEALPix map.")
    raise UserError(f"has several tables. Give `hdu`: {', '.join(t.name for t in candidates)}.")


def choose_column(names: Sequence[str], column: str | int) -> int:
    """Return the index of a column that is given by its name, in any case, or its number from 0."""
    if isinstance(column, int):
        if 0 <= column < len(names):
            return column
    elif column.upper() in (upper := [name.upper() for name in names]):
        return upper.index(column.upper())
    raise UserError(f"has no column {column}. It has: {', '.join(names)}.")


def read_column(table: Any, index: int) -> Any:
    """Return one column of a FITS table, memory-mapped where the file allows."""
    try:
        return table.data.field(index)
    except (TypeError, ValueError):  # how astropy reports a buffer that ends early
        raise UserError("is cut short: it ends before its table does. Copy it again.") from None
