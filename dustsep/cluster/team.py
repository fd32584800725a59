"""Share one job's pixels among threads, and at times among MPI ranks."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np

from dustsep.cluster.world import World
from dustsep.settings import Array

Item = TypeVar("Item")
Value = TypeVar("Value")

# Waking a thread costs about as much as one piece of a pixel pass.
_PIECES_WORTH_A_THREAD = 4
_PIECES_WORTH_A_MESSAGE = 12


_task = threading.local()  # on a thread that runs an item of `Team.map`, `abandoned` is an Event


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="dustsep")


def stop_if_abandoned() -> None:
    """Raise `CancelledError` if the `Team.map` that started this thread's work has given up.

    Long work calls this often, so that Ctrl-C or another thread's failure ends it too.
    """
    if hasattr(_task, "abandoned") and _task.abandoned.is_set():
        raise CancelledError


class Team:
    """A team runs work on several threads, with results that do not depend on their number.

    The work must release Python's global interpreter lock (GIL), as the compiled kernels do.
    """

    def __init__(self, threads: int = 1, threads_alone: int | None = None) -> None:
        self._threads, self._ranks = threads, World()
        self._threads_alone = threads_alone or threads

    @property
    def threads(self) -> int:
        """Return how many threads to use, which is 1 inside work that `map` gave to a thread."""
        return 1 if hasattr(_task, "abandoned") else self._threads

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Borrow the cores of the other ranks, for work during which they only wait."""
        own, self._threads = self._threads, self._threads_alone
        try:
            yield
        finally:
            self._threads = own

    @contextmanager
    def spread_over(self, ranks: World) -> Iterator[None]:
        """Split each `total` among these ranks, which must all make the same calls meanwhile."""
        self._ranks = ranks
        try:
            yield
        finally:
            self._ranks = World()

    def map(self, work: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        """Return `work(item)` for each item, in the items' order, using the team's threads."""
        items = list(items)
        if self.threads == 1 or len(items) == 1 or self._ranks.size > 1:
            return [work(item) for item in items]
        abandoned = threading.Event()

        def run(item: Item) -> Value:
            _task.abandoned = abandoned
            try:
                return work(item)
            finally:
                del _task.abandoned

        try:
            return list(_pool(self.threads).map(run, items))
        finally:
            abandoned.set()

    def total(
        self,
        work: Callable[[int, int, Array], None],
        pieces: int,
        shape: tuple[int, ...],
        also: Sequence[Array] = (),
        least_share: int = _PIECES_WORTH_A_THREAD,
    ) -> Array:
        """Return the sum of `pieces` partial sums, each of the given `shape`, added in order.

        `work(first, last, partials)` must fill `partials[first:last]`. Every sum over pixels goes
        through here. The pieces are fixed by the sky alone, so the result is the same to the last
        bit whichever thread or rank computes each one.

        `also` lists arrays of zeros that `work` fills in part; they are merged across the ranks
        too. The work is split only so far that each thread has at least `least_share` pieces.
        """
        partials = np.zeros((pieces, *shape))
        ranks, first, count = self._ranks, 0, pieces
        if is_spread := ranks.size > 1 and pieces >= _PIECES_WORTH_A_MESSAGE:
            first = pieces * ranks.rank // ranks.size
            count = pieces * (ranks.rank + 1) // ranks.size - first
        shares = max(1, min(self.threads, count // least_share))
        edges = [first + count * share // shares for share in range(shares + 1)]
        others = [
            _pool(self.threads).submit(work, edges[share], edges[share + 1], partials)
            for share in range(1, shares)
        ]
        work(first, edges[1], partials)
        for other in others:
            other.result()
        for values in (partials, *also) if is_spread else ():
            ranks.add_up(values)  # only one rank's is not 0, so no bit changes
        return partials[0] if pieces == 1 else np.asarray(partials.sum(axis=0))

    def total_of(self, piece: Callable[[int], Array], pieces: int, shape: tuple[int, ...]) -> Array:
        """Return the sum of `piece(index)` over a number of large pieces, added as in `total`."""

        def work(first: int, last: int, partials: Array) -> None:
            for index in range(first, last):
                partials[index] = piece(index)

        return self.total(work, pieces, shape, least_share=1)


SERIAL = Team()
