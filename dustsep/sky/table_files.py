"""Read a small table from a file in any format, which is told by the file's content."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.utils.data import get_readable_fileobj

from dustsep.errors import UserError, concerning
from dustsep.sky.columns import Column, Table
from dustsep.sky.fits_tables import choose_table, is_fits, open_fits, read_column
from dustsep.sky.text_tables import read_text_table

_FORMATS = "FITS, HDF5, VOTable, NumPy's .npy or .npz, ECSV, IPAC, or CSV or plain columns in UTF-8"
_GZIP, _HDF5, _NPY, _ZIP = b"\x1f\x8b", b"\x89HDF", b"\x93NUMPY", b"PK\x03\x04"
# astropy tells these apart only by a file's name, or by guesses that would hide a broken row.
_TEXT_MARKS = {
    "ascii.ecsv": r"\A\s*# %ECSV",
    "ascii.html": r"(?i)<table[\s>]",
    "ascii.aastex": r"\\begin\{deluxetable",
    "ascii.latex": r"\\begin\{tabular",
    "ascii.mrt": r"(?m)^Byte-by-byte Description",
    "ascii.tdat": r"(?m)^<HEADER>",
    "ascii.daophot": r"(?m)^#N .*\n#U ",
    "ascii.sextractor": r"\A# +1 \w.*\n# +2 \w",
    "ascii.qdp": r"(?im)^READ [ST]ERR",
    "ascii.rdb": r"(?m)^\d*[NS](\t\d*[NS])+$",
    "ascii.ipac": r"\A(\\.*\n|\n)*(\|.*\|[ ]*\n){1,4} [^|\n]*\d",
    "pandas.json": r'\A\s*(\[\s*)?\{\s*"',
}
_MOST_ARRAY_COLUMNS = 64


@contextmanager
def _reading(form: str) -> Iterator[None]:
    """Turn a library's failure into a `UserError`. A damaged file can raise almost anything."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except UserError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise UserError(
            f"cannot be read as {form} ({cause}). If it is damaged or cut short, copy it again. "
            f"Otherwise save it as {_FORMATS}."
        ) from None


def _from_array(array: Any) -> Table:
    """Return an array's fields, or else the columns that run along its longer axis."""
    if array.dtype.names:
        return Table([Column.of(name, "", array[name]) for name in array.dtype.names])
    array = np.atleast_2d(np.squeeze(array))
    if array.ndim > 2 or min(array.shape) > _MOST_ARRAY_COLUMNS:
        raise UserError(f"holds an image of shape {array.shape}, where a few columns are needed.")
    columns = array if len(array) < array.shape[1] else array.T
    return Table([Column.of("", "", column) for column in columns])


def _from_astropy(source: Any, form: str, **options: Any) -> Table:
    import astropy.table  # slow to import, and not needed for FITS or plain text

    table = astropy.table.Table.read(source, format=form, **options)
    return Table(
        [
            Column.of(name, getattr(column, "unit", ""), getattr(column, "value", column))
            for name, column in table.columns.items()
        ]
    )


def _read_fits(path: Path, hdu: str | int | None) -> Table:
    with open_fits(path) as hdus:
        images = [each for each in hdus if each.is_image and each.size]
        if hdu is None:
            has_table = any(isinstance(each, fits.BinTableHDU | fits.TableHDU) for each in hdus)
            if len(images) > 1 and not has_table:
                raise UserError(f"has {len(images)} images. Give `hdu`, by name or by number.")
            images = [] if has_table else images
        else:
            images = [e for e in images if str(hdu).upper() in (e.name, str(hdus.index(e)))]
        with _reading("FITS"):
            if images:
                return _from_array(images[0].data)
            table = choose_table(hdus, hdu)
            return Table(
                [
                    Column.of(column.name or "", column.unit, read_column(table, index))
                    for index, column in enumerate(table.columns)
                ]
            )


def _read_hdf5(content: bytes, hdu: str | int | None) -> Table:
    """Read a compound or two-dimensional dataset, or a group with a dataset for each column."""
    import h5py

    def is_column(node: Any) -> bool:
        is_list = isinstance(node, h5py.Dataset) and node.ndim == 1 and node.size > 1
        return is_list and node.dtype.kind in "iuf"

    def is_table(node: Any) -> bool:
        if isinstance(node, h5py.Dataset):
            return bool(node.dtype.names) or node.ndim == 2
        return any(map(is_column, node.values()))

    def unit_of(node: Any) -> str:
        unit = node.attrs.get("unit", node.attrs.get("units", ""))
        return unit.decode() if isinstance(unit, bytes) else str(unit)

    with h5py.File(io.BytesIO(content)) as file:
        names = ["/"]
        file.visit(names.append)
        tables = [name for name in names if is_table(file[name])]
        if not tables:
            raise UserError("holds no table, and no lists of numbers.")
        if str(hdu) not in file if hdu is not None else len(tables) > 1:
            raise UserError(f"needs `hdu` to name one of its tables: {', '.join(tables)}.")
        node = file[tables[0] if hdu is None else str(hdu)]
        if isinstance(node, h5py.Group):
            return Table([Column.of(n, unit_of(e), e[()]) for n, e in node.items() if is_column(e)])
        if node.dtype.names:
            return _from_astropy(file, "hdf5", path=node.name)
        return _from_array(node[()])


def _read_numpy(content: bytes) -> Table:
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return _from_array(loaded)
    if not all(isinstance(each, np.ndarray) for each in loaded.values()):
        raise UserError(f"is a spreadsheet or a zip archive. Save the table as {_FORMATS}.")
    if len(loaded) == 1:
        return _from_array(*loaded.values())
    return Table([Column.of(name, "", each) for name, each in loaded.items() if each.size > 1])


def _read_text(content: bytes, min_columns: int) -> Table:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise UserError(f"is not UTF-8 text, or any known table. Save it as {_FORMATS}.") from None
    form = next((form for form, mark in _TEXT_MARKS.items() if re.search(mark, text)), None)
    if form is None:
        return read_text_table(text, min_columns)
    with _reading(form):
        if form == "pandas.json":
            return _from_astropy(io.StringIO(text), form)
        return _from_astropy(text.splitlines(), form, guess=False)


def _read_other(content: bytes, hdu: str | int | None, min_columns: int) -> Table:
    if content.startswith(_HDF5):
        with _reading("HDF5"):
            return _read_hdf5(content, hdu)
    if content.startswith((_NPY, _ZIP)):
        with _reading("a NumPy array"):
            return _read_numpy(content)
    if content.startswith(b"PAR1"):
        with _reading("Parquet"):
            return _from_astropy(io.BytesIO(content), "parquet")
    if re.search(rb"<(\w+:)?VOTABLE", content):
        with _reading("a VOTable"):
            return _from_astropy(
                io.BytesIO(content), "votable", table_id=hdu, use_names_over_ids=True
            )
    return _read_text(content, min_columns)


def read_table(path: Path, hdu: str | int | None, min_columns: int) -> Table:
    """Read a table, compressed or not, in which at least `min_columns` columns hold numbers.

    `hdu` chooses among the tables of a FITS, HDF5 or VOTable file. A `UserError` names the file.
    """
    with concerning(path):
        if not path.is_file():
            raise UserError("is missing.")
        # Reading to the end makes gzip test its checksum.
        with _reading("a file"), get_readable_fileobj(str(path), encoding="binary") as file:
            content = file.read()
        if content.startswith(_GZIP):  # astropy hands back what it cannot unpack
            raise UserError("is a damaged gzip file. Copy it again.")
    if content.startswith(b"SIMPLE  =") or is_fits(path):
        table = _read_fits(path, hdu)
    else:
        with concerning(path):
            table = _read_other(content, hdu, min_columns)
    if (
        sum(each.values is not None and len(each.values) > 0 for each in table.columns)
        < min_columns
    ):
        raise UserError(f"{path}: has no table with {min_columns} or more columns of numbers.")
    return table
