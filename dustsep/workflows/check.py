"""`task=check`: everything that a fit would check, and what it would cost."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from rich.table import Table

from dustsep.inference.grid import scans_of
from dustsep.physics.bands import Band
from dustsep.results.memory import MemoryStore
from dustsep.settings import Prior
from dustsep.sky.layers import MapInfo
from dustsep.sky.prepared import PreparedDataset, ResolutionGroup
from dustsep.sky.settings import FileDataset
from dustsep.sky.stokes import plane_name
from dustsep.sky.table_summary import describe_planes, describe_tables
from dustsep.workflows.components.native_inputs import native_system
from dustsep.workflows.components.planning import describe_plan, describe_scans, plan_of
from dustsep.workflows.components.scanning import Scanner
from dustsep.workflows.components.setup import check_bands_and_maps, set_up
from dustsep.workflows.components.varying.settings import is_varying
from dustsep.workflows.config import Components, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.costs import Job, preparation
from dustsep.workflows.inputs import resolved, source_of
from dustsep.workflows.inspection import Survey, budget_of, inspect
from dustsep.workflows.populations.mixture import check_mixture, describe_mixtures, set_up_mixtures

_SMALL_SECONDS = 3.0  # a dataset that takes no longer than this to prepare is prepared
_HEADINGS = (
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
_FROM_SAMPLES = (
    "This dataset is large, so it was checked from its headers and samples. Whatever needs every "
    "pixel, such as an empty region, shows only once it has been prepared."
)


def _pixel_rms(group: ResolutionGroup) -> dict[str, str]:
    """Return each band's median rms as text, for each plane that it has."""
    if group.stokes == "I":
        weights = zip(group.bands, group.typical_weights, strict=True)
        return {band.name: f"{weight**-0.5:.3g}" for band, weight in weights}
    return {
        band.name: ", ".join(
            f"{plane} {np.median(weights[weights > 0]) ** -0.5:.3g}"
            for plane, weights in zip(group.stokes, group.planes[:, :, index, 1], strict=True)
            if weights.any()
        )
        for index, band in enumerate(group.bands)
    }


def _band_table(config: RunConfig, survey: Survey, prepared: PreparedDataset | None) -> Table:
    """Return a row for each band. Only a prepared dataset gives the rms of its pixels."""
    dataset, table = resolved(config)[0], Table(*_HEADINGS, box=None)
    resolutions = source_of(dataset).resolutions
    rms: dict[str, str] = {}
    for group in (prepared.low, prepared.main) if prepared else ():
        rms |= _pixel_rms(group) if group else {}
    for name, settings in dataset.bands.items():
        band, (nside, fwhm) = survey.found[f"bands.{name}"], resolutions.of_band(settings)
        assert isinstance(band, Band)
        own = "B_ℓ" if getattr(settings, "beam", None) else f"{settings.fwhm_arcmin or 0:g}′"
        convention = getattr(getattr(settings, "bandpass", None), "convention", "intensity")
        table.add_row(
            band.name,
            f"{band.frequency_ghz:g}",
            band.unit.name,
            f"{band.conversion(band.unit, 'MJy/sr'):.5g}",
            convention if band.bandpass else "none",
            f"{own} → {fwhm:.4g}′" if fwhm else "not stated",
            str(nside),
            rms.get(name, ""),
            "prior" if isinstance(settings.gain, Prior) else str(settings.gain),
            ", ".join(
                str(getattr(settings, plane_name("monopole", plane)))
                for plane in ("I" if settings.nside else dataset.stokes)
            ),
        )
    return table


def _check_model(config: RunConfig, bands: Sequence[Band], maps: Mapping[str, MapInfo]) -> None:
    if isinstance(config.model, Components):
        check_bands_and_maps(config, bands, maps)
    else:
        check_mixture(config, bands, maps)


def _set_up_components(config: RunConfig, context: Context) -> tuple[PreparedDataset, list[str]]:
    setup = set_up(config, context)
    problem, sampler = setup.problem, config.component_sampler
    if mixture := Scanner(config, setup, MemoryStore(), context).mixture:
        sky = mixture.cleaned_by(problem.fit({}))
        context.world.from_root(sky.check_points)
    if sampler.native:
        context.world.from_root(
            lambda: bool(native_system(config, sampler, problem, problem.start))
        )
    count = problem.coverage.region_pixels
    return setup.dataset, [f"{count:,} pixels in the region at nside {problem.group.nside}"]


def _set_up_mixtures(config: RunConfig, context: Context) -> tuple[PreparedDataset, list[str]]:
    dataset, sky, notes = set_up_mixtures(config, context)
    region = f"{sky.region.sum():,} pixels in the region at nside {dataset.main.nside}"
    return dataset, [*notes, describe_mixtures(sky), region]


def _inspect(config: RunConfig) -> tuple[Survey, Job]:
    if isinstance(config.model, Components):
        plan_of(config)
    return inspect(config, partial(_check_model, config))


def check(config: RunConfig, context: Context) -> None:
    """Print the bands, the work and its cost, and refuse a run that a fit would refuse.

    A small dataset is prepared, and its fit is set up. A large one is only sampled.
    """
    world, prepared = context.world, None
    survey, job = world.from_root(partial(_inspect, config))
    is_small = preparation(job).seconds < _SMALL_SECONDS
    lines = survey.notes + [_FROM_SAMPLES] * (not is_small)
    if is_small and not world.from_root(lambda: budget_of(job).shortages()):
        set_up_fit = (
            _set_up_components if isinstance(config.model, Components) else _set_up_mixtures
        )
        prepared, lines = set_up_fit(config, context)
        lines = [*prepared.notes, *lines]

    def conclude() -> None:
        context.console.print(_band_table(config, survey, prepared))
        plan, budget = describe_plan(job.plan) if job.plan else [], budget_of(job)
        if is_varying(config):
            plan = describe_scans(scans_of(config.grid, config.component_model.components))
        for line in (
            *resolved(config)[1],
            *(
                describe_planes(files) + describe_tables(files)
                if isinstance(files := resolved(config)[0], FileDataset)
                else ()
            ),
            *plan,
            *lines,
            *budget.describe(world.size, context.team.threads),
        ):
            context.say(line)
        budget.require_room()

    world.from_root(conclude)
