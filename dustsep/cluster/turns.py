"""Share a list of large steps among MPI ranks that all need every step's result."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from dustsep.cluster.world import AgreedError, World, wait_until
from dustsep.errors import UserError

Item = TypeVar("Item")
Value = TypeVar("Value")


def in_turns(world: World, work: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """Yield `work(item)` for each item, in order and on every rank. Only one rank computes each.

    Every rank must call this with the same items, and take all the results. In each round a rank
    does one item, so neighbouring items should cost about the same. A sum of the results has the
    same bits on any number of ranks, and no rank holds more than two of them at once.
    """
    if world.size == 1:
        yield from map(work, items)
        return
    from mpi4py.util import pkl5  # it sends arrays of any size, and does not copy them

    comm, waiting = pkl5.Intracomm(world.comm), list(items)
    for first in range(0, len(waiting), world.size):
        turn = waiting[first : first + world.size]
        own: Any = None
        try:
            own = work(turn[world.rank]) if world.rank < len(turn) else None
        except UserError as error:
            own = AgreedError(str(error))
        wait_until(world.comm.Ibarrier().Test)
        for rank in range(len(turn)):
            if isinstance(value := comm.bcast(own, rank), AgreedError):
                raise value
            yield value
        del own, value
