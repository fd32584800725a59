"""One table and one figure that compare the runs of a sweep."""

import math
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from xarray import DataTree

from dustsep.report.drawing import COLOURS, STYLE, Picture, picture
from dustsep.report.mixture_checks import pairs_in
from dustsep.report.page import write_page
from dustsep.report.text import Findings, TextTable, unit_label, with_error
from dustsep.results.earlier_files import is_sweep_table
from dustsep.results.export import write_csv
from dustsep.results.known_faults import known_faults
from dustsep.results.layout import SWEEP_FIGURE, SWEEP_TABLE
from dustsep.results.ownership import OwnFiles
from dustsep.results.run_folder import check_holds_no_run, flatten, sweep_runs
from dustsep.results.store import read_result

_KEYS_SHOWN = 4
_COLUMNS = 3


class Measure(NamedTuple):
    value: float
    rms: float = math.nan


def _has_converged(tree: DataTree) -> bool:
    """Whether every search, solve and chain behind a run's quoted numbers has converged."""
    quoted = [tree.children[name] for name in ("best", "native", "multiband") if name in tree]
    checks = [tree.attrs.get("refine_settled", True)]
    for node in (*quoted, *pairs_in(tree).values()):
        checks += [node[name] for name in ("converged", "sampler_converged") if name in node]
        checks.append(node.attrs.get("search_converged", True))
    return all(checks)


def _status(tree: DataTree) -> str:
    """A run is shown as complete only if it has ended and nothing is known to be wrong with it."""
    if tree.attrs["status"] != "complete":
        return str(tree.attrs["status"])
    doubts = ["not converged"] * (not _has_converged(tree))
    doubts += ["known fault"] * bool(known_faults(tree))
    return ", ".join(doubts) or "complete"


def _cautions(numbers: list[int], trees: list[DataTree]) -> list[str]:
    """Each reason not to quote some of the runs, with their numbers."""
    affected: dict[str, list[str]] = {}
    for number, tree in zip(numbers, trees, strict=True):
        unsettled = ["The fit did not converge, so do not quote it."] * (not _has_converged(tree))
        for text in (*known_faults(tree), *unsettled):
            affected.setdefault(text, []).append(str(number))
    return [
        f"Run{'s' * (len(runs) > 1)} {', '.join(runs)}: {text}" for text, runs in affected.items()
    ]


def _measures(tree: DataTree) -> dict[str, Measure]:
    found = {}
    if "best" in tree.children:
        best = tree["best"].to_dataset()
        found["reduced χ²"] = Measure(float(best["chi2"] / best["dof"]))
        for index, name in enumerate(best["parameter"].values):
            unit = unit_label(best[name].units)
            measure = Measure(
                float(best[name]), float(best.get("parameter_error", best["parameter_rms"])[index])
            )
            found[f"{name} [{unit}]" if unit else name] = measure
    if "cosmology" in tree.children:
        own = tree["cosmology"].to_dataset()
        for name in ("r", "lensing"):
            found[name] = Measure(float(own[f"{name}_best"]), float(own[f"{name}_error"]))
    mixtures = {f"{pair} ": (node, ["slope"]) for pair, node in pairs_in(tree).items()}
    mixtures |= (
        {"": (tree.children["multiband"], ["T", "beta"])} if "multiband" in tree.children else {}
    )
    for prefix, (node, names) in mixtures.items():
        own, posterior = node.to_dataset(), node["posterior"].to_dataset()
        if "populations_found" in own:
            found[f"{prefix}populations found"] = Measure(float(own["populations_found"]))
        found[f"{prefix}ln Z"] = Measure(float(own["ln_evidence"]), float(own["ln_evidence_error"]))
        for name in filter(posterior.__contains__, names):
            for index, draws in enumerate(posterior[name].values.T):
                found[f"{prefix}{name} {index}"] = Measure(float(draws.mean()), float(draws.std()))
    return found


def _labels(trees: list[DataTree]) -> list[str]:
    """What tells each run from the others."""
    configs = [flatten(tree.attrs["config"]) for tree in trees]
    keys = dict.fromkeys(key for config in configs for key in config if key != "output")
    swept = [
        key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)
    ]
    swept = sorted(swept, key=lambda key: key.count("."))[:_KEYS_SHOWN]
    return [
        " ".join(f"{key}={config[key]}" for key in swept if key in config) for config in configs
    ]


def _picture(numbers: list[int], measures: list[dict[str, Measure]], names: list[str]) -> Picture:
    rows = -(-len(names) // _COLUMNS)
    figure = Figure((3.6 * _COLUMNS, 2.1 * rows), layout="constrained")
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1, xlabel="run", title=name)
        values, errors = zip(*(each.get(name, Measure(math.nan)) for each in measures), strict=True)
        axes.errorbar(numbers, values, errors, fmt="o", color=COLOURS[1])
        axes.locator_params(axis="x", integer=True)
    return picture(
        SWEEP_FIGURE, "Each run's result, with its error where the run measured one.", figure
    )


def write_sweep(folder: Path) -> Findings:
    """Write `sweep.csv`, the page and its figure."""
    check_holds_no_run(folder)
    OwnFiles(folder).check({folder / SWEEP_TABLE: is_sweep_table})
    runs = sweep_runs(folder)
    trees = [read_result(run) for run in runs]
    measures = [_measures(tree) for tree in trees]
    numbers = [int(run.name) for run in runs]
    names = list(dict.fromkeys(name for each in measures for name in each))
    heads = [
        [run.name, label, _status(tree)]
        for run, label, tree in zip(runs, _labels(trees), trees, strict=True)
    ]
    headings = ["run", "settings", "status"]
    varied = [
        name for name in names if len({each[name].value for each in measures if name in each}) > 1
    ] or names
    rows = [
        head + [with_error(*each[name]) if name in each else "" for name in varied]
        for head, each in zip(heads, measures, strict=True)
    ]
    findings = Findings(tables=[TextTable("The sweep's runs", headings + varied, rows)])
    findings.lead += _cautions(numbers, trees)
    findings.statements.append("Each run's own report has its cautions.")
    with matplotlib.rc_context(STYLE):
        sections = {"Comparison": [_picture(numbers, measures, varied)]} if varied else {}
    write_page(folder, findings, sections, trees[0].attrs["versions"], None)
    with OwnFiles(folder).replacing(folder / SWEEP_TABLE) as draft:
        write_csv(
            draft,
            headings + [name + suffix for name in names for suffix in ("", " rms")],
            (
                head + [x for name in names for x in each.get(name, ("", ""))]
                for head, each in zip(heads, measures, strict=True)
            ),
        )
    return findings
