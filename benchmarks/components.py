"""The component fit, beside a whole-array NumPy pass."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import Row, command, configured, fastest
from widths import at_each_width

from dustsep.cluster.team import Team
from dustsep.kernels.jit import kernel
from dustsep.kernels.lanes import WIDTH, repeat, total
from dustsep.likelihood.design import unblock
from dustsep.likelihood.pixel_pass import pixel_pass
from dustsep.results.memory import MemoryStore
from dustsep.workflows.components.scanning import Scanner
from dustsep.workflows.components.setup import set_up

COLD_PLANE = "+grid.scans.cold={cold:{T:[7,8,9,10,11,12,13,14,15],beta:[1.7,1.8,1.9,2.0]}}"


def numpy_pass(problem, design):
    """Normal equations by one matrix product, `linalg.solve`, and χ² from the residuals.

    Its float64 inputs and large buffers are made, and the templates and monopoles removed,
    outside the timing.
    """
    weight, response = unblock(problem.pixels.blocks, 1), design.response
    templates = problem.pixels.maps[list(design.templates)]
    data = unblock(problem.pixels.blocks, 0) - design.template_response @ templates
    data -= design.monopole[:, None]
    bands, free = response.shape
    products = (response[:, :, None] * response[:, None, :]).reshape(bands, -1)

    normal, work = np.empty((data.shape[1], free * free)), np.empty_like(data)

    def run():
        np.matmul(weight.T, products, out=normal)
        projected = np.multiply(weight, data, out=work).T @ response
        amplitude = np.linalg.solve(normal.reshape(-1, free, free), projected[..., None])[..., 0]
        residual = np.subtract(data, np.matmul(response, amplitude.T, out=work), out=work)
        return np.einsum("bp,bp,bp->", weight, residual, residual)

    return run


@kernel
def multiply_adds(count, x):
    """Six chains that do not wait for each other: the processor's limit."""
    a, b, c, d, e, f = (
        repeat(x),
        repeat(2 * x),
        repeat(3 * x),
        repeat(4 * x),
        repeat(5 * x),
        repeat(6 * x),
    )
    for _ in range(count // (6 * WIDTH)):
        a, b, c, d, e, f = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x, f * x + x
    return total(a + b + c + d + e + f)


def operation_count(design):
    """The multiplications in one pixel of the pass."""
    free, dense, templates = len(design.free), len(design.dense), len(design.templates)
    each_band = templates + 1 + dense + dense * (dense + 1) // 2 + dense + 2
    solve = free * (free - 1) * (free + 4) // 6 + free**2
    lines, gains = int(design.line_counts.sum()), len(design.gain_bands)
    return len(design.monopole) * each_band + lines * (dense + 4) + solve + gains * (dense + 2)


def scan(config, context, setup, threads=1):
    """Fit a plan's points as a run does. Making the scan's guide counts too."""
    problem, plan = setup.problem, setup.plan
    problem.team = Team(threads)
    problem.exact = replace(problem.exact, team=problem.team)
    scanner = Scanner(config, setup, MemoryStore(), context)
    for batch in scanner.batches(plan, np.arange(len(plan.points)), is_exact=True):
        scanner.fit_batch(batch)


def point_row(what, setup, scan_seconds, numpy_seconds):
    problem, points = setup.problem, setup.plan.points
    passes = problem.fit_points(problem.vectors(points), guide=problem.scan_guide()).passes.mean()
    return Row(
        f"Converged point against one NumPy pass: {what}",
        f"{numpy_seconds * len(points) / scan_seconds:.1f}× ({passes:.1f} passes a point)",
        "12×",
    )


def start_design(problem):
    return problem.exact.design(problem.sky.matrix(problem.start))


def pass_and_point(nside=256):
    job = configured(f"dataset.nside={nside}")
    setup = set_up(*job)
    problem, design = setup.problem, start_design(setup.problem)
    baseline, everywhere = numpy_pass(problem, design), (1, 1, 1)
    ours = pixel_pass(problem.pixels, design, Team(1), masks=everywhere).chi2
    assert abs(ours / baseline() - 1) < 1e-9
    operations = operation_count(design)
    seconds = fastest(
        5,
        numpy=baseline,
        one=lambda: pixel_pass(problem.pixels, design, Team(1)),
        two=lambda: pixel_pass(problem.pixels, design, Team(2)),
        read=lambda: problem.pixels.blocks.view(np.uint64).max(),
        arithmetic=lambda: multiply_adds(operations * problem.group.pixel_count, 0.5),
    )
    scans = fastest(
        2,
        warm=False,
        numpy=baseline,
        two=lambda: scan(*job, setup, 2),
        one=lambda: scan(*job, setup),
    )
    per_pixel = {
        name: f"{1e9 * each / problem.group.pixel_count:.0f} ns" for name, each in seconds.items()
    }
    return [
        Row(
            f"Pixel pass against NumPy, nside {nside}",
            f"{seconds['numpy'] / seconds['one']:.1f}× "
            f"({per_pixel['one']} against {per_pixel['numpy']} a pixel)",
            "20×",
        ),
        Row(
            "Pixel pass against reading its inputs",
            f"{seconds['one'] / seconds['read']:.1f}× as long",
        ),
        Row(
            f"Pixel pass against its {operations:,} multiply-adds a pixel, on registers alone",
            f"{seconds['one'] / seconds['arithmetic']:.2f}× as long",
        ),
        point_row("`grid=coarse`", setup, scans["one"], scans["numpy"]),
        Row("Two threads, pixel pass", f"{seconds['one'] / seconds['two']:.2f}×", "1.8×"),
        Row("Two threads, whole points", f"{scans['one'] / scans['two']:.2f}×", "1.8×"),
    ]


def off_the_truth(what, folder, *overrides):
    """A sky from files, on a plane of cold dust that reaches 4 K either side of the truth."""
    job = configured(*overrides, COLD_PLANE, "grid=single", config_dirs=[folder / "conf"])
    setup = set_up(*job)
    baseline = numpy_pass(setup.problem, start_design(setup.problem))
    seconds = fastest(3, warm=False, numpy=baseline, scan=lambda: scan(*job, setup))
    what = f"{what} at nside {setup.problem.group.nside}, cold T from 7 to 15 K"
    return point_row(what, setup, seconds["scan"], seconds["numpy"])


def untuned_skies():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "sky"
        command("task=simulate", "dataset.nside=256", "dataset.seed=18", f"output={folder}")
        own = "dataset=simulated", f"cache_dir={name}/cache"
        yield off_the_truth("another simulation from files", folder, *own)
    if data := os.environ.get("DUSTSEP_TEST_DATA"):
        folder = Path(data) / "challenge"
        own = "dataset=challenge", f"dataset.root={folder}"
        yield off_the_truth("the challenge sky", folder, *own)


def ranks():
    """Whole commands, so start-up, the best point's maps and the store all count."""
    job = ("dataset.nside=256", "grid=dense", "threads=1", "report=false")
    command(*job, "grid=single")
    seconds = fastest(2, warm=False, one=lambda: command(*job), two=lambda: command(*job, ranks=2))
    return [
        Row(
            "Two ranks, the whole command for `grid=dense` at nside 256",
            f"{seconds['one'] / seconds['two']:.2f}× ({seconds['two']:.0f} s)",
            "1.8×",
        )
    ]


BENCHMARKS = [at_each_width(pass_and_point), at_each_width(untuned_skies), ranks]
