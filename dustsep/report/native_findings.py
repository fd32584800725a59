"""Summarise the solve with each band at its native resolution."""

from xarray import DataTree

from dustsep.report.text import Findings, TextTable, with_error


def add_native_findings(tree: DataTree, findings: Findings) -> None:
    """Add the band limits, beams, gains and χ² of `/native` to the findings, if the result has it.

    A solve that has not converged adds a caution.
    """
    if "native" not in tree.children:
        return
    own = tree["native"].to_dataset()
    columns = (own[key].values for key in ("component", "lmax", "fwhm"))
    rows = [[name, str(lmax), f"{fwhm:.4g}′"] for name, lmax, fwhm in zip(*columns, strict=True)]
    findings.tables.append(
        TextTable("Maps at native resolution", ["component", "band limit", "beam"], rows)
    )
    if "gain_rms" in own and (fitted := own["gain_rms"].values > 0).any():
        gains = zip(*(own[key].values[fitted] for key in ("band", "gain", "gain_rms")), strict=True)
        rows = [[name, with_error(gain, rms)] for name, gain, rms in gains]
        findings.tables.append(TextTable("Gains at native resolution", ["band", "gain"], rows))
    findings.statements.append(
        f"The native solve leaves χ² = "
        f"{float(own['chi2'].sum() / own['band_pixels'].sum()):.3f} for each pixel of each band."
    )
    if not own["converged"]:
        findings.cautions.append("The native solve has not converged: do not use /native.")
