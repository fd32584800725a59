"""The exceptions for faults that the user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the config or the inputs. The message names it and gives the remedy."""

    @property
    def problems(self) -> tuple[str, ...]:
        """Return the message of each separate mistake."""
        return (str(self),)


class SeveralErrors(UserError):
    """One or more mistakes that were found together. Each argument is the message of one."""

    @property
    def problems(self) -> tuple[str, ...]:
        """Return the message of each separate mistake."""
        return self.args

    def __str__(self) -> str:
        if len(self.args) == 1:
            return self.args[0]
        return f"{len(self.args)} problems:" + "".join(f"\n- {text}" for text in self.args)


@contextmanager
def concerning(subject: object) -> Iterator[None]:
    """Name the key or file that any `UserError` raised inside is about."""
    try:
        yield
    except SeveralErrors as error:
        raise SeveralErrors(*(f"{subject}: {text}" for text in error.problems)) from None
    except UserError as error:
        raise UserError(f"{subject}: {error}") from None
