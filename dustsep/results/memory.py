"""A result that is held in memory, for calls that write no file."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dustsep.results.store import Group, Store, Variable
from dustsep.results.zarr_files import blank_value

if TYPE_CHECKING:
    import xarray


class MemoryStore(Store):
    """It takes the same calls as a store on disk, and keeps NumPy arrays."""

    def __init__(self) -> None:
        self._nodes: dict[str, dict[str, Any]] = {"": {}}
        self._variables: dict[str, Variable] = {}

    def set_attributes(self, path: str = "", /, **attributes: Any) -> None:
        self._nodes[path] |= attributes

    def attributes(self, path: str) -> dict[str, Any]:
        return self._nodes[path]

    def has(self, path: str) -> bool:
        return path in self._nodes or path in self._variables

    def array(self, path: str) -> Any:
        return self._variables[path].values

    def create(
        self,
        path: str,
        like: Variable,
        shape: tuple[int, ...],
        chunks: tuple[int, ...] | None = None,
    ) -> Any:
        self._variables[path] = like._replace(values=np.full(shape, *blank_value(like.values)))
        return self.array(path)

    def _write_array(self, path: str, variable: Variable) -> None:
        self.create(path, variable, np.shape(variable.values))[...] = variable.values

    def _replace_node(self, path: str, attributes: Mapping[str, Any]) -> None:
        for entries in (self._nodes, self._variables):
            for key in [key for key in entries if key.startswith(f"{path}/")]:
                del entries[key]
        self._nodes[path] = dict(attributes)

    def consolidate(self, **attributes: Any) -> None:
        self.set_attributes(**attributes)

    def as_tree(self) -> "xarray.DataTree":
        """What opening a store with the same content would give."""
        import xarray

        nodes: dict[str, dict[str, Variable]] = {path: {} for path in self._nodes}
        for path, variable in self._variables.items():
            node, _, name = path.rpartition("/")
            nodes[node][name] = variable
        return xarray.DataTree.from_dict(
            {
                f"/{path}": Group(node, self._nodes[path]).as_tree().to_dataset()
                for path, node in nodes.items()
            }
        )
