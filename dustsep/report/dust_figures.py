"""Draw the dust, as in the hot/cold paper's Figures 4, 5, 9, 10, 11, 14 to 19 and 20."""

from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from xarray import DataArray, Dataset, DataTree

from dustsep.report.drawing import COLOURS, Picture, log_axis, picture
from dustsep.report.sky_figures import colour_scale, displayed, map_figure, panel_figure
from dustsep.report.text import with_unit
from dustsep.report.varying_figures import parameter_figure
from dustsep.settings import Array

_SIZE = (4.45, 3.6)
_PANELS_ACROSS = 5


def _sed(dust: Dataset, frequencies: np.ndarray) -> Figure:
    figure = Figure(_SIZE)
    axes = figure.add_axes((0.16, 0.14, 0.8, 0.78))
    for index, name in enumerate(dust["dust"].values):
        low, high = dust["sed"].sel(dust=name).values
        axes.fill_between(
            dust["frequency"], low, high, color=COLOURS[index % len(COLOURS)], alpha=0.5, label=name
        )
    for ghz in frequencies:
        axes.axvline(ghz, color="0.75", linewidth=0.6, zorder=0)
    top = float(dust["sed"].max())
    axes.set(
        xlabel="frequency (GHz)",
        ylabel="rms (µK_RJ)",
        title="Dust spectra",
        ylim=(top / 1e4, 2 * top),
    )
    log_axis(
        axes,
        "x",
        [
            tick
            for tick in (10, 30, 100, 300, 1000, 3000)
            if dust["frequency"][0] < tick < dust["frequency"][-1]
        ],
    )
    log_axis(axes, "y")
    axes.legend(loc="lower center", fontsize=8, ncols=2)
    return figure


def _matrix(dust: Dataset) -> Figure:
    figure = Figure(_SIZE)
    names = dust["map"].values
    values = dust["correlation_matrix"].values
    axes = figure.add_axes((0.2, 0.17, 0.75, 0.75))
    axes.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1)
    for (row, column), value in np.ndenumerate(values):
        axes.text(
            column,
            row,
            f"{value:.2f}",
            ha="center",
            va="center",
            size=8,
            color="white" if abs(value) > 0.6 else "black",
        )
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set_title("Pearson's correlation")
    return figure


def _scatter(dust: Dataset, name: str, tracer: str, unit: str) -> Figure:
    x = dust["tracer_map"].sel(tracer=tracer).values
    y = dust["dust_at_tracer"].sel(dust_map=name, tracer=tracer).values
    figure, shown = Figure(_SIZE), (x > 0) & (y > 0)
    axes = figure.add_axes((0.16, 0.14, 0.66, 0.78))
    axes.set(
        xlabel=f"{tracer} ({unit})", ylabel=f"{name} (µK_RJ)", title=f"{name} against {tracer}"
    )
    if shown.sum() > 10:
        ends = [np.percentile(values[shown], [0.1, 100]) for values in (x, y)]
        edges = [np.geomspace(0.99 * low, 1.01 * high, 70) for low, high in ends]
        counts = np.histogram2d(x[shown], y[shown], edges)[0]
        mesh = axes.pcolormesh(*edges, counts.T, norm=LogNorm(1, max(2, counts.max())))
        log_axis(
            figure.colorbar(mesh, figure.add_axes((0.84, 0.14, 0.03, 0.78)), label="pixels").ax, "y"
        )
        log_axis(axes, "x")
        log_axis(axes, "y")
    return figure


def _tracer_pictures(dust: Dataset) -> list[Picture]:
    """For each free dust map, draw the tracer that it follows best and their scatter plot."""
    pictures, tracers = [], list(dust["tracer"].values)
    for name in dust["dust_map"].values if tracers else ():
        matches = dust["correlation_matrix"].sel(map=name, other_map=tracers).values
        tracer = tracers[np.nan_to_num(matches).argmax()]
        unit = "1e20 cm⁻²" if tracer == "hi" else "its own unit"
        figure = map_figure(
            tracer, displayed(dust["tracer_map"].sel(tracer=tracer)), "" if tracer != "hi" else unit
        )
        pictures.append(picture(f"tracer_{name}", f"The tracer that {name} follows best.", figure))
        caption = "At the tracer's resolution, where both are positive."
        pictures.append(picture(f"scatter_{name}", caption, _scatter(dust, name, tracer, unit)))
    return pictures


def _single_pictures(tree: DataTree) -> list[Picture]:
    pictures, nodes = [], tree["single_dust"].children if "single_dust" in tree.children else {}
    for key, title in (("T", "T"), ("beta", "β")):
        for source in (each for each in ("model", "data") if each in nodes):
            about = "the sum of the dust components" if source == "model" else "the cleaned bands"
            figure = parameter_figure(f"{title} of the {source}", nodes[source].to_dataset()[key])
            pictures.append(
                picture(
                    f"single_{key}_{source}", f"One modified blackbody, fitted to {about}.", figure
                )
            )
    return pictures


def _panel_places(kept: DataArray) -> Array:
    """Return the grid indices of the kept maps to show, of shape (panel, scan axis).

    They lie at a few evenly spread values of each axis.
    """
    sample = kept.isel(pixel=slice(0, None, max(1, kept.sizes["pixel"] // 12))).values
    places = np.argwhere(np.isfinite(sample).any(axis=-1))
    for axis in range(places.shape[1]) if len(places) else ():
        values = np.unique(places[:, axis])
        shown = values[np.linspace(0, len(values) - 1, _PANELS_ACROSS).round().astype(int)]
        places = places[np.isin(places[:, axis], shown)]
    return places[np.lexsort(places.T)][: _PANELS_ACROSS**2]


def _kept_figure(kept: DataArray, places: Array) -> Figure:
    maps = [kept[tuple(place)] for place in places]
    panels = [
        (", ".join(f"{float(each[axis]):.5g}" for axis in kept.dims[:-1]), displayed(each))
        for each in maps
    ]
    norm, colours = colour_scale(panels[len(panels) // 2][1])
    norm.vmin = min(norm.vmin or 0, 0)
    scale = (
        norm,
        colormaps[colours].with_extremes(under="cyan") if colours == "inferno" else colours,
    )
    columns = max(2, len(np.unique(places[:, 0])))
    return panel_figure(panels, columns, with_unit(str(kept.name), kept.units), scale)


def _kept_pictures(tree: DataTree, dust_maps: list[str]) -> Iterator[Picture]:
    for scan, node in tree["kept"].children.items() if "kept" in tree.children else ():
        for name in dust_maps:
            kept = node.to_dataset()[name]
            if len(places := _panel_places(kept)):
                caption = (
                    f"{name} at each ({', '.join(map(str, kept.dims[:-1]))}). Cyan is below zero."
                )
                yield picture(f"kept_{scan}_{name}", caption, _kept_figure(kept, places))


def dust_sections(tree: DataTree) -> dict[str, list[Picture]]:
    """Return the pictures of the dust by section title, or nothing if the result has no `/dust`.

    They show the components' spectra, shares and correlations with tracers, the fit of one modified
    blackbody, and the maps that were kept across the scans.
    """
    if "dust" not in tree.children:
        return {}
    dust = tree["dust"].to_dataset().load()
    caption = (
        "Each dust component's rms on the faintest 70% to 94% of the sky. Lines mark the bands."
    )
    pictures = [
        picture("sed", caption, _sed(dust, np.unique(tree["best/frequency"]))),
        picture(
            "correlations", "On the region, at the coarser resolution of each pair.", _matrix(dust)
        ),
        *_tracer_pictures(dust),
    ]
    if dust.sizes["dust"] > 1:
        panels = [(name, displayed(dust["share"].sel(dust=name))) for name in dust["dust"].values]
        figure = panel_figure(
            panels, 2, "share of the dust at 545 GHz", (Normalize(-0.8, 0.8), "RdBu_r")
        )
        pictures.append(picture("shares", "Each component's part in all the dust.", figure))
    kept = list(_kept_pictures(tree, list(dust["dust_map"].values)))
    return {
        "Dust and its tracers": pictures,
        "One modified blackbody": _single_pictures(tree),
        "Maps across the scans": kept,
    }
