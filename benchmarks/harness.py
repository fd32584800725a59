"""What the benchmarks share: interleaved timing, and rows of results."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

from dustsep.app.tasks import plan_runs
from dustsep.cluster.team import Team
from dustsep.cluster.world import World
from dustsep.workflows.context import Context, user_console

MPIEXEC = os.path.join(os.path.dirname(sys.executable), "mpiexec")


class Row(NamedTuple):
    what: str
    measured: str
    target: str = ""


def fastest(rounds: int, warm: bool = True, **calls: Callable[[], object]) -> dict[str, float]:
    """The best time of each call. They take turns, so that a noisy moment favours none."""
    for call in calls.values() if warm else ():
        call()
    times = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name] = min(times[name], time.perf_counter() - start)
    return times


def configured(*overrides: str, threads: int = 1, config_dirs=()):
    """A validated config, and a silent context to use it in."""
    ((config, _),) = plan_runs(overrides, config_dirs)
    return config, Context(World(), Team(threads), user_console(quiet=True))


def command(*arguments: str, ranks: int = 1, **variables: str) -> None:
    """Run dustsep as a user would. Unless an `output` is given, the result is thrown away."""
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-m", "dustsep", f"output={folder}", *arguments]
        launcher = [MPIEXEC, "-n", str(ranks)] * (ranks > 1)
        # An MPI that started in this process has set variables that only `os.environ` lacks.
        subprocess.run(
            launcher + program, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL
        )
