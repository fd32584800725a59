"""Gather what a run found, which closes the terminal's output and also leads the report."""

from rich.console import Console
from rich.table import Table
from xarray import DataTree

from dustsep.report.band_findings import add_band_findings
from dustsep.report.component_findings import add_component_findings
from dustsep.report.cosmology_findings import add_cosmology_findings
from dustsep.report.mixture_findings import add_mixture_findings
from dustsep.report.multiband_findings import add_multiband_findings
from dustsep.report.native_findings import add_native_findings
from dustsep.report.polarised_findings import add_polarised_findings
from dustsep.report.spectra_findings import add_spectra_findings
from dustsep.report.text import Findings
from dustsep.report.varying_findings import add_varying_findings
from dustsep.report.verdict_findings import add_verdict_findings
from dustsep.results.known_faults import known_faults


def findings_of(tree: DataTree) -> Findings:
    """Return the findings of every analysis in a result, led by any fault that it is known to have."""
    findings = Findings(lead=known_faults(tree))
    if tree.attrs["status"] != "complete":
        findings.cautions.append(
            f"This run is not complete (status: {tree.attrs['status']}). "
            "The same command with the same output resumes it."
        )
    add_component_findings(tree, findings)
    add_band_findings(tree, findings)
    add_varying_findings(tree, findings)
    add_native_findings(tree, findings)
    add_polarised_findings(tree, findings)
    add_spectra_findings(tree, findings)
    add_cosmology_findings(tree, findings)
    add_verdict_findings(tree, findings)
    add_mixture_findings(tree, findings)
    add_multiband_findings(tree, findings)
    findings.statements += tree.attrs["notes"]
    return findings


def print_findings(findings: Findings, console: Console) -> None:
    """Print the findings' lead, tables, statements and cautions. Only the page shows `details`."""
    for lead in findings.lead:
        console.print(f"\n{lead}", style="bold yellow", soft_wrap=True)
    for text in findings.tables:
        table = Table(*text.headings, box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in text.rows:
            table.add_row(*row)
        console.print(f"\n{text.title}", style="bold", soft_wrap=True)
        console.print(table)
    console.print()
    for statement in findings.statements:
        console.print(statement, soft_wrap=True)
    for caution in findings.cautions:
        console.print(f"Caution: {caution}", style="yellow", soft_wrap=True)
