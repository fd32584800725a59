"""Findings on how the best point was reached, and how firm it is."""

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.text import Findings, TextTable

_SHIFTS = {
    "gain_545": "545 GHz gains {:+.2%}",
    "bandpass_centre": "bandpass centres {:+.2%}",
    "co_response": "CO responses ±{:.1%}",
    "zero_level": "dust zero levels −{:g} µK",
}


def _add_sampler(tree: DataTree, best: Dataset, findings: Findings) -> None:
    if "sampler_converged" not in best:
        return
    kind = tree.attrs["config"]["sampler"]["kind"]
    figures = (
        f"R̂ = {float(best['r_hat']):.3f}, {float(best['effective_draws']):,.0f} effective draws"
    )
    if best["sampler_converged"]:
        findings.statements.append(f"The {kind} sampler converged: {figures}.")
    else:
        remedy = (
            "Errors shown are those of sampler=gibbs."
            if kind == "gibbs_plain"
            else "Raise sampler.draws, free fewer parameters, or keep more of the bright sky."
        )
        findings.cautions.append(
            f"The {kind} sampler has not converged: {figures}, "
            f"{int(best['divergences'])} divergences. {remedy}"
        )
    if "sample_stats" in tree.children:
        findings.statements.append(
            f"{float(tree['sample_stats/physical'].mean()):.1%} of the draws are physical."
        )


def _add_rivals(tree: DataTree, best: Dataset, findings: Findings) -> None:
    rivals = tree["rivals"].to_dataset().load()
    names = rivals.attrs["parameters"]
    rows = [
        [
            f"{float(each['chi2'] - best['chi2']):,.1f}",
            *(f"{float(each[name]):.4g}" for name in names),
            "yes" if each["physical"] else "no",
        ]
        for each in (rivals.isel(rival=index) for index in range(rivals.sizes["rival"]))
    ]
    findings.tables.append(TextTable("Rival maxima", ["Δχ²", *names, "physical"], rows))
    if (rivals["physical"] & (rivals["chi2"] < best["chi2"] + best["range_chi2"])).any():
        findings.cautions.append(
            "A physical rival fits as well as the best point. The ranges do not include it."
        )


def _add_systematics(table: Dataset, findings: Findings) -> None:
    rows = []
    for shift in table["shift"].values:
        each = table.sel(shift=shift)
        gains = each["gain_change"].values
        changes = [f"{value:+.2g}" for value in each["parameter_change"].values]
        gain = f"{gains[np.abs(gains).argmax()]:+.2g}" * bool(gains.any())
        rows.append(
            [
                _SHIFTS[shift].format(float(each["amount"])),
                *changes,
                gain,
                f"{float(each['chi2_change']):+,.1f}",
                "yes" if each["physical"] else "no",
            ]
        )
    headings = ["shift", *table["parameter"].values, "a fitted gain, at most", "χ²", "physical"]
    findings.details.append(
        TextTable("Systematics: how far a refit moves", headings, rows).without_empty_columns()
    )


def _add_moments(scans: list[Dataset], findings: Findings) -> None:
    """How far the moments' Δχ² is from the exact one, where both are known."""
    pairs = [
        np.array([scan[key].values[scan["exact"].values] for key in ("chi2", "chi2_moments")])
        for scan in scans
        if "exact" in scan
    ]
    if not pairs or not (known := np.unique(np.hstack(pairs), axis=1)).size:
        return
    exact, quick = known[:, np.isfinite(known).all(axis=0)]
    exact, quick = exact - exact[0], quick - quick[0]
    gaps = np.abs(quick - exact)
    findings.statements.append(
        f"The best {len(exact)} points were fitted again exactly. There, the moments' Δχ² is off by at most "
        f"{gaps.max():.3g}, in a span of {exact.max():,.4g}."
    )


def add_search_findings(
    tree: DataTree, best: Dataset, scans: list[Dataset], findings: Findings
) -> None:
    _add_sampler(tree, best, findings)
    _add_moments(scans, findings)
    if "rivals" in tree.children:
        _add_rivals(tree, best, findings)
    if "systematics" in tree.children:
        _add_systematics(tree["systematics"].to_dataset().load(), findings)
    if tree.attrs.get("refine_settled") is False:
        findings.cautions.append(
            "The best point was still moving in the last round. Raise grid.refine.max_rounds."
        )
