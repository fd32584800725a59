"""Write a store's small arrays and its index as plain Zarr v3 files.

A result has hundreds of arrays of a few values each. Zarr's event loop takes about 2 ms for each,
which would be half the time of a small run.
"""

import json
import struct
import unicodedata
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dustsep.settings import Array

METADATA = "zarr.json"


def blank_value(like: Any) -> tuple[Any, np.dtype[Any]]:
    """What an unwritten array reads as, and its type. Floats are NaN, as a χ² of 0 would look best."""
    dtype = np.asarray(like).dtype
    if dtype.kind in "TU":  # fixed-width strings have no Zarr v3 form
        return "", np.dtypes.StringDType()
    return (np.nan if dtype.kind == "f" else dtype.type(0)), dtype


def write_file(path: Path, content: bytes) -> None:
    """Write a file in one step, through a draft that is named as Zarr's own are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


@cache
def _uncompressed(dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the metadata that Zarr gives an uncompressed array of this type."""
    files: dict[str, Any] = {}
    fill_value = blank_value(np.empty(0, dtype))[0]
    zarr.create_array(files, shape=(), dtype=dtype, fill_value=fill_value, compressors=None)
    return dict(json.loads(files[METADATA].to_bytes()))


def _encoded(values: Array) -> bytes:
    """Return a chunk as Zarr's `vlen-utf8` codec writes strings, and its `bytes` codec numbers."""
    if values.dtype.kind not in "TU":
        return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
    texts = [text.encode() for text in values.ravel().tolist()]
    return struct.pack("<I", len(texts)) + b"".join(struct.pack("<I", len(t)) + t for t in texts)


def write_small_array(
    folder: Path, values: Array, dims: Sequence[str], attributes: Mapping[str, Any]
) -> None:
    """Write an array as one uncompressed chunk. The metadata come last, and make it visible."""
    if len(dims) != values.ndim:
        raise ValueError(f"{folder} has the shape {values.shape}, but the dimensions {dims}")
    chunk = {"chunk_shape": [max(1, size) for size in values.shape]}
    metadata = _uncompressed(blank_value(values)[1]) | {
        "shape": values.shape,
        "chunk_grid": {"name": "regular", "configuration": chunk},
        "attributes": attributes,
        **({"dimension_names": dims} if dims else {}),
    }
    if values.size:
        write_file(folder.joinpath("c", *"0" * values.ndim), _encoded(values))
    write_file(folder / METADATA, json.dumps(metadata).encode())


def _index(members: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": members}
    }


def _members(folder: Path, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    for file in folder.glob(f"*/{METADATA}"):
        path, metadata = prefix + file.parent.name, json.loads(file.read_bytes())
        if metadata["node_type"] == "group":
            metadata |= _index({})
            yield from _members(file.parent, f"{path}/")
        yield path, metadata


def write_index(store: Path, attributes: Mapping[str, Any]) -> None:
    """Do what `zarr.consolidate_metadata` does, and add attributes to the root in the same step."""

    def order(path: str) -> tuple[int, str]:
        return path.count("/"), unicodedata.normalize("NFKC", path).casefold()

    root, members = json.loads((store / METADATA).read_bytes()), dict(_members(store))
    root |= _index({path: members[path] for path in sorted(members, key=order)})
    root["attributes"] |= attributes
    write_file(store / METADATA, json.dumps(root).encode())
