"""Gather the mistakes in a run's inputs, so that the user can mend them all at once."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dustsep.errors import SeveralErrors, UserError

_KEYS = re.compile(r"(?:((?:dataset|mask|model)[\w.-]*): )*")


class Problems:
    """This gathers every problem if `gathers` is true, and otherwise raises the first.

    A cause that several keys share, such as a damaged file, is one problem that names them all.
    """

    def __init__(self, *, gathers: bool) -> None:
        self.gathers = gathers
        self._keys_by_cause: dict[str, list[str]] = {}

    def __len__(self) -> int:
        return len(self._keys_by_cause)

    def _record(self, text: str) -> None:
        match = _KEYS.match(text)
        assert match
        keys, key = self._keys_by_cause.setdefault(text[match.end() :], []), match[1]
        if key and not any(
            f"{each}.".startswith(f"{key}.") or key.startswith(f"{each}.") for each in keys
        ):
            keys.append(key)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Record a `UserError` from the block if problems are gathered, or else let it rise."""
        try:
            yield
        except UserError as error:
            if not self.gathers:
                raise
            for text in error.problems:
                self._record(text)

    def passes(self, check: Callable[[], object]) -> bool:
        """Make a check as `noting` would, and return whether it found nothing."""
        with self.noting():
            check()
            return True
        return False

    def raise_any(self) -> None:
        """Raise one `UserError` that lists the recorded problems, if there are any."""
        if self:
            causes = self._keys_by_cause.items()
            raise SeveralErrors(
                *(f"{', '.join(keys)}: {cause}" if keys else cause for cause, keys in causes)
            )
