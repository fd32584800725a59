"""Whole runs against the size of the sky, and the cost of sharing out a job."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import MPIEXEC, Row

TWO_RANKS = [MPIEXEC, "-n", "2", sys.executable]

_MESSAGES = """
import time
import numpy as np
from dustsep.cluster.scheduler import share_out
from dustsep.cluster.world import join_world
world, result, start = join_world(), {str(n): np.zeros(40) for n in range(9)}, time.process_time()
share_out(world, range(20000), lambda job: time.sleep(0.1 * world.is_root) or result, lambda *_: None)
world.is_root and print((time.process_time() - start) / 20000)
"""


def watched(*overrides: str) -> tuple[float, float]:
    """Seconds on two ranks, and the most private memory that either had, in GB."""
    start, peak = time.perf_counter(), 0
    job = subprocess.Popen(
        [*TWO_RANKS, "-m", "dustsep", *overrides], env=os.environ, stdout=subprocess.DEVNULL
    )
    while job.poll() is None:
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                if overrides[-1].encode() in (folder / "cmdline").read_bytes():
                    peak = max(
                        peak, int((folder / "status").read_text().split("RssAnon:")[1].split()[0])
                    )
        time.sleep(0.1)
    assert job.returncode == 0
    return time.perf_counter() - start, peak * 1024 / 1e9


def message_cost():
    seconds = float(subprocess.check_output([*TWO_RANKS, "-c", _MESSAGES], env=os.environ))
    yield Row("Rank 0's processor time for each job sent and received", f"{seconds * 1e6:.0f} µs")


def sky_size():
    """nside 2048 needs 45 GB of disk."""
    for nside in (16, 256, 512, 1024, 2048):
        with tempfile.TemporaryDirectory() as folder:
            job = (
                f"dataset.nside={nside}",
                "grid=single",
                f"output={folder}/run",
                f"cache_dir={folder}",
            )
            (preparing, first), (fitting, second) = watched("task=prepare", *job), watched(*job)
        if nside > 16:  # that one fills the compile cache
            each = (preparing + fitting) / (12 * nside**2) * 1e6
            yield Row(
                f"nside {nside}, two ranks: simulate and prepare; fit, maps and report",
                f"{preparing:.0f} s; {fitting:.0f} s; {each:.1f} µs a pixel; "
                f"{first:.2f} and {second:.2f} GB a rank",
                "linear; under 2 GB",
            )


BENCHMARKS = [message_cost, sky_size]
