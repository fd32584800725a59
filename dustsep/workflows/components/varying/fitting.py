"""The scans and the best fit of a model whose spectra vary."""

from collections.abc import Callable, Collection
from itertools import count
from pathlib import Path

import numpy as np

from dustsep.cluster.world import World
from dustsep.inference.best import freedom_of
from dustsep.inference.grid import scans_of
from dustsep.inference.problem import Problem
from dustsep.inference.varying.descent import Reached
from dustsep.inference.varying.fit import FieldFit
from dustsep.inference.varying.fitter import FieldFitter, Remember
from dustsep.inference.varying.layouts import fields_of
from dustsep.inference.varying.posterior import FieldPosterior
from dustsep.inference.varying.problem import FieldProblem
from dustsep.inference.varying.stages import fit_fields
from dustsep.model.laws import varying_fits
from dustsep.results.store import Store
from dustsep.workflows.checkpoints import load, save, share_resumably
from dustsep.workflows.components.best_maps import MapSummary, Separation
from dustsep.workflows.components.planning import describe_scans
from dustsep.workflows.components.setup import ComponentSetup
from dustsep.workflows.components.varying.nodes import ScanResult, store_best, store_scans
from dustsep.workflows.components.varying.settings import ScanPoint, points_of
from dustsep.workflows.config import Analysis
from dustsep.workflows.context import Context


def _remembering(folder: Path | None, context: Context) -> Remember:
    """Keep each stage of a fit in a folder, and give those that an earlier run has kept."""
    numbers, world = count(), context.world if folder else World()

    def remember(stage: Callable[[], Reached]) -> Reached:
        path = folder and folder / f"fields-{next(numbers)}.done"
        if kept := world.from_root(lambda: load(path) if path and path.exists() else None):
            return kept
        reached = stage()
        if path and world.is_root:
            save(path, reached)
        return reached

    return remember


def fit_point(
    problem: Problem,
    point: ScanPoint,
    freed: Collection[str],
    remember: Remember = lambda stage: stage(),
    *,
    frees_more: bool,
) -> FieldFit:
    """Fit one point. Of the values that it holds, those named in `freed` are only the start."""
    own, start = FieldProblem.of(problem), problem.start.copy()
    freedom = freedom_of(
        problem,
        {name: [point.held[name]] for name in freed},
        {},
        frees_more=frees_more,
        has_fields=True,
    )
    layout = freedom.space.parameters
    held = [layout.names.index(name) for name in point.held if name not in freed]
    start[[layout.names.index(name) for name in point.held]] = list(point.held.values())
    places = [
        p
        for p in freedom.space.places.tolist()
        if p not in held and layout.entries[p].role != "monopole"
    ]
    fields, chosen = fields_of(layout, places, point.fits, own.region[: problem.group.pixel_count])
    taken = {*held, *(each.place for each in fields)}
    optional = [group for group in freedom.optional if not taken.intersection(group)]
    return fit_fields(
        FieldFitter(own, {*places} - taken, remember), fields, start, chosen, optional
    )


def _scanned(
    analysis: Analysis, problem: Problem, store: Store, folder: Path | None, context: Context
) -> ScanPoint:
    """Fit every point of the scans, on whichever rank is free, and return that of the highest evidence."""
    laws = analysis.component_model.components
    scans = scans_of(analysis.grid, laws)
    if not (points := [point for scan in scans for point in points_of(scan, laws)]):
        return ScanPoint(varying_fits(laws), {})

    for line in describe_scans(scans):
        context.say(line)

    def work(job: str) -> ScanResult:
        fit = fit_point(
            problem,
            points[int(job.removeprefix("layout-"))],
            (),
            frees_more=False,
        )
        return ScanResult(fit.vector, fit.chi2, fit.dof, fit.ln_evidence, fit.converged)

    jobs = [f"layout-{number}" for number in range(len(points))]
    results = list(share_resumably("Fitting points", jobs, work, folder, context).values())

    def choose() -> int:
        best = int(np.argmax([each.ln_evidence for each in results]))
        store_scans(store, problem, scans, results, best)
        return best

    return points[context.world.from_root(choose)]


def separate_varying(
    analysis: Analysis,
    setup: ComponentSetup,
    store: Store,
    checkpoints: Path | None,
    context: Context,
) -> Separation:
    """Every rank calls this. They share each pass over the sky, and each takes the same steps."""
    problem, polishes = setup.problem, analysis.grid.polish
    point = _scanned(analysis, problem, store, checkpoints, context)
    context.say(f"Fitting {', '.join(map('_'.join, point.fits))} over the sky")
    with problem.team.spread_over(context.world):
        fit = fit_point(
            problem,
            point,
            point.held if polishes else (),
            _remembering(checkpoints, context),
            frees_more=polishes,
        )
    posterior = FieldPosterior(fit, fit.misfit, analysis.seed, analysis.component_sampler.map_draws)

    def finish(summary: MapSummary | None) -> None:
        if summary:
            store_best(store, analysis, setup, posterior, summary)

    return Separation(posterior, fit.reduced_chi2, finish)
