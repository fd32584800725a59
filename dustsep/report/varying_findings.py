"""Findings on spectra that vary over the sky: the fitted fields, and whether two dusts are needed."""

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.text import POOR_FIT, Findings, TextTable, unit_label, with_error

_WORTHWHILE = 0.8  # of the constant fit's excess χ²
_MANY_AT_BOUNDS, _FAR_FROM_PRIOR = 0.02, 3.0


def _override(pairs: list[list[str]]) -> str:
    return " ".join(f"model.components.{name}.fit.{key}.smooth=true" for name, key in pairs)


def _two_dusts(tree: DataTree, best: Dataset) -> str:
    laws = tree.attrs["config"]["model"]["components"]
    names = " and ".join(
        n for n, law in laws.items() if law["sed"] == "mbb" and not law["template"]
    )
    reduced = float(best["chi2"] / best["dof"])
    compared = (
        f"reduced χ² = {float(best['one_dust_reduced_chi2']):.4g}, against {reduced:.4g} for two"
    )
    if best["two_dusts_needed"]:
        doubt = " But neither fits to the noise, so the second may stand for something else."
        verdict = (
            f"Two dusts are needed: one whose spectrum varies by pixel fits worse ({compared})."
        )
        return verdict + doubt * (reduced > POOR_FIT)
    one = tree["one_dust"].to_dataset()
    low, high = np.nanpercentile(
        one["T"].values[tree["masks"].to_dataset()["region"].values], [5, 95]
    )
    beta = (
        "β varies too"
        if one["beta"].ndim
        else f"β is {with_error(float(one['beta']), float(one['beta_rms']))}"
    )
    varied = [["dust", "T"]] + [["dust", "beta"]] * one["beta"].ndim
    return (
        "One dust is enough: with a temperature that varies by pixel, it fits as well or better "
        f"({compared}). Its T lies between {low:.1f} and {high:.1f} K on 90% of the region, "
        f"and its {beta}; see /one_dust. "
        f"Do not take {names} for separate dusts. To fit one, drop the other and add, for a component "
        f"named dust: {_override(varied)}"
    )


def _variation_gain(tree: DataTree, best: Dataset) -> str:
    reduced, varied = float(best["chi2"] / best["dof"]), float(best["varied_reduced_chi2"])
    names = ", ".join(map("_".join, best.attrs["varied"]))
    if np.isnan(varied):
        outcome = (
            "would leave too few degrees of freedom to test in each pixel. For smooth changes, add"
        )
    elif varied - 1 > _WORTHWHILE * (reduced - 1):
        return f"Letting {names} vary over the sky would gain little: reduced χ² would be about {varied:.3g}."
    else:
        outcome = (
            f"would lower reduced χ² from {reduced:.4g} to about {varied:.3g}. To fit that, add"
        )
    laws, overrides = tree.attrs["config"]["model"]["components"], [_override(best.attrs["varied"])]
    for name, key in best.attrs["varied"]:
        if (laws[name]["fit"].get(key) or {}).get("nside") == 0:  # which asks for one value
            overrides.append(f"model.components.{name}.fit.{key}.nside=null")
    return f"Letting {names} vary over the sky {outcome}: {' '.join(overrides)}"


def _add_fields(tree: DataTree, best: Dataset, findings: Findings) -> None:
    fields, rows = tree["fields"].to_dataset().load(), []
    for name in fields["field"].values:
        own = fields.sel(field=name)
        layout = f"nside {int(own['nside'])}" if own["nside"] else f"{int(own['cells']):,} cells"
        layout += f", smooth (steps of {float(own['step']):.2g})" * bool(np.isfinite(own["step"]))
        low, middle, high = own["range"].values
        cells = [f"{middle:.4g}", f"{low:.4g} to {high:.4g}", f"{float(own['median_rms']):.2g}"]
        rows.append([name, *cells, unit_label(best[name].units), layout])
        if own["at_bounds"] > _MANY_AT_BOUNDS:
            findings.cautions.append(
                f"{float(own['at_bounds']):.0%} of the values of {name} lie on its bounds. "
                "Give it `smooth: true` or a `sigma`, or widen its `bounds`."
            )
        if (pull := abs(float(own["prior_pull"]))) > _FAR_FROM_PRIOR:
            findings.cautions.append(
                f"The mean of {name} lies {pull:.1f}σ from its prior, "
                "so it may be taking up a fault of the model."
            )
        if own["determined"] < 3 and np.isfinite(own["step"]):
            findings.statements.append(f"The data show no change of {name} over the sky.")
    if best["chi2"] > POOR_FIT * best["dof"]:
        findings.cautions.append(
            "Where the fit is poor, varying parameters also take up whatever the model lacks, by more than "
            "their errors. Look at the map of χ², and mask or model what it shows."
        )
    headings = ["parameter", "median", "5% to 95% of the region", "typical error", "unit", "layout"]
    findings.tables.insert(
        0, TextTable("Parameters that vary", headings, rows).without_empty_columns()
    )


def add_varying_findings(tree: DataTree, findings: Findings) -> None:
    """Lead with whether two dusts are needed, and add what varies or might."""
    if "best" not in tree.children:
        return
    best = tree["best"].to_dataset()
    if "two_dusts_needed" in best:
        findings.lead.insert(0, _two_dusts(tree, best))
    if "varied_reduced_chi2" in best and "one_dust" not in tree.children:
        findings.lead.append(_variation_gain(tree, best))
    if "fields" in tree.children and tree["fields"].sizes["field"]:
        _add_fields(tree, best, findings)
    if "ln_evidence" in best and "grid_best" in tree.children:
        chosen = tree["grid_best"].to_dataset()
        layouts = [
            f"{key} = {int(chosen[key])}"
            for key in chosen
            if str(key).endswith(("_nside", "_clusters"))
        ]
        findings.statements += [f"The evidence is highest at {', '.join(layouts)}."] * bool(layouts)
    if left_out := best.attrs.get("left_out"):
        findings.statements.append(
            f"Where spectra vary, bands at a lower resolution are left out: {', '.join(left_out)}."
        )
