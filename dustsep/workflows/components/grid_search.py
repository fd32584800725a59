"""A component fit from end to end: its grid, its best point's posterior, and their products."""

from dataclasses import replace
from pathlib import Path

from dustsep.workflows.components.best_maps import store_maps
from dustsep.workflows.components.best_point import store_best_point
from dustsep.workflows.components.native import solve_native
from dustsep.workflows.components.posteriors import sample_best
from dustsep.workflows.components.refine import refine
from dustsep.workflows.components.scanning import Scanner
from dustsep.workflows.components.setup import ComponentSetup, describe_plan, set_up
from dustsep.workflows.config import Cg, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.run_store import Run, run_store


def fit_components(config: RunConfig, setup: ComponentSetup, run: Run, context: Context) -> None:
    """Every rank calls this. Rank 0 alone has the store, the scans' results and the best point."""
    problem, world, store, plan = setup.problem, context.world, run.store, setup.plan
    scanner, refined = Scanner(config, setup, context), None
    if config.grid.refine:
        refined = refine(problem, config.grid, scanner, store, context)
        plan, columns = (refined.plan, refined.columns) if refined else (plan, {})
    else:
        for line in describe_plan(plan):
            context.say(line)
        columns = scanner.scan(store, plan)
    choice = world.from_root(lambda: scanner.choose(plan, columns))
    parameters = world.from_root(lambda: plan.parameters(choice.best))
    best = sample_best(
        problem, parameters, config.component_sampler, config.seed, run.folder, context
    )
    shared = world.from_root(lambda: best)
    assert shared
    summary = store_maps(store, config, problem, shared, context)
    if store and best and summary:
        if refined:
            best = replace(best, minima=best.minima or refined.minima)
            store.set_attributes(refine_settled=refined.is_settled)
        store_best_point(store, config, replace(setup, plan=plan), choice, columns, best, summary)
    if scanner.mixture:
        scanner.mixture.store_best(store, shared.parameters, problem.fit(shared.parameters))
    if isinstance(config.sampler, Cg):
        solve_native(store, config, problem, shared, run.folder, context)


def grid_search(config: RunConfig, context: Context) -> Path:
    """Fit a component model over its grid, and return the run folder."""
    setup = set_up(config, context)
    with run_store(config, setup.dataset, context) as run:
        if not run.is_complete:
            fit_components(config, setup, run, context)
    return run.folder
