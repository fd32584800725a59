"""The findings of a component fit."""

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.text import Findings, TextTable, unit_label, with_error

_POOR_FIT_SIGMAS = 5.0
_POOR_FIT_EXCESS = 0.02


def scans_in(tree: DataTree) -> dict[str, Dataset]:
    """The scans, in the order of the config."""
    stored = tree["scans"].children if "scans" in tree.children else {}
    names = [name for name in tree.attrs["config"]["grid"]["scans"] if name in stored]
    return {name: stored[name].to_dataset() for name in names if "done" in stored[name]}


def _range_text(status: str, low: float, high: float) -> str:
    span = f"{low:g} to {high:g}"
    return {
        "resolved": span,
        "unresolved": "not resolved: finer than the grid",
        "edge": "at the grid's edge" if np.isnan(low) else f"{span}, reaching the grid's edge",
        "elsewhere": "not scanned through the best point",
    }[status]


def _add_parameters(best: Dataset, findings: Findings) -> None:
    rows, moved = [], []
    for name in best["parameter"].values:
        own, value = best.sel(parameter=name), float(best[name])
        if (status := str(own["range_status"].values)) != "fixed":
            span = _range_text(status, float(own["range_low"]), float(own["range_high"]))
            rows.append([name, f"{value:g} {unit_label(best[name].units)}".strip(), span])
        if np.isfinite(own["cleanest"]) and own["cleanest"] != value:
            moved.append(f"{name} = {float(own['cleanest']):g}")
    if rows:
        headings = ["parameter", "best", f"range within Δχ² = {float(best['range_chi2']):.3g}"]
        findings.tables.append(TextTable("Best point", headings, rows))
    statuses = set(best["range_status"].values)
    if "resolved" in statuses:
        findings.statements.append("A range holds the parameters outside its own scan fixed.")
    if moved:
        findings.statements.append(
            f"In that range, the dust maps correlate least with the templates at {', '.join(moved)}."
        )
    if statuses & {"edge", "elsewhere"}:
        findings.cautions.append(
            "The scans do not surround the best point, so a better one may lie outside them. "
            "Move the model's values there and run again."
        )


def _add_fit_quality(best: Dataset, findings: Findings) -> None:
    chi2, dof = float(best["chi2"]), int(best["dof"])
    scatter = np.sqrt(2 * float(best["oversampling"]) / dof)
    findings.statements.append(
        f"χ² = {chi2:,.2f} for {dof:,} degrees of freedom on {int(best['region_pixels']):,} pixels: "
        f"reduced χ² = {chi2 / dof:.4f}, where noise alone gives {with_error(1, scatter)}."
    )
    if abs(chi2 / dof - 1) > max(_POOR_FIT_SIGMAS * scatter, _POOR_FIT_EXCESS):
        findings.cautions.append(
            "The model does not fit to the noise. Ranges are widened by the reduced χ², but rms "
            "values count noise alone."
            if chi2 > dof
            else "χ² is too low: the stated noise is larger than the maps' scatter."
        )
    if not best["physical"]:
        findings.cautions.append("No point is physical. The one with the lowest χ² is shown.")
    if not best["converged"]:
        findings.cautions.append("The gains and monopoles did not converge at the best point.")
    if unjudged := list(best["dust_map"].values[np.isnan(best["negative_fraction"].values)]):
        findings.cautions.append(
            f"Positivity was not judged for {', '.join(unjudged)}: the zero level is arbitrary "
            "without diffuse sky in a map `hi`, or known monopoles."
        )
    if unsolved := int(best["unsolved_pixels"]):
        findings.statements.append(f"{unsolved:,} pixels lack bands or templates, and are NaN.")
    if (oversampling := float(best["oversampling"])) > 1.01:
        findings.statements.append(
            f"After smoothing, {oversampling:.3g} pixels count as one in ranges and errors."
        )
    if best.attrs["errors"] == "sandwich":
        findings.statements.append("The three masks differ, so errors are sandwich estimates.")


def _add_scan_faults(tree: DataTree, findings: Findings) -> None:
    lowest = np.inf
    for name, scan in scans_in(tree).items():
        done, chi2 = scan["done"].values, scan["chi2"].values
        counts = {
            "are not fitted yet": ~done,
            "have components that the bands cannot tell apart": done & np.isnan(chi2),
            "did not converge, so their χ² is an upper limit": np.isfinite(chi2)
            & ~scan["converged"].values,
        }
        for fault, points in counts.items():
            if points.any():
                findings.cautions.append(
                    f"In scan {name}, {points.sum():,} of {done.size:,} points {fault}."
                )
        lowest = np.nanmin(chi2, initial=lowest)
    if (
        "best" in tree.children
        and (gap := float(tree["best/chi2"]) - lowest) > tree["best/range_chi2"]
    ):
        findings.cautions.append(f"An unphysical point fits better, by Δχ² = {gap:,.1f}.")


def _add_bands(best: Dataset, findings: Findings) -> None:
    columns = ("band", "gain", "gain_rms", "monopole", "monopole_rms", "band_unit", "efficiency")
    rows = [
        [
            name,
            with_error(gain, gain_rms),
            with_error(monopole, monopole_rms),
            unit_label(unit),
            f"{share:.4%}",
        ]
        for name, gain, gain_rms, monopole, monopole_rms, unit, share in zip(
            *(best[column].values for column in columns), strict=True
        )
    ]
    if fitted := [row[:2] for row, rms in zip(rows, best["gain_rms"].values, strict=True) if rms]:
        findings.tables.append(
            TextTable("Fitted gains, at the best point", ["band", "gain"], fitted)
        )
    headings = ["band", "gain", "monopole", "unit", "dust variance explained"]
    findings.details.append(TextTable("Bands", headings, rows))


def add_component_findings(tree: DataTree, findings: Findings) -> None:
    if "best" in tree.children and "unsolved_pixels" in tree["best"]:
        best = tree["best"].to_dataset().load()
        _add_parameters(best, findings)
        _add_fit_quality(best, findings)
        _add_bands(best, findings)
        pairs = zip(best["pair"].values, best["correlation"].values, strict=True)
        if rows := [[pair.replace("_x_", " × "), f"{value:.3f}"] for pair, value in pairs]:
            findings.details.append(TextTable("Correlations", ["maps", "Pearson's r"], rows))
    _add_scan_faults(tree, findings)
