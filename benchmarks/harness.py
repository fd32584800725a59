"""What the benchmarks share: interleaved timing, and rows of results."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

from dustsep.app.tasks import plan_runs
from dustsep.cluster.team import Team
from dustsep.cluster.world import World
from dustsep.workflows.context import Context, user_console


@dataclass
class Row:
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


def command(*overrides: str, ranks: int = 1) -> None:
    """Run dustsep as a user would, into a folder that is then thrown away."""
    launcher = [os.path.join(os.path.dirname(sys.executable), "mpiexec"), "-n", str(ranks)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = [sys.executable, "-m", "dustsep", *overrides, f"output={folder}"]
        subprocess.run(launcher * (ranks > 1) + arguments, check=True, stdout=subprocess.DEVNULL)
