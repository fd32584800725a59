"""The findings of a multiband fit."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.claims import stored_evidence, verdict
from dustsep.report.mixture_findings import summary
from dustsep.report.text import Findings, TextTable, with_error
from dustsep.sampling.diagnostics import EMPTY_POINTS

_SLOPE_SIGMAS = 4.0


def _slopes_differ(draws: Dataset) -> bool:
    slopes = np.swapaxes(np.concatenate(draws["slope"].values), 0, 1)
    gaps = (a - b for a, b in combinations(slopes, 2))
    return all((abs(gap.mean(axis=0)) > _SLOPE_SIGMAS * gap.std(axis=0)).any() for gap in gaps)


def _claim(own: Dataset, draws: Dataset, is_empty: np.ndarray) -> str:
    singles = {
        label: stored_evidence(own.sel(model=label), "model_") for label in own["model"].values[1:]
    }
    doubts = {
        "a population is empty": is_empty.any(),
        "the fit has not converged": not own["converged"],
        "populations share their slopes, and differ in scatter or offset": not _slopes_differ(
            draws
        ),
    }
    return verdict(len(is_empty), stored_evidence(own), singles, doubts)[1]


def _cautions(own: Dataset, draws: Dataset, ranges: dict[str, list[float]]) -> Iterator[str]:
    if not own["converged"]:
        yield f"The chains have not converged (R̂ = {float(own['r_hat']):.3f}); raise sampler.draws."
    if own["rival_maxima"]:
        yield "Another maximum lies within 10 of the best in ln Z."
    dof = own.sizes["band"] - 2
    if (own["spectrum_chi2"] > dof + 5 * np.sqrt(2 * dof + 1)).any():
        yield "One modified blackbody fits a population's slopes poorly, so its T and β errors are widened."
    if any(np.isin(draws[key], ranges[f"{key}_range"]).any() for key in ("T", "beta")):
        yield "A population's T or β reaches an end of its range under model.spectra."


def add_multiband_findings(tree: DataTree, findings: Findings) -> None:
    if "multiband" not in tree.children:
        return
    own = tree["multiband"].to_dataset()
    draws = tree["multiband/posterior"].to_dataset().load()
    is_empty = own["probability"].sum("pixel").values < EMPTY_POINTS
    findings.statements.append(
        f"All bands at once, on {int(own['points']):,} pixels: {_claim(own, draws, is_empty)}."
    )
    each = [draws.isel(population=index) for index in range(own.sizes["population"])]
    dof = own.sizes["band"] - 2
    rows = [
        [
            str(index),
            *(summary(one[name].values) for name in ("fraction", "T", "beta")),
            f"{chi2:.1f}",
        ]
        for index, (one, chi2) in enumerate(zip(each, own["spectrum_chi2"].values, strict=True))
    ]
    slopes = [
        [band, *(summary(one["slope"].sel(band=band).values) for one in each)]
        for band in own["band"].values
    ]
    evidence = zip(
        *(own[key].values for key in ("model", "model_ln_evidence", "model_ln_evidence_error")),
        strict=True,
    )
    findings.tables += [
        TextTable(
            "Populations", ["population", "fraction", "T (K)", "β", f"χ² on {dof} dof"], rows
        ),
        TextTable(
            f"Slopes against {own.attrs['reference']}",
            ["band", *(f"population {r[0]}" for r in rows)],
            slopes,
        ),
        TextTable(
            "Evidence",
            ["model", "ln Z"],
            [[name, with_error(*values)] for name, *values in evidence],
        ),
    ]
    ranges = tree.attrs["config"]["model"]["spectra"]
    findings.cautions += _cautions(own, draws.isel(population=~is_empty), ranges)
