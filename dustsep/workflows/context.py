"""Give every task its MPI ranks, its threads, and a way to speak to the user."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich import progress
from rich.console import Console

from dustsep.cluster.team import Team
from dustsep.cluster.world import World

_LOG_SECONDS = 30.0
_LOG_WIDTH = 200


def duration(seconds: float) -> str:
    """Format a time in seconds for the user, as in "45 s", "12 min" or "2.5 h"."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def user_console(*, quiet: bool = False) -> Console:
    """Return a console that prints names from a config as they are, never as markup."""
    console = Console(markup=False, highlight=False, emoji=False, quiet=quiet)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


@dataclass(frozen=True)
class Context:
    """A task runs on the ranks of `world` and the threads of `team`, and prints to `console`."""

    world: World
    team: Team
    console: Console  # silent on every rank but 0

    def say(self, text: str) -> None:
        """Print a message for the user, without wrapping it. Only rank 0's messages appear."""
        self.console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Show progress towards `total`, and yield a function to call with each amount done.

        A terminal shows a bar. A log gets a line with the time left, at most every 30 seconds.
        """
        if self.console.is_terminal and not self.console.quiet:
            columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
            with progress.Progress(*columns, console=self.console, transient=True) as bar:
                task = bar.add_task(label, total=total)
                yield lambda amount: bar.advance(task, amount)
            return
        start = last = time.monotonic()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done, last
            done, now = done + amount, time.monotonic()
            if now - last > _LOG_SECONDS and 0 < done < total:
                last, left = now, (now - start) * (total - done) / done
                self.say(f"{label}: {done:,} of {total:,}, about {duration(left)} left")

        yield advance
