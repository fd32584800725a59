"""The fit of indices by patch in Q and U, beside batched NumPy, FGBuster and FURAX.

FGBUSTER_PYTHON and FURAX_PYTHON each name a Python that can import that package, and for FURAX
jax-cadre too.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from harness import Row, command, configured, fastest
from pysm_sky import patches, sky
from scipy import sparse
from scipy.sparse.linalg import splu
from widths import at_each_width

from dustsep.model.laws import varying_fits
from dustsep.simulate.polarised import PolarisedObservation
from dustsep.sky.prepared import MAIN, PreparedDataset
from dustsep.workflows.components.planning import plan_of
from dustsep.workflows.components.setup import join
from dustsep.workflows.components.varying.fitting import fit_point
from dustsep.workflows.components.varying.settings import ScanPoint

KELVIN_PER_GHZ = 0.04799243
# Of the dust's β, its 1/T and the synchrotron's β.
START, LOW, HIGH = np.array([[1.54, 1 / 20, -3], [0.5, 1 / 40, -7], [3, 1 / 10, -0.5]])


class Case:
    """PySM's whole sky as LiteBIRD sees it, with the indices in patches."""

    def __init__(self, nside, layout):
        self.overrides = [each for each in sky(nside) if not each.startswith("mask")]
        self.overrides += ["mask=full", *patches(layout)]
        self.config, context = configured(*self.overrides)
        group = PolarisedObservation(self.config.dataset).realisation(0)[0]
        dataset = PreparedDataset(None, {MAIN: group}, {}, ())
        self.problem = join(self.config, dataset, plan_of(self.config), context).problem
        maps = [[group.band_map(b, plane=s) for b in range(len(group.bands))] for s in (0, 1)]
        self.data, self.variance = np.transpose(maps, (2, 3, 0, 1))  # over (pixel, plane, band)
        self.ghz = np.array([band.frequency_ghz for band in group.bands])
        self.layout, self.counts = layout, [12 * each**2 for each in layout]

    def ours(self):
        point = ScanPoint(varying_fits(self.config.model.components), {})
        return fit_point(self.problem, point, (), frees_more=True).chi2


def numpy_fit(case, only_at=None):
    """Gauss-Newton steps with the amplitudes projected out, and SciPy's `splu` for each step.

    It returns χ² at the minimum, or `only_at` some values.
    """
    ghz, root, count = case.ghz, case.variance**-0.5, len(case.data)
    white, x = case.data * root, KELVIN_PER_GHZ * case.ghz / 2.7255
    to_cmb, edges = np.expm1(x) ** 2 / (x**2 * np.exp(x)), np.cumsum([0, *case.counts])
    cells = np.transpose(
        [e + np.arange(count) // (count // n) for e, n in zip(edges, case.counts, strict=False)]
    )
    rows, columns = np.repeat(cells, 3, axis=1).ravel(), np.tile(cells, 3).ravel()
    low, high, start = (np.repeat(each, case.counts) for each in (LOW, HIGH, START))

    def evaluate(values):
        beta, coldness, slope = values[cells].T[..., None]
        here, there = KELVIN_PER_GHZ * ghz * coldness, KELVIN_PER_GHZ * 353 * coldness
        dust = to_cmb * (ghz / 353) ** (beta + 1) * np.expm1(there) / np.expm1(here)
        sync = to_cmb * (ghz / 30) ** slope
        design = np.stack([np.ones_like(dust), dust, sync], axis=-1)[:, None] * root[..., None]
        across = design.swapaxes(2, 3)
        inverse = np.linalg.inv(across @ design)
        amplitudes = inverse @ (across @ white[..., None])
        residual = white[..., None] - design @ amplitudes
        by_coldness = (here / np.expm1(-here) - there / np.expm1(-there)) / coldness
        slopes = np.stack(
            [dust * np.log(ghz / 353), dust * by_coldness, sync * np.log(ghz / 30)], -1
        )
        slopes = slopes[:, None] * root[..., None] * amplitudes[:, :, None, [1, 1, 2], 0]
        slopes -= design @ (inverse @ (across @ slopes))
        slopes = slopes.reshape(count, -1, 3)
        pulls = slopes.swapaxes(1, 2) @ residual.reshape(count, -1, 1)
        normal = sparse.csc_array(((slopes.swapaxes(1, 2) @ slopes).ravel(), (rows, columns)))
        return (residual**2).sum(), np.bincount(cells.ravel(), pulls.ravel()), normal

    if only_at is not None:
        return evaluate(only_at)[0]
    values, damping = start, 1e-6
    chi2, pull, normal = evaluate(values)
    while True:
        is_held = np.where(pull > 0, values >= high, values <= low)
        damped = normal + sparse.diags_array(normal.diagonal() * (damping + 1e10 * is_held))
        step = splu(damped.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}).solve(
            pull
        )
        if pull @ step < 0.3 or damping > 1e3:
            return chi2
        trial = np.clip(values + step, low, high)
        if (found := evaluate(trial))[0] < chi2:
            values, (chi2, pull, normal), damping = trial, found, damping / 10
        else:
            damping = max(30 * damping, 1e-4)


def against_numpy():
    case = Case(64, (32, 4, 2))
    assert abs(case.ours() - numpy_fit(case)) < 2
    seconds = fastest(4, warm=False, ours=case.ours, numpy=lambda: numpy_fit(case))
    yield Row(
        f"{sum(case.counts):,} patches at nside 64 in Q and U, against a batched NumPy fit",
        f"{seconds['numpy'] / seconds['ours']:.0f}× ({1e3 * seconds['ours']:.0f} ms)",
        "20×",
    )


def whole_command():
    case = Case(64, (32, 4, 2))
    job = [*case.overrides, "threads=1", "report=false"]
    seconds = fastest(
        2,
        numpy=lambda: numpy_fit(case),
        start=lambda: command(*job, "task=prepare"),
        maps=lambda: command(*job, "model.products.spectra=null"),
        whole=lambda: command(*job),
    )
    maps, whole = (seconds[name] - seconds["start"] for name in ("maps", "whole"))
    yield Row(
        "The whole command for those patches, less `task=prepare`, against that NumPy fit",
        f"{seconds['numpy'] / whole:.2f}× ({whole:.1f} s); "
        f"without the spectra and r, {seconds['numpy'] / maps:.1f}× ({maps:.1f} s)",
        "10×",
    )


def against_peers():
    case = Case(16, (4, 1, 1))
    count, seconds, best = len(case.data), fastest(20, ours=case.ours)["ours"], case.ours()
    for name in ("FGBuster", "FURAX"):
        measured = f"not timed: {name.upper()}_PYTHON is not set"
        if python := os.environ.get(f"{name.upper()}_PYTHON"):
            with tempfile.NamedTemporaryFile(suffix=".npz") as file:
                cells = [np.arange(count) // (count // each) for each in case.counts]
                np.savez(
                    file.name,
                    data=case.data.T,
                    rms=case.variance[0, 0] ** 0.5,
                    ghz=case.ghz,
                    cells=cells,
                )
                script = Path(__file__).with_name("patch_peers.py")
                printed = subprocess.check_output([python, script, name, file.name], text=True)
            theirs, (beta, temperature, slope) = json.loads(printed.splitlines()[-1])
            left = numpy_fit(case, np.concatenate([beta, 1 / np.array(temperature), slope])) - best
            measured = f"{theirs / seconds:,.0f}× ({1e3 * seconds:.1f} ms against {theirs:.0f} s; "
            measured += f"its χ² is {left:+.2g} from ours)"
        yield Row(
            f"{sum(case.counts)} patches at nside 16 in Q and U, against {name}", measured, "2,000×"
        )


BENCHMARKS = [at_each_width(against_numpy), whole_command, against_peers]
