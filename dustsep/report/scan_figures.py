"""Draw χ² over each scan of the parameters, as in the hot/cold paper's Figures 2 and 3."""

from typing import Any

import numpy as np
from matplotlib.collections import PatchCollection
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from xarray import Dataset, DataTree

from dustsep.report.component_findings import grid_best, scans_in
from dustsep.report.drawing import Picture, picture, plain_numbers
from dustsep.report.text import pair_label, parameter_label
from dustsep.settings import Array

_SIZE = (4.45, 3.6)


def _label(scan: Dataset, axis: str) -> str:
    return parameter_label(axis, scan[axis].units)


def _edges(centres: Array) -> Array:
    if len(centres) == 1:
        return np.asarray(centres[0] + np.array([-0.5, 0.5]))
    middles = (centres[1:] + centres[:-1]) / 2
    return np.concatenate([[2 * centres[0] - middles[0]], middles, [2 * centres[-1] - middles[-1]]])


def _through_minimum(scan: Dataset) -> tuple[Dataset, list[str]]:
    """Return the slice of a scan along its longest one or two axes, and those axes' names.

    Any other axis is held at its value where χ² is lowest.
    """
    axes = [str(axis) for axis in scan["chi2"].dims]
    shown = sorted(axes, key=lambda axis: -scan.sizes[axis])[:2]
    shown = [axis for axis in axes if axis in shown and scan.sizes[axis] > 1] or axes[:1]
    lowest = np.unravel_index(np.nanargmin(scan["chi2"].values), scan["chi2"].shape)
    held = {axis: place for axis, place in zip(axes, lowest, strict=True) if axis not in shown}
    return scan[["chi2", "physical", "correlation"]].isel(held).load().sortby(shown), shown


def _pairs(scan: Dataset, axis: str) -> list[str]:
    """Return the correlations that say most about the scanned component, by name, best first."""
    pairs = list(scan["pair"].values)
    favourites = [pair for pair in pairs if axis.startswith(pair.partition("_x_")[2] + "_")]
    for component, pair in (("cold", "hot_x_cii"), ("hot", "cold_x_hi")):
        favourites = [pair] if axis.startswith(f"{component}_") else favourites
    return [pair for pair in favourites if pair in pairs] or pairs[:1]


def _excess_ticks(highest: float) -> list[float]:
    decades = int(np.log10(highest))
    return [0.0] + [10.0**power for power in range(1, decades + 1, 1 + decades // 7)]


def _hatch(axes: Any, x_edges: Array, y_edges: Array, unphysical: Array) -> None:
    """Hatch the unphysical cells, with one rectangle for each run of them in a column."""
    cells = []
    for column, left in enumerate(x_edges[:-1]):
        changes = np.flatnonzero(np.diff(unphysical[column], prepend=False, append=False))
        for low, high in y_edges[changes].reshape(-1, 2):
            cells.append(Rectangle((left, low), x_edges[column + 1] - left, high - low))
    style: Any = {"facecolor": (1, 1, 1, 0.35), "edgecolor": "0.2", "linewidth": 0, "hatch": "////"}
    axes.add_collection(PatchCollection(cells, **style))


def _plane(scan: Dataset, names: list[str], excess: Array, figure: Figure) -> tuple[Any, str]:
    axes = figure.add_axes((0.16, 0.14, 0.64, 0.77))
    x, y = (scan[name].values for name in names)
    highest = max(float(np.nanmax(excess)), 10.0)
    norm = SymLogNorm(10, linscale=0.5, vmin=min(float(np.nanmin(excess)), 0), vmax=highest)
    mesh = axes.pcolormesh(_edges(x), _edges(y), excess.T, norm=norm, cmap="YlOrRd")
    bar = figure.colorbar(mesh, figure.add_axes((0.82, 0.14, 0.03, 0.77)))
    bar.set_ticks(ticks := _excess_ticks(highest), labels=[plain_numbers(tick) for tick in ticks])
    bar.minorticks_off()
    bar.set_label("Δχ²", labelpad=0)
    _hatch(axes, _edges(x), _edges(y), ~scan["physical"].values)
    axes.set_ylabel(_label(scan, names[1]))
    for pair in _pairs(scan, names[0])[:1]:
        values = scan["correlation"].sel(pair=pair).values
        if np.isfinite(values).any() and np.nanmax(values) - np.nanmin(values) > 1e-4:
            levels = np.nanpercentile(values, [10, 30, 50, 70, 90])
            digits = int(np.clip(1 - np.log10(levels[-1] - levels[0] + 1e-5) // 1, 2, 4))
            lines = axes.contour(
                x, y, values.T, np.unique(levels.round(digits)), colors="navy", linewidths=0.8
            )
            axes.clabel(lines, fmt=f"%.{digits}f", fontsize=8)
            return axes, f" Contours: the correlation of {pair.replace('_x_', ' with ')}."
    return axes, ""


def _line(scan: Dataset, name: str, excess: Array, figure: Figure) -> tuple[Any, str]:
    axes, x = figure.add_axes((0.17, 0.14, 0.66, 0.77)), scan[name].values
    axes.plot(x, excess, "o-" if len(x) < 50 else "-", color="firebrick", markersize=3, label="Δχ²")
    axes.set_ylabel("Δχ²", color="firebrick")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.3g}".replace("e+0", "e"))
    axes.set_ylim(limits := axes.get_ylim())
    _hatch(axes, _edges(x), np.array(limits), ~scan["physical"].values[:, None])
    if pairs := _pairs(scan, name):
        twin = axes.twinx()
        for pair in pairs:
            twin.plot(x, scan["correlation"].sel(pair=pair), "--", label=pair_label(pair))
        twin.set_ylabel("correlation")
        twin.legend(loc="upper center", fontsize=8)
    return axes, " Dashed: correlations." * bool(pairs)


def scan_pictures(tree: DataTree) -> list[Picture]:
    """Return a picture of Δχ² for each scan of constant spectra that has any finite χ².

    Δχ² is measured from the best point, or from the lowest χ² of all scans if there is none yet. It
    is a curve for one scanned parameter and an image for more. Unphysical points are hatched.
    """
    scans = {
        name: scan
        for name, scan in scans_in(tree).items()
        if "correlation" in scan and np.isfinite(scan["chi2"]).any()
    }
    best = tree["best"] if "best" in tree.children else None
    on_grid = grid_best(tree)
    lowest = min((float(scan["chi2"].min()) for scan in scans.values()), default=0.0)
    pictures = []
    for name, whole in scans.items():
        scan, names = _through_minimum(whole)
        excess = scan["chi2"].values - (lowest if best is None else float(on_grid["chi2"]))
        figure = Figure(_SIZE)
        is_plane = len(names) == 2
        axes, about = (
            _plane(scan, names, excess, figure)
            if is_plane
            else _line(scan, names[0], excess, figure)
        )
        axes.locator_params(axis="x", nbins=5)
        axes.set(xlabel=_label(scan, names[0]), title=f"Scan {name}")
        if best is not None and not name.startswith("wide_"):
            place = [float(best[axis]) for axis in names] + [0.0]
            axes.plot(
                *place[:2],
                "*",
                color="white",
                mec="black",
                markersize=12,
                scalex=False,
                scaley=False,
            )
        held = [
            f" At {axis} = {float(scan[axis]):g}."
            for axis in whole["chi2"].dims
            if axis not in names
        ]
        caption = (
            f"χ² above the best scanned point. The star is the best point, which may lie off this plane. "
            f"Hatched: unphysical.{about}{''.join(held)}"
        )
        pictures.append(picture(f"scan_{name}", caption, figure))
    return pictures
