"""Write a result as HEALPix FITS maps, CSV tables and HDF5 chains, for `task=export`."""

import csv
import filecmp
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import h5py
import numpy as np
from xarray import DataArray, Dataset, DataTree

from dustsep.results.earlier_files import is_exported_chains, is_exported_map
from dustsep.results.known_faults import known_faults
from dustsep.results.layout import EXPORT
from dustsep.results.map_headers import Cards, cards_of, unit_of
from dustsep.results.ownership import OwnFiles, Recogniser
from dustsep.results.store import read_result
from dustsep.settings import Array

MapWriter = Callable[[Path, Mapping[str, tuple[Array, str]], Cards], None]

_LARGEST = 1e30  # a significance can be too large for float32


class ExportedFile(NamedTuple):
    """A file that the export may write. Its content is read from the result only when needed."""

    name: str
    write: Callable[[Path], object]
    is_earlier: Recogniser | None = None
    is_empty: Callable[[], bool] = lambda: False

    def is_own(self, path: Path) -> bool:
        """Judge a file that the ledger does not list. By default it must be just what we would write."""
        if self.is_earlier:
            return self.is_earlier(path)
        with TemporaryDirectory() as scratch:
            self.write(fresh := Path(scratch) / path.name)
            return filecmp.cmp(path, fresh, shallow=False)


def _as_text(cell: Any) -> Any:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in (*"=+-@",) else cell


def _csv_bytes(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    writer.writerow(map(_as_text, headings))
    writer.writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode()


def write_csv(path: Path, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Path:
    """Write a UTF-8 CSV file with one row of headings, and return its path.

    Text that a spreadsheet would take for a formula gets an apostrophe in front.
    """
    path.write_bytes(_csv_bytes(headings, rows))
    return path


def _file_name(*parts: Any) -> str:
    return re.sub(r"[^\w.+-]", "_", "_".join(map(str, parts))).lstrip(".")


def _map(
    node: DataTree, stored: DataArray, place: dict[Any, int], write_maps: MapWriter, cards: Cards
) -> ExportedFile:
    """Give one map of a variable its own FITS file, so that only one is in memory at once."""

    def values() -> Array:
        return stored.variable.isel(place).values.clip(-_LARGEST, _LARGEST).astype(np.float32)

    def write(path: Path) -> None:
        column = {_file_name(stored.name).upper()[:60]: (values(), unit_of(node, stored, place))}
        write_maps(path, column, cards | cards_of(node, str(stored.name), place))

    labels = [f"{dim}-{stored[dim].values[index]}" for dim, index in place.items()]
    return ExportedFile(
        f"{_file_name(stored.name, *labels)}.fits",
        write,
        lambda path: is_exported_map(path, values()),
        lambda: bool(np.isnan(values()).all()),  # as at a point that was not kept
    )


def _table(table: Dataset, dims: tuple[Any, ...]) -> ExportedFile:
    def content() -> bytes:
        axes = (table[dim].values.astype(object) for dim in dims)
        columns = [*np.meshgrid(*axes, indexing="ij"), *(each.values for each in table.values())]
        units = {name: table[name].attrs.get("units", "1") for name in (*dims, *table.data_vars)}
        headings = [
            f"{name}" if unit == "1" else f"{name} [{unit}]" for name, unit in units.items()
        ]
        rows = zip(*(column.ravel().tolist() for column in columns), strict=True)
        return _csv_bytes(headings, rows)

    return ExportedFile(
        f"{_file_name(*dims or ['values'])}.csv",
        lambda path: path.write_bytes(content()),
        lambda path: path.read_bytes() == content(),
    )


def _write_hdf5(node: Dataset, about: Mapping[str, str], path: Path) -> None:
    with h5py.File(path, "w", locking=False) as file:
        file.attrs.update(about)
        for name, variable in node.variables.items():
            values = variable.values
            stored = file.create_dataset(
                name, data=values.astype(object) if values.dtype.kind in "TU" else values
            )
            stored.attrs.update(variable.attrs | {"dimensions": " ".join(map(str, variable.dims))})


def _origin(tree: DataTree) -> dict[str, str]:
    about = {
        "creator": f"dustsep {tree.attrs['versions'].get('dustsep', '')}",
        "status": tree.attrs["status"],
    }
    return about | ({"faults": " ".join(faults)} if (faults := known_faults(tree)) else {})


def _as_cards(about: Mapping[str, str]) -> Cards:
    return {key.upper(): (text, "") for key, text in about.items()}


def origin_cards(tree: DataTree) -> Cards:
    """Return the cards that name the version that made a result, its status and its known faults."""
    return _as_cards(_origin(tree))


def _files_of(
    branch: DataTree, write_maps: MapWriter, about: dict[str, str]
) -> Iterator[ExportedFile]:
    node = branch.to_dataset()
    if "chain" in node.dims:
        write = partial(_write_hdf5, node, about)
        yield ExportedFile("chains.h5", write, partial(is_exported_chains, node=node))
        return
    cards = _as_cards(about)
    tables: dict[tuple[Any, ...], list[Any]] = {}
    for name, stored in node.data_vars.items():
        if "pixel" in stored.dims:
            for index in np.ndindex(stored.shape[:-1]):
                place = dict(zip(stored.dims, index, strict=False))
                yield _map(branch, stored, place, write_maps, cards)
        elif "true_ell" in stored.dims:  # as a table, it could have millions of rows
            yield ExportedFile(f"{name}.h5", partial(_write_hdf5, node[[name]], about))
        elif stored.size:
            tables.setdefault(stored.dims, []).append(name)
    yield from (_table(node[names], dims) for dims, names in tables.items())


def export(
    run_folder: Path, write_maps: MapWriter, further: Iterable[ExportedFile] = ()
) -> list[Path]:
    """Write the result in `run_folder` to its `export/` folder, and return the files' paths.

    Each node of the result gets a folder. A node of chains becomes `chains.h5`. In any other node,
    each map becomes a FITS file, by `write_maps(path, columns, header_cards)`, and the variables
    that share their dimensions become one CSV table. The `further` files are named by their paths
    within `export/`. If a file of the user's has one of these names, `UserError` is raised and
    nothing is written.
    """
    tree, own = read_result(run_folder), OwnFiles(run_folder)
    about = _origin(tree)
    for name in {"best", "posterior"} & set(tree.children):  # which most maps' headers quote
        tree.children[name].load()
    files = {
        run_folder / EXPORT / branch.path[1:] / file.name: file
        for branch in tree.subtree
        if branch.data_vars
        for file in _files_of(branch, write_maps, about)
    } | {run_folder / EXPORT / file.name: file for file in further}
    own.check({path: file.is_own for path, file in files.items()})
    written = []
    for path, file in files.items():
        if not file.is_empty():
            with own.replacing(path) as draft:
                file.write(draft)
            written.append(path)
    return written
