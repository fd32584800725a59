"""Findings on the components' Q and U."""

from typing import Any

import numpy as np
from xarray import DataTree

from dustsep.report.text import Findings, TextTable, unit_label
from dustsep.results.layout import stokes_of
from dustsep.settings import Array
from dustsep.sky.stokes import plane_name

_SAMPLED_PIXELS = 1 << 18


def polarised_components(tree: DataTree) -> dict[str, dict[str, Any]]:
    """Return the settings of each component whose Q and U are in `/maps`."""
    if "maps" not in tree.children or "Q" not in stokes_of(tree):
        return {}
    laws = tree.attrs["config"]["model"]["components"]
    return {name: law for name, law in laws.items() if plane_name(name, "Q") in tree["maps"]}


def with_frequency(name: str, law: dict[str, Any]) -> str:
    """Return a component's name, with the frequency at which its map is given if it has one."""
    ghz = law.get("of", law).get("reference_ghz")
    return f"{name} at {ghz:g} GHz" if ghz else name


def add_polarised_findings(tree: DataTree, findings: Findings) -> None:
    """Add a table of how bright each component's Q and U are on the region, and how well known."""
    if not (components := polarised_components(tree)):
        return
    maps, rows = tree["maps"].to_dataset(), []
    sample = slice(0, None, (maps.sizes["pixel"] // _SAMPLED_PIXELS) | 1)
    region = tree["masks"].dataset["region"][sample].values

    def planes(name: str, suffix: str = "") -> Array:
        names = [plane_name(name, plane) + suffix for plane in "QU"]
        values = np.array([maps[each][sample].values[region] for each in names if each in maps])
        return values[np.isfinite(values)].astype(float)

    for name, law in components.items():
        values, errors = planes(name), planes(name, "_rms")
        rows.append(
            [
                with_frequency(name, law),
                f"{np.sqrt(np.mean(values**2)):.3g}",
                f"{np.median(errors):.2g}" if errors.size else "",
                unit_label(maps[plane_name(name, "Q")].units),
            ]
        )
    headings = ["component", "rms, with noise", "typical error of a pixel", "unit"]
    findings.tables.append(TextTable("Q and U on the region", headings, rows))
    if unpolarised := [
        n for n in tree.attrs["config"]["model"]["components"] if n not in components
    ]:
        findings.statements.append(f"Taken to have no Q or U: {', '.join(unpolarised)}.")
