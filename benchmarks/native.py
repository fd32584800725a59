"""The harmonic solver beside one transform pair for each band and a block for each ℓ."""

import tempfile
import time
from dataclasses import replace

import healpy
import numpy as np
from harness import Row, configured

import dustsep
from dustsep.likelihood.harmonic.blocks import by_blocks
from dustsep.likelihood.harmonic.equations import Equations
from dustsep.likelihood.harmonic.fields import scales
from dustsep.likelihood.harmonic.settings import Native
from dustsep.likelihood.harmonic.system import System
from dustsep.sampling.conjugate import conjugate_gradients
from dustsep.sampling.streams import stream
from dustsep.simulate.skies import observation_of
from dustsep.sky import harmonics, sphere
from dustsep.workflows.components.native_inputs import native_bands, native_system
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
        bands = [
            uneven(replace(band, window=band.window[:, : usual.lmax + 1]), number)
            for number, band in enumerate(native_bands(config, Native(), problem, problem.start))
        ]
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


BENCHMARKS = [native_solve, cross_spectra]
