"""Write a result as HEALPix FITS maps, CSV tables and HDF5 chains, for `task=export`."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from xarray import DataArray, Dataset

from dustsep.results.layout import BAND_UNIT
from dustsep.results.store import open_result
from dustsep.settings import Array

MapWriter = Callable[[Path, Mapping[str, tuple[Array, str]], Mapping[str, str | float]], None]

_LARGEST = 1e30  # a significance can be too large for float32


def _as_text(cell: Any) -> Any:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in (*"=+-@",) else cell


def write_csv(path: Path, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Path:
    """Write a UTF-8 CSV file with one row of headings, and return its path.

    Text that a spreadsheet would take for a formula gets an apostrophe in front.
    """
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, headings))
        writer.writerows(map(_as_text, row) for row in rows)
    return path


def _file_name(*parts: Any) -> str:
    return re.sub(r"[^\w.+-]", "_", "_".join(map(str, parts))).lstrip(".")


def _maps(
    node: Dataset, stored: DataArray, folder: Path, write: MapWriter, cards: dict[str, Any]
) -> Iterator[Path]:
    """Write each map of a variable to its own FITS file, so that only one is in memory at once."""
    for index in np.ndindex(stored.shape[:-1]):
        place = dict(zip(stored.dims, index, strict=False))
        values = stored.isel(place).values.clip(-_LARGEST, _LARGEST).astype(np.float32)
        if np.isnan(values).all():  # a point that was not kept
            continue
        labels = [f"{dim}-{node[dim].values[i]}" for dim, i in place.items()]
        unit = node[BAND_UNIT].values[place["band"]] if stored.units == BAND_UNIT else stored.units
        path = folder / f"{_file_name(stored.name, *labels)}.fits"
        write(
            path,
            {_file_name(stored.name).upper()[:60]: (values, "" if unit == "1" else str(unit))},
            cards,
        )
        yield path


def _table(table: Dataset, dims: tuple[Any, ...], folder: Path) -> Path:
    coordinates = np.meshgrid(*(table[dim].values.astype(object) for dim in dims), indexing="ij")
    columns = [*coordinates, *(table[name].values for name in table.data_vars)]
    units = {name: table[name].attrs.get("units", "1") for name in (*dims, *table.data_vars)}
    headings = [f"{name}" if unit == "1" else f"{name} [{unit}]" for name, unit in units.items()]
    rows = zip(*(column.ravel().tolist() for column in columns), strict=True)
    return write_csv(folder / f"{_file_name(*dims or ['values'])}.csv", headings, rows)


def _chains(node: Dataset, folder: Path, status: str) -> Path:
    with h5py.File(folder / "chains.h5", "w", locking=False) as file:
        file.attrs["status"] = status
        for name, variable in node.variables.items():
            values = variable.values
            stored = file.create_dataset(
                name, data=values.astype(object) if values.dtype.kind in "TU" else values
            )
            stored.attrs.update(variable.attrs | {"dimensions": " ".join(map(str, variable.dims))})
    return folder / "chains.h5"


def export(run_folder: Path, write_maps: MapWriter) -> list[Path]:
    """Write the result in `run_folder` to its `export/` folder, and return the files' paths.

    Each node of the result gets a folder. A node of chains becomes `chains.h5`. In any other node,
    each map becomes a FITS file, by `write_maps(path, columns, header_cards)`, and the variables
    that share their dimensions become one CSV table.
    """
    tree, written = open_result(run_folder), list[Path]()
    status = tree.attrs["status"]
    cards = {"CREATOR": f"dustsep {tree.attrs['versions'].get('dustsep', '')}", "STATUS": status}
    for branch in (each for each in tree.subtree if each.data_vars):
        node = branch.to_dataset()
        folder = run_folder / "export" / branch.path[1:]
        folder.mkdir(parents=True, exist_ok=True)
        if "chain" in node.dims:
            written.append(_chains(node, folder, status))
            continue
        tables: dict[tuple[Any, ...], list[Any]] = {}
        for name, stored in node.data_vars.items():
            if "pixel" in stored.dims:
                fwhm = node.attrs.get("fwhm_by_map", {}).get(name, node.attrs.get("fwhm_arcmin"))
                written += _maps(
                    node, stored, folder, write_maps, cards | ({"FWHM": fwhm} if fwhm else {})
                )
            elif stored.size:
                tables.setdefault(stored.dims, []).append(name)
        written += [_table(node[names], dims, folder) for dims, names in tables.items()]
    return written
