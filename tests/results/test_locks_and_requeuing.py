"""What jobs on a cluster meet: dead jobs' files, file systems without locks, and the wall time."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
HOLDER = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print(); input()"


def test_a_dead_jobs_scratch_folder_is_removed_and_a_live_ones_is_not(cli, tmp_path):
    job, folder = (
        ("task=prepare", "dataset.nside=4", "cache_dir=cache"),
        tmp_path / "cache/prepared",
    )
    assert cli(*job)[0] == 0
    (finished,) = (path.stem for path in folder.glob("*.h5"))
    dead, live = "a" * 24, "b" * 24
    for name in (finished, dead, live, "mine"):
        (folder / f"{name}.partial").mkdir()
        (folder / f"{name}.partial/large").touch()
        (folder / f"{name}.lock").touch()
    command = [sys.executable, "-uc", HOLDER, folder / f"{live}.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        status = cli(*job)[0]
        holder.communicate(b"\n")
    assert status == 0
    assert {path.stem for path in folder.glob("*.partial")} == {live, "mine"}


@pytest.mark.parametrize(
    ("task", "number", "named"),
    [
        ("fit", errno.ENOSYS, "run"),
        ("simulate", errno.ENOLCK, "run"),
        ("prepare", errno.EOPNOTSUPP, "cache/prepared"),
    ],
)
def test_a_file_system_without_locks_is_named(cli, monkeypatch, tmp_path, task, number, named):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    status, _, errors = cli(f"task={task}", "dataset.nside=4", "output=run", "cache_dir=cache")
    assert (status, errors.count("\n")) == (2, 1)
    assert f"{named} gives no file locks" in errors
    assert not [*tmp_path.glob("run"), *tmp_path.rglob("*.h5")]


# It stands in for the ranks: it has the script warned of the wall time, and stops when told to.
RANKS = """#!/bin/bash
trap 'exit 138' USR1
until (( 0x$(awk '/SigCgt/ {print $2}' /proc/$PPID/status) >> 9 & 1 )); do sleep 0.02; done
sleep 0.1
kill -USR1 $PPID
while true; do sleep 0.02; done
"""


@pytest.mark.parametrize(
    ("script", "array", "requeued"),
    [
        ("slurm.sh", {}, "77"),
        ("slurm_array.sh", {"SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "0"}, "77_0"),
    ],
)
def test_a_job_out_of_time_requeues_itself_alone(tmp_path, script, array, requeued):
    for name, text in {"ranks": RANKS, "scontrol": '#!/bin/bash\necho "$@"\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "77", **array}
    variables |= {"LAUNCHER": "ranks", "SCRIPT": str(LAUNCH / "slurm.sh")}
    done = subprocess.run(
        [LAUNCH / script], env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=30
    )
    assert (done.returncode, done.stdout) == (0, f"requeue {requeued}\n")
