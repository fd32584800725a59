"""`task=check`: everything that a fit would check, and what it would cost."""

import time
from collections.abc import Callable

import numpy as np
from rich.table import Table

from dustsep.results.memory import MemoryStore
from dustsep.sampling.hmc import Hmc
from dustsep.settings import Prior
from dustsep.sky.prepared import PreparedDataset
from dustsep.workflows.components.scanning import Scanner
from dustsep.workflows.components.setup import describe_plan, set_up
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context, duration
from dustsep.workflows.inputs import resolved
from dustsep.workflows.populations.mixture import describe_fits, set_up_mixture
from dustsep.workflows.populations.multiband import MultibandAnalysis
from dustsep.workflows.populations.pairs import PairAnalysis

_BEST_POINT_COST = 50  # the search, and the best point's draws and maps, in grid points
_REFINE_POINTS = 2000
_COMPRESSED_SECONDS = 3e-4


def _band_table(config: RunConfig, dataset: PreparedDataset) -> Table:
    headings = (
        "band",
        "GHz",
        "unit",
        "MJy/sr per unit",
        "bandpass",
        "beam",
        "nside",
        "pixel rms",
        "gain",
        "monopole",
    )
    table = Table(*headings, box=None)
    for name, settings in resolved(config)[0].bands.items():
        group = dataset.low if settings.nside and dataset.low else dataset.main
        band, weight = next(
            each
            for each in zip(group.bands, group.typical_weights, strict=True)
            if each[0].name == name
        )
        own = "B_ℓ" if getattr(settings, "beam", None) else f"{settings.fwhm_arcmin or 0:g}′"
        convention = getattr(getattr(settings, "bandpass", None), "convention", "intensity")
        table.add_row(
            band.name,
            f"{band.frequency_ghz:g}",
            band.unit.name,
            f"{band.conversion(band.unit, 'MJy/sr'):.5g}",
            convention if band.bandpass else "none",
            f"{own} → {group.fwhm_arcmin:.4g}′" if group.fwhm_arcmin else "not stated",
            str(group.nside),
            f"{weight**-0.5:.3g}",
            "prior" if isinstance(settings.gain, Prior) else str(settings.gain),
            str(settings.monopole),
        )
    return table


def _seconds(work: Callable[[], object]) -> float:
    work()  # compiles
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _mixture_seconds(analysis: PairAnalysis, fits: int) -> float:
    job, sampler = analysis.job(analysis.fits[0]), analysis.sampler
    gradients = (
        sampler.chains * sampler.draws * 3
        if isinstance(sampler, Hmc)
        else sampler.live_points * 2000
    )
    return fits * gradients * _seconds(lambda: job.posterior(np.zeros(job.coordinates.size)))


def _check_components(
    config: RunConfig, context: Context
) -> tuple[PreparedDataset, list[str], float]:
    setup = set_up(config, context)
    search, problem = Scanner(config, setup, MemoryStore(), context), setup.problem
    sampler, refine = config.component_sampler, config.grid.refine
    points = (len(setup.plan.points) + (_REFINE_POINTS if refine else 0)) / context.world.size
    point = _seconds(lambda: problem.fit(setup.plan.parameters(0)))
    seconds = (
        points * (_COMPRESSED_SECONDS if search.compressed else point) + _BEST_POINT_COST * point
    )
    if sampler.posterior != "gibbs":
        seconds += (
            -(-sampler.chains // context.world.size) * (sampler.draws + sampler.warmup) * point
        )
    if search.mixture:
        analysis = search.mixture.analysis(problem.fit({}))
        seconds += points * _mixture_seconds(analysis, len(analysis.model.pairs))
    region = (
        f"{problem.coverage.region_pixels:,} pixels in the region at nside {problem.group.nside}"
    )
    return setup.dataset, [*describe_plan(setup.plan), region], seconds


def _check_mixture(config: RunConfig, context: Context) -> tuple[PreparedDataset, list[str], float]:
    dataset, analysis = set_up_mixture(config, context)
    region = f"{analysis.region.sum():,} pixels in the region at nside {dataset.main.nside}"
    seconds = _mixture_seconds(analysis, len(analysis.fits)) / context.world.size
    return dataset, [describe_fits(analysis), region], seconds


def _check_multiband(
    config: RunConfig, context: Context
) -> tuple[PreparedDataset, list[str], float]:
    analysis = MultibandAnalysis(config, context)
    posterior = analysis.posterior(analysis.label)
    gradients = 10 * analysis.sampler.chains * analysis.sampler.draws * len(analysis.labels)
    seconds = gradients * _seconds(lambda: posterior(posterior.prior_mean)) / context.world.size
    return (
        analysis.dataset,
        [f"{len(analysis.points):,} pixels in {', '.join(analysis.names)}"],
        seconds,
    )


def check(config: RunConfig, context: Context) -> None:
    """Print the bands, the work and its cost, after every check that a fit would make."""
    analyse = {"mixture": _check_mixture, "multiband": _check_multiband}.get(
        config.model.kind, _check_components
    )
    dataset, lines, seconds = analyse(config, context)
    context.console.print(_band_table(config, dataset))
    for line in (*resolved(config)[1], *dataset.notes, *lines):
        context.say(line)
    context.say(
        f"Memory: {dataset.path.stat().st_size / 1e9:.3g} GB mapped, shared by a node's ranks"
    )
    context.say(
        f"Time: about {duration(seconds)} on {context.world.size} × {context.team.threads} threads"
    )
