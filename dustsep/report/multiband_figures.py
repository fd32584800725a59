"""The figures of a multiband fit."""

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from xarray import Dataset, DataTree

from dustsep.report.drawing import COLOURS, Picture, picture
from dustsep.report.mixture_figures import axis_name, label_caption, population_map

_POINTS, _COLUMNS = 4000, 3


def _lines(own: Dataset, draws: Dataset) -> Figure:
    shown = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(own["x"].values)))[
        :_POINTS
    ]
    x, shares = own["x"].values[shown], own["probability"].values[:, shown]
    colours = np.clip(shares.T @ to_rgba_array(COLOURS[: len(shares)]), 0, 1)
    slope, offset, fraction = (
        draws[key].values.mean(axis=(0, 1)) for key in ("slope", "offset", "fraction")
    )
    rows = -(-own.sizes["band"] // _COLUMNS)
    ends = np.array([x.min(), x.max()])
    main = fraction.argmax()
    figure = Figure((3.7 * _COLUMNS, 2.7 * rows), layout="constrained")
    for index, band in enumerate(own["band"].values):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1, title=band)
        slopes, offsets = slope[:, index], offset[:, index]
        axes.scatter(
            x,
            own["y"][index].values[shown] - offsets[main] - slopes[main] * x,
            2,
            colours,
            linewidths=0,
        )
        for line, colour in enumerate(COLOURS[: len(shares)]):
            axes.plot(
                ends,
                offsets[line] - offsets[main] + (slopes[line] - slopes[main]) * ends,
                color=colour,
            )
        axes.set(
            xlabel=f"{axis_name(own, 'reference')} (MJy/sr)", ylabel="less the main line (MJy/sr)"
        )
    return figure


def _spectra(draws: Dataset) -> Figure:
    count = draws.sizes["population"]
    figure = Figure((3.3 * count, 3.0), layout="constrained")
    for index, colour in enumerate(COLOURS[:count]):
        axes = figure.add_subplot(
            1, count, index + 1, xlabel="T (K)", ylabel="β", title=f"population {index}"
        )
        temperature, beta = (
            draws[key].values[..., index].ravel()[:_POINTS] for key in ("T", "beta")
        )
        axes.scatter(temperature, beta, 2, colour)
    return figure


def multiband_pictures(tree: DataTree) -> list[Picture]:
    """Draw the lines in each band, any spectra, and the map of the labels."""
    if "multiband" not in tree.children:
        return []
    own = tree.children["multiband"].to_dataset()
    draws = tree["multiband/posterior"].to_dataset()
    pictures = [
        picture(
            "multiband_lines",
            "Each band, with pixels coloured by their probabilities.",
            _lines(own, draws),
        ),
    ]
    if "T" in draws:
        caption = "Draws of each population's mean spectrum."
        pictures.append(picture("multiband_spectra", caption, _spectra(draws)))
    if own.sizes["population"] > 1:
        figure = population_map("All bands", own["significance"])
        pictures.append(
            picture("multiband_populations", label_caption(tree.children["multiband"]), figure)
        )
    return pictures
