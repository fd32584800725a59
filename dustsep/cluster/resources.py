"""Find how much more memory and disk this process may take, on Linux, and collect garbage rarely."""

import atexit
import gc
import math
import resource
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_OBJECTS_BETWEEN_SWEEPS = 20_000


class Room(NamedTuple):
    """This is a number of free bytes, and what sets it."""

    size: float
    source: str


def _kernel_figures(path: Path) -> dict[str, int]:
    """Return the sizes in a file such as /proc/meminfo, in bytes."""
    rows = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[-1] == "kB"}


def _cgroup_limits(proc: Path, cgroups: Path) -> Iterator[int]:
    """Yield the memory limits of this process's control group and its parents, as Slurm sets them."""
    for line in (proc / "self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            file = (
                cgroups
                / controllers
                / group
                / ("memory.limit_in_bytes" if controllers else "memory.max")
            )
            if file.is_file() and (text := file.read_text().strip()) != "max":
                yield int(text)


def _under_ulimit(kind: int, used: int) -> float:
    limit = resource.getrlimit(kind)[0]
    return math.inf if limit == resource.RLIM_INFINITY else max(limit - used, 0)


def free_address_space() -> Room:
    """Return the room under `ulimit -v`, which mapped files take up too."""
    used = _kernel_figures(_PROC / "self/status")["VmSize"]
    return Room(_under_ulimit(resource.RLIMIT_AS, used), "ulimit -v")


def free_memory(proc: Path = _PROC, cgroups: Path = _CGROUPS) -> Room:
    """Return the least room that the machine, the control groups and `ulimit -d` leave."""
    own = _kernel_figures(proc / "self/status")
    return min(
        Room(_kernel_figures(proc / "meminfo")["MemAvailable"], "this machine"),
        Room(_under_ulimit(resource.RLIMIT_DATA, own["VmData"]), "ulimit -d"),
        *(
            Room(max(limit - own["VmRSS"], 0), "the job's memory limit")
            for limit in _cgroup_limits(proc, cgroups)
        ),
    )


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else its nearest parent that does."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def free_disk(folder: Path) -> int:
    """Return the free bytes on the disk that holds a folder, or will hold it."""
    return shutil.disk_usage(nearest_existing(folder)).free


@cache
def spare_the_collector() -> None:
    """Make Python's garbage collector run less often, and skip its work at exit.

    Its sweeps over the libraries' objects, while they load and at exit, took a fifth of the time of
    a small run.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_SWEEPS)
    atexit.register(gc.freeze)
