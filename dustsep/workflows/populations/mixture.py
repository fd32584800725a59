"""`model=mixture`: pairs, models and chains shared among the ranks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from dustsep.cluster.scheduler import share_out
from dustsep.physics.bands import Band
from dustsep.populations.pairs import Axes, check_cmb, check_pairs, template_cleaner
from dustsep.populations.search import Search
from dustsep.populations.settings import Mixture
from dustsep.results.store import Group, Store
from dustsep.sampling.hmc import Chain, Hmc
from dustsep.settings import Array
from dustsep.sky.layers import MapInfo
from dustsep.sky.masks import build_masks, cut_pixels
from dustsep.sky.prepared import PreparedDataset, ResolutionGroup
from dustsep.workflows.config import MixtureModel, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.inspection import preview
from dustsep.workflows.populations.pairs import Fit, PairAnalysis
from dustsep.workflows.preparation import prepare
from dustsep.workflows.run_store import run_store


def filter_mask(model: Mixture, group: ResolutionGroup, context: Context) -> Array | None:
    cut = model.high_pass
    return (
        context.world.from_root(lambda: cut_pixels(cut, group, context.team.threads))
        if cut
        else None
    )


def set_up_mixture(config: RunConfig, context: Context) -> tuple[PreparedDataset, PairAnalysis]:
    model, world = config.model, context.world
    assert isinstance(model, MixtureModel)

    def check_bands_and_maps(bands: Sequence[Band], maps: Mapping[str, MapInfo]) -> None:
        check_pairs(model, bands, maps)
        if model.subtract_cmb:
            check_cmb(maps)

    world.from_root(lambda: preview(config, check_bands_and_maps))
    dataset = prepare(config, context)
    group = dataset.main
    region = world.from_root(lambda: build_masks(config.mask, group, context.team.threads).region)
    axes = Axes(
        group,
        template_cleaner(group, subtract_cmb=model.subtract_cmb),
        filter_mask(model, group, context),
    )
    analysis = PairAnalysis(axes, region, model, config.mixture_sampler, config.seed, context.team)

    def check_points() -> None:
        for fit in analysis.fits:
            analysis.job(fit)

    world.from_root(check_points)
    return dataset, analysis


def _share_chains(
    analysis: PairAnalysis,
    fits: list[Fit],
    context: Context,
    save: Callable[[Fit, list[Group]], None],
) -> None:
    """With more ranks than fits, each step of a fit is a job. The result is the same to the bit."""
    world, searches = context.world, dict[Fit, Search]()
    chains: dict[tuple[Fit, int], Chain] = {}
    numbers = range(analysis.sampler.chains if isinstance(analysis.sampler, Hmc) else 0)
    share_out(world, fits, lambda fit: analysis.job(fit).search(), searches.__setitem__)
    share_out(
        world,
        [(fit, found, number) for fit, found in searches.items() for number in numbers],
        lambda job: analysis.job(job[0]).chain(job[1], job[2]),
        lambda job, chain: chains.__setitem__((job[0], job[2]), chain),
    )
    share_out(
        world,
        [
            (fit, found, [chains[fit, number] for number in numbers])
            for fit, found in searches.items()
        ],
        lambda job: analysis.groups(job[0], analysis.job(job[0]).finish(job[1], job[2])),
        lambda job, groups: save(job[0], groups),
    )


def _fit_all(
    analysis: PairAnalysis, fits: list[Fit], store: Store | None, context: Context
) -> None:
    world = context.world

    def save(fit: Fit, groups: list[Group]) -> None:
        assert store
        for path, group in zip(analysis.paths(fit), groups, strict=True):
            store.write_group(path, group)
        advance(1)

    with context.progress("Fitting mixtures", len(fits)) as advance:
        if len(fits) < world.size:
            _share_chains(analysis, fits, context, save)
        else:
            share_out(world, fits, lambda fit: analysis.groups(fit, analysis.job(fit).run()), save)


def fit_pairs(analysis: PairAnalysis, store: Store | None, context: Context) -> None:
    """Fit whatever the store lacks. Every rank calls this, and rank 0 alone has the store."""

    def lacking(fits: list[Fit]) -> list[Fit]:
        assert store
        return [fit for fit in fits if not all(map(store.is_done, analysis.paths(fit)))]

    def is_sound(fit: Fit) -> bool:
        assert store
        main = analysis.paths(Fit(fit.pair, analysis.model.label))[0]
        return store.array(f"{main}/converged")[...] and not store.array(f"{main}/empty")[...].any()

    # A trend is tried only on a sound fit: on any other it is slow, and tells nothing.
    trends = [fit for fit in analysis.fits if fit.label == analysis.model.trend_rival]
    first = [fit for fit in analysis.fits if fit not in trends]
    _fit_all(analysis, context.world.from_root(lambda: lacking(first)), store, context)
    trends = context.world.from_root(lambda: list(filter(is_sound, lacking(trends))))
    _fit_all(analysis, trends, store, context)


def describe_fits(analysis: PairAnalysis) -> str:
    pairs = ", ".join(" × ".join(pair) for pair in analysis.model.pairs)
    return f"Pairs: {pairs}\nModels: {', '.join(analysis.models)}"


def unfitted_gains(group: ResolutionGroup) -> list[str]:
    return [
        f"{band.name} has `gain: fit`, which a mixture alone cannot do: its gain was taken as 1. "
        "Give it as a number, or use model=hotcold_mixture, which fits it."
        for band in group.bands
        if band.gain is None
    ]


def mixture(config: RunConfig, context: Context) -> Path:
    """Fit the mixture to each pair, and return the run folder."""
    dataset, analysis = set_up_mixture(config, context)
    context.say(describe_fits(analysis))
    with run_store(config, dataset, context, unfitted_gains(dataset.main)) as run:
        if not run.is_complete:
            fit_pairs(analysis, run.store if context.world.is_root else None, context)
    return run.folder
