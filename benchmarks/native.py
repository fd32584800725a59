"""The harmonic solver: beside a block for each ℓ, on two ranks, and at full size.

`full_size` is not in `BENCHMARKS`, as it takes minutes and 7 GB of disk. Run this file for it:
`python benchmarks/native.py`, or with overrides such as `sampler.calibrate=true sampler.map_draws=2`.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import healpy
import numpy as np
from harness import MPIEXEC, Row, configured

import dustsep
from dustsep.cluster.world import join_world
from dustsep.likelihood.harmonic.blocks import by_blocks
from dustsep.likelihood.harmonic.equations import Equations
from dustsep.likelihood.harmonic.fields import scales
from dustsep.likelihood.harmonic.settings import Native
from dustsep.likelihood.harmonic.system import System
from dustsep.results.memory import MemoryStore
from dustsep.sampling.conjugate import conjugate_gradients
from dustsep.sampling.streams import stream
from dustsep.simulate.skies import observation_of
from dustsep.sky import harmonics, sphere
from dustsep.workflows.components.native import NativeRun
from dustsep.workflows.components.native_inputs import native_system
from dustsep.workflows.components.setup import set_up

TOLERANCE = 1e-6


def uneven(band, number):
    """An rms that varies tenfold, deepest at two poles, with stripes of the horn's own."""
    x, _, z = sphere.directions(band.nside).T
    shape = np.sqrt(1 - (0.87 * x + 0.49 * z) ** 2) + 0.07 * np.sin(
        9 * x + 4 * z + stream(0, number).uniform(0, 7)
    )
    rms = sphere.to_ring(0.1 + 0.9 * (shape - shape.min()) / np.ptp(shape))
    return replace(band, weight=(np.median(band.weight) / rms[None] ** 2).astype(np.float32))


def baseline(bands, system):
    """Returns the operator, the preconditioner and the right-hand side."""
    lmax, ell, nside, scale = system.lmax, system.ell, system.groups[0].nside, scales(system.lmax)
    white = system.sensitivities[0].whitened()[0]
    is_free = np.arange(lmax + 1)[:, None] <= system.limits
    both = is_free[:, :, None] & is_free[:, None]
    blocks = (
        np.linalg.inv(np.where(both, np.swapaxes(white, 1, 2) @ white, np.eye(len(system.limits))))
        * both
    )
    forward, back = ([band.window[0, ell] * scale**power for band in bands] for power in (-1, 1))

    def transposed(maps):
        alms = np.array(
            [
                harmonics.from_rings(b.weight * m, lmax)[0] * w
                for b, m, w in zip(bands, maps, back, strict=True)
            ]
        )
        return (
            ((system.response.T @ alms.view(float)).view(complex) * system.is_free)
            .view(float)
            .ravel()
        )

    def apply(vector):
        alms = (system.response @ vector.reshape(len(system.limits), -1)).view(complex)
        return transposed(
            harmonics.to_rings((alm * w)[None], lmax, nside)[0]
            for alm, w in zip(alms, forward, strict=True)
        )

    def precondition(vector):
        return (
            by_blocks(blocks, ell, vector.view(complex).reshape(len(system.limits), -1))
            .view(float)
            .ravel()
        )

    return (
        apply,
        precondition,
        transposed(band.data.astype(float) - band.template for band in bands),
    )


def ours(bands, system):
    equations = Equations(system, np.ones(len(bands)))
    return (
        equations.apply,
        equations.precondition,
        equations.downhill(np.zeros(len(bands)), system.zeros()),
    )


def timed(method, bands, system):
    """Set-up included."""
    start = time.perf_counter()
    apply, precondition, right = method(bands, system)
    goal = TOLERANCE * np.linalg.norm(right)
    iterates = enumerate(conjugate_gradients(apply, precondition, right))
    count, now = next(each for each in iterates if np.linalg.norm(each[1].residual) < goal)
    seconds = time.perf_counter() - start
    check, _, exact = baseline(bands, system)
    assert np.linalg.norm(exact - check(now.solution)) < 1.05 * goal
    return seconds, count


def native_solve():
    for nside in (16, 128, 256):
        config, context = configured(
            "sampler=cg", f"dataset.nside={nside}", "dataset.use_low_resolution=false"
        )
        problem = set_up(config, context).problem
        usual = native_system(config, Native(), problem, problem.start)
        bands = [uneven(band, number) for number, band in enumerate(usual.bands)]
        precision = usual.sensitivities[0].precision[0]
        system = System(bands, usual.response, usual.fields, usual.limits, precision)
        (own, count), (theirs, their_count) = (
            timed(method, bands, system) for method in (ours, baseline)
        )
        if nside > 16:  # that one compiles
            yield Row(
                f"Native solve to 10⁻⁶, nside {nside}, against a block for each ℓ",
                f"{theirs / own:.1f}× ({count} iterations in {own:.1f} s; {their_count} in {theirs:.1f} s)",
                "4×",
            )


def cross_spectra():
    job = ("sampler=cg", "grid=single", "sampler.map_draws=0")
    lmax = 128
    shown = [20, 40, 60, 80, 100]
    with tempfile.TemporaryDirectory() as folder:
        tree = dustsep.run([*job, "report=false", f"output={folder}"], quiet=True)
        sky = observation_of(configured(*job)[0].dataset).sky
        for name in ("cold", "hot"):
            truth, texts = harmonics.analyse(sky[name].astype(float), lmax), []
            for node in ("native", "maps"):
                alm = harmonics.analyse_exactly(tree[node][name].values.astype(float), lmax)
                ratios = (healpy.alm2cl(alm, truth) / healpy.alm2cl(truth))[shown]
                texts.append(", ".join(f"{ratio:.2f}" for ratio in ratios))
            yield Row(
                f"Cross-spectrum of {name} dust with the truth, over the truth's, at ℓ = {str(shown)[1:-1]}",
                f"native: {texts[0]}; common beam: {texts[1]}",
            )


class PrivateMemory(threading.Thread):
    """Follows this process's anonymous memory, which leaves out the files that it has mapped."""

    daemon, peak = True, 0

    def run(self):
        while True:
            status = Path("/proc/self/status").read_text()
            self.peak = max(self.peak, 1024 * int(status.split("RssAnon:")[1].split()[0]))
            time.sleep(0.02)


def one_rank_of_a_run(nside, *overrides):
    """The native stage of the 34 horns, from a fit at nside 32. Rank 0 prints what it took."""
    (memory := PrivateMemory()).start()
    job, world = ("sampler=cg", "dataset.use_low_resolution=false", *overrides), join_world()
    config, context = configured(*job, "dataset.nside=32")
    context = replace(context, world=world)
    problem = set_up(config, context).problem
    vector, folders = problem.fit({}).vector, {"prefix": "native-", "dir": config.cache_folder}
    with tempfile.TemporaryDirectory(**folders) as own:  # this loads the kernels and libraries
        folder = Path(world.from_root(lambda: own))
        NativeRun(config, problem, vector, context, folder).solve(MemoryStore())
    config = configured(*job, f"dataset.nside={nside}")[0]
    with tempfile.TemporaryDirectory(**folders) as own:
        folder, store = Path(world.from_root(lambda: own)), MemoryStore()
        times = [time.perf_counter()]
        run = NativeRun(config, problem, vector, context, folder)
        times.append(time.perf_counter())
        state = run.solve(store)
        times.append(time.perf_counter())
        run.store_draws(store, state)
        times.append(time.perf_counter())
        peak = max(world.comm.allgather(memory.peak)) if world.size > 1 else memory.peak
    if world.is_root:
        print(json.dumps([*np.diff(times), state.iterations, peak]))


def on_ranks(ranks, nside, *overrides):
    """The seconds to make the maps, to solve and to draw; the iterations; and a rank's peak bytes."""
    program = [
        MPIEXEC,
        "-n",
        str(ranks),
        sys.executable,
        __file__,
        "--rank",
        str(nside),
        *overrides,
    ]
    ran = subprocess.run(program, env=os.environ, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(ran.stdout.splitlines()[-1])


def two_ranks(nside=256):
    """The best fit with its gains, monopoles and rms maps. The maps' simulation is timed apart."""
    one, two = (on_ranks(ranks, nside, "sampler.map_draws=0") for ranks in (1, 2))
    for stage, (what, target) in enumerate([("Simulating the maps", ""), ("The fit", "1.7×")]):
        yield Row(
            f"Native beams, 34 horns at nside {nside}. {what}, two ranks against one",
            f"{one[stage] / two[stage]:.2f}× ({one[stage]:.1f} s; {two[stage]:.1f} s)",
            target,
        )


def full_size(*overrides, nside=1024):
    """The amplitudes and rms maps. Gains, monopoles and draws are left out unless overrides ask."""
    keys = dict(
        each.split("=", 1)
        for each in ("sampler.calibrate=false", "sampler.map_draws=0", *overrides)
    )
    job = [f"{key}={value}" for key, value in keys.items()]
    making, solving, drawing, iterations, peak = on_ranks(2, nside, *job)
    yield Row(
        f"Native beams, 34 horns at nside {nside} on two ranks, with `{' '.join(job)}`",
        f"{peak / 1e9:.2f} GB a rank; {making:.0f} s to simulate the maps, {solving:.0f} s to fit "
        f"({iterations} iterations), {drawing:.0f} s to draw",
        "4 GB",
    )


BENCHMARKS = [native_solve, cross_spectra, two_ranks]

if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        one_rank_of_a_run(*sys.argv[2:])
    else:
        print(*next(full_size(*sys.argv[1:])), sep=" | ")
