"""Open a FITS file, and choose a table and a column in it."""

import lzma
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from dustsep.errors import UserError, concerning
from dustsep.sky.integrity import check_container

_MAX_COLUMNS = 999
# astropy reports a malformed header by whichever built-in exception its parsing runs into.
_READING_ERRORS = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, fits.VerifyError),
    *(ValueError, TypeError, LookupError, AttributeError, AssertionError, ArithmeticError),
)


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
    file. So does a compressed file that fails its checksum.
    """
    with concerning(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        try:
            check_container(path)
            with path.open("rb") as file, fits.open(file) as hdus:
                yield hdus
        except _READING_ERRORS as error:
            cause = str(error).strip().split(". ")[0]
            raise UserError(
                f"is damaged, cut short or not a FITS file ({cause}). Copy it again."
            ) from None


def _listed(hdus: Any, chosen: Sequence[Any]) -> str:
    """Return what to give as `hdu` for each chosen HDU: its name if that is unique, or its number."""
    names = [str(each.name).upper() for each in hdus]
    return ", ".join(
        each.name if each.name and names.count(names[number]) == 1 else str(number)
        for number, each in enumerate(hdus)
        if any(each is other for other in chosen)
    )


def choose_table(hdus: Any, hdu: str | int | None) -> Any:
    """Return the table with the name or number `hdu`.

    If `hdu` is None, the file must have only one table, or only one with an NSIDE keyword.
    """
    if hdu is None:
        tables = [each for each in hdus if isinstance(each, fits.BinTableHDU | fits.TableHDU)]
        found = [table for table in tables if "NSIDE" in table.header] or tables
        if not found:
            raise UserError(
                "holds no table: it is cut short, or is an image and not a HEALPix map in a table."
            )
    else:
        wanted = str(hdu).strip().upper()
        found = [each for each in hdus if isinstance(hdu, str) and each.name.upper() == wanted] or [
            each
            for number, each in enumerate(hdus)
            if wanted in map(str, (number, number - len(hdus)))
        ]
        if not found:
            raise UserError(f"has no HDU {hdu}. It has: {_listed(hdus, hdus)}.")
    if len(found) > 1:
        raise UserError(f"has several tables. Give `hdu`: {_listed(hdus, found)}.")
    if not isinstance(found[0], fits.BinTableHDU | fits.TableHDU):
        raise UserError(f"HDU {hdu} is an image, not a table.")
    if found[0].header["TFIELDS"] > _MAX_COLUMNS:  # astropy would fill the memory with them
        raise UserError("is damaged: its header has more columns than FITS allows. Copy it again.")
    return found[0]


def column_names(table: Any) -> list[str]:
    """Return a table's column names. One that is absent or repeated becomes COLUMN and its number.

    Without that, astropy cannot read the table.
    """
    names: list[str] = []
    for number, column in enumerate(table.columns):
        if not column.name or column.name in names:
            column.name = f"COLUMN{number}"
        names.append(column.name)
    return names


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
        values = table.data.field(index)
        for (
            column
        ) in table.columns:  # or astropy would copy each one whole when the table is dropped
            del column.array
        return values
    except (TypeError, ValueError):  # how astropy reports a buffer that ends early
        raise UserError("is cut short: it ends before its table does. Copy it again.") from None
    except MemoryError:
        raise UserError(
            f"has a table of {table.size / 1e9:.3g} GB, which does not fit in memory. If that size "
            "is right, uncompress the file; if not, it is damaged."
        ) from None
