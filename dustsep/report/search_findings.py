"""Findings on how the best point was reached, and how firm it is."""

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.text import Findings, TextTable

_NAMED_BANDS = 7
_NOTED_WIDENING = 1.2
_SHIFTS = {
    "gain_545": "545 GHz gains {:+.2%}",
    "bandpass_centre": "bandpass centres {:+.2%}",
    "co_response": "CO responses ±{:.1%}",
    "zero_level": "dust zero levels −{:g} µK",
}


def _add_sampler(tree: DataTree, best: Dataset, findings: Findings) -> None:
    if "sampler_converged" not in best:
        return
    sampler = tree.attrs["config"]["sampler"]
    kind = sampler.get("posterior", sampler["kind"])
    figures = (
        f"R̂ = {float(best['r_hat']):.3f}, {float(best['effective_draws']):,.0f} effective draws"
    )
    if best["sampler_converged"]:
        findings.statements.append(f"The {kind} sampler converged: {figures}.")
    else:
        remedy = (
            "Errors shown are those of sampler=gibbs."
            if kind == "gibbs_plain"
            else "Raise sampler.draws, or give loose parameters priors."
        )
        findings.cautions.append(f"The {kind} sampler has not converged: {figures}. {remedy}")
    if "sample_stats" in tree.children:
        findings.statements.append(
            f"{float(tree['sample_stats/physical'].mean()):.1%} of the draws are physical."
        )


def _add_search(tree: DataTree, best: Dataset, findings: Findings) -> None:
    attributes, say = best.attrs, findings.statements.append
    if (
        best["parameter_error"].notnull().any()
        and "scans" in tree.children
        and "ln_evidence" not in best
    ):
        gain = float(tree["grid_best/chi2"]) - float(best["chi2"])
        say(f"The search lowered χ² by {gain:,.1f} from the best scanned point.")
    shifted = [name for name in best["band"].values if f"{name}_shift" in attributes["freed"]]
    freed = [name for name in attributes["freed"] if name in best]
    if shifted:
        rms = float(np.sqrt((best["band_shift"].sel(band=shifted) ** 2).mean()))
        which = (
            ", ".join(shifted)
            if len(shifted) < _NAMED_BANDS
            else f"all {len(shifted)} bands that have a bandpass"
        )
        freed.append(f"the frequency shifts of {which} ({rms:.2%} rms)")
    if freed:
        say(f"Freed because the data ask for it: {'; '.join(freed)}.")
    if attributes["misfit"]:
        say(
            f"The residuals look like this: {'; '.join(attributes['misfit'])}. The errors allow for it."
        )
    if (widening := float(best["error_widening"])) > _NOTED_WIDENING:
        say(
            f"The sky scatters more than its noise, so the errors are widened about {widening:.2g} times."
        )
    if not attributes["is_minimum"]:
        say(
            "χ² falls a little further, but the dust turns negative there. "
            "The best point is the lowest physical one."
        )
    if not attributes["search_converged"]:
        findings.cautions.append(
            "The search did not converge, so a lower χ² may exist. Give loose parameters priors."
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
    findings.details.append(TextTable("Other minima of χ²", ["Δχ²", *names, "physical"], rows))
    if count := int(
        (rivals["physical"] & (rivals["chi2"] < best["chi2"] + best["range_chi2"])).sum()
    ):
        rival = (
            "Another physical minimum fits" if count == 1 else f"{count} other physical minima fit"
        )
        if "parameter_error" in best:
            findings.statements.append(
                f"{rival} about as well as the best point. The errors cover that; see /rivals."
            )
        else:
            findings.cautions.append(
                f"{rival} as well as the best point. The ranges do not cover that."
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


def _add_compressed(scans: list[Dataset], findings: Findings) -> None:
    """How far the compressed sky's Δχ² is from the exact one, where both are known."""
    pairs = [
        np.array([scan[key].values[scan["exact"].values] for key in ("chi2", "chi2_moments")])
        for scan in scans
        if "exact" in scan
    ]
    if not pairs or not (known := np.unique(np.hstack(pairs), axis=1)).size:
        return
    exact, compressed = known[:, np.isfinite(known).all(axis=0)]
    exact, compressed = exact - exact[0], compressed - compressed[0]
    gaps = np.abs(compressed - exact)
    findings.statements.append(
        f"The best {len(exact)} points were fitted again exactly. "
        f"There, the compressed sky's Δχ² is off by at most "
        f"{gaps.max():.3g}, in a span of {exact.max():,.4g}."
    )


def add_search_findings(
    tree: DataTree, best: Dataset, scans: list[Dataset], findings: Findings
) -> None:
    """Add how the best point was found, its rivals, and what its errors allow for."""
    if "parameter_error" in best:
        _add_search(tree, best, findings)
    _add_sampler(tree, best, findings)
    _add_compressed(scans, findings)
    if "rivals" in tree.children:
        _add_rivals(tree, best, findings)
    if "systematics" in tree.children:
        _add_systematics(tree["systematics"].to_dataset().load(), findings)
    if tree.attrs.get("refine_settled") is False:
        findings.cautions.append(
            "The best point was still moving in the last round. Raise grid.refine.max_rounds."
        )
