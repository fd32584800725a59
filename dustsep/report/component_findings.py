"""The findings of a component fit."""

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.search_findings import add_search_findings
from dustsep.report.text import Findings, TextTable, pair_label, unit_label, with_error

_POOR_FIT_SIGMAS = 5.0
_POOR_FIT_EXCESS = 0.02


def scans_in(tree: DataTree) -> dict[str, Dataset]:
    """The scans, in the order in which they were given, with any wide ones last."""
    stored = tree["scans"].children if "scans" in tree.children else {}
    names = sorted(
        stored, key=lambda name: (name.startswith("wide_"), stored[name].attrs.get("order", 0))
    )
    return {name: stored[name].to_dataset() for name in names if "done" in stored[name]}


def _range_text(status: str, low: float, high: float) -> str:
    span = f"{low:.5g} to {high:.5g}"
    return {
        **dict.fromkeys(("resolved", "curvature", "posterior"), span),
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
            errors = [
                float(own.get(key, np.nan)) for key in ("parameter_rms", "parameter_jackknife")
            ]
            texts = ["" if np.isnan(error) else f"{error:.2g}" for error in errors]
            rows.append([name, f"{value:.6g} {unit_label(best[name].units)}".strip(), span, *texts])
        if np.isfinite(own["cleanest"]) and own["cleanest"] != value:
            moved.append(f"{name} = {float(own['cleanest']):g}")
    if rows:
        headings = [
            "parameter",
            "best",
            f"range within Δχ² = {float(best['range_chi2']):.3g}",
            "noise rms",
            "jackknife rms",
        ]
        findings.tables.append(TextTable("Best point", headings, rows).without_empty_columns())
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
            "Move the model's values there, or use grid=refine."
        )
    findings.cautions += [
        f"{name} lies on an edge of its prior." for name in best.attrs["at_bounds"]
    ]


def _add_fit_quality(best: Dataset, findings: Findings) -> None:
    chi2, dof = float(best["chi2"]), int(best["dof"])
    scatter = np.sqrt(2 * float(best["oversampling"]) / dof)
    findings.statements.append(
        f"χ² = {chi2:,.2f} for {dof:,} degrees of freedom on {int(best['region_pixels']):,} pixels: "
        f"reduced χ² = {chi2 / dof:.4f}, where noise alone gives {with_error(1, scatter)}."
    )
    if abs(chi2 / dof - 1) > max(_POOR_FIT_SIGMAS * scatter, _POOR_FIT_EXCESS):
        if chi2 > dof:
            findings.lead.append(
                f"The model does not fit to the noise (reduced χ² = {chi2 / dof:.3g}), "
                "so its faults outweigh the noise. "
                "Quote the ranges, which are widened for that, or the jackknife; not the noise rms."
            )
        else:
            findings.cautions.append(
                "χ² is too low: the stated noise is larger than the maps' scatter."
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
        lowest = np.nanmin(chi2[~scan["physical"].values], initial=lowest)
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
    jackknife = best.get("gain_jackknife", 0 * best["gain"]).values
    gains = zip(rows, best["gain_rms"].values, jackknife, strict=True)
    if fitted := [[*row[:2], f"{spread:.2g}" * bool(spread)] for row, rms, spread in gains if rms]:
        findings.tables.append(
            TextTable(
                "Fitted gains", ["band", "gain", "jackknife rms"], fitted
            ).without_empty_columns()
        )
    headings = ["band", "gain", "monopole", "unit", "dust variance explained"]
    findings.details.append(TextTable("Bands", headings, rows))


def add_component_findings(tree: DataTree, findings: Findings) -> None:
    if "best" in tree.children and "unsolved_pixels" in tree["best"]:
        best = tree["best"].to_dataset().load()
        _add_parameters(best, findings)
        _add_fit_quality(best, findings)
        _add_bands(best, findings)
        add_search_findings(tree, best, list(scans_in(tree).values()), findings)
        pairs = zip(best["pair"].values, best["correlation"].values, strict=True)
        if rows := [[pair_label(pair), f"{value:.3f}"] for pair, value in pairs]:
            findings.details.append(TextTable("Correlations", ["maps", "Pearson's r"], rows))
    _add_scan_faults(tree, findings)
