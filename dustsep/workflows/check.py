"""`task=check`: everything that a fit would check, and what it would cost."""

import time

from rich.table import Table

from dustsep.components.problem import Problem
from dustsep.workflows.component_setup import describe_plan, set_up
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context, duration

_BEST_POINT_COST = 25  # the best point's draws and maps, in grid points


def _band_table(config: RunConfig, problem: Problem) -> Table:
    headings = (
        "band",
        "GHz",
        "unit",
        "MJy/sr per unit",
        "bandpass",
        "pixel rms",
        "gain",
        "monopole",
    )
    table = Table(*headings, box=None)
    for band, weight in zip(problem.sky.bands, problem.sky.band_weights, strict=True):
        settings = config.dataset.bands[band.name]
        convention = getattr(getattr(settings, "bandpass", None), "convention", "intensity")
        table.add_row(
            band.name,
            f"{band.frequency_ghz:g}",
            band.unit.name,
            f"{band.conversion(band.unit, 'MJy/sr'):.5g}",
            convention if band.bandpass else "none",
            f"{weight**-0.5:.3g}",
            str(settings.gain),
            str(settings.monopole),
        )
    return table


def check(config: RunConfig, context: Context) -> None:
    setup = set_up(config, context)
    if not context.world.is_root:
        return
    problem = setup.problem
    context.console.print(_band_table(config, problem))
    for line in (*setup.dataset.notes, *describe_plan(setup.plan)):
        context.say(line)
    problem.fit({})  # compiles
    start = time.perf_counter()
    problem.fit(setup.plan.parameters(0))
    points = len(setup.plan.points) / context.world.size + _BEST_POINT_COST
    seconds = (time.perf_counter() - start) * points
    context.say(
        f"{problem.survey.region_pixels:,} pixels in the region at nside {problem.group.nside}"
    )
    context.say(
        f"Memory: {setup.dataset.path.stat().st_size / 1e9:.3g} GB mapped, shared by a node's ranks"
    )
    context.say(
        f"Time: about {duration(seconds)} on {context.world.size} × {context.team.threads} threads"
    )
