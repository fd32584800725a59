"""Draw the maps of parameters that vary over the sky, and the evidence of their layouts."""

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from xarray import DataArray, Dataset, DataTree

from dustsep.report.component_findings import scans_in
from dustsep.report.drawing import Picture, picture, plain_numbers
from dustsep.report.sky_figures import displayed, map_figure
from dustsep.report.text import parameter_label


def parameter_figure(title: str, stored: DataArray) -> Figure:
    """Draw a parameter's map, on a linear scale that spans most of its own values."""
    values = displayed(stored)
    ends = np.nanpercentile(values, [1, 99]) if np.isfinite(values).any() else np.zeros(2)
    return map_figure(
        title, values, stored.units, (Normalize(*ends + np.array([-1e-3, 1e-3])), "viridis")
    )


def _evidence_figure(scan: Dataset) -> Figure:
    """Along the longest axis, with the others at their best for each of its values."""
    axis = max(map(str, scan["ln_evidence"].dims), key=lambda name: scan.sizes[name])
    evidence = scan["ln_evidence"].load().sortby(axis)
    below = evidence.max() - evidence.max([each for each in evidence.dims if each != axis])
    figure = Figure((4.45, 3.6))
    axes = figure.add_axes((0.2, 0.14, 0.75, 0.78))
    axes.plot(below.values, "o-")
    axes.set_xticks(range(len(below)), [f"{value:g}" for value in below[axis].values])
    axes.set_yscale("symlog", linthresh=10)
    axes.set(
        xlabel=parameter_label(axis, scan[axis].units),
        ylabel="ln Z below the best",
        ylim=(-1, 3 * float(below.max()) + 10),
    )
    axes.yaxis.set_major_formatter(plain_numbers)
    return figure


def varying_pictures(tree: DataTree) -> list[Picture]:
    """Return pictures of each field and its rms, of the one dust that would do, and of the scans."""
    pictures = []
    for name in tree["fields"].to_dataset()["field"].values if "fields" in tree.children else ():
        maps, label = tree["maps"].to_dataset(), parameter_label(name, "1")
        rms = map_figure(f"error of {label}", displayed(maps[f"{name}_rms"]), maps[name].units)
        pictures.append(
            picture(f"map_{name}", f"{label}: best fit.", parameter_figure(label, maps[name]))
        )
        pictures.append(
            picture(
                f"map_{name}_rms", "Where the error is large, the map shows mostly the prior.", rms
            )
        )
    for key, title in (("T", "T"), ("beta", "β")) if "one_dust" in tree.children else ():
        if (stored := tree["one_dust"].to_dataset()[key]).ndim:
            caption = "One dust with this map fits as well as two."
            pictures.append(
                picture(
                    f"one_dust_{key}", caption, parameter_figure(f"{title} of one dust", stored)
                )
            )
    for name, scan in scans_in(tree).items():
        if "correlation" not in scan:
            pictures.append(
                picture(f"scan_{name}", "The data prefer the lowest point.", _evidence_figure(scan))
            )
    return pictures
