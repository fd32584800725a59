"""Smoothing and reducing six nside 2048 maps with their noise, beside a healpy script."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import healpy
import numpy as np
import yaml
from harness import Row, configured

from dustsep.sky import harmonics, sphere
from dustsep.sky.map_writing import write_maps
from dustsep.workflows.preparation import prepare

NATIVE, NSIDE, COMMON = int(os.environ.get("NATIVE_NSIDE", "2048")), 256, 10.0
SCALE = 2048 / NATIVE
BEAMS = {100: 9.659, 143: 7.22, 217: 4.9, 353: 4.916, 545: 4.675, 857: 4.216}
LMAX = 3 * NATIVE - 1
THREADS = len(os.sched_getaffinity(0))


def write_inputs(folder):
    """Maps with no noise in them, so that both results can be held against the exact one."""
    ell = harmonics.multipoles(LMAX).astype(np.int32)
    alm = np.random.default_rng(0).standard_normal(2 * len(ell), np.float32).view(np.complex64)
    alm *= ((ell + 5.0) ** -1.3).astype(np.float32)
    alm[: LMAX + 1] = alm[: LMAX + 1].real

    def observed(fwhm):
        window = harmonics.gaussian_beam(fwhm * SCALE, LMAX).astype(np.float32)
        return 3 + harmonics.synthesise(alm * window[ell], LMAX, NATIVE, THREADS)

    variance, bands = (0.02 + 0.01 * np.cos(np.radians(sphere.latitude_deg(NATIVE)))) ** 2, {}
    for ghz, fwhm in BEAMS.items():
        write_maps(
            folder / f"{ghz}.fits",
            {"I_STOKES": (observed(fwhm), "MJy/sr"), "II_COV": (variance, "(MJy/sr)^2")},
        )
        bands[f"b{ghz}"] = {
            "frequency_ghz": ghz,
            "fwhm_arcmin": fwhm * SCALE,
            "map": {"file": f"{ghz}.fits", "trust_unit": True},
            "noise": {"file": f"{ghz}.fits", "column": "II_COV", "kind": "variance"},
        }
    (folder / "dataset").mkdir()
    dataset = {"root": str(folder), "nside": NSIDE, "fwhm_arcmin": COMMON * SCALE, "bands": bands}
    (folder / "dataset/six.yaml").write_text(yaml.safe_dump(dataset))
    return sphere.degrade(observed(COMMON), NSIDE)


def healpy_script(folder):
    """With one iteration in place of healpy's default three, and none for the variance."""
    results = []
    for ghz, fwhm in BEAMS.items():
        values, variance = healpy.read_map(folder / f"{ghz}.fits", field=(0, 1))
        extra = np.radians(np.sqrt(COMMON**2 - fwhm**2) * SCALE / 60)
        values = healpy.smoothing(values, extra, iter=1)
        variance = healpy.smoothing(variance, extra / np.sqrt(2), iter=0)
        results.append(
            [healpy.ud_grade(each, NSIDE, order_out="NESTED") for each in (values, variance)]
        )
    return [values for values, _ in results]


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def smoothing():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        exact, job = write_inputs(folder), ("dataset=six", f"cache_dir={folder}", "task=prepare")
        command = [sys.executable, "-m", "dustsep", f"--config-dir={folder}", *job]
        # A child starts with its parent's peak on record, so a small one measures the real child.
        measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        measure += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        output, ours = timed(
            lambda: subprocess.check_output(
                [sys.executable, "-c", measure, *command], env=os.environ
            )
        )
        _, again = timed(lambda: subprocess.check_output(command, env=os.environ))
        group = prepare(*configured(*job, config_dirs=[folder])).main
        theirs, seconds = timed(lambda: healpy_script(folder))
        errors = [
            max(np.std(values - exact) for values in maps) / exact.std()
            for maps in ([group.band_map(index)[0] for index in range(6)], theirs)
        ]
    return [
        Row(
            f"Smoothing six nside {NATIVE} maps and their noise to nside {NSIDE}, "
            f"against healpy, {THREADS} threads",
            f"{seconds / ours:.1f}× ({ours:.0f} s; "
            f"rms errors {errors[0]:.0e} and {errors[1]:.0e} of the sky's)",
            "2×",
        ),
        Row(
            "Its peak memory, mapped files included",
            f"{int(output.split()[-1]) / 1e6:.1f} GB",
            "4 GB",
        ),
        Row("The same command again, from the cache", f"{again:.1f} s"),
    ]


BENCHMARKS = [smoothing]
