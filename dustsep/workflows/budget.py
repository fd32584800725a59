"""Add up a run's costs, and compare them with the free memory and disk."""

import os
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from dustsep.cluster import resources
from dustsep.errors import SeveralErrors
from dustsep.workflows.context import duration
from dustsep.workflows.costs import Cost, Job, costs_of, preparation

_LIBRARY_BYTES = 3e8  # most of which a process has loaded before it compares


def _size(count: float) -> str:
    return decimal(int(count))


def _held(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@dataclass(frozen=True)
class Budget:
    """A budget holds what a job still has to do: `preparing`, unless that is cached, and `fitting`."""

    job: Job
    prepared_path: Path
    preparing: list[Cost]
    fitting: list[Cost]

    @classmethod
    def of(cls, job: Job, prepared_path: Path) -> "Budget":
        """Return the budget of a job whose prepared dataset is, or will be, at that path."""
        preparing = [] if prepared_path.exists() else [preparation(job)]
        return cls(
            job, prepared_path, preparing, [] if job.config.task == "prepare" else costs_of(job)
        )

    @property
    def memory(self) -> float:
        """Return the most bytes that a rank holds, beyond its libraries and the mapped files."""
        return max(sum(cost.memory for cost in stage) for stage in (self.preparing, self.fitting))

    @property
    def _cache_bytes(self) -> float:
        return sum(cost.disk + self.job.prepared_bytes for cost in self.preparing)

    @property
    def _output_bytes(self) -> float:
        return sum(cost.disk for cost in self.fitting)

    @property
    def _output(self) -> Path:
        return self.job.config.folder or Path("outputs")

    def describe(self, ranks: int, threads: int) -> list[str]:
        """Return a line each on the memory, the disk and the time."""
        times = {
            cost.part: cost.wall_seconds(ranks, threads) for cost in self.preparing + self.fitting
        }
        room = resources.free_memory()
        cache = (
            f"{_size(self._cache_bytes)} in cache_dir"
            if self.preparing
            else "nothing more in cache_dir"
        )
        return [
            f"Memory: about {_size(self.memory + _LIBRARY_BYTES)} a rank, with {_size(room.size)} free; "
            f"and {_size(self.job.prepared_bytes)} mapped, shared by a node's ranks",
            f"Disk: {cache}, with {_size(resources.free_disk(self.prepared_path))} free; about "
            f"{_size(self._output_bytes)} in output, with {_size(resources.free_disk(self._output))} free",
            f"Time: about {duration(sum(times.values()))} on {ranks} × {threads} threads; "
            f"the longest part is the {max(times, key=times.__getitem__)}",
        ]

    def _memory_shortage(self) -> list[str]:
        largest = max(self.preparing + self.fitting, key=lambda cost: cost.memory)
        for need, room, what in (
            (self.memory, resources.free_memory(), "memory"),
            (
                self.memory + self.job.prepared_bytes,
                resources.free_address_space(),
                "memory and mapped files",
            ),
        ):
            if need > room.size:
                keys = largest.keys if largest.memory > need - self.memory else "dataset.nside"
                return [
                    f"the run needs about {_size(need)} more of {what}, and {room.source} leaves "
                    f"{_size(room.size)}. Lower {keys}, or run it with more memory."
                ]
        return []

    def _disk_shortage(self) -> list[str]:
        output_bytes, found = self._output_bytes, []
        cache, output = map(resources.nearest_existing, (self.prepared_path.parent, self._output))
        if self.preparing and cache.stat().st_dev == output.stat().st_dev:
            output_bytes += self.job.prepared_bytes
        keys = max(self.fitting, key=lambda cost: cost.disk).keys if self.fitting else ""
        keys = keys if 2 * self._output_bytes > output_bytes else "dataset.nside"
        # What an interrupted run has already written needs no more room.
        scratch, own = self.prepared_path.with_suffix(".partial"), self.job.config.folder
        for key, folder, need, written, sizing in (
            ("cache_dir", cache, self._cache_bytes, scratch, "dataset.nside"),
            ("output", output, output_bytes * bool(self.fitting), own, keys),
        ):
            if need and not (folder.is_dir() and os.access(folder, os.W_OK)):
                found.append(
                    f"{key}: {folder} is not a folder that you may write to. Choose another."
                )
            elif need > (free := resources.free_disk(folder)) and need > free + (
                _held(written) if written else 0
            ):
                found.append(
                    f"{key}: the run needs about {_size(need)} on the disk of {folder}, which has "
                    f"{_size(free)} free. Lower {sizing}, or choose another {key}."
                )
        return found

    def shortages(self) -> list[str]:
        """Return a message for the memory and for each disk, if the job cannot fit there."""
        return (
            self._memory_shortage() + self._disk_shortage()
            if self.preparing or self.fitting
            else []
        )

    def require_room(self) -> None:
        """Raise `UserError` if the job cannot fit in the free memory, or on the disks."""
        if found := self.shortages():
            raise SeveralErrors(*found)
