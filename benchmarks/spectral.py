"""The moments, joint and plain samplers, and the single spectrum in each pixel."""

import time
from dataclasses import replace
from itertools import product

import numpy as np
from components import numpy_pass
from harness import Row, configured, fastest

from dustsep import fit_single_dust
from dustsep.inference.best import conditional
from dustsep.inference.gibbs_plain import plain_chain
from dustsep.inference.settings import ComponentSampler, GibbsPlain
from dustsep.model.instrument import Instrument
from dustsep.physics.constants import KELVIN_PER_GHZ
from dustsep.physics.emission import modified_blackbody
from dustsep.results.memory import MemoryStore
from dustsep.sampling.diagnostics import diagnose
from dustsep.workflows.components.exploring import Explorer
from dustsep.workflows.components.posteriors import sample_best
from dustsep.workflows.components.scanning import Scanner
from dustsep.workflows.components.setup import set_up


def moments():
    calls, counts = {}, {}
    for nside in (64, 1024):
        config, context = configured(f"dataset.nside={nside}", "sampler=moments", "grid=dense")
        setup = set_up(config, context)
        scanner, counts[nside] = (
            Scanner(config, setup, MemoryStore(), context),
            len(setup.plan.points),
        )
        batches = scanner.batches(setup.plan, np.arange(counts[nside]), is_exact=False)
        calls[str(nside)] = lambda scanner=scanner, batches=batches: [
            scanner.fit_batch(each) for each in batches
        ]
    problem = set_up(*configured("dataset.nside=256")).problem
    baseline = numpy_pass(problem, problem.exact.design(problem.sky.matrix(problem.start)))
    seconds = fastest(5, numpy=baseline, **calls)
    return [
        Row(
            "`sampler=moments`: a point at nside 1024 against 64",
            f"{seconds['1024'] / seconds['64']:.2f}× as long",
            "1×",
        ),
        Row(
            "Its points in the time of one NumPy pass at nside 256",
            f"{counts[1024] * seconds['numpy'] / seconds['1024']:,.0f}",
            "1,000",
        ),
    ]


def joint():
    for nside, parameters in product((64, 256), ("[cold_T,cold_beta,hot_T,hot_beta]", "null")):
        config, context = configured(
            f"dataset.nside={nside}",
            "sampler=joint",
            "sampler.draws=150",
            f"sampler.parameters={parameters}",
        )
        setup = set_up(config, context)
        problem, scanner = setup.problem, Scanner(config, setup, MemoryStore(), context)
        point = fastest(10, fit=lambda problem=problem: problem.fit({"cold_T": 11.1}))["fit"]
        for _ in range(2):  # the first loads the kernels
            start = time.perf_counter()
            explored = Explorer(config, setup, scanner, context).explore()[1]
            best = sample_best(problem, explored, config.sampler, 0, None, context)
        points, effective = (
            (time.perf_counter() - start) / point,
            best.diagnostics.effective_draws.min(),
        )
        count = explored.best.space.is_spectral.sum()
        yield Row(
            f"`sampler=joint` with {count} parameters at nside {nside}, "
            "search and errors included, in grid points",
            f"{points:,.0f} for {effective:.0f} effective draws",
            "2,000 for 400",
        )


def plain_gibbs():
    """A chain that has not converged has no rate to compare, so each gets its own figures."""
    problem = set_up(*configured("dataset.nside=8", "dataset.use_low_resolution=false")).problem
    blocked, settings = (
        conditional(problem, problem.start, ComponentSampler(), 0),
        GibbsPlain(draws=20_000),
    )
    plain_chain(problem, blocked, GibbsPlain(draws=10, warmup=0), 0, 0)
    results = []
    for draw in (
        lambda: conditional(problem, problem.start, ComponentSampler(), 0).draws,
        lambda: np.array([plain_chain(problem, blocked, settings, 0, chain) for chain in range(2)]),
    ):
        start, draws = time.perf_counter(), draw()
        seconds = time.perf_counter() - start
        found = diagnose(draws[..., problem.space.places[:4]].mean(axis=2, keepdims=True))
        spent = f"{draws[..., 0].size:,} draws in {seconds:.2g} s (R̂ = {found.r_hat[0]:.2f})"
        results.append(
            f"{found.effective_draws[0]:.0f} effective of {spent}"
            if found.converged
            else f"not converged after {spent}"
        )
    return [
        Row(
            "The common 857 GHz gain at nside 8, by `gibbs`; and by `gibbs_plain`",
            "; ".join(results),
        )
    ]


def single_dust():
    group = set_up(*configured("dataset.nside=64")).problem.group
    instrument, random = Instrument(group.bands), np.random.default_rng(0)
    rms = group.typical_weights**-0.5
    truth = random.uniform([50, 14, 1.3], [2000, 25, 2.0], (49152, 3))

    nodes, weights = instrument.short.nodes, instrument.short.weights.toarray()

    def model(values):
        return weights @ (1e-6 * values[0] * modified_blackbody(nodes, *values[1:], 545.0))

    data = random.normal(np.transpose([model(row) for row in truth]), rms[:, None])
    bands = [replace(band, gain=1.0, monopole=0.0) for band in group.bands]

    def fit():
        return fit_single_dust(data, rms, bands, priors={"T": {}, "beta": {}})

    def numpy_fits():
        """Gauss-Newton steps in ln(amplitude), 1/T and β, on a few thousand pixels at once."""
        white, scaled, found = (data / rms[:, None]).T, 1e-6 * weights.T / rms, []
        logs, here, there = np.log(nodes / 545), KELVIN_PER_GHZ * nodes, KELVIN_PER_GHZ * 545
        for part in np.array_split(white, len(white) // 2048):
            first = model([1, 19, 1.6]) / rms
            values = np.tile([0, 1 / 19, 1.6], (len(part), 1))
            values[:, 0], left = np.log(part @ first / (first @ first)), np.arange(len(part))
            while len(left):
                level, coldness, beta = values[left].T[..., None]
                growth, at_545 = np.expm1(here * coldness), np.expm1(there * coldness)
                spectra = np.exp(level + (beta + 1) * logs) * at_545 / growth
                by_coldness = there * (1 + 1 / at_545) - here * (1 + 1 / growth)
                slopes = np.stack(
                    [each @ scaled for each in (spectra, spectra * by_coldness, spectra * logs)], 1
                )
                pulls = slopes @ (part[left] - slopes[:, 0])[..., None]
                steps = np.linalg.solve(slopes @ slopes.swapaxes(1, 2), pulls)
                values[left] += steps[..., 0]
                left = left[(steps * pulls).sum(axis=(1, 2)) > 1e-3]
            found.append(values)
        level, coldness, beta = np.vstack(found).T
        return np.exp(level), 1 / coldness, beta

    seconds, found = fastest(3, ours=fit, numpy=numpy_fits), fit()
    values, errors = (
        np.array([found[key + end].values for key in ("amplitude", "T", "beta")])
        for end in ("", "_rms")
    )
    gap = (np.abs(values - numpy_fits()) / errors).max()
    return [
        Row(
            "One modified blackbody in each pixel, with its errors, against a batched NumPy fit",
            f"{seconds['numpy'] / seconds['ours']:.1f}× (they agree to {gap:.0e}σ)",
        )
    ]


BENCHMARKS = [moments, joint, plain_gibbs, single_dust]
