"""The component fit, beside a whole-array NumPy pass."""

from dataclasses import replace

import numpy as np
from harness import Row, command, configured, fastest

from dustsep.cluster.team import Team
from dustsep.kernels.jit import kernel
from dustsep.kernels.lanes import WIDTH, repeat, total
from dustsep.likelihood.design import unblock
from dustsep.likelihood.pixel_pass import pixel_pass
from dustsep.results.memory import MemoryStore
from dustsep.workflows.components.scanning import Scanner
from dustsep.workflows.components.setup import set_up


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
    return (
        len(design.monopole) * each_band
        + lines * (free + 3)
        + solve
        + gains * (dense + free + templates + 2)
    )


def pass_and_point(nside=256):
    config, context = configured(f"dataset.nside={nside}")
    setup = set_up(config, context)
    problem, plan = setup.problem, setup.plan
    fit = problem.fit({})
    design = problem.exact.design(problem.sky.matrix(fit.vector))
    baseline, everywhere = numpy_pass(problem, design), (1, 1, 1)
    ours = pixel_pass(problem.pixels, design, Team(1), masks=everywhere).chi2
    assert abs(ours / baseline() - 1) < 1e-9
    points, scanner = np.arange(len(plan.points)), Scanner(config, setup, MemoryStore(), context)

    def fit_points(threads):
        problem.team = Team(threads)
        problem.exact = replace(problem.exact, team=problem.team)
        return [scanner.fit_batch(batch) for batch in scanner.batches(plan, points, is_exact=True)]

    operations = operation_count(design)
    seconds = fastest(
        5,
        numpy=baseline,
        one=lambda: pixel_pass(problem.pixels, design, Team(1)),
        two=lambda: pixel_pass(problem.pixels, design, Team(2)),
        read=lambda: problem.pixels.blocks.view(np.uint64).max(),
        arithmetic=lambda: multiply_adds(operations * problem.group.pixel_count, 0.5),
        points=lambda: fit_points(1),
        points_two=lambda: fit_points(2),
    )
    point = seconds["points"] / len(points)
    passes = np.mean([problem.fit(plan.parameters(point)).passes for point in points[::4]])
    per_pixel = {
        name: f"{1e9 * each / problem.group.pixel_count:.0f} ns" for name, each in seconds.items()
    }
    return [
        Row(
            f"Pixel pass against NumPy, nside {nside}",
            f"{seconds['numpy'] / seconds['one']:.1f}× "
            f"({per_pixel['one']} against {per_pixel['numpy']} a pixel)",
            "15×",
        ),
        Row(
            "Pixel pass against reading its inputs",
            f"{seconds['one'] / seconds['read']:.1f}× as long",
        ),
        Row(
            f"Pixel pass against its {operations:,} multiply-adds a pixel, on registers alone",
            f"{seconds['one'] / seconds['arithmetic']:.2f}× as long",
        ),
        Row(
            "Converged point of `grid=coarse` against one NumPy pass",
            f"{seconds['numpy'] / point:.1f}× ({passes:.1f} passes a point)",
            "4×",
        ),
        Row("Two threads, pixel pass", f"{seconds['one'] / seconds['two']:.2f}×", "1.8×"),
        Row(
            "Two threads, whole points", f"{seconds['points'] / seconds['points_two']:.2f}×", "1.8×"
        ),
    ]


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


BENCHMARKS = [pass_and_point, ranks]
