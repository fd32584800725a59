"""What an unfinished run keeps in its folder, and what only has the same name."""

import os
from contextlib import suppress
from pathlib import Path

from dustsep.results.store import DISCARDED, STORE_NAME, is_unfinished_write

CHECKPOINTS = ".checkpoints"  # in the run folder, until the run is complete
_CHECKPOINT_NAMES = ("*.done", "native", "next")


def remove_checkpoints(folder: Path) -> None:
    """Remove a run's checkpoints, and their folder unless the user has put something in it."""
    for pattern in _CHECKPOINT_NAMES:
        for path in list((folder / CHECKPOINTS).glob(pattern)):
            path.unlink()
    with suppress(OSError):
        (folder / CHECKPOINTS).rmdir()


def _is_part_of_a_node(path: Path) -> bool:
    return path.name == "zarr.json" or "c" in path.parts or is_unfinished_write(path)


def foreign_leftovers(folder: Path, *, has_run: bool) -> list[Path]:
    """Return the user's files and folders that a fit would take for its own working ones.

    `has_run` says whether the folder holds an unfinished result of dustsep's.
    """
    store, checkpoints, discarded = (folder / each for each in (STORE_NAME, CHECKPOINTS, DISCARDED))
    if has_run:
        files = (path.relative_to(discarded) for path in discarded.rglob("*") if not path.is_dir())
        is_own = {store: True, checkpoints: True, discarded: all(map(_is_part_of_a_node, files))}
    else:  # a kill can come before the store has its first file
        is_own = {store: all(map(is_unfinished_write, store.glob("*")))}
        is_own |= {path: not any(path.glob("*")) for path in (checkpoints, discarded)}
    return [
        path
        for path, own in is_own.items()
        if os.path.lexists(path) and not (own and path.is_dir())
    ]
