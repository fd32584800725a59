"""The stored verdict of each mixture, and the evidence behind it."""

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.mixture_checks import pairs_in
from dustsep.report.text import Findings, TextTable, pair_label, with_error


def _coherence_text(own: Dataset) -> str:
    if "coherence" not in own or np.isnan(own["coherence"]):
        return ""
    shuffled = with_error(float(own["coherence_shuffled"]), float(own["coherence_shuffled_rms"]))
    return f"{float(own['coherence']):.3f} (shuffled: {shuffled})"


def add_verdict_findings(tree: DataTree, findings: Findings) -> None:
    """Add each mixture's verdict, with its reason."""
    nodes = {pair_label(name): node for name, node in pairs_in(tree).items()}
    nodes |= {"All bands": tree.children["multiband"]} if "multiband" in tree.children else {}
    rows, evidence = [], []
    for title, node in nodes.items():
        if "verdict" not in node.attrs:  # the table of known faults speaks for these
            continue
        own, reason = node.to_dataset(), node.attrs["verdict_reason"]
        chance = f"{float(own['false_alarm']):.3f}" if np.isfinite(own["false_alarm"]) else ""
        rows.append([title, node.attrs["verdict"], chance, _coherence_text(own)])
        if not own["populations_found"] and own.sizes["population"] > 1:
            reason += " Its lines describe the data, and are no claim."
        findings.statements.append(f"{title}: {reason}")
        values, errors = own["model_ln_evidence"].values, own["model_ln_evidence_error"].values
        evidence += [
            [title, model, with_error(value - values.max(), error)]
            for model, value, error in zip(own["model"].values, values, errors, strict=True)
        ]
    if rows:
        headings = ["maps", "verdict", "false alarm", "coherence of neighbours"]
        findings.tables.append(TextTable("Populations", headings, rows).without_empty_columns())
    if evidence:
        title = (
            "The evidence behind the verdicts (k2 has two populations, and k1_skewed is the rival)"
        )
        findings.details.append(
            TextTable(title, ["maps", "model", "ln Z less the highest"], evidence)
        )
