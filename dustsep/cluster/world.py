"""Join the MPI ranks of a job, or run as a single rank where there is no MPI."""

import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from dustsep.errors import UserError

if TYPE_CHECKING:
    from dustsep.settings import Array

Value = TypeVar("Value")

_MOST_BORROWED = 8  # threads, as each takes some memory
_OPEN_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"
_LAUNCHER_SIZES = (_OPEN_MPI_SIZE, "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class AgreedError(UserError):
    """Every rank raises this together for a user's mistake, so they can all leave in good order."""


def wait_until(is_ready: Callable[[], Any]) -> None:
    """Wait until `is_ready()` is true, polling with pauses that grow to 2 ms.

    MPI's own waits spin, and so take a core from a rank that is working.
    """
    pause = 2e-5
    while not is_ready():
        time.sleep(pause)
        pause = min(pause * 1.3, 2e-3)


class World:
    """A world holds the ranks of an MPI communicator, or one rank if it is given none.

    Every method but `abort` is collective, which means that all ranks must call it together.
    """

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1

    @property
    def is_root(self) -> bool:
        """Return whether this process is rank 0."""
        return self.rank == 0

    def from_root(self, work: Callable[[], Value]) -> Value:
        """Run `work` on rank 0 alone, and give every rank its value or its `UserError`."""
        if self.size == 1:
            return work()
        value, complaint = None, None
        if self.is_root:
            try:
                value = work()
            except UserError as error:
                complaint = str(error)
        wait_until(self.comm.Ibarrier().Test)
        shared, complaint = self.comm.bcast((value, complaint))
        if complaint is not None:
            raise AgreedError(complaint)
        return cast(Value, value if self.is_root else shared)

    def goes_on(self, decision: bool = False) -> bool:
        """Tell every rank whether there is another round of work, by rank 0's `decision`."""
        return self.from_root(lambda: decision)

    def add_up(self, values: "Array") -> None:
        """Replace `values`, in place on every rank, by their sum over the ranks."""
        from mpi4py import MPI

        wait_until(self.comm.Ibarrier().Test)
        self.comm.Allreduce(MPI.IN_PLACE, values)

    def _cores_and_sharers(self) -> tuple[int, int]:
        """Count the cores that this rank may use, and the ranks on its node that may use any."""
        if hasattr(os, "sched_getaffinity"):
            mine = os.sched_getaffinity(0)
        else:
            mine = set(range(os.cpu_count() or 1))
        if self.size == 1:
            return len(mine), 1
        from mpi4py import MPI

        node = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        sharers = sum(bool(mine & theirs) for theirs in node.allgather(mine))
        node.Free()
        return len(mine), sharers

    def fair_threads(self) -> int:
        """Return how many threads this rank should run: its share of the cores, and at least 1."""
        cores, sharers = self._cores_and_sharers()
        return max(1, cores // sharers)

    def threads_alone(self, threads: int) -> int:
        """Return how many threads a rank may run while the others, with `threads` each, wait."""
        cores, sharers = self._cores_and_sharers()
        return max(threads, min(cores, threads * sharers, _MOST_BORROWED))

    def abort(self, status: int) -> NoReturn:
        """End every rank now, with this exit status."""
        sys.stdout.flush()
        sys.stderr.flush()
        if self.size > 1:
            time.sleep(0.2)  # the launcher drops output that is still on its way
            self.comm.Abort(status)
        raise SystemExit(status)


def _refuse_launcher(size: str, library: str) -> NoReturn:
    raise UserError(
        f"the launcher started {size} processes, but each is alone in its job: Python "
        f"loaded {library}. Use the launcher of the MPI that mpi4py loads; the `mpich` extra "
        "puts its own `mpiexec` beside `python`."
    )


def join_world() -> World:
    """Return the world of ranks that the launcher started, or one rank if no MPI library loads.

    If the launcher started several processes but each finds itself alone, as under the launcher of
    another MPI, this raises `UserError`.
    """
    launched = next((os.environ[name] for name in _LAUNCHER_SIZES if name in os.environ), "1")
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        world, library = World(), "no MPI library"
    else:
        library = MPI.get_vendor()[0]
        if _OPEN_MPI_SIZE in os.environ and "MPICH" in library:  # it would abort, and not say why
            _refuse_launcher(launched, library)
        if not MPI.Is_initialized():
            MPI.Init_thread(MPI.THREAD_FUNNELED)
        world = World(MPI.COMM_WORLD)
    if world.size == 1 and int(launched) > 1:
        _refuse_launcher(launched, library)
    return world
