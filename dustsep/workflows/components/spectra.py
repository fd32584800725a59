"""The angular spectra of every free component, in `/spectra`."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from dustsep.cluster.scheduler import share_out
from dustsep.inference.problem import Problem
from dustsep.likelihood.design import REGION
from dustsep.model.laws import Cmb
from dustsep.products.maps import ConstantMaps
from dustsep.products.settings import AngularSpectra
from dustsep.products.spectra.components import ComponentSpectra, budget_of, measure
from dustsep.products.spectra.errors import cosmic_variance, variances
from dustsep.products.spectra.estimator import SpectrumEstimator, UnresolvedBins
from dustsep.products.spectra.gathering import (
    Gathered,
    Gatherer,
    Solver,
    WholeSky,
    free_laws,
    planes_of,
)
from dustsep.products.spectra.noise import has_unknown_colour, noise_budget
from dustsep.products.spectra.planning import estimator_for, is_aliased, resolution_for
from dustsep.results.store import Store, Variable, labels
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky.prepared import PreparedDataset, ResolutionGroup
from dustsep.workflows.components.cosmology import store_cosmology
from dustsep.workflows.config import Analysis, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.preparation import split_datasets

_KEY = "model.products.spectra"
_LEAST_NSIDE = 4
_LEAST_WINDOW_SHARE = 0.25
_MOST_SPLIT_NSIDE = 512  # each split takes the time and the disk of a whole dataset
_PARTS_IN_A_JOB = 32
_SMALL_MAP = 12 * 64**2  # values
_DRAWS, _POLARISED_DRAWS = 24, 64


def splits_for(
    config: RunConfig, dataset: PreparedDataset, context: Context
) -> list[PreparedDataset]:
    """Prepare the data splits, if the spectra are to use them. Every rank must call this."""
    settings = config.component_model.products.spectra
    if settings is None:
        return []
    is_cheap = dataset.main.nside <= _MOST_SPLIT_NSIDE
    is_wanted = is_cheap if settings.splits is None else settings.splits
    return split_datasets(config, context) if is_wanted else []


def _node(
    estimator: SpectrumEstimator,
    spectra: ComponentSpectra,
    errors: tuple[Array, Array | None],
    cosmic: Array | None,
    unit: str,
) -> dict[str, Variable]:
    def power(values: Array, description: str) -> Variable:
        square = f"{unit}^2" if unit.isidentifier() else f"({unit})^2"
        # Single precision hides the last bit, which ducc0 can change from one call to the next.
        return Variable(("mode", "ell"), values.astype(np.float32), square, description)

    (variance, cross_variance), windows = errors, estimator.bandpower_windows
    added, counted = (0, "on this sky") if cosmic is None else (cosmic, "with cosmic variance")
    node = {
        **labels("mode", estimator.modes),
        **labels("true_mode", estimator.modes),
        "ell": Variable(("ell",), estimator.ell, "1", "the middle of the bin"),
        "ell_min": Variable(("ell",), estimator.edges[:-1]),
        "ell_max": Variable(("ell",), estimator.edges[1:] - 1),
        "cl": power(spectra.cl, "C_ℓ, less noise_cl and parameter_cl"),
        "cl_rms": power(np.sqrt(variance + added), counted),
        "noise_cl": power(spectra.noise_cl, "the noise bias"),
        "parameter_cl": power(spectra.parameter_cl, "from the fitted parameters' errors"),
        "window_share": Variable(
            ("mode", "ell"), estimator.window_shares, "1", "of the window, inside its bin"
        ),
        "bandpower_window": Variable(
            ("mode", "ell", "true_mode", "true_ell"),
            windows.astype(np.float32),
            "1",
            "the mean of cl for unit C_ℓ, from ℓ = 0",
        ),
    }
    if cosmic is not None:
        node["cl_rms_this_sky"] = power(np.sqrt(variance), "without cosmic variance")
    if spectra.splits and cross_variance is not None:
        node |= {
            "cross_cl": power(spectra.splits.cross_cl - spectra.parameter_cl, "less parameter_cl"),
            "cross_cl_rms": power(np.sqrt(cross_variance + added), counted),
            "split_noise_cl": power(spectra.splits.noise_cl, "the noise bias that the splits show"),
        }
    return node


def _cautions(
    settings: AngularSpectra, group: ResolutionGroup, estimators: list[SpectrumEstimator]
) -> Iterator[str]:
    """Yield what a user must know before quoting these spectra."""
    if (asked := settings.asked_lmax or 0) >= (end := estimators[0].edges[-1]):
        yield (
            f"The spectra end at ℓ = {end - 1}, not at the {asked} of {_KEY}, as the pixels and "
            "the beam leave no further bin."
        )
    if any(each.window_shares.min() < _LEAST_WINDOW_SHARE for each in estimators):
        yield (
            "On this mask, some bins of the spectra mostly measure other multipoles. See their "
            f"window_share, and compare through bandpower_window, or widen {_KEY}.bins."
        )
    if has_unknown_colour(group):
        yield (
            "A band was rotated or interpolated, so the spectra's noise bias is too low. "
            "Lower dataset.nside, or give data splits and use cross_cl."
        )
    if group.stokes != "I" and group.fwhm_arcmin and is_aliased(group):
        yield (
            "The beam lets through scales finer than the pixels, whose E modes add to the BB "
            "spectrum. Raise dataset.nside or dataset.fwhm_arcmin."
        )


def _write(
    store: Store,
    settings: AngularSpectra,
    gatherer: Gatherer,
    sky: WholeSky,
    noise_factor: float,
    analysis: Analysis,
    context: Context,
) -> None:
    group, solver, draws, seed = gatherer.group, gatherer.solver, gatherer.draws, analysis.seed
    # Small transforms gain little from threads, so then each thread takes whole components.
    is_small = len(sky.kept) * len(group.stokes) <= _SMALL_MAP and len(gatherer.names) > 1
    threads = 1 if is_small else context.team.threads

    @cache
    def estimator_of(stokes: str) -> SpectrumEstimator:
        return estimator_for(settings, group, sky.kept, stokes, threads)

    try:
        estimators = {n: estimator_of("".join(planes_of(solver, n))) for n in gatherer.names}
    except UnresolvedBins as error:  # which is no reason to lose the fit
        context.say(f"No angular spectra. {error} Use a larger mask, or wider {_KEY}.bins.")
        return
    first = next(iter(estimators.values()))
    cautions = list(_cautions(settings, group, list(estimators.values())))
    for caution in cautions:
        context.say(caution)
    budget = noise_budget(group, solver, first.weights)
    attributes = {
        "nside": first.nside,
        "fwhm_arcmin": group.fwhm_arcmin,
        "pixel_window": settings.pixel_window,
        "sky_fraction": float((first.weights**2).mean() ** 2 / (first.weights**4).mean()),
        "draws": draws,
        "splits": len(gatherer.splits),
        "aliased": is_aliased(group),
        "cautions": cautions,
    }
    store.write("spectra", {}, attributes)

    def measured(name: str) -> tuple[ComponentSpectra, dict[str, Variable]]:
        estimator, law, random = (
            estimators[name],
            free_laws(solver)[name],
            stream(seed, "spectra", name),
        )
        maps = sky.components.pop(name)
        spectra = measure(estimator, group, maps, budget_of(budget, solver, name), draws, random)
        errors, cosmic = variances(estimator, spectra, noise_factor), None
        if isinstance(law, Cmb):
            cosmic = cosmic_variance(estimator, spectra.cl, errors[0], draws, seed)
        return spectra, _node(estimator, spectra, errors, cosmic, law.unit)

    names = gatherer.names
    found = context.team.map(measured, names) if is_small else map(measured, names)
    for name, (spectra, node) in zip(names, found, strict=True):
        if isinstance(free_laws(solver)[name], Cmb):
            store_cosmology(store, analysis, group, estimators[name], spectra)
        store.write(f"spectra/{name}", node, {"pure_b": estimators[name].is_pure})


def store_spectra(
    store: Store,
    analysis: Analysis,
    problem: Problem,
    solver: Solver,
    context: Context,
    splits: Sequence[PreparedDataset] = (),
) -> None:
    """Every rank averages pieces of the maps. Rank 0 takes their spectra, and writes them."""
    settings, group = analysis.component_model.products.spectra, problem.group
    names = [name for name in problem.sky.free if planes_of(solver, name)]
    if settings is None or not names or group.nside < _LEAST_NSIDE:
        return
    gatherer = Gatherer(
        group,
        solver,
        names,
        problem.pixels.flags[: group.pixel_count] & REGION > 0,
        resolution_for(settings, group.nside),
        settings.draws or (_DRAWS if group.stokes == "I" else _POLARISED_DRAWS),
        [each.main for each in splits] if len(splits) > 1 else (),
    )
    sky, parts = WholeSky(gatherer), gatherer.parts()
    jobs = [
        parts[start : start + _PARTS_IN_A_JOB] for start in range(0, len(parts), _PARTS_IN_A_JOB)
    ]

    def collect(job: list[slice], pieces: list[Gathered]) -> None:
        for part, piece in zip(job, pieces, strict=True):
            sky.add(part, piece)
        advance(len(job))

    with context.progress("Gathering maps for their spectra", len(parts)) as advance:
        share_out(context.world, jobs, lambda job: context.team.map(gatherer.piece, job), collect)
    factor = (
        solver.errors.misfit.noise_factor if isinstance(solver, ConstantMaps) else solver.scale**2
    )
    with context.team.alone():
        context.world.from_root(
            lambda: _write(store, settings, gatherer, sky, factor, analysis, context)
        )
