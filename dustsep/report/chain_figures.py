"""Draw trace and corner plots of Markov chains."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from dustsep.settings import Array

_TRACE_POINTS = 250
_BINS = 24


def _range_labels(values: Array) -> tuple[list[float], list[str]]:
    """Return ticks at the 10th and 90th percentiles, and labels with enough digits to differ."""
    low, high = np.percentile(values, [10, 90])
    digits = int(
        np.clip(np.log10(max(abs(low), abs(high), 1e-300) / max(high - low, 1e-300)) + 2.3, 2, 9)
    )
    ticks = [float(f"{value:.{digits}g}") for value in (low, high)]
    return ticks, [f"{tick:.{digits}g}" for tick in ticks]


def trace_figure(draws: Mapping[str, Array]) -> Figure:
    """Plot each parameter against the draw's number, with one line for each chain.

    `draws` maps each parameter's label to an array of shape (chain, draw). Long chains are thinned.
    """
    height = 0.62 * len(draws) + 0.55
    figure = Figure((5.4, height))
    for row, (name, values) in enumerate(reversed(list(draws.items()))):
        axes = figure.add_axes((0.3, (0.48 + 0.62 * row) / height, 0.67, 0.56 / height))
        steps = np.arange(values.shape[1])[:: -(-values.shape[1] // _TRACE_POINTS)]
        axes.plot(steps, values[:, steps].T, linewidth=0.4)
        axes.set_yticks(*_range_labels(values), fontsize=7)
        axes.text(-0.43, 0.5, name, transform=axes.transAxes, va="center")
        axes.set(xticks=[]) if row else axes.set(xlabel="draw")
    return figure


def corner_figure(draws: Mapping[str, Array]) -> Figure:
    """Plot the posterior's histogram for each parameter and for each pair of parameters.

    `draws` maps each parameter's label to an array of shape (chain, draw). All panels are tiles of
    one image, because separate axes for each would take seconds to draw.
    """
    names, count, tile = list(draws), len(draws), _BINS + 2
    flat = [values.ravel() for values in draws.values()]
    limits = [
        np.percentile(values, [0.2, 99.8]) + np.array([0, 1e-300 + 1e-12 * abs(values[0])])
        for values in flat
    ]
    size = 0.75 * count + 1.35
    figure = Figure((size, size))
    axes = figure.add_axes((1.2 / size, 1.2 / size, 1 - 1.3 / size, 1 - 1.3 / size))
    image, ticks, labels = np.full((count * tile,) * 2, np.nan), [], []
    for column, (values, (low, high)) in enumerate(zip(flat, limits, strict=True)):
        left = column * tile + 1
        heights = np.histogram(values, _BINS, (low, high))[0]
        base = (count - 1 - column) * tile + 1
        axes.stairs(
            base + heights / heights.max() * _BINS,
            left + np.arange(_BINS + 1),
            baseline=base,
            color="navy",
        )
        for row in range(column + 1, count):
            counts = np.histogram2d(flat[row], values, _BINS, [limits[row], (low, high)])[0]
            bottom = (count - 1 - row) * tile + 1
            image[bottom : bottom + _BINS, left : left + _BINS] = counts / counts.max()
        places, texts = _range_labels(values)
        ticks.append((np.array(places) - low) / (high - low) * _BINS + 1)
        labels.append(texts)
        axes.text(
            left + _BINS / 2, -0.8 / 0.75 * tile, names[column], ha="center", va="top", size=8
        )
        if column:
            axes.text(
                -1.05 / 0.75 * tile,
                base + _BINS / 2,
                names[column],
                va="center",
                size=8,
                rotation=90,
            )
    axes.imshow(
        image, cmap="Blues", vmin=-0.05, origin="lower", extent=(0, count * tile, 0, count * tile)
    )
    axes.set_xticks(
        np.ravel([t + i * tile for i, t in enumerate(ticks)]),
        np.ravel(labels),
        rotation=90,
        fontsize=7,
    )
    heights = np.ravel([t + (count - 1 - i) * tile for i, t in enumerate(ticks)])
    axes.set_yticks(heights[2:], np.ravel(labels)[2:], fontsize=7)
    axes.set(xlim=(0, count * tile), ylim=(0, count * tile))
    axes.spines[:].set_visible(False)
    return figure
