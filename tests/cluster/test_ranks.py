"""Under a real mpiexec."""

import os
import subprocess
import sys

import pytest
from helpers import assert_same_bits, launch, needs_mpi

import dustsep

JOB = (
    "dataset.nside=64",
    "grid.around_model.plane_points=3",
    "grid.keep.points=[{hot_T:24}]",
    "report=false",
)

FAILING = """
import sys
from mpi4py import MPI
import dustsep
from dustsep.app.cli import main
from dustsep.workflows.components.scanning import Scanner

def fail(self, point):
    raise {error}("the fault's own words")

if MPI.COMM_WORLD.rank == {rank}:
    Scanner.fit_batch = fail
sys.exit(main())
"""


@needs_mpi
@pytest.mark.parametrize("mask", ["sky99", pytest.param("cosmoglobe", marks=pytest.mark.slow)])
def test_ranks_and_threads_change_no_bit(tmp_path, mask):
    trees = []
    for ranks, threads in ((1, 1), (1, 2), (2, 2), (3, 1)):
        folder = tmp_path / f"{ranks}_{threads}"
        places = (f"output={folder}", f"cache_dir={folder}/cache")
        done = launch(ranks, *JOB, *places, f"threads={threads}", f"mask={mask}")
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout.count("Best point") == 1
        trees.append(dustsep.open_result(folder))
    for tree in trees[1:]:
        assert_same_bits(trees[0], tree)


@needs_mpi
def test_every_rank_computes():
    program = """
import time
from dustsep.cluster.scheduler import share_out
from dustsep.cluster.world import join_world
world, seen = join_world(), {}
share_out(world, range(30), lambda job: time.sleep(0.02) or (job * job, world.rank), seen.__setitem__)
if world.is_root:
    print(all(seen[job][0] == job * job for job in range(30)), sorted({rank for _, rank in seen.values()}))
"""
    assert launch(3, program=("-c", program)).stdout == "True [0, 1, 2]\n"


@needs_mpi
@pytest.mark.parametrize(
    ("rank", "error"), [(0, "ValueError"), (1, "ValueError"), (1, "dustsep.UserError")]
)
def test_one_ranks_failure_ends_the_job(tmp_path, cache, rank, error):
    program = ("-c", FAILING.format(rank=rank, error=error))
    done = launch(2, "dataset.nside=16", "grid=dense", cache, f"output={tmp_path}", program=program)
    assert done.returncode != 0
    assert "the fault's own words" in done.stderr
    assert dustsep.open_result(tmp_path).attrs["status"] == "failed"


@needs_mpi
def test_a_mistake_is_reported_once(cache):
    done = launch(3, "dataset.nsde=16", cache)
    assert (done.returncode, done.stderr) == (
        2,
        "dustsep: unknown key dataset.nsde. Did you mean nside?\n",
    )


def run_alone(*arguments, **variables):
    command = [
        sys.executable,
        "-m",
        "dustsep",
        "dataset.nside=8",
        "grid=single",
        "report=false",
        *arguments,
    ]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_no_mpi_library_means_a_serial_run(tmp_path, cache):
    done = run_alone(cache, f"output={tmp_path}", MPI4PY_LIBMPI=str(tmp_path / "none.so"))
    assert (done.returncode, done.stderr) == (0, "")
    assert dustsep.open_result(tmp_path).attrs["status"] == "complete"


def test_a_launcher_from_another_mpi_is_refused(tmp_path, cache):
    done = run_alone(cache, f"output={tmp_path}", OMPI_COMM_WORLD_SIZE="4")
    assert done.returncode == 2
    assert "the launcher started 4 processes" in done.stderr


@needs_mpi
def test_spare_ranks_split_a_points_pixels_and_change_no_bit(tmp_path, cache, run):
    job = ("dataset.nside=64", "grid=single", "grid.scans.two.cold.T=[11,12]", "report=false")
    done = launch(4, *job, cache, f"output={tmp_path}")
    assert (done.returncode, done.stderr) == (0, "")
    assert_same_bits(dustsep.open_result(tmp_path), run(*job))
    program = """
from dustsep.cluster.scheduler import share_in_groups
from dustsep.cluster.team import Team
from dustsep.cluster.world import join_world
world, team = join_world(), Team()
share_in_groups(world, team, "ab", lambda job: team.total_of(lambda _: 100**world.rank, 20, ()), print)
"""
    assert launch(4, program=("-c", program)).stdout == "a 100010.0\nb 10001000.0\n"


@needs_mpi
def test_a_killed_rank_ends_the_job(tmp_path, cache):
    program = FAILING.format(rank=1, error="__import__('signal').raise_signal(9) or ValueError")
    done = launch(
        2, "dataset.nside=16", "grid=dense", cache, f"output={tmp_path}", program=("-c", program)
    )
    assert done.returncode != 0
    assert dustsep.open_result(tmp_path).attrs["status"] == "running"


@needs_mpi
def test_a_rank_borrows_only_the_threads_of_ranks_on_its_cores():
    program = """
import os
from dustsep.cluster.team import Team
from dustsep.cluster.world import join_world
world, found = join_world(), []
for cores in ({0, 1, 2, 3}, {2 * world.rank, 2 * world.rank + 1}, {0}):
    os.sched_getaffinity = lambda _: cores
    team = Team(1, world.threads_alone(1))
    with team.alone():
        found.append(team.threads)
if world.is_root:
    print(*found, team.threads)
"""
    assert launch(2, program=("-c", program)).stdout == "2 1 1 1\n"
