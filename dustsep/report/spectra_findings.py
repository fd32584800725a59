"""Findings on the components' angular spectra."""

import numpy as np
from xarray import DataArray, Dataset, DataTree

from dustsep.physics.cmb_spectra import cmb_spectra
from dustsep.report.cosmology_findings import simulated_r
from dustsep.report.text import Findings, TextTable, unit_label, with_error
from dustsep.settings import Array

AUTO_MODES = ("TT", "EE", "BB")
_PIVOT = 80  # the multipole at which the power of foregrounds is usually quoted


def spectra_in(tree: DataTree) -> dict[str, Dataset]:
    """Return each component's spectra, in the model's order."""
    stored = tree["spectra"].children if "spectra" in tree.children else {}
    names = [name for name in tree.attrs["config"]["model"].get("components", ()) if name in stored]
    return {name: stored[name].to_dataset().load() for name in names}


def power_factor(ell: Array) -> Array:
    """Return ℓ(ℓ + 1) / 2π, by which spectra are multiplied to be shown."""
    return ell * (ell + 1) / (2 * np.pi)


def band_powers(node: Dataset, mode: str) -> Array:
    """Return ℓ(ℓ + 1) C_ℓ / 2π and its error, over (2, bin)."""
    ell, own = node["ell"].values, node.sel(mode=mode)
    return np.array([own["cl"], own["cl_rms"]]) * power_factor(ell)


def power_unit(node: Dataset) -> str:
    """Return the unit of a component's spectra as it is shown."""
    return unit_label(node["cl"].units).replace("^2", "²")


def cmb_theory(tree: DataTree, name: str, node: Dataset) -> dict[str, Array]:
    """Return ΛCDM's C_ℓ by mode, if this component is a CMB that should follow it."""
    config = tree.attrs["config"]
    is_toy = config["dataset"].get("kind") == "sim"  # whose CMB is a plain power law
    if is_toy or config["model"]["components"][name]["sed"] != "cmb":
        return {}
    lensing = config["dataset"].get("lensing", 1.0)
    return cmb_spectra(node.sizes["true_ell"] - 1, simulated_r(tree) or 0.0, lensing)


def binned(node: Dataset, theory: dict[str, Array]) -> DataArray:
    """Return the mean of `cl` over skies with these spectra."""
    absent = np.zeros(node.sizes["true_ell"])
    spectra = [theory.get(mode, absent) for mode in node["true_mode"].values]
    return node["bandpower_window"].dot(
        DataArray(np.array(spectra), dims=("true_mode", "true_ell"))
    )


def _against_theory(name: str, node: Dataset, theory: dict[str, Array]) -> str:
    chi2 = (((node["cl"] - binned(node, theory)) / node["cl_rms"]) ** 2).sum("ell")
    listed = ", ".join(f"{float(chi2.sel(mode=m)):,.1f} in {m}" for m in node["mode"].values)
    return (
        f"Against ΛCDM, the spectra of {name} have χ² = {listed}, each on {node.sizes['ell']} bins "
        "that are taken as independent."
    )


def add_spectra_findings(tree: DataTree, findings: Findings) -> None:
    """Add a table of each component's power, in the bin nearest to ℓ = 80, and the CMB's χ²."""
    rows, modes = [], (*AUTO_MODES, "TE")
    for name, node in spectra_in(tree).items():
        place = int(np.abs(node["ell"].values - _PIVOT).argmin())
        cells = [
            with_error(*band_powers(node, mode)[:, place]) if mode in node["mode"] else ""
            for mode in modes
        ]
        rows.append([name, f"{float(node['ell'][place]):g}", *cells, power_unit(node)])
        if theory := cmb_theory(tree, name, node):
            findings.statements.append(_against_theory(name, node, theory))
    if rows:
        table = TextTable(
            "ℓ(ℓ + 1) C_ℓ / 2π in one bin; only a CMB's errors have cosmic variance",
            ["component", "ℓ", *modes, "unit"],
            rows,
        )
        findings.tables.append(table.without_empty_columns())
