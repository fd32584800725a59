"""`task=check`: everything that a fit would check, and what it would cost."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from rich.table import Table

from dustsep.results.memory import MemoryStore
from dustsep.sampling.hmc import Hmc
from dustsep.settings import Prior
from dustsep.sky.prepared import PreparedDataset
from dustsep.sky.settings import FileDataset
from dustsep.sky.table_summary import describe_tables
from dustsep.workflows.components.scanning import Scanner
from dustsep.workflows.components.setup import describe_plan, set_up
from dustsep.workflows.config import Components, RunConfig
from dustsep.workflows.context import Context, duration
from dustsep.workflows.inputs import resolved
from dustsep.workflows.populations.mixture import describe_mixtures, set_up_mixtures
from dustsep.workflows.populations.sky import SkyMixtures

_BEST_POINT_COST = 50  # the search, and the best point's draws and maps, in grid points
_REFINE_POINTS = 2000
_SEARCH_GRADIENTS = 5000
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


def _mixture_seconds(sky: SkyMixtures) -> float:
    sampler, seconds = sky.sampler, 0.0
    gradients = _SEARCH_GRADIENTS + (
        sampler.chains * sampler.draws * 3
        if isinstance(sampler, Hmc)
        else sampler.live_points * 2000
    )
    for analysis in map(sky.analysis, sky.targets):
        posterior = analysis.posterior(analysis.model)
        each = _seconds(partial(posterior, np.zeros(posterior.size)))
        seconds += (1 + len(analysis.compare)) * gradients * each
    return seconds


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
        seconds += points * _mixture_seconds(search.mixture.cleaned_by(problem.fit({})))
    region = (
        f"{problem.coverage.region_pixels:,} pixels in the region at nside {problem.group.nside}"
    )
    return setup.dataset, [*describe_plan(setup.plan), region], seconds


def _check_mixture(config: RunConfig, context: Context) -> tuple[PreparedDataset, list[str], float]:
    dataset, sky, notes = set_up_mixtures(config, context)
    region = f"{sky.region.sum():,} pixels in the region at nside {dataset.main.nside}"
    lines = [*notes, describe_mixtures(sky), region]
    return dataset, lines, _mixture_seconds(sky) / context.world.size


def check(config: RunConfig, context: Context) -> None:
    """Print the bands, the work and its cost, after every check that a fit would make."""
    analyse = _check_components if isinstance(config.model, Components) else _check_mixture
    dataset, lines, seconds = analyse(config, context)
    context.console.print(_band_table(config, dataset))
    if isinstance(files := resolved(config)[0], FileDataset):
        lines = [*describe_tables(files), *lines]
    for line in (*resolved(config)[1], *dataset.notes, *lines):
        context.say(line)
    context.say(
        f"Memory: {dataset.path.stat().st_size / 1e9:.3g} GB mapped, shared by a node's ranks"
    )
    context.say(
        f"Time: about {duration(seconds)} on {context.world.size} × {context.team.threads} threads"
    )
