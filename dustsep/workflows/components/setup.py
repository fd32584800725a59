"""From a config to a component fit that is ready on every rank, with every check made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dustsep.inference.grid import Keep, Plan, Refine
from dustsep.inference.joint import Joint
from dustsep.inference.problem import Problem
from dustsep.inference.spectral import check_parameters, default_parameters
from dustsep.likelihood.coverage import Survey, survey_sky
from dustsep.likelihood.sky_model import SkyModel, check_model
from dustsep.physics.bands import Band
from dustsep.populations.pairs import check_pairs
from dustsep.populations.settings import Mixture
from dustsep.settings import Array
from dustsep.sky.layers import MapInfo
from dustsep.sky.masks import Masks, build_masks
from dustsep.sky.prepared import PreparedDataset
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.inspection import preview
from dustsep.workflows.preparation import prepare


@dataclass(frozen=True)
class ComponentSetup:
    dataset: PreparedDataset
    plan: Plan
    problem: Problem
    masks: Masks | None  # on rank 0 alone


def set_up(
    config: RunConfig,
    context: Context,
    given: PreparedDataset | None = None,
    region: Array | None = None,
) -> ComponentSetup:
    """Cheap checks come first, so that a mistake costs no long work.

    A dataset that is `given` replaces the config's, and a `region` narrows its masks.
    """
    components, world = config.component_model.components, context.world

    def check_bands_and_maps(bands: Sequence[Band], maps: Mapping[str, MapInfo]) -> None:
        check_model(bands, maps, components)
        if isinstance(config.model, Mixture):
            check_pairs(config.model, bands, maps)

    def check_without_pixels() -> Plan:
        refine = config.grid.refine
        plan = Plan(
            config.grid.model_copy(update={"keep": Keep()}) if refine else config.grid, components
        )
        for key, freed in (("sampler", config.sampler), ("grid.refine", refine)):
            if isinstance(freed, Joint | Refine):
                names = freed.parameters or default_parameters(
                    components, templates=key != "sampler"
                )
                check_parameters(names, freed.bounds, components, f"{key}.parameters")
        if given:
            check_bands_and_maps(given.main.bands, given.main.map_info)
        else:
            preview(config, check_bands_and_maps)
        return plan

    plan = world.from_root(check_without_pixels)
    dataset = given or prepare(config, context)
    sky = world.from_root(lambda: SkyModel(dataset.main, components, dataset.low))
    masks = None

    def survey() -> Survey:
        nonlocal masks
        masks = build_masks(config.mask, dataset.main, context.team.threads, dataset.low)
        if region is not None:
            masks = Masks(masks.region & region, masks.gain & region, masks.monopole & region)
        surveyed = survey_sky(dataset.main, sky, masks, context.team, dataset.low)
        problem = Problem(
            dataset.main, sky, surveyed, config.component_model.physical, context.team
        )
        problem.check_constrained()
        if world.size > 1:  # one rank fills the compile cache, and the others then read it
            problem.fit({})
        return surveyed

    surveyed = world.from_root(survey)
    problem = Problem(
        dataset.main, sky, surveyed, config.component_model.physical, context.team, dataset.low
    )
    return ComponentSetup(dataset, plan, problem, masks)


def describe_plan(plan: Plan) -> list[str]:
    lines = [
        f"Scan {scan.name}: "
        + " × ".join(
            f"{name} ({len(values)} from {values.min():g} to {values.max():g})"
            for name, values in scan.axes.items()
        )
        for scan in plan.scans
    ]
    return [*lines, f"{len(plan.points):,} distinct point{'s' * (len(plan.points) > 1)}"]
