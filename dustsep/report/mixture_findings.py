"""The findings of the pairs' mixtures: the lines, the mixture paper's Table 3, and the spectra."""

from itertools import combinations

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.mixture_checks import faults_of, is_paper_fit, is_polarised, models_of, pairs_in
from dustsep.report.text import Findings, TextTable, pair_label, with_error

_COHERENT_COUPLING = 0.05
HOT_SHARE_CAUTION = (
    "Labels and the hot share come from the same bands, so they correlate by construction. A pair "
    "with an outside map, such as hi × ghz857, is the fairer test."
)


def summary(draws: np.ndarray) -> str:
    """Format a parameter's mean and rms, or its value if it was held."""
    return (
        with_error(float(draws.mean()), float(draws.std()))
        if np.ptp(draws)
        else f"{draws.flat[0]:.3g}"
    )


def _parameter_rows(name: str, node: DataTree) -> list[list[str]]:
    own = node.to_dataset()
    draws = node["posterior"].to_dataset().load()
    rows = []
    for population in own["population"].values:
        one = draws.sel(population=population)
        slope = one["slope"].values
        ends = [
            float(own[key][population]) for key in ("slope_along_x", "slope_along_y") if key in own
        ]
        is_wide = any(abs(end - slope.mean()) > slope.std() for end in ends)
        rows.append(
            [
                pair_label(name) * (population == 0).item(),
                node.attrs["label"] * (population == 0).item(),
                str(population),
                summary(slope),
                f"{min(ends):.4g} to {max(ends):.4g}" if is_wide else "",
                "" if is_polarised(node) else summary(one["offset"].values),
                summary(np.sqrt(one["variance"].values.clip(min=0))),
                summary(one["fraction"].values),
            ]
        )
    return rows


def _evidence_tables(tree: DataTree, pairs: list[str]) -> tuple[TextTable, TextTable]:
    models = {pair: models_of(tree, pair) for pair in pairs}
    names = list(dict.fromkeys(name for each in models.values() for name in each))
    brief, full = [], []
    for pair, nodes in models.items():
        values = {name: float(node["ln_evidence"]) for name, node in nodes.items()}
        marks = {name: "" if node["converged"] else " ?" for name, node in nodes.items()}
        top = max(values.values())
        brief.append(
            [pair_label(pair)]
            + [f"{values[n] - top:,.1f}{marks[n]}" if n in values else "" for n in names]
        )
        for name, node in nodes.items():
            error = float(node["ln_evidence_error"])
            faults = "; ".join(faults_of(node))
            full.append(
                [
                    pair_label(pair),
                    name,
                    with_error(values[name], error),
                    f"{values[name] / np.log(10):,.2f}",
                    faults,
                ]
            )
    unsure = " (?: not converged)" * any("?" in cell for row in brief for cell in row)
    return (
        TextTable(
            f"The paper's evidence, as ln Z less the pair's highest{unsure}",
            ["pair", *names],
            brief,
        ),
        TextTable(
            "Evidence of the models that were sampled",
            ["pair", "model", "ln Z", "log₁₀ Z", "notes"],
            full,
        ),
    )


def add_label_and_angle_tests(title: str, own: Dataset, findings: Findings) -> None:
    """Say what the spatial prior found, and what is left across the polarisation."""
    if "coupling" in own:
        coupling, rms = float(own["coupling"]), float(own["coupling_rms"])
        finding = (
            "neighbours share labels"
            if coupling > max(_COHERENT_COUPLING, 4 * rms)
            else "the labels show no coherence"
        )
        findings.statements.append(
            f"{title}: the spatial prior's coupling is {with_error(coupling, rms)}, so {finding}."
        )
    if "across_chi2" in own:
        findings.statements.append(
            f"{title}: Q and U are fitted along each pixel's polarisation. Across it, χ² is at most "
            f"{float(own['across_chi2'].max()):.2f} a pixel in any band."
        )


def _add_sky_tests(name: str, own: Dataset, findings: Findings, rows: list[list[str]]) -> None:
    add_label_and_angle_tests(pair_label(name), own, findings)
    if missing := int(own["missing_points"]):
        findings.statements.append(
            f"{pair_label(name)}: {missing:,} pixels of the region are missing, and left out."
        )
    for tracer in own["map"].values if "map" in own else ():
        last = own.sel(map=tracer).isel(population=-1)
        values = (
            float(last[key])
            for key in ("correlation", "correlation_rotated_rms", "correlation_p_value")
        )
        rows.append([pair_label(name), tracer, *(f"{value:.2f}" for value in values)])


def _add_spectra(name: str, spectra: Dataset, findings: Findings) -> None:
    columns = (
        spectra[key].values for key in ("population", "confident_pixels", "best_T", "best_beta")
    )
    rows = [
        [
            str(index),
            f"{pixels:,}",
            *((f"{T:.1f}", f"{beta:.2f}") if np.isfinite(T) else ("too few pixels", "")),
        ]
        for index, pixels, T, beta in zip(*columns, strict=True)
    ]
    headings = ["population", "confident pixels", "T (K)", "β"]
    findings.tables.append(
        TextTable(f"Spectra, with the labels of {pair_label(name)}", headings, rows)
    )
    for i, j in combinations(range(len(rows)), 2):
        if "separation_one_population" in spectra and np.isfinite(spectra["separation"][i, j]):
            own, by_chance = (
                float(spectra[key][i, j]) for key in ("separation", "separation_one_population")
            )
            findings.statements.append(
                f"In (T, β), populations {i} and {j} touch at {own:.1f}σ of their own spread. A sky "
                f"with one population, cut in the same way, gives {by_chance:.1f}σ."
            )
    for key in ("T", "beta"):
        if np.isin(spectra[f"best_{key}"], spectra[key][[0, -1]]).any():
            findings.cautions.append(
                f"A population's {key} is at an end of model.spectra.{key}_range."
            )


def add_mixture_findings(tree: DataTree, findings: Findings) -> None:
    """Add the lines, the evidence and the spectra of each pair's quoted model."""
    pairs = pairs_in(tree)
    if not pairs:
        return
    parameters, correlations = [], list[list[str]]()
    for name, node in pairs.items():
        own = node.to_dataset()
        parameters += _parameter_rows(name, node)
        findings.cautions += [f"{pair_label(name)}: {fault}." for fault in faults_of(node)]
        _add_sky_tests(name, own, findings, correlations)
    if (share := float(own["independent_points"] / own["points"])) < 0.99:
        findings.statements.append(
            f"Pixels share a beam, so each counts as {share:.2f} in errors and evidence."
        )
    brief, full = _evidence_tables(tree, list(pairs))
    headings = ["pair", "model", "pop.", "slope", "scatter in x or y", "offset", "√V", "fraction"]
    findings.tables.append(TextTable("Lines", headings, parameters).without_empty_columns())
    if is_paper_fit(node):
        findings.tables.append(brief)
        findings.cautions.append(
            "These lines and their evidence have the paper's likelihood, which can bias slopes and "
            "favour populations that are not there. No verdict rests on them."
        )
    findings.details.append(full)
    if correlations:
        headings = ["pair", "map", "Pearson's r", "rms when rotated", "p"]
        findings.details.append(
            TextTable("The steepest population against other maps", headings, correlations)
        )
    for name, node in pairs.items():
        if "spectra" in node.children:
            _add_spectra(name, node["spectra"].to_dataset(), findings)
    for pair, tracer, value, _, chance in correlations:
        if tracer == "hot_share":
            findings.statements.append(
                f"{pair}: the steepest population and the hot share correlate at {value} "
                f"(p = {chance} against rotated maps)."
            )
    if any(row[1] == "hot_share" for row in correlations):
        findings.cautions.append(HOT_SHARE_CAUTION)
