"""Jobs that are killed, signalled, or run out of disk."""

import errno
import functools
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import LAUNCHER, assert_same_bits, launch, needs_mpi

import dustsep
from dustsep.results import run_folder
from dustsep.results.store import is_unfinished_write, stored_attributes
from dustsep.workflows import checkpoints

SMALL = ("dataset.nside=16", "report=false", "threads=1")
JOBS = {
    "grid": (*SMALL, "grid.around_model.plane_points=3", "grid.keep.points=[{hot_T:24}]"),
    "joint": (
        *SMALL,
        "grid=single",
        "sampler=joint",
        "sampler.draws=20",
        "model.products.jackknife=false",
    ),
    "mixture": (*SMALL, "model=mixture", "model.pairs=[[ghz857,ghz353]]", "sampler.draws=100"),
}

# SIGKILL in the middle of a write: the file is half written, and not yet in place.
KILLED = """
import itertools, os, signal, sys
from pathlib import Path
from dustsep.app.cli import main
counter, replace = itertools.count(), Path.replace
def dying(self, target):
    if next(counter) == {count}:
        os.truncate(self, self.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)
Path.replace = dying
sys.exit(main())
"""


@pytest.fixture(scope="module")
def unbroken(run):
    return functools.cache(lambda job: run(*JOBS[job]))


@needs_mpi
@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "counts"), [("grid", (20, 90, 130, 200)), ("joint", (56, 45)), ("mixture", (60, 130))]
)
def test_kills_in_mid_write_and_other_rank_counts_change_no_bit(
    tmp_path, unbroken, cli, job, counts
):
    places = f"output={tmp_path}/run", f"cache_dir={tmp_path}/cache"
    for index, count in enumerate(counts):
        killed = launch(
            2 - index % 2, *JOBS[job], *places, program=("-c", KILLED.format(count=count))
        )
        assert killed.returncode != 0
        assert "dustsep:" not in killed.stderr
        if stored_attributes(tmp_path / "run"):
            assert "not complete" in cli("task=report", places[0])[1]
            assert cli("task=export", places[0])[0] == 0
    done = launch(3, *JOBS[job], *places)
    assert (done.returncode, done.stderr) == (0, "")
    assert_same_bits(dustsep.open_result(tmp_path / "run"), unbroken(job))
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*.done")]


@needs_mpi
@pytest.mark.parametrize(
    ("ranks", "number"),
    [
        (1, signal.SIGTERM),
        (2, signal.SIGUSR1),
        pytest.param(1, signal.SIGINT, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_the_finished_points_and_a_second_job_is_refused(
    tmp_path, cache, cli, ranks, number
):
    job = (*SMALL, "grid=dense", "grid.around_model.plane_points=101", f"output={tmp_path}/run")
    launcher = [*LAUNCHER, "-n", str(ranks)] * (ranks > 1)
    with subprocess.Popen(
        [*launcher, sys.executable, "-m", "dustsep", *job, cache],
        env=os.environ,
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
    ) as running:
        try:
            while not list(tmp_path.glob("run/result.zarr/scans/*/done/c")):
                assert running.poll() is None
                time.sleep(0.05)
            assert "another job is writing" in cli(*job)[2]
        finally:
            os.kill(running.pid, number)
        assert f"interrupted by {number.name}" in running.communicate(timeout=60)[1]
    assert running.returncode == 128 + number
    scan = dustsep.open_result(tmp_path / "run")["scans/cold"]
    assert scan["done"].any()
    assert (scan["done"] <= scan["chi2"].notnull()).all()


@pytest.mark.parametrize("room", [12, 120, 330])
def test_a_full_disk_is_named_and_the_run_resumes(cli, unbroken, monkeypatch, tmp_path, room):
    written, replace = [], Path.replace

    def limited(draft, path):
        if is_unfinished_write(draft):
            written.append(path)
            if len(written) > room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(draft, path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", limited)
        status, _, errors = cli(*JOBS["grid"], "output=run")
    assert status == 2
    assert "is full" in errors
    assert cli(*JOBS["grid"], "output=run")[0] == 0
    assert_same_bits(dustsep.open_result(tmp_path / "run"), unbroken("grid"))


@pytest.mark.parametrize("is_same_code", [True, False])
def test_only_the_code_that_began_a_run_keeps_its_fits(tmp_path, monkeypatch, is_same_code):
    def writing():
        return run_folder.writing(tmp_path, run_folder.Recorded({}, {}), {}, [], said.append)

    said, versions = [], run_folder.root_attributes({}, {}, [])["versions"]
    with suppress(KeyboardInterrupt), writing() as store:
        store.write("mixture", {})
        store.set_attributes(versions=versions | {"numpy": "1.0"})
        checkpoints.save(tmp_path / ".checkpoints/0.done", 1)
        raise KeyboardInterrupt
    if not is_same_code:
        monkeypatch.setattr(run_folder, "code_checksum", lambda: "another")
    with writing() as store:
        assert store.has("mixture") == (tmp_path / ".checkpoints/0.done").exists() == is_same_code
    stored = stored_attributes(tmp_path)
    assert len(said) == len(list(tmp_path.glob("unfinished-*/result.zarr"))) == (not is_same_code)
    assert (stored["versions"]["numpy"] == "1.0") == is_same_code
    assert stored.get("resumed_with") == ([versions] if is_same_code else None)


def test_a_simulation_resumes(cli, monkeypatch, tmp_path):
    from dustsep.workflows import simulation

    job, write = ("task=simulate", "dataset.nside=8"), simulation._write_layer

    def interrupted(observation, folder, key):
        if key == "bands.hfi353_1":
            raise KeyboardInterrupt
        return write(observation, folder, key)

    with monkeypatch.context() as patch:
        patch.setattr(simulation, "_write_layer", interrupted)
        assert cli(*job, "output=broken")[0] == 130
    assert "not empty" in cli(*job, "seed=5", "output=broken")[2]
    assert "resuming with" in cli(*job, "output=broken")[1]
    cli(*job, "output=whole")
    broken, whole = (
        {p.name: p.read_bytes() for p in (tmp_path / name).rglob("*.fits")}
        for name in ("broken", "whole")
    )
    assert broken == whole
    assert len(whole) > 40


INTERRUPTED = """
import os, signal, threading
import numpy as np
import dustsep
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.random.default_rng(0).random(30_000)
fit = lambda draws: dustsep.fit_mixture(x, x + np.sin(99 * x) / 99, 0, 0.01, draws=draws, threads={threads})
fit(20)
for delay in np.linspace(0.02, 0.6, 12):
    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        fit(1_000_000)
    except KeyboardInterrupt:
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_call_from_python_and_its_threads(threads):
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED.format(threads=threads)],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n" * 12, "")


def test_a_checkpoint_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    checkpoints.save(tmp_path / "0.done", Maker())
    with pytest.raises(dustsep.UserError, match="is not a checkpoint"):
        checkpoints.load(tmp_path / "0.done")
    assert not (tmp_path / "made").exists()
