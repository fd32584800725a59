"""A run's folder: starting a result in it, resuming one, and refusing to mix two."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from dustsep.errors import UserError
from dustsep.results.known_faults import known_faults
from dustsep.results.leftovers import foreign_leftovers, remove_checkpoints
from dustsep.results.locks import LOCK_NAME, locked
from dustsep.results.ownership import refuse_foreign
from dustsep.results.store import FORMAT_VERSION, STORE_NAME, Store, read_result, stored_attributes

OUTPUTS = Path("outputs")  # where a run goes if the user names no folder

# Keys that change no number in a result.
_FREE_KEYS = ("task", "output", "threads", "report", "cache_dir")
# Files may move, as their checksums are compared; and a solve may be given longer.
_MAY_CHANGE = ("dataset.root", "mask.file", "sampler.max_iterations")
# These are stored in the order of their keys, down to this many parts of a dotted key.
_ORDERED = {"dataset.bands.": 3, "dataset.maps.": 3, "model.components.": 3, "grid.scans.": None}
_PACKAGES = ("dustsep", "numpy", "scipy", "numba", "astropy", "ducc0", "zarr", "xarray")
_DIFFERENCES_SHOWN = 6
_FITS_NOTHING = ("app", "report")  # packages whose code may change while a run is unfinished


def _fresh_folder(parent: Path, name: str) -> Path:
    parent.mkdir(exist_ok=True)
    for attempt in count():
        folder = parent / (f"{name}_{attempt}" if attempt else name)
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def new_folder() -> Path:
    """A fresh folder under `outputs/`, named by the time."""
    return _fresh_folder(OUTPUTS, datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))


def sweep_runs(folder: Path) -> list[Path]:
    """The numbered folders that hold a result."""
    runs = [each for each in folder.glob("*") if each.name.isdecimal() and stored_attributes(each)]
    return sorted(runs, key=lambda each: int(each.name))


def check_holds_no_run(folder: Path) -> None:
    """Refuse a single run's folder as the folder of a sweep."""
    if stored_attributes(folder):
        raise UserError(f"{folder} holds a single run, not a sweep. Choose another `output`.")


def check_run_folder(folder: Path) -> dict[str, Any]:
    """Refuse a folder in which a fit would harm a sweep, or files that dustsep did not write.

    Return the root attributes of the result that it holds, which are empty if there is none.
    """
    stored = stored_attributes(folder) or {}
    if not stored and sweep_runs(folder):
        raise UserError(
            f"{folder} holds a sweep, not a single run. Add -m to resume it, or choose another `output`."
        )
    if stored.get("status") != "complete":
        foreign = foreign_leftovers(folder, has_run=bool(stored))
        refuse_foreign(folder, foreign, ", or choose another `output`")
    return stored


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
        refusal = f"{folder} holds a different run: {listed}. Choose another `output`."
        if faults := known_faults(read_result(folder)):
            refusal += f" The run that it holds has known faults. {' '.join(faults)}"
        raise UserError(refusal)


class Recorded(NamedTuple):
    """A run's settings as plain values: all of them, and those that differ from their defaults."""

    whole: Mapping[str, Any]
    chosen: Mapping[str, Any]


def _orders(flat: Mapping[str, Any]) -> list[list[tuple[str, ...]]]:
    """The order of the bands, maps, components and axes. That of their own keys is the release's."""
    return [
        list(dict.fromkeys(tuple(key.split(".")[:depth]) for key in flat if key.startswith(part)))
        for part, depth in _ORDERED.items()
    ]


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
    if new.get("dataset.stokes", "I") == "I":  # in which it does not matter what is polarised
        chosen = {key: value for key, value in chosen.items() if not key.endswith(".polarised")}
    new = {key: value for key, value in new.items() if key in old or key in chosen}
    differences = [
        f"{key} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
        for key in new | old
        if old.get(key) != new.get(key) and key not in _MAY_CHANGE
    ]
    if not differences and _orders(old) != _orders(new):
        differences = ["its bands, components or axes were listed in another order"]
    _refuse(folder, differences)


@cache
def code_checksum() -> str:
    """The SHA-256 of the code that makes results, which tells methods apart within one version."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        if path.relative_to(package).parts[0] not in _FITS_NOTHING:
            digest.update(path.read_bytes())
    return digest.hexdigest()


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
        "code_checksum": code_checksum(),
        "input_checksums": checksums,
        "notes": notes,
    }


def _made_by(attributes: Mapping[str, Any]) -> tuple[str | None, str | None]:
    return attributes["versions"].get("dustsep"), attributes.get("code_checksum")


def _set_aside(folder: Path, stored: Mapping[str, Any]) -> Path:
    """Move an unfinished result into a run folder of its own, and return that folder."""
    remove_checkpoints(folder)
    Store(folder, dict(stored)).clear_debris()
    version = re.sub(r"[^\w.+]", "_", stored["versions"].get("dustsep", "unknown"))
    aside = _fresh_folder(folder, f"unfinished-{version}")
    (folder / STORE_NAME).rename(aside / STORE_NAME)
    return aside


def _resumed(stored: Mapping[str, Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a resumed run, which keeps the package versions that it began with."""
    later = stored.get("resumed_with", [])
    if attributes["versions"] not in (stored["versions"], *later):
        attributes = attributes | {"resumed_with": [*later, attributes["versions"]]}
    return attributes | {"versions": stored["versions"]}


@contextmanager
def writing(
    folder: Path,
    config: Recorded,
    checksums: Mapping[str, str],
    notes: list[str],
    say: Callable[[str], None],
) -> Iterator[Store | None]:
    """The store to fill, new or resumed; or None if the same run is already complete there.

    A run that another release of dustsep began is set aside, and `say` tells the user so.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / LOCK_NAME):
        stored = check_run_folder(folder)
        check_same_config(folder, config)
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
        attributes = root_attributes(config.whole, checksums, notes) | {"status": "running"}
        if stored and _made_by(stored) != _made_by(attributes):
            say(
                f"{folder} was begun by another version of dustsep, whose fits may differ, so the "
                f"run starts afresh. The earlier fits are kept in {_set_aside(folder, stored)}."
            )
        elif stored:
            attributes = _resumed(stored, attributes)
        store = Store(folder, attributes)
        store.clear_debris()
        store.set_attributes(**attributes)
        try:
            yield store
        except Exception:
            with suppress(OSError):  # the disk may be what failed
                store.consolidate(status="failed")
            raise
        remove_checkpoints(folder)
        store.consolidate(status="complete")
