"""A component fit from end to end: its grid, its best point's posterior, and their products."""

from collections.abc import Sequence
from pathlib import Path

from dustsep.results.store import Store
from dustsep.sky.prepared import PreparedDataset
from dustsep.workflows.components.best_maps import store_maps
from dustsep.workflows.components.native import solve_native
from dustsep.workflows.components.posteriors import BestPoint
from dustsep.workflows.components.separation import separate
from dustsep.workflows.components.setup import ComponentSetup, set_up
from dustsep.workflows.components.spectra import splits_for, store_spectra
from dustsep.workflows.config import Analysis, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.run_store import run_store


def fit_components(
    analysis: Analysis,
    setup: ComponentSetup,
    store: Store,
    checkpoints: Path | None,
    context: Context,
    splits: Sequence[PreparedDataset] = (),
) -> BestPoint | None:
    """Every rank calls this, and gets the best point of constant spectra. Only rank 0's store is written."""
    found = separate(analysis, setup, store, checkpoints, context)
    summary = store_maps(store, analysis, setup.problem, found.solver, context)
    store_spectra(store, analysis, setup.problem, found.solver, context, splits)
    found.finish(summary)
    return found.best


def grid_search(config: RunConfig, context: Context) -> Path:
    """Fit a component model over its grid, and return the run folder."""
    if config.realisations:  # which are slow to import
        from dustsep.workflows.components import realisations

        context.world.from_root(lambda: realisations.check_realisations(config))
    setup = set_up(config, context)
    with run_store(config, setup.dataset, context) as run:
        if not run.is_complete:
            splits = splits_for(config, setup.dataset, context)
            best = fit_components(config, setup, run.store, run.checkpoints, context, splits)
            if best and config.component_sampler.native:
                solve_native(run, config, setup.problem, best, context)
            if config.realisations:
                realisations.store_realisations(run.store, config, setup, run.checkpoints, context)
    return run.folder
