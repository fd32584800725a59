"""Sharing out jobs whose results are kept in a folder, so that a stopped run repeats none."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from dustsep.cluster.scheduler import share_out
from dustsep.cluster.team import SERIAL, Team
from dustsep.errors import UserError
from dustsep.workflows.context import Context

Job = TypeVar("Job", int, str)
Result = TypeVar("Result")
_ARRAY_PARTS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


def save(path: Path, value: Any) -> None:
    """Write a checkpoint, which appears whole or not at all."""
    path.parent.mkdir(exist_ok=True)
    (unfinished := path.with_name("next")).write_bytes(pickle.dumps(value))
    unfinished.replace(path)


class _Unpickler(pickle.Unpickler):
    """Takes only arrays and dustsep's own records, so that a folder from elsewhere runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ARRAY_PARTS:
            return super().find_class(module, name)
        if module.startswith("dustsep.") and not module.endswith("__main__") and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, type) and (is_dataclass(found) or issubclass(found, tuple)):
                return found
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def load(path: Path) -> Any:
    """Read a checkpoint."""
    try:
        with path.open("rb") as file:
            return _Unpickler(file).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise UserError(
            f"{path} is not a checkpoint ({error}). Delete it to redo its work."
        ) from None


def fill(
    label: str,
    jobs: Sequence[Job],
    work: Callable[[Job], Any],
    folder: Path,
    context: Context,
    team: Team = SERIAL,
) -> dict[Job, Path]:
    """Do the jobs that the folder lacks. Rank 0 gets every result's path, in the order of `jobs`.

    With a `team`, a rank does as many at once as it has threads.
    """
    paths = {job: folder / f"{job}.done" for job in jobs if context.world.is_root}
    pending = [job for job, path in paths.items() if not path.exists()]
    if len(pending) < len(paths):
        context.say(f"{label}: resuming with {len(pending)} of {len(paths)} left")
    size = max(1, min(team.threads, len(pending) // context.world.size))
    batches = [pending[start : start + size] for start in range(0, len(pending), size)]
    with context.progress(label, len(pending)) as advance:

        def collect(batch: list[Job], results: list[Any]) -> None:
            for job, result in zip(batch, results, strict=True):
                save(paths[job], result)
            advance(len(batch))

        share_out(context.world, batches, lambda batch: team.map(work, batch), collect)
    return paths


def share_resumably(
    label: str,
    jobs: Sequence[Job],
    work: Callable[[Job], Result],
    folder: Path | None,
    context: Context,
    team: Team = SERIAL,
) -> dict[Job, Result]:
    """As `fill`, for results that fit in memory together. With no folder, one rank does them all."""
    if folder is None:
        return dict(zip(jobs, team.map(work, jobs), strict=True))
    return {job: load(path) for job, path in fill(label, jobs, work, folder, context, team).items()}
