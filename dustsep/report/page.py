"""Write `report.html`, one page that needs no other file and no network."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import yaml
from xarray import DataTree

from dustsep.report.cosmology_figures import cosmology_pictures
from dustsep.report.drawing import STYLE, Picture, Sections
from dustsep.report.dust_figures import dust_sections
from dustsep.report.fit_figures import fit_sections
from dustsep.report.mixture_figures import mixture_sections
from dustsep.report.multiband_figures import multiband_pictures
from dustsep.report.painter import SharedDrawing
from dustsep.report.polarised_figures import polarised_pictures
from dustsep.report.scan_figures import scan_pictures
from dustsep.report.sky_figures import component_pictures, mask_picture, native_pictures
from dustsep.report.spectra_figures import spectra_pictures
from dustsep.report.text import Findings
from dustsep.report.varying_figures import varying_pictures
from dustsep.results.earlier_files import is_figure, is_page
from dustsep.results.layout import FIGURES, REPORT_NAME
from dustsep.results.ownership import OwnFiles

Part = Callable[[DataTree], Sections]


def _section(title: str, draw: Callable[[DataTree], list[Picture]]) -> Part:
    return lambda tree: {title: draw(tree)}


_OF_ANY_RESULT = (
    mixture_sections,
    _section("All bands at once", multiband_pictures),
    _section("The tensor-to-scalar ratio", cosmology_pictures),
    _section("Scans", scan_pictures),
    _section("Maps at native resolution", native_pictures),
)
# These can be drawn apart, and are in the order of the page.
PARTS: tuple[Part, ...] = (
    *_OF_ANY_RESULT,
    _section("Polarisation", polarised_pictures),
    _section("Angular spectra", spectra_pictures),
    _section("Spectra that vary", varying_pictures),
    _section(
        "Maps at the best point", lambda tree: [*component_pictures(tree), mask_picture(tree)]
    ),
    dust_sections,
    fit_sections,
)


def draw_part(tree: DataTree, part: int) -> Sections:
    """Return the sections of one of `PARTS` that have any picture."""
    has_maps = tree.attrs["status"] == "complete" and "maps" in tree.children
    with matplotlib.rc_context(STYLE):
        sections = PARTS[part](tree) if has_maps or part < len(_OF_ANY_RESULT) else {}
    return {title: pictures for title, pictures in sections.items() if pictures}


def write_page(
    folder: Path,
    findings: Findings,
    sections: Sections,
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


def write_report(
    tree: DataTree, findings: Findings, folder: Path, shared: SharedDrawing | None = None
) -> Path:
    """Draw every figure of a result, write the report in `folder`, and return the page's path."""
    OwnFiles(folder).check({folder / REPORT_NAME: is_page})  # drawing can take minutes
    draw, count = partial(draw_part, tree), len(PARTS)
    parts = shared.finish(count, draw) if shared else map(draw, range(count))
    sections = {title: pictures for part in parts for title, pictures in part.items()}
    return write_page(folder, findings, sections, tree.attrs["versions"], tree.attrs["config"])
