"""From settings to a component fit that is ready on every rank, with every check made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dustsep.inference.grid import Plan
from dustsep.inference.problem import Problem
from dustsep.likelihood.assembly import check_model, plane_monopoles, sky_model_of
from dustsep.likelihood.coverage import Coverage, find_coverage
from dustsep.physics.bands import Band
from dustsep.populations.settings import Mixture
from dustsep.settings import Array
from dustsep.sky.layers import MapInfo
from dustsep.sky.masks import Masks, build_masks
from dustsep.sky.prepared import MAIN, PreparedDataset
from dustsep.workflows.components.planning import plan_of
from dustsep.workflows.components.varying.settings import check_layouts, is_varying
from dustsep.workflows.config import Analysis, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.inspection import preview
from dustsep.workflows.populations.targets import targets_of
from dustsep.workflows.preparation import prepare


@dataclass(frozen=True)
class ComponentSetup:
    """A dataset, the points to scan, and the fit that joins them."""

    dataset: PreparedDataset
    plan: Plan
    problem: Problem
    masks: Masks | None  # on rank 0 alone, as they are as large as a map
    left_out: list[str]  # the low-resolution bands that this fit cannot use


def check_bands_and_maps(
    analysis: Analysis, bands: Sequence[Band], maps: Mapping[str, MapInfo]
) -> None:
    """Refuse a model that does not suit these bands and maps."""
    check_model(bands, maps, analysis.component_model.components)
    if isinstance(analysis.model, Mixture):
        targets_of(analysis.model, bands, maps)


def join(
    analysis: Analysis,
    dataset: PreparedDataset,
    plan: Plan,
    context: Context,
    region: Array | None = None,
) -> ComponentSetup:
    """Set up the fit of a prepared dataset. A `region` narrows the masks."""
    model, world, team = analysis.component_model, context.world, context.team
    left_out: list[str] = []
    # A wide beam mixes spectra, which no pixel of such a band could follow.
    if is_varying(analysis) or plane_monopoles(dataset.main):
        left_out = (
            [band.name for band in dataset.low.bands[len(dataset.main.bands) :]]
            if dataset.low
            else []
        )
        dataset = replace(dataset, groups={MAIN: dataset.main})
        check_layouts(analysis, dataset.main.nside)
    sky = sky_model_of(dataset.main, model.components, dataset.low, model.physical.temperatures)
    masks = problem = None

    def cover() -> Coverage:
        nonlocal masks, problem
        masks = build_masks(analysis.mask, dataset.main, team.threads, dataset.low)
        if region is not None:
            masks = Masks(masks.region & region, masks.gain & region, masks.monopole & region)
        with team.alone():
            coverage = find_coverage(dataset.main, sky, masks, team, dataset.low)
        problem = Problem(dataset.main, sky, coverage, model.physical, team, dataset.low)
        problem.check_constrained()
        if world.size > 1:  # one rank fills the compile cache, and the others then read it
            problem.fit_points(problem.start[None], problem.gibbs(1, 10, 0))
        return coverage

    coverage = world.from_root(cover)
    problem = problem or Problem(dataset.main, sky, coverage, model.physical, team, dataset.low)
    return ComponentSetup(dataset, plan, problem, masks, left_out)


def set_up(config: RunConfig, context: Context) -> ComponentSetup:
    """Prepare a run's dataset and set up its fit. Cheap checks come first, so a mistake costs little."""

    def check_without_pixels() -> Plan:
        plan = plan_of(config)
        preview(config, lambda bands, maps: check_bands_and_maps(config, bands, maps))
        return plan

    plan = context.world.from_root(check_without_pixels)
    dataset = prepare(config, context)
    if context.world.size > 1:  # so that a refusal is one that all ranks share
        context.world.from_root(
            lambda: bool(sky_model_of(dataset.main, config.component_model.components, dataset.low))
        )
    return join(config, dataset, plan, context)
