"""When a fit may claim several populations: one rule for pairs and for all bands at once."""

import math
from collections.abc import Mapping

from xarray import Dataset, DataTree

from dustsep.sampling.evidence import Evidence

_DECISIVE = 5.0  # in ln Z, beyond three times the error


def stored_evidence(node: Dataset | DataTree, prefix: str = "") -> Evidence:
    return Evidence(float(node[f"{prefix}ln_evidence"]), float(node[f"{prefix}ln_evidence_error"]))


def verdict(
    count: int, own: Evidence, singles: Mapping[str, Evidence], doubts: Mapping[str, object]
) -> tuple[bool, str]:
    """Whether `count` populations are claimed, and why or why not.

    `singles` are the one-population models by label. A doubt counts if its value is true.
    """
    if count == 1:
        return False, "one population was fitted"
    if not any("proportional" in label for label in singles):
        return False, "no claim: the one-population rival was not fitted"
    label, rival = max(singles.items(), key=lambda item: item[1].log_value)
    gap = own.log_value - rival.log_value
    against = f"Δln Z = {gap:+,.1f} against {label}"
    if gap < _DECISIVE + 3 * math.hypot(own.error, rival.error):
        return False, f"no evidence for {count} populations: {against}"
    if doubt := next((text for text, applies in doubts.items() if applies), None):
        return False, f"no claim, as {doubt}: {against}"
    return True, f"{count} populations: {against}"
