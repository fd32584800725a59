"""The exception for faults that the user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the config or the inputs. The message names it and gives the remedy."""


@contextmanager
def concerning(subject: object) -> Iterator[None]:
    """Name the key or file that any `UserError` raised inside is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}: {error}") from None
