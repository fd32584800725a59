"""The mixture paper's Figures 2 to 7."""

from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgb
from matplotlib.figure import Figure
from xarray import Dataset, DataTree

from dustsep.report.chain_figures import corner_figure, trace_figure
from dustsep.report.drawing import COLOURS, Picture, log_axis, picture
from dustsep.report.mixture_checks import is_paper_fit, is_polarised, models_of, pairs_in
from dustsep.report.mixture_findings import HOT_SHARE_CAUTION
from dustsep.report.sky_figures import displayed, map_figure
from dustsep.report.text import pair_label, with_unit
from dustsep.settings import Array

_POINTS_SHOWN = 12_000
_SIGMA_LIMIT = 3.0
_TWO = LinearSegmentedColormap.from_list("two", [COLOURS[0], "white", COLOURS[1]])


def axis_name(data: Dataset, key: str) -> str:
    """Name the map that the attribute `key` gives, and say if it is the polarisation."""
    return f"{data.attrs[key]}{', polarised' * is_polarised(data)}"


def _scatter(title: str, data: Dataset, node: DataTree) -> Figure:
    """The points of `data`, coloured by the probabilities of `node`, and under them the residuals."""
    used = np.flatnonzero(np.isfinite(data["x"].values))
    used = used[:: -(-len(used) // _POINTS_SHOWN)]
    x, y, sigma_x, sigma_y = (data[key].values[used] for key in ("x", "y", "sigma_x", "sigma_y"))
    probability = node.to_dataset()["probability"].values[:, used]
    means = node["posterior"].to_dataset().mean(["chain", "draw"])
    colours = probability.T @ [to_rgb(colour) for colour in COLOURS[: len(probability)]]
    # Outliers are grey.
    colours = np.clip(colours + 0.6 * (1 - probability.sum(axis=0))[:, None], 0, 1)
    main = means.isel(population=int(np.argmax(means["fraction"].values)))
    figure, ends = Figure((4.45, 4.2)), np.percentile(x, [0, 99.8])
    top = figure.add_axes((0.17, 0.47, 0.79, 0.46))
    bottom = figure.add_axes((0.17, 0.12, 0.79, 0.32))
    for axes, slope, offset in (
        (top, 0.0, 0.0),
        (bottom, float(main["slope"]), float(main["offset"])),
    ):
        values = y - slope * x - offset
        axes.scatter(x, values, s=3, c=colours, linewidths=0)
        for index, (m, b) in enumerate(
            zip(means["slope"].values, means["offset"].values, strict=True)
        ):
            if not node.to_dataset()["empty"].values[index]:
                axes.plot(ends, (m - slope) * ends + b - offset, "k--", linewidth=0.8)
                axes.plot([], [], "o", color=COLOURS[index], label=f"{index}: slope {m:.4g}")
        low, high = np.percentile(values, [0.1, 99.8])
        axes.set(xlim=ends, ylim=(low - (high - low) / 10, high + (high - low) / 10))
    place = (ends[1] - 0.06 * np.ptp(ends), np.dot(bottom.get_ylim(), [0.87, 0.13]))
    bottom.errorbar(*place, np.median(sigma_y), np.median(sigma_x), color="0.3", linewidth=1)
    top.legend(loc="upper left", fontsize=8, frameon=False)
    top.set(title=title, ylabel=with_unit(axis_name(data, "y"), data["y"].units), xticklabels=[])
    bottom.set(xlabel=with_unit(axis_name(data, "x"), data["x"].units), ylabel="less the main line")
    return figure


def label_caption(node: DataTree) -> str:
    """Say how to read a map of the labels, and whether they are a claim."""
    caption = "The line that each pixel belongs to, where 3σ means a probability of 0.9."
    is_claim = node.to_dataset().get("populations_found", 0) > 1
    return caption if is_claim else f"{caption} These lines are not claimed as populations."


def population_map(title: str, significance: Any) -> Figure:
    """σ₁ - σ₀ for two populations; for more, the surest one's colour, paler where it is unsure."""
    rows = np.array([displayed(row.clip(max=10 * _SIGMA_LIMIT)) for row in significance])
    if len(rows) == 2:
        return map_figure(
            title, rows[1] - rows[0], "σ₁ − σ₀", (Normalize(-_SIGMA_LIMIT, _SIGMA_LIMIT), _TWO)
        )
    steps = [
        (place / len(rows), colour)
        for index in range(len(rows))
        for place, colour in ((index, "white"), (index + 1, COLOURS[index]))
    ]
    values = np.argmax(np.nan_to_num(rows), axis=0) + np.clip(
        rows.max(axis=0) / _SIGMA_LIMIT, 0.01, 0.99
    )
    scale = (Normalize(0, len(rows)), LinearSegmentedColormap.from_list("many", steps))
    return map_figure(
        title,
        values,
        "0 to 3σ",
        scale,
        {index + 0.5: f"pop. {index}" for index in range(len(rows))},
    )


def _spectra(spectra: Dataset) -> Figure:
    figure = Figure((9.0, 3.7))
    plane = figure.add_axes((0.07, 0.14, 0.39, 0.78))
    ratios = figure.add_axes((0.57, 0.14, 0.41, 0.78))
    ghz = spectra["frequency"].values
    shown = np.zeros((spectra.sizes["T"], spectra.sizes["beta"]), bool)
    for index in np.flatnonzero(np.isfinite(spectra["best_T"].values)):
        own, colour = spectra.isel(population=index), COLOURS[index]
        excess = -2 * own["ln_likelihood_grid"].values
        shown |= excess < 11.83
        plane.contour(
            own["T"],
            own["beta"],
            excess.T,
            [2.30, 6.18, 11.83],
            colors=colour,
            linewidths=[1.6, 1, 0.5],
        )
        plane.plot(own["best_T"], own["best_beta"], "o", color=colour, label=f"population {index}")
        low, middle, high = own["ratio"].values.T
        ratios.errorbar(
            ghz * 1.04**index,
            middle,
            [middle - low, high - middle],
            fmt="o",
            markersize=3,
            color=colour,
        )
        ratios.plot(ghz * 1.04**index, own["model_ratio"], "-", color=colour, linewidth=0.8)
    temperatures = spectra["T"].values[shown.any(axis=1)]
    betas = spectra["beta"].values[shown.any(axis=0)]
    plane.set(xlabel="T (K)", ylabel="β", title="1σ, 2σ and 3σ of each population's spread")
    plane.set(
        xlim=(temperatures[0] - 1, temperatures[-1] + 1), ylim=(betas[0] - 0.05, betas[-1] + 0.05)
    )
    plane.legend(frameon=False)
    ratios.set(
        xlabel="frequency (GHz)",
        ylabel=f"ratio to {spectra.attrs['reference']}",
        title="Flux ratios, and the best model",
    )
    log_axis(ratios, "x", ghz)
    log_axis(ratios, "y")
    return figure


def _parameter_draws(node: DataTree) -> dict[str, Array]:
    posterior, draws = node["posterior"].to_dataset(), {}
    for name in node.attrs["fitted"]:
        values, units = posterior[name].values, posterior[name].units
        if values.ndim == 2:
            draws[name] = values
        else:
            draws |= {
                with_unit(f"{name} {index}", units).replace(" (", "\n(", 1): values[..., index]
                for index in range(name in ("fraction", "tilt"), values.shape[2])
            }
    return draws


def _featured(tree: DataTree, name: str, node: DataTree) -> list[Picture]:
    """Figures 2, 6 and 7, and the chains."""
    label, own, pictures = pair_label(name), node.to_dataset(), []
    if "significance_smoothed" in own:
        for key, title in (
            ("cdf", "with the CDF factor"),
            ("smoothed", "with smoothed probabilities"),
        ):
            figure = population_map(f"{label}, {title}", own[f"significance_{key}"])
            pictures.append(picture(f"{key}_{name}", f"Significance {title}.", figure))
    for variant, other in models_of(tree, name).items() if is_paper_fit(node) else ():
        if variant != node.attrs["label"] and other.sizes["population"] > 1:
            figure = population_map(f"{label}, {variant}", other["significance"])
            pictures.append(
                picture(
                    f"populations_{name}_{variant}", f"Significance in the model {variant}.", figure
                )
            )
            if variant.endswith("_equal"):
                figure = _scatter(f"{label}, equal fractions", own, other)
                pictures.append(
                    picture(
                        f"lines_{name}_{variant}", "The fit with the fractions held equal.", figure
                    )
                )
    if "spectra" in node.children and np.isfinite(node["spectra/best_T"]).any():
        caption = "Each population's spectrum. Bars and contours show its spread, not the error of its mean."
        pictures.append(picture("spectra", caption, _spectra(node["spectra"].to_dataset().load())))
    draws = _parameter_draws(node)
    pictures.append(picture(f"trace_{name}", f"The chains of {label}.", trace_figure(draws)))
    return [
        *pictures,
        picture(f"corner_{name}", f"The posterior of {label}.", corner_figure(draws)),
    ]


def mixture_sections(tree: DataTree) -> dict[str, list[Picture]]:
    """Draw the quoted model of each pair, and more of the featured one."""
    pairs, lines, maps = pairs_in(tree), [], []
    for name, node in pairs.items():
        own, label = node.to_dataset(), pair_label(name)
        caption = (
            "Pixels coloured by their probabilities, with the fitted lines and the median noise."
        )
        lines.append(
            picture(
                f"lines_{name}",
                caption,
                _scatter(label, own, node),
            )
        )
        if node.sizes["population"] > 1:
            caption = label_caption(node)
            maps.append(
                picture(f"populations_{name}", caption, population_map(label, own["significance"]))
            )
    if not pairs:
        return {}
    featured = next(
        (name for name, node in pairs.items() if "spectra" in node.children), next(iter(pairs))
    )
    own = pairs[featured].to_dataset()
    brightness = displayed(own["x"])
    if "maps" in tree.children and "hot_share" in tree["maps"]:
        share = np.where(
            np.isnan(brightness), np.nan, displayed(tree["maps"].to_dataset()["hot_share"])
        )
        maps.append(
            picture(
                "hot_share",
                HOT_SHARE_CAUTION,
                map_figure("hot share of the dust at 545 GHz", share, "1"),
            )
        )
    maps.append(
        picture(
            "brightness",
            "The map on the x axis.",
            map_figure(axis_name(own, "x"), brightness, own["x"].units),
        )
    )
    details = {f"More of {pair_label(featured)}": _featured(tree, featured, pairs[featured])}
    return {"Populations on the sky": maps, "Lines": lines} | details
