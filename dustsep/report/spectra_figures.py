"""Draw each component's angular spectra, and the CMB's beside those of ΛCDM."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from xarray import Dataset, DataTree

from dustsep.report.cosmology_findings import simulated_r
from dustsep.report.drawing import COLOURS, Picture, log_axis, picture, plain_numbers
from dustsep.report.polarised_findings import with_frequency
from dustsep.report.spectra_findings import (
    AUTO_MODES,
    band_powers,
    binned,
    cmb_theory,
    power_factor,
    power_unit,
    spectra_in,
)
from dustsep.settings import Array

_LIMIT_SIGMAS = 2.0
_ELL_TICKS = (2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)


def multipole_axis(axes: Any, ell: Array) -> None:
    """Make the x axis a logarithmic one of ℓ that spans these bins."""
    log_axis(axes, "x", _ELL_TICKS)
    axes.set(xlabel="ℓ", xlim=(ell.min() / 1.2, ell.max() * 1.2))


def _draw_auto(axes: Any, ell: Array, power: Array, error: Array) -> None:
    """On a logarithmic axis, a bin whose error bar would pass 0 is drawn as an upper limit."""
    is_seen = power > error
    axes.errorbar(ell[is_seen], power[is_seen], error[is_seen], fmt="o", ms=3, color=COLOURS[1])
    limits = np.maximum(power, 0) + _LIMIT_SIGMAS * error
    axes.plot(ell[~is_seen], limits[~is_seen], "v", ms=4, color=COLOURS[1], fillstyle="none")
    if (limits > 0).any():
        log_axis(axes, "y")
        low, high = axes.get_ylim()
        margin = max(1, np.sqrt(10 * low / high))
        axes.set_ylim(low / margin, high * margin)
        if high < 100 * low:  # powers of ten alone would leave too few labels
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def _figure(title: str, node: Dataset, theory: dict[str, Array]) -> Figure:
    modes, ell = list(map(str, node["mode"].values)), node["ell"].values
    columns = min(3, len(modes))
    rows = -(-len(modes) // columns)
    width, height = 3.4 * columns + 1, 2.7 * rows + 0.3
    figure = Figure((width, height))
    # Fixed margins, as a constrained layout would draw the figure three times.
    figure.subplots_adjust(
        0.85 / width, 0.45 / height, 1 - 0.15 / width, 1 - 0.28 / height, 0.32, 0.34
    )
    for index, mode in enumerate(modes):
        axes = figure.add_subplot(rows, columns, index + 1, title=f"{title}: {mode}")
        if mode in theory:
            each = np.arange(2, min(len(theory[mode]), int(1.2 * ell.max()) + 2))
            axes.plot(each, theory[mode][each] * power_factor(each), color="0.6", lw=1)
            means = binned(node, theory).sel(mode=mode) * power_factor(ell)
            axes.plot(ell, means, "_", color="black")
        if "cross_cl" in node:
            crossed = node["cross_cl"].sel(mode=mode) * power_factor(ell)
            is_shown = (crossed > 0) | (mode not in AUTO_MODES)
            axes.plot(1.04 * ell, crossed.where(is_shown), "x", ms=4, color=COLOURS[2])
        if mode in AUTO_MODES:
            _draw_auto(axes, ell, *band_powers(node, mode))
        else:
            axes.axhline(0, color="0.8", lw=0.8)
            power, error = band_powers(node, mode)
            axes.errorbar(ell, power, error, fmt="o", ms=3, color=COLOURS[1])
            axes.yaxis.set_major_formatter(lambda value, _: plain_numbers(round(value, 12)))
        multipole_axis(axes, ell)
        if index % columns == 0:
            axes.set_ylabel(f"ℓ(ℓ + 1) C_ℓ / 2π ({power_unit(node)})")
    return figure


def spectra_pictures(tree: DataTree) -> list[Picture]:
    """Return a picture of each component's spectra, with a panel for each mode."""
    pictures, config = [], tree.attrs["config"]
    for name, node in spectra_in(tree).items():
        law, theory = config["model"]["components"][name], cmb_theory(tree, name, node)
        caption = (
            f"The angular spectra of {with_frequency(name, law)} on the region, with the noise, the "
            f"beam and the mask taken out. A triangle is a {_LIMIT_SIGMAS:g}σ upper limit."
        )
        caption += (
            " The errors include cosmic variance."
            if "cl_rms_this_sky" in node
            else " The errors are those of this one sky, with no cosmic variance."
        )
        if "cross_cl" in node:
            caption += (
                " Orange crosses are from the data's splits, and need no model of the noise: if they "
                "part from the points, the stated noise is wrong."
            )
        if theory:
            r = simulated_r(tree) or 0.0
            caption += (
                f" The line is Planck 2018's ΛCDM with r = {r:g}, and is not fitted; the dashes are "
                "its mean in each bin. Points well above them suggest foregrounds that were left in."
            )
            caption += " Parity makes TB and EB 0." * ("EB" in node["mode"])
        pictures.append(picture(f"spectra_{name}", caption, _figure(name, node, theory)))
    return pictures
