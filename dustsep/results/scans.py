"""Results at grid points, gathered in memory and flushed to `/scans` on a timer."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dustsep.results.store import Node, Store, Variable
from dustsep.settings import Array

_FLUSH_SECONDS = 3.0
_CHUNK_POINTS = 8192  # one file for each point would exhaust a cluster's quota


def _chunk_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    chunk = list(shape)
    while np.prod(chunk) > _CHUNK_POINTS:
        axis = next(axis for axis, size in enumerate(chunk) if size > 1)
        chunk[axis] = -(-chunk[axis] // 2)
    return tuple(chunk)


class ScanTable:
    """A row for each distinct point, and each scan as a view of those rows."""

    def __init__(
        self, store: Store, point_count: int, fields: Node, shared: Node, about: Mapping[str, float]
    ) -> None:
        """`fields` describe one point, with their unfinished values; `shared` label their dims.

        `about` has the value of each parameter outside its own scans.
        """
        self.store, self.shared, self.about = store, shared, dict(about)
        # `done` comes last, so that it is written last.
        self.fields = {
            **fields,
            "done": Variable((), False, description="the point has been fitted"),
        }
        self.columns = {
            name: np.repeat(np.asarray(field.values)[None], point_count, axis=0)
            for name, field in self.fields.items()
        }
        self._scans: list[tuple[Array, dict[str, Any]]] = []
        self._unsaved = np.zeros(point_count, bool)
        self._writer = ThreadPoolExecutor(1)
        self._flush_time = time.monotonic() + _FLUSH_SECONDS

    def holds(self, name: str, axes: Node) -> bool:
        """Whether the store has begun this very scan, with every field that it has today."""
        paths = {key: f"scans/{name}/{key}" for key in (*axes, *self.fields)}
        if (
            not all(map(self.store.has, paths.values()))
            or self.store.attributes(f"scans/{name}").get("about") != self.about
        ):
            return False
        return all(
            np.array_equal(self.store.array(paths[key])[...], axis.values)
            for key, axis in axes.items()
        )

    def add_scan(self, name: str, axes: Node, layout: Array) -> None:
        """Create the scan's node, or take up the points that it already holds."""
        path = f"scans/{name}"
        if self.holds(name, axes):
            arrays = {key: self.store.array(f"{path}/{key}") for key in self.fields}
        else:
            arrays = {}
            self.store.write(
                path, {**axes, **self.shared}, {"about": self.about, "order": len(self._scans)}
            )
            for key, field in self.fields.items():
                own = np.shape(field.values)
                chunks = _chunk_shape(layout.shape) + tuple(max(1, size) for size in own)
                like = field._replace(dims=(*axes, *field.dims))
                arrays[key] = self.store.create(f"{path}/{key}", like, layout.shape + own, chunks)
        if (done := arrays["done"][...]).any():
            for key, array in arrays.items():
                self.columns[key][layout[done]] = array[...][done]
            self._unsaved[layout[done]] = True  # another scan that shares the point may lack it
        self._scans.append((layout, arrays))

    def record(self, point: Array, values: Mapping[str, Array]) -> None:
        """Take the values of some points, and mark them as done."""
        for name, value in values.items():
            self.columns[name][point] = value
        self.columns["done"][point] = self._unsaved[point] = True
        self.flush_if_due()

    def flush_if_due(self) -> None:
        """Save the new points if the last save was some seconds ago."""
        if time.monotonic() > self._flush_time:
            self.flush()

    def flush(self) -> None:
        """Save the new points."""
        # On a thread, which no signal cuts short: a write left in flight could overtake the next.
        self._writer.submit(self._write).result()

    def _write(self) -> None:
        for layout, arrays in self._scans:
            chunk = np.array(_chunk_shape(layout.shape))
            for corner in np.unique(np.argwhere(self._unsaved[layout]) // chunk, axis=0) * chunk:
                block = tuple(
                    slice(start, start + size) for start, size in zip(corner, chunk, strict=True)
                )
                for name, array in arrays.items():
                    if array.size:
                        array[block] = self.columns[name][layout[block]]
        self._unsaved[:] = False
        self._flush_time = time.monotonic() + _FLUSH_SECONDS
