"""Run a benchmark at each vector width that the machine has.

Numba fixes the width when it is imported, so each run is a process of its own. Only dustsep's
kernels change: NumPy and other peers keep every instruction that they would otherwise use.
"""

import importlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from functools import wraps
from pathlib import Path

import llvmlite.binding
from harness import Row
from threadpoolctl import threadpool_limits

from dustsep.kernels.lanes import WIDTH

AVX2 = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma"}


def width_name():
    """The instructions that this process compiles for."""
    has_avx2 = llvmlite.binding.get_host_cpu_features().get("avx2")
    return "AVX-512" if WIDTH == 16 else "AVX2" if has_avx2 else platform.machine()


def processor():
    """The processor's own name, and LLVM's for its design."""
    listing = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", listing.read_text() if listing.exists() else "")
    return f"{model[1] if model else platform.processor()} ({llvmlite.binding.get_host_cpu_name()})"


def rows_at(variables, benchmark):
    """A benchmark's rows, from a process with these environment variables."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as out:
        job = [__file__, benchmark.__module__, benchmark.__name__, out.name]
        subprocess.run([sys.executable, *job], env=os.environ | variables, check=True)
        return [Row(*row) for row in json.load(out)]


def at_each_width(benchmark):
    """The benchmark, a module's function of no arguments, with each row given for each width."""

    @wraps(benchmark)
    def run():
        tables = [rows_at(each, benchmark) for each in ([{}, AVX2] if WIDTH == 16 else [{}])]
        return [row for rows in zip(*tables, strict=True) for row in rows]

    return run


def machine():
    return [Row("Processor", processor())]


BENCHMARKS = [machine]

if __name__ == "__main__":
    import scipy.linalg  # noqa: F401  # loads its BLAS, which must be there to be limited

    module, name, target = sys.argv[1:]
    with threadpool_limits(1, "blas"):
        found = getattr(importlib.import_module(module), name)()
        named = [row._replace(what=f"{row.what}; {width_name()}") for row in found]
    Path(target).write_text(json.dumps(named), encoding="utf-8")
