"""File locks, which keep two jobs from writing to one place."""

import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dustsep.errors import UserError

LOCK_NAME = ".lock"  # in an output folder


def _lock(file: IO[bytes], folder: Path, *, wait: bool) -> None:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except (BlockingIOError, PermissionError):
        raise UserError(f"another job is writing to {folder}. Choose another `output`.") from None
    except OSError as error:  # ENOSYS, ENOLCK, ENOTSUP and others, by the file system's make
        raise UserError(
            f"the file system of {folder} gives no file locks ({error.strerror}), which keep two "
            "jobs from spoiling each other's files. Put `output` and `cache_dir` on one that does, "
            "or ask for it to be mounted with locks (`flock` on Lustre, no `nolock` on NFS)."
        ) from None


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the lock on `path`. If another job has it, wait or else raise `UserError`.

    The kernel drops this lock when its holder dies, so a dead job blocks no successor.
    """
    with path.open("ab") as file:
        _lock(file, path.parent, wait=wait)
        yield


def check_lockable(folder: Path) -> None:
    """Raise `UserError` if a job could not make and lock this output folder. Nothing is left there."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    lock = folder / LOCK_NAME
    try:
        with lock.open("ab") if lock.exists() else tempfile.TemporaryFile(dir=nearest) as file:
            _lock(file, folder, wait=False)
    except OSError as error:
        raise UserError(
            f"cannot write to {folder} ({error.strerror}). Choose another `output`."
        ) from None
