"""Small things that several test files need."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dustsep.app.tasks import plan_runs
from dustsep.cluster.team import Team
from dustsep.cluster.world import World
from dustsep.workflows.context import Context, user_console

MPIEXEC = Path(sys.executable).with_name("mpiexec")
needs_mpi = pytest.mark.skipif(not MPIEXEC.exists(), reason="the mpich extra is not installed")


def configured(*overrides, config_dirs=()):
    ((config, _),) = plan_runs(overrides, config_dirs)
    return config, Context(World(), Team(), user_console(quiet=True))


def launch(ranks, *arguments, program=("-m", "dustsep"), **options):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def assert_same_bits(first, second):
    assert first.groups == second.groups
    for path in first.groups:
        ours, theirs = first[path].variables, second[path].variables
        assert ours.keys() == theirs.keys()
        for name, variable in ours.items():
            np.testing.assert_array_equal(variable, theirs[name], err_msg=f"{path}/{name}")


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
