"""Findings on the tensor-to-scalar ratio r: from one sky, and over many realisations."""

import numpy as np
from scipy.special import chdtrc
from xarray import Dataset, DataTree

from dustsep.report.text import POOR_FIT, Findings, TextTable, with_error

_DETECTION_SIGMAS = 3.0
_UNLIKELY = 1e-3  # the chance of a χ² that is taken for a poor fit
_CUT_OFF = 0.01  # of the likelihood's peak, at the end of its grid
_TOLERABLE_BIAS = 0.5  # of σ(r)
_COVERAGES = {"coverage_68": 0.683, "coverage_95": 0.95}


def simulated_r(tree: DataTree) -> float | None:
    """Return the r that the sky was simulated with, or None if it is from files."""
    value = tree.attrs["config"].get("dataset", {}).get("r")
    return float(value) if isinstance(value, int | float) else None


def _add_likelihood(tree: DataTree, node: Dataset, findings: Findings) -> None:
    r, error, upper, lensing, lensing_error, chi2, dof = (
        float(node[name])
        for name in (
            *("r_best", "r_error", "r_upper"),
            *("lensing_best", "lensing_error", "bb_chi2", "bb_dof"),
        )
    )
    truth = simulated_r(tree)
    rows = [
        [
            "r",
            with_error(r, error),
            f"{upper:.2g}" * bool(np.isfinite(upper)),
            "" if truth is None else f"{truth:g}",
        ],
        ["lensing amplitude", with_error(lensing, lensing_error), "", ""],
    ]
    if truth is not None:
        rows[1][-1] = f"{tree.attrs['config']['dataset'].get('lensing', 1):g}"
    headings = ["parameter", "value", "95% upper limit", "simulated"]
    findings.tables.append(TextTable("The CMB's B modes", headings, rows).without_empty_columns())
    if r > _DETECTION_SIGMAS * error:
        findings.statements.append(
            f"The B modes give r = {with_error(r, error)}, which is {r / error:.1f} times its error. "
            "Foregrounds that the model cannot follow would look much the same, so try a smaller "
            "region and a richer model before you trust it."
        )
    elif r < -_DETECTION_SIGMAS * error or np.isnan(upper):
        findings.cautions.append(
            "The B-mode power lies well below what lensing and noise alone should give, so do not "
            "quote r or its limit. Check whether the stated noise is too large."
        )
    else:
        findings.statements.append(
            f"No tensor B modes are detected: r < {upper:.2g} at 95%, with σ(r) = {error:.2g}."
            + " The best r may fall below 0 by chance, and the limit counts only r ≥ 0." * (r < 0)
        )
    if (prior := node.attrs.get("lensing_prior", {})).get("sigma"):
        mean = 1.0 if prior["mean"] is None else prior["mean"]
        findings.statements.append(
            f"For r, the lensing amplitude has the prior {mean:g} ± {prior['sigma']:g}. The table "
            "gives what the data alone say of it."
        )
    if dof > 0:
        chance = float(chdtrc(dof, chi2))
        quality = f"χ² = {chi2:,.1f} for {dof:g} degrees of freedom"
        if chance < _UNLIKELY:
            findings.cautions.append(
                f"Tensors, lensing and noise do not explain the B-mode power ({quality}), so do not "
                "quote r. Look for foregrounds in the CMB's Q and U, and check the stated noise."
            )
        else:
            findings.statements.append(
                f"The B-mode power fits with {quality}, which chance exceeds {chance:.0%} of the time."
            )
    if "best" in tree.children and tree["best/chi2"] > POOR_FIT * tree["best/dof"]:
        findings.cautions.append(
            "The components do not fit the bands to their noise, and what they miss may bias r."
        )
    if node["r_likelihood"][-1] > _CUT_OFF * node["r_likelihood"].max():
        findings.cautions.append(
            f"The likelihood has not fallen off by r = {float(node['r'][-1]):.2g}, where its grid "
            "ends, so the error and the limit are too small."
        )


def _add_realisations(node: Dataset, findings: Findings) -> None:
    count, rows = node.sizes["realisation"], []
    for index, true_r in enumerate(node["true_r"].values):
        own = node.isel(true_r=index)
        bias, error, sigma = (float(own[name]) for name in ("bias", "bias_error", "sigma_r"))
        rows.append(
            [
                f"{true_r:g}",
                with_error(bias, error),
                *(
                    f"{x:.2g}"
                    for x in (sigma, *(float(own[k].median()) for k in ("r_error", "r_upper")))
                ),
                *(f"{float(own[name]):.0%}" for name in _COVERAGES),
            ]
        )
        if abs(bias) > max(_TOLERABLE_BIAS * sigma, _DETECTION_SIGMAS * error):
            findings.cautions.append(
                f"At r = {true_r:g}, the estimate is biased by {bias / sigma:+.1f} times its scatter."
            )
        for name, level in _COVERAGES.items():
            if own[name] < level - _DETECTION_SIGMAS * np.sqrt(level * (1 - level) / count):
                findings.cautions.append(
                    f"At r = {true_r:g}, the {level:.0%} intervals hold the truth in only "
                    f"{float(own[name]):.0%} of the realisations."
                )
    headings = ["true r", "bias", "σ(r), the scatter", "median error", "median 95% limit"]
    headings += [f"in the {level:.0%} interval" for level in _COVERAGES.values()]
    findings.tables.append(TextTable(f"r over {count:,} realisations", headings, rows))


def _add_by_frequency(node: Dataset, findings: Findings) -> None:
    rows = []
    for place in np.ndindex(node["bias"].shape):
        own = node.isel(dict(zip(node["bias"].dims, place, strict=True)))
        bias, error, sigma = (float(own[name]) for name in ("bias", "bias_error", "sigma_r"))
        rows.append(
            [
                str(own["model"].item()),
                *(f"{float(own[name]):g}" for name in ("highest_ghz", "true_r")),
                with_error(bias, error),
                f"{sigma:.2g}",
                f"{bias / sigma:+.1f}",
                f"{float(own['reduced_chi2'].median()):.4g}",
            ]
        )
    headings = [
        "model",
        "highest band (GHz)",
        "true r",
        "bias",
        "σ(r)",
        "bias / σ(r)",
        "reduced χ²",
    ]
    findings.tables.append(TextTable("r against the highest frequency", headings, rows))


def add_cosmology_findings(tree: DataTree, findings: Findings) -> None:
    """Add what `/cosmology` and the realisations say of r, where the result has them."""
    if "cosmology" in tree.children:
        _add_likelihood(tree, tree["cosmology"].to_dataset().load(), findings)
    if "realisations" in tree.children:
        _add_realisations(tree["realisations"].to_dataset().load(), findings)
    if "realisations_by_frequency" in tree.children:
        _add_by_frequency(tree["realisations_by_frequency"].to_dataset().load(), findings)
