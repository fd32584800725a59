"""Write `report.html`, one page that needs no other file and no network."""

from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import yaml
from xarray import DataTree

from dustsep.report.cosmology_figures import cosmology_pictures
from dustsep.report.drawing import STYLE, Picture
from dustsep.report.dust_figures import dust_sections
from dustsep.report.fit_figures import fit_sections
from dustsep.report.mixture_figures import mixture_sections
from dustsep.report.multiband_figures import multiband_pictures
from dustsep.report.polarised_figures import polarised_pictures
from dustsep.report.scan_figures import scan_pictures
from dustsep.report.sky_figures import component_pictures, mask_picture, native_pictures
from dustsep.report.spectra_figures import spectra_pictures
from dustsep.report.text import Findings
from dustsep.report.varying_figures import varying_pictures
from dustsep.results.earlier_files import is_figure, is_page
from dustsep.results.layout import FIGURES, REPORT_NAME
from dustsep.results.ownership import OwnFiles


def _sections(tree: DataTree) -> dict[str, list[Picture]]:
    sections = mixture_sections(tree) | {
        "All bands at once": multiband_pictures(tree),
        "The tensor-to-scalar ratio": cosmology_pictures(tree),
        "Scans": scan_pictures(tree),
        "Maps at native resolution": native_pictures(tree),
    }
    if tree.attrs["status"] == "complete" and "maps" in tree.children:
        sections["Polarisation"] = polarised_pictures(tree)
        sections["Angular spectra"] = spectra_pictures(tree)
        sections["Spectra that vary"] = varying_pictures(tree)
        sections["Maps at the best point"] = [*component_pictures(tree), mask_picture(tree)]
        sections |= dust_sections(tree) | fit_sections(tree)
    return {title: pictures for title, pictures in sections.items() if pictures}


def write_page(
    folder: Path,
    findings: Findings,
    sections: dict[str, list[Picture]],
    versions: dict[str, str],
    config: Any,
) -> Path:
    """Write `report.html` in `folder`, and return its path.

    `sections` maps each title to its pictures, which the page embeds. They are also written to
    `figures/` as PNG files of their own. If a file of the user's has one of these names,
    `UserError` is raised and nothing is written.
    """
    own = OwnFiles(folder)
    figures = {
        folder / FIGURES / f"{picture.name}.png": picture.png
        for pictures in sections.values()
        for picture in pictures
    }
    own.check({folder / REPORT_NAME: is_page} | dict.fromkeys(figures, is_figure))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dustsep.report", "."), autoescape=True
    )
    page = environment.get_template("page.html").render(
        name=folder.absolute().name,
        findings=findings,
        sections=sections,
        versions=versions,
        config=config
        and yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True),
    )
    for path, content in (figures | {folder / REPORT_NAME: page.encode()}).items():
        with own.replacing(path) as draft:
            draft.write_bytes(content)
    return folder / REPORT_NAME


def write_report(tree: DataTree, findings: Findings, folder: Path) -> Path:
    """Draw every figure of a result, write the report in `folder`, and return the page's path."""
    OwnFiles(folder).check({folder / REPORT_NAME: is_page})  # drawing can take minutes
    with matplotlib.rc_context(STYLE):
        sections = _sections(tree)
    return write_page(folder, findings, sections, tree.attrs["versions"], tree.attrs["config"])
