"""What the command costs before it does any work."""

import subprocess
import sys
import tempfile

from features import PAIR
from harness import Row, command, fastest


def start_up():
    def bare():
        subprocess.run([sys.executable, "-c", "pass"], check=True)

    seconds = fastest(5, bare=bare, help=lambda: command("--help"))
    ratio = seconds["help"] / seconds["bare"]
    yield Row("`--help` against starting Python", f"{ratio:.1f}× as long ({seconds['help']:.2f} s)")
    for name, job in (
        ("The default run", ""),
        ("One pair", PAIR),
        ("`model=multiband`", "model=multiband"),
    ):
        command(*job.split(), "task=prepare")
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (
                fastest(
                    1, warm=False, run=lambda job=job: command(*job.split(), NUMBA_CACHE_DIR=cache)
                )["run"]
                for _ in range(2)
            )
        yield Row(
            f"{name} with a cold compile cache against a warm one",
            f"{cold / warm:.1f}× as long ({cold:.0f} s)",
        )


BENCHMARKS = [start_up]
