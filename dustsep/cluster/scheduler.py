"""Share out independent jobs. Every rank computes; rank 0 also hands out work and collects."""

import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from dustsep.cluster.team import Team
from dustsep.cluster.world import World, wait_until
from dustsep.errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")

_JOB, _RESULT, _GROUP_RESULT = 1, 2, 3
_POLL_SECONDS = 1e-3


def share_out(
    world: World,
    jobs: Sequence[Job],
    work: Callable[[Job], Result],
    collect: Callable[[Job, Result], None],
    idle: Callable[[], None] = lambda: None,
) -> None:
    """Run `work` once on each job, on whichever rank is free, and `collect` on rank 0.

    Every rank must call this, but only rank 0's `jobs` are read. Rank 0 calls `idle` while it
    waits. Results arrive in no fixed order. An exception on another rank is raised on rank 0; the
    caller must then abort the world.
    """
    if world.size == 1:
        for job in jobs:
            collect(job, work(job))
    elif world.is_root:
        _Dispatcher(world, jobs, work, collect).run(idle)
    else:
        _serve(world.comm, work)


def share_in_groups(
    world: World,
    team: Team,
    jobs: Sequence[Job],
    work: Callable[[Job], Result],
    collect: Callable[[Job, Result], None],
    idle: Callable[[], None] = lambda: None,
) -> None:
    """Run jobs as `share_out` does, but give each job a group of ranks if there are ranks to spare.

    Groups are formed when there are at least two ranks for each job. All ranks of a group run the
    same job, and split the sums of `team.total` among them.
    """
    few = world.from_root(lambda: jobs if 2 * len(jobs) <= world.size else [])
    if not few:
        return share_out(world, jobs, work, collect, idle)
    group = world.comm.Split(world.rank % len(few), world.rank)
    with team.spread_over(World(group)):
        result = work(few[world.rank % len(few)])
    group.Free()

    def has_result() -> bool:
        idle()
        return world.comm.iprobe(tag=_GROUP_RESULT)

    if world.is_root:
        collect(few[0], result)
        for _ in few[1:]:
            wait_until(has_result)
            leader, result = world.comm.recv(tag=_GROUP_RESULT)
            collect(few[leader], result)
    elif world.rank < len(few):
        wait_until(world.comm.isend((world.rank, result), dest=0, tag=_GROUP_RESULT).Test)
    return None


def _serve(comm: Any, work: Callable[[Any], Any]) -> None:
    sending = None
    while True:
        wait_until(lambda: comm.iprobe(source=0, tag=_JOB))
        if (order := comm.recv(source=0, tag=_JOB)) is None:
            break
        try:
            result = work(order[0])
        except (UserError, OSError) as error:
            result = error
        except Exception:
            result = RuntimeError(f"on rank {comm.rank}:\n{traceback.format_exc()}")
        if sending:
            wait_until(sending.Test)
        sending = comm.isend((comm.rank, result), dest=0, tag=_RESULT)
    if sending:
        wait_until(sending.Test)


class _Dispatcher:
    """Rank 0 uses this to hand out jobs and collect their results.

    It computes its own jobs on a second thread, so that no other rank waits for one of them to end.
    """

    def __init__(
        self,
        world: World,
        jobs: Sequence[Any],
        work: Callable[[Any], Any],
        collect: Callable[[Any, Any], None],
    ) -> None:
        self.comm, self.work, self.collect = world.comm, work, collect
        self.waiting = deque(jobs)
        self.lent: dict[int, deque[Any]] = {rank: deque() for rank in range(1, world.size)}
        self.own: deque[tuple[Any, Future[Any]]] = deque()
        self.sends: list[Any] = []
        self.unfinished = len(jobs)

    def _wants_job(self, held: int) -> bool:
        # A second job in hand hides the round trip, but near the end it would leave others idle.
        return len(self.waiting) > (0, self.comm.size, len(self.waiting))[held]

    def _supply(self, rank: int) -> None:
        while self._wants_job(len(self.lent[rank])):
            self._lend(rank)

    def _lend(self, rank: int) -> None:
        job = self.waiting.popleft()
        self.lent[rank].append(job)
        self.sends = [request for request in self.sends if not request.Test()]
        self.sends.append(self.comm.isend((job,), dest=rank, tag=_JOB))

    def _finish(self, job: Any, result: Any) -> None:
        if isinstance(result, Exception):
            raise result
        self.collect(job, result)
        self.unfinished -= 1

    def run(self, idle: Callable[[], None]) -> None:
        """Hand out jobs until every result is collected, then tell the other ranks to stop."""
        # Not a `with` block: after a failure, nothing should wait for the job in progress.
        helper = ThreadPoolExecutor(1)
        for rank in list(self.lent)[: max(len(self.waiting) - 1, 0)]:
            self._lend(rank)
        for rank in self.lent:
            if self.lent[rank] and len(self.waiting) > 1:
                self._supply(rank)
        while self.unfinished:
            while self._wants_job(len(self.own)):
                job = self.waiting.popleft()
                self.own.append((job, helper.submit(self.work, job)))
            if self.own and self.own[0][1].done():
                job, future = self.own.popleft()
                self._finish(job, future.result())
            elif self.comm.iprobe(tag=_RESULT):
                rank, result = self.comm.recv(tag=_RESULT)
                job = self.lent[rank].popleft()
                self._supply(rank)
                self._finish(job, result)
            else:
                idle()
                wait([self.own[0][1] if self.own else Future()], timeout=_POLL_SECONDS)
        helper.shutdown()
        self.sends += [self.comm.isend(None, dest=rank, tag=_JOB) for rank in self.lent]
        for request in self.sends:
            wait_until(request.Test)
