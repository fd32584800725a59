"""The threads, and at times the ranks, that share one job's pixels."""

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
    """Long work calls this often, so that Ctrl-C or another thread's failure ends it too."""
    if hasattr(_task, "abandoned") and _task.abandoned.is_set():
        raise CancelledError


class Team:
    """Runs work that releases the GIL on several threads, with results that ignore their number."""

    def __init__(self, threads: int = 1) -> None:
        self._threads, self._ranks = threads, World()

    @property
    def threads(self) -> int:
        """One, inside work that `map` has already given to a thread."""
        return 1 if hasattr(_task, "abandoned") else self._threads

    @contextmanager
    def spread_over(self, ranks: World) -> Iterator[None]:
        """Split each `total` among these ranks, which must all make the same calls meanwhile."""
        self._ranks = ranks
        try:
            yield
        finally:
            self._ranks = World()

    def map(self, work: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        """`work` on each item, in order."""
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
        """Add partial sums in order. `work(first, last, partials)` fills `partials[first:last]`.

        Every sum over pixels goes through here. The pieces are fixed by the sky alone, so who
        computes each one changes no bit. `also` are arrays of zeros that `work` fills in part.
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
        """As `total`, for a function that returns the sum of one large piece."""

        def work(first: int, last: int, partials: Array) -> None:
            for index in range(first, last):
                partials[index] = piece(index)

        return self.total(work, pieces, shape, least_share=1)


SERIAL = Team()
