"""From a fit that is set up to the solver of its maps, whether its spectra vary or not."""

from pathlib import Path

import numpy as np

from dustsep.products.maps import ConstantMaps
from dustsep.results.store import Store
from dustsep.workflows.components.best_maps import MapSummary, Separation
from dustsep.workflows.components.best_point import store_best_point
from dustsep.workflows.components.exploring import Explorer
from dustsep.workflows.components.posteriors import sample_best
from dustsep.workflows.components.scanning import Scanner
from dustsep.workflows.components.setup import ComponentSetup
from dustsep.workflows.components.varying.fitting import separate_varying
from dustsep.workflows.components.varying.settings import is_varying
from dustsep.workflows.config import Analysis
from dustsep.workflows.context import Context


def separate(
    analysis: Analysis,
    setup: ComponentSetup,
    store: Store,
    checkpoints: Path | None,
    context: Context,
) -> Separation:
    """Every rank calls this. Rank 0 writes the scans."""
    if is_varying(analysis):
        return separate_varying(analysis, setup, store, checkpoints, context)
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

    def finish(summary: MapSummary | None) -> None:
        if scanned and explored and summary:
            with context.team.alone():
                store_best_point(store, analysis, setup, scanned, explored.best, best, summary)
        if scanner.mixture:
            scanner.mixture.store_best(store, checkpoints, best.fit)

    return Separation(maps, best.fit.chi2 / problem.dof, finish, best)
