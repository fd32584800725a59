"""Name the band that spoils a component fit's χ², if one band does."""

import numpy as np
from xarray import DataTree

from dustsep.report.text import POOR_FIT, Findings
from dustsep.settings import Array

_LEFT_SHARE = 0.2  # a band is to blame if no more of the excess χ² than this is left without it
_LEAD = 2.0  # and if this many times as much is left without any other band
_NOISE_SIGMAS = 5.0
_MOST_SUSPECTS = 3


def reduced_chi2_without_each(residual: Array, response: Array) -> tuple[float, Array]:
    """Return the reduced χ² with all bands, and that without each band in turn.

    `residual` has shape (band, pixel) and `response` (band, component), both in units of the noise.
    Fitted amplitudes absorb much of a sensitive band's fault, and pass it on to the other bands'
    residuals. So the amplitudes are fitted again: with P the projection onto what they cannot
    explain, dropping band b lowers χ² by (P r)_b² / P_bb.
    """
    basis = np.linalg.qr(response)[0]
    projection = np.eye(len(response)) - basis @ basis.T
    squares = (projection @ residual).var(axis=1)
    freedom = len(response) - response.shape[1]
    drops = squares / np.maximum(projection.diagonal(), 1e-14)
    return squares.sum() / freedom, (squares.sum() - drops) / (freedom - 1)


def add_band_findings(tree: DataTree, findings: Findings) -> None:
    """Add a leading sentence if the fit is poor, and would be far better without one band."""
    if not {"best", "residuals"} <= tree.children.keys() or "response" not in tree["residuals"]:
        return
    best, node = tree["best"].to_dataset(), tree["residuals"].to_dataset()
    noise, response = node["noise_rms"].values[:, None], node["response"].values.T
    # With one spare band, the fit is perfect without any band, so none stands out.
    if (
        "chi2" not in best
        or best["chi2"] < POOR_FIT * best["dof"]
        or len(response) < response.shape[1] + 2
    ):
        return
    residual = node["residual"].values / noise
    region = tree["masks"].to_dataset()["region"].values.reshape(residual.shape[1], -1).all(axis=1)
    residual = residual[:, region & np.isfinite(residual).all(axis=0)]
    if residual.shape[1] < 2:
        return
    whole, without = reduced_chi2_without_each(residual, response / noise)
    floor = _NOISE_SIGMAS * np.sqrt(2 / residual.shape[1] / (len(response) - response.shape[1] - 1))
    left = np.maximum(without - 1, floor)
    suspects = node["band"].values[left < _LEAD * left.min()]
    if left.min() > _LEFT_SHARE * (whole - 1) or len(suspects) > _MOST_SUSPECTS:
        return
    findings.lead.append(
        f"The band {' or '.join(suspects)} spoils χ²: without it, the residual maps' reduced χ² falls "
        f"from {whole:.3g} to about {without.min():.2g}. Check its unit, frequency, frame, beam and "
        "noise, and whether the model has all that it sees."
    )
