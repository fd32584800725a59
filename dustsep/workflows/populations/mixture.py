"""`model=mixture` and `model=multiband`: searches, chains and fits shared among the ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from dustsep.cluster.scheduler import share_out
from dustsep.cluster.team import SERIAL, Team
from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.populations.axes import Axes, check_cmb, template_cleaner
from dustsep.populations.fit import MixtureJob
from dustsep.populations.polarised.axes import PolarisedAxes
from dustsep.populations.settings import Mixture, SkyMixture
from dustsep.results.store import Group, Store
from dustsep.sampling.hmc import Chain, Hmc
from dustsep.settings import Array
from dustsep.sky.layers import MapInfo
from dustsep.sky.masks import build_masks, cut_pixels
from dustsep.sky.prepared import PreparedDataset, ResolutionGroup
from dustsep.workflows.checkpoints import share_resumably
from dustsep.workflows.config import MixtureModel, MultibandModel, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.inspection import preview
from dustsep.workflows.populations.sky import SkyMixtures
from dustsep.workflows.populations.targets import targets_of
from dustsep.workflows.preparation import prepare
from dustsep.workflows.run_store import run_store

Job = TypeVar("Job", bound=tuple[object, ...])
Result = TypeVar("Result")

_INTENSITY_ALONE = "The mixture is fitted to the intensity. For Q and U, set model.stokes=QU."


class Fit(NamedTuple):
    """One model of one mixture."""

    name: str
    label: str


def filter_mask(model: SkyMixture, group: ResolutionGroup, context: Context) -> Array | None:
    """Return the pixels on which the high-pass filter is applied, if there is one."""
    if not isinstance(model, Mixture) or not (cut := model.high_pass):
        return None
    return context.world.from_root(lambda: cut_pixels(cut, group, context.team.threads))


def check_mixture(config: RunConfig, bands: Sequence[Band], maps: Mapping[str, MapInfo]) -> None:
    """Refuse a mixture that does not suit the dataset."""
    model, stokes = config.model, config.dataset.stokes
    assert isinstance(model, MixtureModel | MultibandModel)
    if model.stokes not in stokes:
        raise UserError(
            f"model.stokes is {model.stokes}, but dataset.stokes is {stokes}. Set "
            f"model.stokes={stokes}, or dataset.stokes={model.stokes}."
        )
    targets_of(model, bands, maps)
    if model.subtract_cmb and not model.is_polarised:
        check_cmb(maps)


def set_up_mixtures(
    config: RunConfig, context: Context
) -> tuple[PreparedDataset, SkyMixtures, list[str]]:
    """Prepare the dataset and check the mixtures' maps. The list has notes on how they were cleaned."""
    model, world = config.model, context.world
    assert isinstance(model, MixtureModel | MultibandModel)
    world.from_root(lambda: preview(config, partial(check_mixture, config)))
    dataset = prepare(config, context)
    group = dataset.main
    check_mixture(config, group.bands, group.map_info)  # a map may have turned out to lack I
    region = world.from_root(lambda: build_masks(config.mask, group, context.team.threads).region)
    axes: Axes | PolarisedAxes
    if model.is_polarised:
        axes = PolarisedAxes(group, region, subtract_cmb=model.subtract_cmb)
        notes = axes.notes
    else:
        cleaner = template_cleaner(group, subtract_cmb=model.subtract_cmb)
        axes = Axes(group, cleaner, filter_mask(model, group, context))
        notes = cleaner.notes + [_INTENSITY_ALONE] * (group.stokes != "I")
    sky = SkyMixtures(axes, region, model, config.mixture_sampler, config.seed, context.team)
    world.from_root(sky.check_points)
    return dataset, sky, notes


def fit_mixtures(sky: SkyMixtures, store: Store, folder: Path | None, context: Context) -> None:
    """Fit whatever rank 0's store lacks, with checkpoints in `folder`. Every rank calls this."""
    world = context.world

    def shared(
        step: str, jobs: list[Job], work: Callable[[Job], Result], team: Team = SERIAL
    ) -> dict[Job, Result]:
        named = {".".join(map(str, (step.lower(), *job))): job for job in jobs}
        done = share_resumably(
            step, list(named), lambda key: work(named[key]), folder, context, team
        )
        return {named[key]: result for key, result in done.items()}

    found = shared(
        "Searching", [(name,) for name in sky.targets], lambda job: sky.analysis(*job).decide()
    )
    decisions = world.from_root(lambda: {name: each for (name,), each in found.items()})

    def job_of(fit: Fit) -> MixtureJob:
        analysis = sky.analysis(fit.name)
        return analysis.job(analysis.models[fit.label], decisions[fit.name].searches[fit.label])

    def paths(fit: Fit) -> list[str]:
        return sky.paths(*fit, decisions[fit.name])

    fits = [Fit(name, label) for name, each in decisions.items() for label in each.searches]
    fits = world.from_root(lambda: [fit for fit in fits if not all(map(store.is_done, paths(fit)))])
    numbers = range(sky.sampler.chains if isinstance(sky.sampler, Hmc) else 0)
    chains = shared(
        "Sampling",
        [(*fit, number) for fit in fits for number in numbers],
        lambda job: job_of(Fit(*job[:2])).chain(job[2]),
        job_of(fits[0]).posterior.team_for(len(numbers)) if fits else SERIAL,
    )

    def finish(job: tuple[Fit, list[Chain]]) -> list[Group]:
        fit, own = job
        return sky.groups(*fit, decisions[fit.name], job_of(fit).finish(own))

    def save(job: tuple[Fit, list[Chain]], groups: list[Group]) -> None:
        for path, group in zip(paths(job[0]), groups, strict=True):
            store.write_group(path, group)
        advance(1)

    with context.progress("Finishing", len(fits)) as advance:
        jobs = [(fit, [chains[*fit, n] for n in numbers]) for fit in fits if world.is_root]
        share_out(world, jobs, finish, save)


def describe_mixtures(sky: SkyMixtures) -> str:
    """Say what will be fitted."""
    titles = "; ".join(target.title for target in sky.targets.values())
    where = " in Q and U" * sky.model.is_polarised
    return f"Mixtures of up to {sky.model.populations} populations{where}: {titles}"


def mixture(config: RunConfig, context: Context) -> Path:
    """Fit the mixture to each pair, or to all bands, and return the run folder."""
    dataset, sky, notes = set_up_mixtures(config, context)
    context.say(describe_mixtures(sky))
    with run_store(config, dataset, context, notes) as run:
        if not run.is_complete:
            fit_mixtures(sky, run.store, run.checkpoints, context)
    return run.folder
