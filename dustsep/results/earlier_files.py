"""Recognise, by their content, files that were written before dustsep kept a ledger of them."""

import base64
import csv
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dustsep.results.layout import REPORT_NAME
from dustsep.settings import Array

if TYPE_CHECKING:
    from xarray import Dataset


def is_page(path: Path) -> bool:
    """Return whether this is the page of a run or of a sweep."""
    text = path.read_bytes()
    return b"\n<title>dustsep: " in text and b"\n<p>Made with " in text


def is_figure(path: Path) -> bool:
    """Return whether this very image is embedded in the page beside its folder."""
    page = path.parents[1] / REPORT_NAME
    return (
        is_page(page) and b'base64,%b"' % base64.b64encode(path.read_bytes()) in page.read_bytes()
    )


def is_sweep_table(path: Path) -> bool:
    """Return whether this table has a sweep's columns and no others, and a row for runs alone."""
    with path.open(encoding="utf-8", newline="") as file:
        headings, *rows = csv.reader(file)
    measures = [name + suffix for name in headings[3::2] for suffix in ("", " rms")]
    return headings == ["run", "settings", "status", *measures] and all(
        row[0].isdecimal() and len(row) == len(headings) for row in rows
    )


def is_exported_map(path: Path, values: Array) -> bool:
    """Return whether dustsep exported this FITS file, and it still holds just these values."""
    from astropy.io import fits

    with fits.open(path) as (_, table):
        (name,) = table.columns.names
        found = table.data[name].ravel()
        found = np.where(found == np.float32(table.header["BAD_DATA"]), np.nan, found)
        return table.header["CREATOR"].startswith("dustsep") and np.array_equal(
            found, values, equal_nan=True
        )


def is_exported_chains(path: Path, node: "Dataset") -> bool:
    """Return whether dustsep exported this HDF5 file, and it still holds just this node's draws."""
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        return (
            "status" in file.attrs
            and set(file) == set(node.variables)
            and all(
                np.array_equal(file[name], draws, equal_nan=True)
                for name, draws in node.data_vars.items()
                if draws.dtype.kind == "f"
            )
        )


def is_predicted_map(path: Path) -> bool:
    """Return whether `task=predict` wrote this FITS file."""
    from astropy.io import fits

    return "at the best point of a dustsep fit" in str(fits.getval(path, "COMMENT", 1))


def is_applied_map(path: Path) -> bool:
    """Return whether `task=apply` wrote this FITS file."""
    from astropy.io import fits

    return "under the weights of a dustsep fit" in str(fits.getval(path, "COMMENT", 1))
