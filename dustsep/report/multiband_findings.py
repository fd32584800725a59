"""The findings of a multiband fit."""

from itertools import combinations

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.mixture_findings import DECISIVE, summary
from dustsep.report.text import Findings, TextTable, with_error

_EMPTY_POINTS = 5
_SLOPE_SIGMAS = 4.0


def _claim(own: Dataset, draws: Dataset) -> str:
    count, names = own.sizes["population"], list(own["model"].values)
    if count == 1 or "k1_proportional" not in names:
        return (
            "one population was fitted"
            if count == 1
            else "no claim: the one-population rival was not fitted"
        )
    rival = 1 + int(own["model_ln_evidence"].values[1:].argmax())
    gap = float(own["ln_evidence"] - own["model_ln_evidence"][rival])
    error = np.hypot(float(own["ln_evidence_error"]), float(own["model_ln_evidence_error"][rival]))
    against = f"Δln Z = {gap:+,.1f} against {names[rival]}"
    if gap < DECISIVE + 3 * error:
        return f"no evidence for {count} populations: {against}"
    if (own["probability"].sum("pixel") < _EMPTY_POINTS).any():
        return f"no claim, as a population is empty: {against}"
    if not own["converged"]:
        return f"no claim, as the fit has not converged: {against}"
    slopes = np.swapaxes(np.concatenate(draws["slope"].values), 0, 1)
    if not all(
        (abs((a - b).mean(axis=0)) > _SLOPE_SIGMAS * (a - b).std(axis=0)).any()
        for a, b in combinations(slopes, 2)
    ):
        return f"no claim, as populations share their slopes, and differ in scatter or offset: {against}"
    return f"{count} populations: {against}"


def add_multiband_findings(tree: DataTree, findings: Findings) -> None:
    if "multiband" not in tree.children:
        return
    own = tree["multiband"].to_dataset()
    draws = tree["multiband/posterior"].to_dataset().load()
    findings.statements.append(
        f"All bands at once, on {int(own['points']):,} pixels: {_claim(own, draws)}."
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
    spectra = tree.attrs["config"]["model"]["spectra"]
    faults = {
        f"The chains have not converged (R̂ = {float(own['r_hat']):.3f}); raise sampler.draws.": not own[
            "converged"
        ],
        "Another maximum lies within 10 of the best in ln Z.": own["rival_maxima"],
        "One modified blackbody fits a population's slopes poorly, so its T and β errors are widened.": (
            own["spectrum_chi2"] > dof + 5 * np.sqrt(2 * dof + 1)
        ).any(),
        "A population's T or β reaches an end of its range under model.spectra.": any(
            np.isin(draws[key], spectra[f"{key}_range"]).any() for key in ("T", "beta")
        ),
    }
    findings.cautions += [text for text, applies in faults.items() if applies]
