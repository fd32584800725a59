"""Tell the files that dustsep wrote from the user's, so that only the former are replaced."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from dustsep.errors import UserError

# It says whether a file that the ledger does not list is one that an earlier release wrote.
Recogniser = Callable[[Path], bool]

LEDGER_NAME = ".written-by-dustsep"
_HEADING = "# dustsep replaces a file here only while it has one of these SHA-256 checksums."
_NAMES_SHOWN = 4


def refuse_foreign(folder: Path, paths: Iterable[Path], alternative: str = "") -> None:
    """Raise `UserError` if there are any `paths`, which are the user's and stand in the way."""
    if names := sorted({str(path.relative_to(folder)) for path in paths}):
        more = len(names) - _NAMES_SHOWN
        listed = ", ".join(names[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
        raise UserError(
            f"{folder} holds {listed}, which dustsep did not write or which changed since, and "
            f"which it could overwrite. Move {'them' if names[1:] else 'it'} away{alternative}."
        )


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class OwnFiles:
    """These are the reports, tables and maps that dustsep has written under one folder.

    A ledger in the folder lists their checksums, so a file that the user has edited is the user's.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._ledger = folder, folder / LEDGER_NAME
        self._checksums: dict[Path, set[str]] = {}
        text = self._ledger.read_text("utf-8", "replace") if self._ledger.is_file() else ""
        if os.path.lexists(self._ledger) and not (
            self._ledger.is_file() and _HEADING.startswith(text[: len(_HEADING)])
        ):
            refuse_foreign(folder, [self._ledger])
        for line in text.split("\n")[1:]:
            checksum, _, name = line.partition("  ")
            self._checksums.setdefault(folder / name, set()).add(checksum)

    def lists(self, path: Path) -> bool:
        """Return whether dustsep has ever recorded a file at this path."""
        return path in self._checksums

    def _is_own(self, path: Path, is_earlier: Recogniser) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        if self.lists(path):
            return _checksum(path) in self._checksums[path]
        # The file may hold anything, so a reader may fail on it in any way.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return is_earlier(path)
        return False

    def in_the_way(self, wanted: Mapping[Path, Recogniser]) -> list[Path]:
        """Return whatever of the user's lies at the wanted paths, or in place of their folders."""
        folders = {
            self.folder / each for path in wanted for each in path.relative_to(self.folder).parents
        }
        return [each for each in folders if os.path.lexists(each) and not each.is_dir()] + [
            path
            for path, is_earlier in wanted.items()
            if os.path.lexists(path) and not self._is_own(path, is_earlier)
        ]

    def check(self, wanted: Mapping[Path, Recogniser]) -> None:
        """Raise `UserError` if writing these paths would harm a file of the user's."""
        refuse_foreign(self.folder, self.in_the_way(wanted))

    def _record(self, path: Path, checksum: str) -> None:
        if checksum not in self._checksums.setdefault(path, set()):
            with self._ledger.open("a", encoding="utf-8") as file:
                heading = "" if file.tell() else _HEADING
                # The line break comes first, so that a line cut by a kill spoils no other.
                file.write(f"{heading}\n{checksum}  {path.relative_to(self.folder)}")
            self._checksums[path].add(checksum)

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """Yield a draft to write, which then replaces `path` in one step. Call `check` first.

        The draft's name is fixed, so the next attempt removes one that a killed job left.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.dustsep.partial")
        try:
            yield draft
            if path.exists() and not self.lists(path):  # it is still there if a kill comes now
                self._record(path, _checksum(path))
            self._record(path, _checksum(draft))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
