"""Findings on the components' angular spectra."""

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.text import Findings, TextTable, unit_label, with_error
from dustsep.settings import Array

AUTO_MODES = ("TT", "EE", "BB")
_PIVOT = 80  # the multipole at which the power of foregrounds is usually quoted


def spectra_in(tree: DataTree) -> dict[str, Dataset]:
    """Return each component's spectra, in the model's order."""
    stored = tree["spectra"].children if "spectra" in tree.children else {}
    names = [name for name in tree.attrs["config"]["model"].get("components", ()) if name in stored]
    return {name: stored[name].to_dataset().load() for name in names}


def band_powers(node: Dataset, mode: str) -> Array:
    """Return ℓ(ℓ + 1) C_ℓ / 2π and its error, over (2, bin)."""
    ell, own = node["ell"].values, node.sel(mode=mode)
    return np.array([own["cl"], own["cl_rms"]]) * ell * (ell + 1) / (2 * np.pi)


def power_unit(node: Dataset) -> str:
    """Return the unit of a component's spectra as it is shown."""
    return unit_label(node["cl"].units).replace("^2", "²")


def add_spectra_findings(tree: DataTree, findings: Findings) -> None:
    """Add a table of each component's power, in the bin nearest to ℓ = 80."""
    rows, modes = [], (*AUTO_MODES, "TE")
    for name, node in spectra_in(tree).items():
        place = int(np.abs(node["ell"].values - _PIVOT).argmin())
        cells = [
            with_error(*band_powers(node, mode)[:, place]) if mode in node["mode"] else ""
            for mode in modes
        ]
        rows.append([name, f"{float(node['ell'][place]):g}", *cells, power_unit(node)])
    if rows:
        table = TextTable(
            "Power ℓ(ℓ + 1) C_ℓ / 2π in one bin", ["component", "ℓ", *modes, "unit"], rows
        )
        findings.tables.append(table.without_empty_columns())
