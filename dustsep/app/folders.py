"""Refuse an `output` that a run or a sweep cannot safely use, before any work is done."""

from collections.abc import Iterable
from pathlib import Path

from dustsep.results.earlier_files import is_figure, is_page, is_sweep_table
from dustsep.results.layout import FIGURES, REPORT_NAME, SWEEP_FIGURE, SWEEP_TABLE
from dustsep.results.locks import check_lockable
from dustsep.results.ownership import OwnFiles, refuse_foreign
from dustsep.results.run_folder import (
    OUTPUTS,
    check_holds_no_run,
    check_run_folder,
    check_same_config,
)
from dustsep.workflows.config import RunConfig


def _check_fit(folder: Path, *, with_report: bool) -> None:
    is_complete = check_run_folder(folder).get("status") == "complete"
    if with_report:
        own = OwnFiles(folder)
        # The figures' names follow from the result, so until there is one any name could be taken.
        figures = [
            path for path in folder.glob(f"{FIGURES}/*.png") if own.lists(path) or not is_complete
        ]
        any_figure = folder / FIGURES / "*.png"  # for the sake of its folder
        wanted = {folder / REPORT_NAME: is_page} | dict.fromkeys([any_figure, *figures], is_figure)
        refuse_foreign(
            folder, own.in_the_way(wanted), ", set report=false, or choose another `output`"
        )


def check_output(run: RunConfig) -> None:
    """Raise `UserError` if this run's fit could not use its folder, or would harm what is there."""
    if run.task == "fit" or (run.task == "check" and run.folder):
        if run.folder:
            _check_fit(run.folder, with_report=run.report)
        check_lockable(run.folder or OUTPUTS)


def check_sweep_output(runs: Iterable[object]) -> None:
    """Raise `UserError` if any of these runs, or the sweep's own table and page, would be refused."""
    sweeps = set()
    for run in runs:
        if isinstance(run, RunConfig) and run.folder and run.task == "fit":
            sweeps.add(run.folder.parent)
            _check_fit(run.folder, with_report=run.report)
            check_same_config(run.folder, run.recorded)
    for folder in sweeps:
        check_holds_no_run(folder)
        wanted = {
            folder / SWEEP_TABLE: is_sweep_table,
            folder / REPORT_NAME: is_page,
            folder / FIGURES / f"{SWEEP_FIGURE}.png": is_figure,
        }
        refuse_foreign(folder, OwnFiles(folder).in_the_way(wanted), ", or choose another `output`")
