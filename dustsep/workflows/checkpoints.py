"""Sharing out jobs whose results are kept in a folder, so that a stopped run repeats none."""

import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from dustsep.cluster.scheduler import share_out
from dustsep.workflows.context import Context

Job = TypeVar("Job", int, str)
Result = TypeVar("Result")


def share_resumably(
    label: str, jobs: Sequence[Job], work: Callable[[Job], Result], folder: Path, context: Context
) -> dict[Job, Result]:
    """Rank 0 gets every result, in the order of `jobs`. The folder must be this work's own."""
    paths = {job: folder / f"{job}.done" for job in jobs if context.world.is_root}
    pending = [job for job, path in paths.items() if not path.exists()]
    if len(pending) < len(paths):
        context.say(f"{label}: resuming with {len(pending)} of {len(paths)} left")

    with context.progress(label, len(pending)) as advance:

        def collect(job: Job, result: Result) -> None:
            folder.mkdir(exist_ok=True)
            (unfinished := folder / "next").write_bytes(pickle.dumps(result))
            unfinished.replace(paths[job])
            advance(1)

        share_out(context.world, pending, work, collect)
    return {job: pickle.loads(path.read_bytes()) for job, path in paths.items()}
