"""The findings of a multiband fit."""

from collections.abc import Iterator

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.mixture_checks import faults_of
from dustsep.report.mixture_findings import add_label_and_angle_tests, summary
from dustsep.report.text import Findings, TextTable
from dustsep.sampling.diagnostics import EMPTY_POINTS


def _spectrum_cautions(
    own: Dataset, draws: Dataset, ranges: dict[str, list[float]]
) -> Iterator[str]:
    dof, is_filled = own.sizes["band"] - 2, own["probability"].sum("pixel").values >= EMPTY_POINTS
    if (own["spectrum_chi2"] > dof + 5 * np.sqrt(2 * dof + 1)).any():
        yield "One modified blackbody fits a population's slopes poorly, so its T and β errors are widened."
    if any(
        np.isin(draws[key][..., is_filled], ranges[f"{key}_range"]).any() for key in ("T", "beta")
    ):
        yield "A population's T or β reaches an end of its range under model.spectra."


def add_multiband_findings(tree: DataTree, findings: Findings) -> None:
    """Add the slopes of the quoted model in every band, and any spectra."""
    if "multiband" not in tree.children:
        return
    own, draws = (
        tree.children["multiband"].to_dataset(),
        tree["multiband/posterior"].to_dataset().load(),
    )
    each = [draws.isel(population=index) for index in range(own.sizes["population"])]
    rows = [
        [title, *(summary(one[name].values) for one in each)]
        for name, title in {"fraction": "fraction", "T": "T (K)", "beta": "β"}.items()
        if name in draws
    ]
    if "spectrum_chi2" in own:
        title = f"χ² of a blackbody, on {own.sizes['band'] - 2} dof"
        rows.append([title, *(f"{chi2:.1f}" for chi2 in own["spectrum_chi2"].values)])
        findings.cautions += _spectrum_cautions(
            own, draws, tree.attrs["config"]["model"]["spectra"]
        )
    rows += [
        [f"slope of {band}", *(summary(one["slope"].sel(band=band).values) for one in each)]
        for band in own["band"].values
    ]
    title = f"Lines against {own.attrs['reference']}, on {int(own['points']):,} pixels"
    findings.tables.append(
        TextTable(title, ["", *(f"population {i}" for i in range(len(each)))], rows)
    )
    add_label_and_angle_tests("All bands", own, findings)
    findings.cautions += [f"All bands: {fault}." for fault in faults_of(tree.children["multiband"])]
