"""The findings of a component fit."""

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.search_findings import add_search_findings
from dustsep.report.text import Findings, TextTable, pair_label, unit_label, with_error
from dustsep.results.layout import stokes_of
from dustsep.sky.stokes import plane_name

_POOR_FIT_SIGMAS = 5.0
_POOR_FIT_EXCESS = 0.02


def scans_in(tree: DataTree) -> dict[str, Dataset]:
    """The scans, in the order in which they were given, with any wide ones last."""
    stored = tree["scans"].children if "scans" in tree.children else {}
    names = sorted(
        stored, key=lambda name: (name.startswith("wide_"), stored[name].attrs.get("order", 0))
    )
    return {name: stored[name].to_dataset() for name in names if "done" in stored[name]}


def grid_best(tree: DataTree) -> DataTree:
    """The node of the best scanned point. In results from before 0.3.0, that is `/best`."""
    return tree.children.get("grid_best", tree.children.get("best", tree))


def _range_text(status: str, low: float, high: float) -> str:
    span = f"{low:.5g} to {high:.5g}"
    return {
        **dict.fromkeys(("resolved", "curvature", "posterior"), span),
        "unresolved": "not resolved: finer than the grid",
        "edge": "at the grid's edge" if np.isnan(low) else f"{span}, reaching the grid's edge",
        "elsewhere": "not scanned through the best point",
    }[status]


def _quoted(value: float, error: float, limit: float) -> str:
    if np.isnan(limit):
        return with_error(value, error)
    return f"{'<' if limit > value else '>'} {limit:.4g} (best at its bound, {value:.4g})"


def _add_parameters(best: Dataset, findings: Findings) -> None:
    """A fitted value has its one error. One that was only scanned has the grid's range."""
    rows, parts, moved, ranged = [], [], [], set()
    for name in best["parameter"].values:
        own, value = best.sel(parameter=name), float(best[name])
        error, limit, *others = (
            float(own.get(f"parameter_{key}", np.nan))
            for key in ("error", "limit", "rms", "jackknife")
        )
        if (status := str(own["range_status"].values)) in ("fixed", "varies"):
            continue
        span = ""
        if np.isnan(error):
            span = _range_text(status, float(own["range_low"]), float(own["range_high"]))
            ranged.add(status)
        rows.append([name, _quoted(value, error, limit), unit_label(best[name].units), span])
        parts.append(
            [name, *("" if np.isnan(each) else f"{each:.2g}" for each in (error, *others))]
        )
        if "cleanest" in own and np.isfinite(own["cleanest"]) and own["cleanest"] != value:
            moved.append(f"{name} = {float(own['cleanest']):g}")
    if rows:
        headings = [
            "parameter",
            "value",
            "unit",
            f"range within Δχ² = {float(best.get('range_chi2', 0)):.3g}",
        ]
        findings.tables.append(TextTable("Best point", headings, rows).without_empty_columns())
    if any(any(row[1:]) for row in parts):
        headings = ["parameter", "error to quote", "noise alone", "jackknife"]
        findings.details.append(
            TextTable("Errors and their parts", headings, parts).without_empty_columns()
        )
    if "resolved" in ranged:
        findings.statements.append("A range holds the parameters outside its own scan fixed.")
    if moved:
        findings.statements.append(
            f"In that range, the dust maps correlate least with the templates at {', '.join(moved)}."
        )
    if ranged & {"edge", "elsewhere"}:
        findings.cautions.append(
            "The scans do not surround the best point, so a better one may lie outside them. "
            "Search for it with grid.polish=true."
        )
    findings.cautions += [
        f"{name} lies on an edge of its prior." for name in best.attrs["at_bounds"]
    ]


def _add_fit_quality(best: Dataset, stokes: str, findings: Findings) -> None:
    chi2, dof = float(best["chi2"]), int(best["dof"])
    scatter = np.sqrt(2 * float(best["oversampling"]) / dof)
    findings.statements.append(
        f"χ² = {chi2:,.2f} for {dof:,} degrees of freedom on {int(best['region_pixels']):,} pixels: "
        f"reduced χ² = {chi2 / dof:.4f}, where noise alone gives {with_error(1, scatter)}."
    )
    if abs(chi2 / dof - 1) > max(_POOR_FIT_SIGMAS * scatter, _POOR_FIT_EXCESS):
        if chi2 > dof:
            advice = (
                "The errors are widened for that."
                if "parameter_error" in best
                else "Do not quote the noise rms."
            )
            findings.lead.append(
                f"The model does not fit to the noise (reduced χ² = {chi2 / dof:.3g}), "
                f"so its faults outweigh the noise. {advice}"
            )
        else:
            findings.cautions.append(
                "χ² is too low: the stated noise is larger than the maps' scatter."
            )
    if not best["physical"]:
        findings.cautions.append(
            "No point is physical among those that fit well. The one with the lowest χ² is shown."
        )
    if not best["converged"]:
        findings.cautions.append("The gains and monopoles did not converge at the best point.")
    unjudged = list(best["dust_map"].values[np.isnan(best["negative_fraction"].values)])
    if unjudged and "I" in stokes:  # Q and U may have either sign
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
        "range_chi2" in tree.children.get("best", ())
        and (gap := float(tree["best/chi2"]) - lowest) > tree["best/range_chi2"]
    ):
        findings.cautions.append(f"An unphysical point fits better, by Δχ² = {gap:,.1f}.")


def _add_bands(best: Dataset, stokes: str, findings: Findings) -> None:
    def with_errors(name: str) -> list[str]:
        errors = best.get(f"{name}_error", best.get(f"{name}_rms", np.nan * best[name]))
        return [with_error(*pair) for pair in zip(best[name].values, errors.values, strict=True)]

    names, gains = best["band"].values, with_errors("gain")
    if fitted := [[names[band], gains[band]] for band in np.flatnonzero(best["gain_rms"].values)]:
        findings.tables.append(TextTable("Fitted gains", ["band", "gain"], fitted))
    shifts = [""] * len(names)
    if "band_shift" in best and best["band_shift"].any():
        shifts = [
            with_error(*pair)
            for pair in 100 * np.transpose([best["band_shift"], best["band_shift_error"]])
        ]
    monopoles = {
        f"monopole of {plane}".removesuffix(" of I"): with_errors(name)
        for plane in stokes
        if (name := plane_name("monopole", plane)) in best and (plane == "I" or best[name].any())
    }
    columns = {
        "band": names,
        "gain": gains,
        "frequency shift (%)": shifts,
        **monopoles,
        "unit": map(unit_label, best["band_unit"].values),
        "dust variance explained": (
            f"{share:.4%}" * bool(np.isfinite(share)) for share in best["efficiency"].values
        ),
    }
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    findings.details.append(TextTable("Bands", list(columns), rows).without_empty_columns())


def add_component_findings(tree: DataTree, findings: Findings) -> None:
    """Add what a component fit found, or how far its scans have come."""
    if "best" in tree.children and "unsolved_pixels" in tree["best"]:
        best = tree["best"].to_dataset().load()
        _add_parameters(best, findings)
        _add_fit_quality(best, stokes_of(tree), findings)
        _add_bands(best, stokes_of(tree), findings)
        add_search_findings(tree, best, list(scans_in(tree).values()), findings)
        pairs = zip(best["pair"].values, best["correlation"].values, strict=True)
        if rows := [
            [pair_label(pair), f"{value:.3f}"] for pair, value in pairs if np.isfinite(value)
        ]:
            findings.details.append(TextTable("Correlations", ["maps", "Pearson's r"], rows))
    _add_scan_faults(tree, findings)
