"""From overrides to validated runs, and from a run to its task."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.console import Console
from threadpoolctl import threadpool_limits

from dustsep.app.compose import compose
from dustsep.app.folders import check_output
from dustsep.app.overrides import Sweep
from dustsep.app.validation import validate
from dustsep.cluster.team import Team
from dustsep.cluster.world import World
from dustsep.errors import UserError, concerning
from dustsep.report.painter import Painter, SharedDrawing
from dustsep.settings import Count, Settings
from dustsep.workflows.config import Components, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.map_sets import Application
from dustsep.workflows.predict import Prediction, predict

if TYPE_CHECKING:
    import xarray

MAX_RUNS_IN_ONE_JOB = 10_000  # as every one is validated before the first starts


class Surroundings(Settings):
    """What may have changed since a fit, for a task that needs its dataset again."""

    root: str | None = None
    cache_dir: str | None = None
    threads: Count | None = None


@dataclass(frozen=True)
class StoredRun:
    """A task that reads an earlier result, and needs no other setting."""

    task: str
    folder: Path
    prediction: Prediction | None = None
    application: Application | None = None
    surroundings: Surroundings = field(default_factory=Surroundings)


class Outcome(NamedTuple):
    """A task's folder if it has one, and its result if this rank has opened that."""

    folder: Path | None
    tree: "xarray.DataTree | None" = None


def _validate(values: dict[str, Any]) -> RunConfig | StoredRun:
    if (task := values.get("task")) in ("report", "export", "predict", "apply"):
        if not isinstance(values.get("output"), str):
            raise UserError(f"task={task} reads an earlier run. Name its folder with output=...")
        run = StoredRun(task, Path(values["output"]).expanduser())
        if task == "report":
            return replace(
                run, surroundings=validate(Surroundings, {"threads": values.get("threads")})
            )
        if task == "predict":
            return replace(run, prediction=validate(Prediction, values.get(task, {}), task))
        if task == "apply":
            given = {key: values.get(key) for key in ("cache_dir", "threads")}
            given["root"] = values.get("dataset", {}).get("root")
            return replace(
                run,
                application=validate(Application, values.get(task, {}), task),
                surroundings=validate(Surroundings, given),
            )
        return run
    return validate(RunConfig, values)


def with_quoted_patterns(overrides: Sequence[str]) -> list[str]:
    """Quote a file pattern such as `apply.maps=sims/{band}.fits`, as Hydra reads no bare braces."""
    pattern = r"(\+*apply\.[\w.-]+)=((?!\{\w+:)[^'\"]*\{(?:band|set)\}[^'\"]*)"
    return [re.sub(f"^{pattern}$", r"\1='\2'", text) for text in overrides]


def _chosen_runs(sweep: Sweep, only: int | None) -> Sequence[int]:
    if only is not None:
        if only not in range(sweep.count):
            raise UserError(f"--only {only}: the runs are numbered 0 to {sweep.count - 1}.")
        return [only]
    if sweep.count > MAX_RUNS_IN_ONE_JOB:
        raise UserError(
            f"the sweep has {sweep.count:,} runs, and the limit for one command is "
            f"{MAX_RUNS_IN_ONE_JOB:,}. Sweep fewer values, or give each run its own job with --only."
        )
    return range(sweep.count)


def plan_runs(
    overrides: Sequence[str],
    config_dirs: Sequence[str | Path],
    *,
    is_sweep: bool = False,
    only: int | None = None,
) -> list[tuple[RunConfig | StoredRun, str]]:
    """Return every run with its heading, or just the run numbered `only`.

    All that are returned have been validated, so that none fails on its config after hours.
    """
    sweep = Sweep(with_quoted_patterns(overrides), is_sweep=is_sweep)
    numbers = _chosen_runs(sweep, only)
    if not is_sweep:
        return [(_validate(compose(sweep.run(0)[0], config_dirs)), "")]
    from dustsep.results.run_folder import new_folder
    from dustsep.results.store import stored_attributes

    runs = []
    for number in numbers:
        changes, swept = sweep.run(number)
        with concerning(swept or "sweep"):
            run = _validate(compose(changes, config_dirs))
        runs.append((run, f"Run {number} of 0 to {sweep.count - 1}: {swept}"))
    fresh = new_folder() if any(run.folder is None for run, _ in runs) else Path()
    if held := [run.folder for run, _ in runs if run.folder and stored_attributes(run.folder)]:
        raise UserError(f"{held[0]} holds a single run, not a sweep. Choose another `output`.")
    numbered: list[tuple[RunConfig | StoredRun, str]] = []
    for number, (run, label) in zip(numbers, runs, strict=True):
        folder = (run.folder or fresh) / str(number)
        if isinstance(run, StoredRun):
            numbered.append((replace(run, folder=folder), label))
        else:
            numbered.append((run.model_copy(update={"output": str(folder)}), label))
    return numbered


def painter_for(
    runs: Sequence[RunConfig | StoredRun], world: World
) -> AbstractContextManager[Painter | None]:
    """Start a second process on rank 0, if these runs draw reports and have a core to spare for it.

    The other ranks are idle while rank 0 draws.
    """
    threads = [
        (run.surroundings if isinstance(run, StoredRun) else run).threads
        for run in runs
        if run.task == "report" or (isinstance(run, RunConfig) and run.task == "fit" and run.report)
    ]
    has_core = any(world.size > 1 or (each or world.fair_threads()) > 1 for each in threads)
    return Painter() if has_core and world.is_root else nullcontext()


def _conclude(
    folder: Path, context: Context, painter: Painter | None, *, with_report: bool
) -> "xarray.DataTree":
    shared = SharedDrawing(painter, folder) if painter and with_report else None
    from dustsep.report.findings import findings_of, print_findings
    from dustsep.results.store import STORE_NAME, read_result

    tree = read_result(folder)
    findings = findings_of(tree)
    print_findings(findings, context.console)
    context.say(f"Result: {folder / STORE_NAME}")
    if with_report:
        from dustsep.report.page import write_report

        context.say(f"Report: {write_report(tree, findings, folder, shared)}")
    return tree


def compare_runs(folder: Path, console: Console) -> None:
    from dustsep.report.findings import print_findings
    from dustsep.report.sweep import write_sweep
    from dustsep.results.layout import REPORT_NAME
    from dustsep.results.run_folder import sweep_runs

    if sweep_runs(folder):
        print_findings(write_sweep(folder), console)
        console.print(f"Sweep: {folder / 'sweep.csv'} and {folder / REPORT_NAME}", soft_wrap=True)


def _tell_of_faults(folder: Path, context: Context) -> None:
    from dustsep.results.known_faults import known_faults
    from dustsep.results.store import read_result

    for fault in known_faults(read_result(folder)):
        context.say(f"Caution: {fault}")


def _apply(run: StoredRun, settings: Application, world: World, console: Console) -> None:
    from dustsep.workflows.apply import apply
    from dustsep.workflows.stored_fit import StoredFit
    from dustsep.workflows.stored_weights import stored_config

    def read_settings() -> RunConfig:
        fit = StoredFit(run.folder, purpose)
        fit.laws(fit.settings)  # so that a refusal is one that all ranks share
        return stored_config(fit, now.root, now.cache_dir)

    now, purpose = run.surroundings, "take weights from"
    config = world.from_root(read_settings)
    context = Context(world, Team(now.threads or world.fair_threads()), console)
    _tell_of_faults(run.folder, context)
    with threadpool_limits(1):
        apply(StoredFit(run.folder, purpose), config, settings, context)


def _do_stored_task(run: StoredRun, context: Context, painter: Painter | None) -> None:
    from dustsep.results.run_folder import sweep_runs
    from dustsep.results.store import stored_attributes

    if run.task != "report":
        _tell_of_faults(run.folder, context)
    if run.prediction:
        for path in predict(run.folder, run.prediction):
            context.say(f"Wrote {path}")
    elif run.task == "export":
        from dustsep.workflows.exporting import export_run

        export_run(run.folder, context)
    elif not stored_attributes(run.folder) and sweep_runs(run.folder):
        compare_runs(run.folder, context.console)
    else:
        _conclude(run.folder, context, painter, with_report=True)


def execute(
    run: RunConfig | StoredRun, world: World, console: Console, painter: Painter | None = None
) -> Outcome:
    """Do one run's task on all ranks."""
    if isinstance(run, StoredRun):
        if run.application:
            _apply(run, run.application, world, console)
        else:
            world.from_root(lambda: _do_stored_task(run, Context(world, Team(), console), painter))
        return Outcome(run.folder)
    world.from_root(lambda: check_output(run))
    import scipy.linalg  # noqa: F401  # loads its BLAS, which must be there to be limited

    threads = run.threads or world.fair_threads()
    context = Context(world, Team(threads, world.threads_alone(threads)), console)
    # Threaded BLAS changes bits with the thread count, and fights the ranks for cores.
    with threadpool_limits(1):
        folder = _do_task(run, context)
        if run.task != "fit" or folder is None:
            return Outcome(folder)
        trees = []  # which are not sent to the other ranks
        world.from_root(
            lambda: trees.append(_conclude(folder, context, painter, with_report=run.report))
        )
        return Outcome(folder, *trees)


def _do_task(run: RunConfig, context: Context) -> Path | None:
    # Each task imports only what it needs.
    if run.task == "check":
        from dustsep.workflows.check import check

        check(run, context)
        return None
    if run.task == "prepare":
        from dustsep.workflows.inspection import preview
        from dustsep.workflows.preparation import prepare

        context.world.from_root(lambda: preview(run))
        context.say(f"Prepared: {prepare(run, context).path}")
        return None
    if run.task == "fetch":
        from dustsep.workflows.fetch import fetch

        context.world.from_root(lambda: fetch(run, context))
        return None
    if run.task == "simulate":
        from dustsep.workflows.simulation import simulate

        return simulate(run, context)
    if isinstance(run.model, Components):
        from dustsep.workflows.components.grid_search import grid_search as analysis
    else:
        from dustsep.workflows.populations.mixture import mixture as analysis

    return analysis(run, context)
