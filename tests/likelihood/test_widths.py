"""The lane type and the pixel kernels at the narrower width, on a machine that has both."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_pixel_kernels import HOTCOLD, random_problem

from dustsep.cluster.team import SERIAL
from dustsep.kernels.lanes import WIDTH
from dustsep.likelihood.amplitudes import amplitudes
from dustsep.likelihood.pixel_pass import pixel_pass

pytestmark = pytest.mark.skipif(WIDTH == 8, reason="this machine has only one width")


def run_for_avx2(*arguments):
    variables = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def results():
    problem = random_problem(5, HOTCOLD, count=640)
    design = problem.design(problem.theta)
    sums = pixel_pass(problem.pixels, design, SERIAL)
    values, variances = amplitudes(problem.pixels, design, slice(0, 640), max_inflation=1e6)
    return {"chi2": sums.chi2, "gradient": sums.gradient, "values": values, "variances": variances}


def test_the_lane_type_passes_its_tests_with_avx2():
    lanes = Path(__file__).parents[1] / "kernels" / "test_lanes.py"
    run_for_avx2("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", lanes)


def test_the_widths_agree_to_rounding_and_share_a_compile_cache(tmp_path):
    wide = results()  # first, so that the cache holds code that the other width must not load
    run_for_avx2(__file__, tmp_path / "narrow.npz")
    with np.load(tmp_path / "narrow.npz") as narrow:
        assert narrow["width"] == 8
        for name, values in wide.items():
            np.testing.assert_allclose(narrow[name], values, rtol=1e-9, err_msg=name)


if __name__ == "__main__":
    np.savez(sys.argv[1], width=WIDTH, **results())
