"""A Zarr v3 folder that plain `xarray.open_datatree` opens. One process writes it."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import zarr

from dustsep.errors import UserError
from dustsep.results.known_faults import known_faults
from dustsep.results.zarr_files import blank_value, write_index, write_small_array
from dustsep.settings import Array

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
STORE_NAME = "result.zarr"
DISCARDED = ".discarded"  # beside the store: a node on its way to being deleted
MAP_CHUNK = 1 << 20
_SMALL = 1 << 16  # values, of an array that is not worth compressing or cutting into chunks


class Variable(NamedTuple):
    """An array with named dimensions. One that is named after its dimension is a coordinate."""

    dims: tuple[str, ...]
    values: Any
    units: str = "1"
    description: str = ""

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that are stored with the array."""
        return {"units": self.units} | ({"long_name": self.description} if self.description else {})


Node = Mapping[str, Variable]


def labels(dimension: str, names: Sequence[str]) -> dict[str, Variable]:
    """A coordinate of names."""
    return {dimension: Variable((dimension,), np.array(names, dtype=np.dtypes.StringDType()))}


@dataclass(frozen=True)
class Group:
    """A node with its attributes, and the nodes below it."""

    variables: Node
    attributes: Mapping[str, Any] = field(default_factory=dict)
    children: Mapping[str, "Group"] = field(default_factory=dict)

    def as_tree(self) -> "xarray.DataTree":
        """What reading it back from a store would give."""
        import xarray

        variables = {
            name: (v.dims, np.asarray(v.values), v.attributes) for name, v in self.variables.items()
        }
        children = {name: child.as_tree() for name, child in self.children.items()}
        return xarray.DataTree(xarray.Dataset(variables, attrs=self.attributes), children)


def pair_name(first: str, second: str) -> str:
    """The name in the result of a pair of maps."""
    return f"{first}_x_{second}"


def map_attributes(nside: int) -> dict[str, Any]:
    """The attributes of a node that holds HEALPix maps."""
    return {"nside": nside, "ordering": "NESTED", "frame": "galactic"}


def is_unfinished_write(path: Path) -> bool:
    """Whether this is the temporary file in which Zarr writes a chunk or a node's metadata."""
    return bool(re.fullmatch(r".+\.[0-9a-f]{32}\.partial", path.name))


class Store:
    """The writer of one run's result. Paths name nodes and arrays from its root."""

    def __init__(self, folder: Path, attributes: dict[str, Any]) -> None:
        """Open the folder's store. A new one has `attributes` from its first write, to mark it ours."""
        self.path, self._discarded = folder / STORE_NAME, folder / DISCARDED
        self.root = zarr.open_group(
            self.path, mode="a", zarr_format=3, use_consolidated=False, attributes=attributes
        )

    def clear_debris(self) -> None:
        """Remove the temporary files and empty nodes that a killed writer left."""
        shutil.rmtree(self._discarded, ignore_errors=True)
        for file in list(filter(is_unfinished_write, self.path.rglob("*.partial"))):
            file.unlink()
        for folder, _, _ in os.walk(self.path, topdown=False):
            if not os.listdir(folder):
                os.rmdir(folder)

    def set_attributes(self, path: str = "", /, **attributes: Any) -> None:
        """Add attributes to a node, which is the root by default."""
        (self.root[path] if path else self.root).update_attributes(attributes)

    def attributes(self, path: str) -> dict[str, Any]:
        """A node's attributes."""
        return dict(self.root[path].attrs)

    def has(self, path: str) -> bool:
        """Whether there is a node or an array at this path."""
        return path in self.root

    def array(self, path: str) -> Any:
        """A stored array, which can be sliced to read or write it."""
        return self.root[path]

    def create(
        self,
        path: str,
        like: Variable,
        shape: tuple[int, ...],
        chunks: tuple[int, ...] | None = None,
    ) -> Any:
        """An array to fill in pieces."""
        blank, dtype = blank_value(like.values)
        # As a store of its own: through the root, Zarr would first check every parent on the disk.
        return zarr.create_array(
            self.path / path,
            shape=shape,
            chunks=chunks or tuple(max(1, min(size, MAP_CHUNK)) for size in shape),
            dtype=dtype,
            fill_value=blank,
            compressors=None if dtype.kind == "f" else "auto",  # noise does not compress
            dimension_names=like.dims,
            attributes=like.attributes,
            overwrite=(self.path / path).exists(),
        )

    def _replace_node(self, path: str, attributes: Mapping[str, Any]) -> None:
        if (self.path / path).exists():  # in one step: half of a node could pass for a whole one
            shutil.rmtree((self.path / path).rename(self._discarded))
        self.root.create_group(path, overwrite=True, attributes=dict(attributes))

    def _write_array(self, path: str, variable: Variable) -> None:
        values: Array = np.asarray(variable.values)
        if values.size <= _SMALL:
            write_small_array(self.path / path, values, variable.dims, variable.attributes)
        else:
            self.create(path, variable, values.shape)[...] = values

    def write(self, path: str, node: Node, attributes: Mapping[str, Any] | None = None) -> None:
        """Replace a node and all below it."""
        self._replace_node(path, attributes or {})
        for name, variable in node.items():
            self._write_array(f"{path}/{name}", variable)

    def write_group(self, path: str, group: Group) -> None:
        """Replace a node and all below it, and then mark it as whole."""
        self.write(path, group.variables, group.attributes)
        for name, child in group.children.items():
            self.write_group(f"{path}/{name}", child)
        self.set_attributes(path, done=True)

    def is_done(self, path: str) -> bool:
        """Whether a node was written whole by `write_group`."""
        return self.has(path) and "done" in self.attributes(path)

    def consolidate(self, **attributes: Any) -> None:
        """Index the nodes, and set `attributes` in the same step. A stale index hides new nodes."""
        write_index(self.path, attributes)


def stored_attributes(folder: Path) -> dict[str, Any] | None:
    """The root attributes of the folder's result, or None if it has none that dustsep wrote."""
    path = folder / STORE_NAME
    if not (path / "zarr.json").is_file():
        return None
    try:
        metadata = json.loads((path / "zarr.json").read_bytes())
    except ValueError as error:
        raise UserError(
            f"{path} is damaged, or is not dustsep's ({error}). Choose another `output`."
        ) from None
    match metadata:
        case {"attributes": {"format_version": int(version)}} if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version}, and this dustsep reads "
                f"version {FORMAT_VERSION}. Upgrade dustsep."
            )
        case {"attributes": {"status": _, "config": _, "versions": _, "input_checksums": _}}:
            return dict(metadata["attributes"])
    return None


def open_result(path: str | Path) -> "xarray.DataTree":
    """Open a run folder, or the `result.zarr` in it. Values are read when they are used.

    A `UserWarning` names each fault that a later release has found in results like this one.
    """
    tree = read_result(path)
    for fault in known_faults(tree):
        warnings.warn(f"{path}: {fault}", stacklevel=2)
    return tree


def read_result(path: str | Path) -> "xarray.DataTree":
    """Open a result as `open_result` does, for a caller that tells of its known faults itself."""
    import xarray

    folder = Path(path).expanduser()
    folder = folder.parent if folder.name == STORE_NAME else folder
    if (attributes := stored_attributes(folder)) is None:
        raise UserError(
            f"{folder} holds no {STORE_NAME} of dustsep's. Name the folder of an earlier run."
        )
    options: dict[str, Any] = {"engine": "zarr", "chunks": None, "cache": False}
    if attributes["status"] == "complete":
        return xarray.open_datatree(folder / STORE_NAME, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        nodes = xarray.open_groups(folder / STORE_NAME, consolidated=False, **options)
    return xarray.DataTree.from_dict(
        {path: node for path, node in nodes.items() if _is_whole(path, nodes)}
    )


def _is_whole(path: str, nodes: Mapping[str, "xarray.Dataset"]) -> bool:
    """Of an unfinished run's nodes, only begun scans and finished fits can be trusted."""
    parts = path.split("/")[1:]
    if path == "/native/draws":
        return False
    if parts[0] == "kept":
        parts[0] = "scans"
    depth = {"native": 1, "multiband": 1, "scans": 2, "mixture": 2, "mixture_models": 3}.get(
        parts[0], 0
    )
    owner = nodes.get("/" + "/".join(parts[:depth]))
    is_marked = owner is not None and ("done" in owner.attrs or "done" in owner)
    return path == "/" or (0 < depth <= len(parts) and is_marked)
