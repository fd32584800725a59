"""A run's folder: starting a result in it, resuming one, and refusing to mix two."""

import fcntl
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from dustsep.errors import UserError
from dustsep.results.store import FORMAT_VERSION, Store, stored_attributes

CHECKPOINTS = ".checkpoints"  # in the run folder, until the run is complete

# Keys that change no number in a result.
_FREE_KEYS = ("task", "output", "threads", "report", "cache_dir")
# Files may move, as their checksums are compared; and a solve may be given longer.
_MAY_CHANGE = ("dataset.root", "mask.file", "sampler.max_iterations")
# These are stored in the order of their keys.
_ORDERED = ("dataset.bands.", "dataset.maps.", "model.components.", "grid.scans.")
_PACKAGES = ("dustsep", "numpy", "scipy", "numba", "astropy", "ducc0", "zarr", "xarray")
_DIFFERENCES_SHOWN = 6


def new_folder() -> Path:
    """A fresh folder under `outputs/`, named by the time."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count():
        folder = Path("outputs", f"{stamp}_{attempt}" if attempt else stamp)
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config's values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        # An empty prior asks for a fit, so it counts as a value.
        is_branch = isinstance(value, Mapping) and bool(value or not prefix.endswith(".fit."))
        flat |= flatten(value, f"{prefix}{key}.") if is_branch else {prefix + key: value}
    return flat


def _refuse(folder: Path, differences: list[str]) -> None:
    if differences:
        more = len(differences) - _DIFFERENCES_SHOWN
        listed = "; ".join(differences[:_DIFFERENCES_SHOWN]) + (f"; and {more} more" * (more > 0))
        raise UserError(f"{folder} holds a different run: {listed}. Choose another `output`.")


class Recorded(NamedTuple):
    """A run's settings as plain values: all of them, and those that differ from their defaults."""

    whole: Mapping[str, Any]
    chosen: Mapping[str, Any]


def check_same_config(folder: Path, config: Recorded) -> None:
    """Refuse a folder whose result came from other science settings.

    A result that was stored before a key existed is taken to have that key's default.
    """
    if (stored := stored_attributes(folder)) is None:
        return
    old, new, chosen = (
        flatten(
            {key: value for key, value in _without_nulls(tree).items() if key not in _FREE_KEYS}
        )
        for tree in (stored["config"], *config)
    )
    new = {key: value for key, value in new.items() if key in old or key in chosen}
    differences = [
        f"{key} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
        for key in new | old
        if old.get(key) != new.get(key) and key not in _MAY_CHANGE
    ]
    orders = [
        [[key for key in own if key.startswith(part)] for part in _ORDERED] for own in (old, new)
    ]
    if not differences and orders[0] != orders[1]:
        differences = ["its bands, components or axes were listed in another order"]
    _refuse(folder, differences)


def root_attributes(
    config: Mapping[str, Any], checksums: Mapping[str, str], notes: list[str]
) -> dict[str, Any]:
    """What a result records of how it was made."""
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "format_version": FORMAT_VERSION,
        "config": config,
        "versions": versions,
        "input_checksums": checksums,
        "notes": notes,
    }


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """The kernel drops this lock when its holder dies, so a dead job blocks no successor."""
    with path.open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            raise UserError(
                f"another job is writing to {path.parent}. Choose another `output`."
            ) from None
        yield


@contextmanager
def writing(
    folder: Path, config: Recorded, checksums: Mapping[str, str], notes: list[str]
) -> Iterator[Store | None]:
    """The store to fill, new or resumed; or None if the same run is already complete there."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock"):
        check_same_config(folder, config)
        stored = stored_attributes(folder) or {}
        old = stored.get("input_checksums", checksums)
        _refuse(
            folder,
            [
                f"{key} has changed"
                for key in {**old, **checksums}
                if old.get(key) != checksums.get(key)
            ],
        )
        if stored.get("status") == "complete":
            yield None
            return
        store = Store(folder)
        store.clear_debris()
        attributes = root_attributes(config.whole, checksums, notes)
        if not stored or stored["versions"].get("dustsep") != attributes["versions"].get("dustsep"):
            shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
        store.set_attributes(**attributes, status="running")
        try:
            yield store
        except Exception:
            with suppress(OSError):  # the disk may be what failed
                store.consolidate(status="failed")
            raise
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
        store.consolidate(status="complete")
