"""What the command costs before it does any work."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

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


def against_a_checkout():
    """DUSTSEP_BASELINE names another checkout, whose folder's name labels the row."""
    if not (checkout := os.environ.get("DUSTSEP_BASELINE")):
        return
    with tempfile.TemporaryDirectory() as folder:

        def run(name, **variables):
            # Without PYTHONSAFEPATH, the working folder's own dustsep would come first.
            own = {"PYTHONSAFEPATH": "1", "PYTHONDONTWRITEBYTECODE": ""}
            command(f"cache_dir={folder}/{name}", **own, **variables)

        seconds = fastest(
            3,
            then=lambda: run("then", PYTHONPATH=os.path.abspath(checkout)),
            now=lambda: run("now", PYTHONPATH=str(Path(__file__).absolute().parents[1])),
        )
    yield Row(
        f"The default run on all cores, against that of {Path(checkout).name}",
        f"{seconds['then'] / seconds['now']:.2f}× ({seconds['now']:.1f} s against {seconds['then']:.1f} s)",
        "2×",
    )


BENCHMARKS = [start_up, against_a_checkout]
