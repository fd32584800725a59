"""A component fit from end to end: its grid, its best point's posterior, and their products."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dustsep.products.maps import ConstantMaps
from dustsep.results.store import Store
from dustsep.sky.prepared import PreparedDataset
from dustsep.workflows.components.best_maps import store_maps
from dustsep.workflows.components.best_point import store_best_point
from dustsep.workflows.components.exploring import Explorer
from dustsep.workflows.components.native import solve_native
from dustsep.workflows.components.posteriors import BestPoint, sample_best
from dustsep.workflows.components.scanning import Scanner
from dustsep.workflows.components.setup import ComponentSetup, set_up
from dustsep.workflows.components.spectra import splits_for, store_spectra
from dustsep.workflows.components.varying.fitting import fit_varying
from dustsep.workflows.components.varying.settings import is_varying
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
    if is_varying(analysis):
        fit_varying(analysis, setup, store, checkpoints, context, splits)
        return None
    problem, world, scanned, explored = setup.problem, context.world, None, None
    scanner = Scanner(analysis, setup, store, context)
    if world.is_root:
        explorer = Explorer(analysis, setup, scanner, context)
        scanned, explored = explorer.explore()
        world.goes_on(False)
        if analysis.grid.refine:
            store.set_attributes(refine_settled=explorer.is_settled)
    else:
        scanner.serve()
    best = sample_best(
        problem, explored, analysis.component_sampler, analysis.seed, checkpoints, context
    )
    chains, draws = best.draws.shape[:2]
    drawn = np.arange(analysis.component_sampler.map_draws)
    maps = ConstantMaps(
        problem,
        best.fit.vector,
        best.errors,
        best.draws[drawn % chains, drawn // chains % draws],
        analysis.seed,
    )
    summary = store_maps(store, analysis, problem, maps, context)
    store_spectra(store, analysis, problem, maps, context, splits)
    if scanned and explored and summary:
        store_best_point(store, analysis, setup, scanned, explored.best, best, summary)
    if scanner.mixture:
        scanner.mixture.store_best(store, checkpoints, best.fit)
    return best


def grid_search(config: RunConfig, context: Context) -> Path:
    """Fit a component model over its grid, and return the run folder."""
    setup = set_up(config, context)
    with run_store(config, setup.dataset, context) as run:
        if not run.is_complete:
            splits = splits_for(config, setup.dataset, context)
            best = fit_components(config, setup, run.store, run.checkpoints, context, splits)
            if best and config.component_sampler.native:
                solve_native(run, config, setup.problem, best, context)
    return run.folder
