"""Draw the likelihood of r, the B-mode power behind it, and r over many realisations."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from xarray import DataArray, Dataset, DataTree

from dustsep.report.cosmology_findings import simulated_r
from dustsep.report.drawing import COLOURS, Picture, log_axis, picture, plain_numbers
from dustsep.report.spectra_figures import multipole_axis

_VISIBLE = 1e-3  # of a likelihood's peak
_CONTOURS = np.exp(-np.array([6.18, 2.30]) / 2)  # 95% and 68% of a Gaussian in two parameters
_TRUTH: Any = {"color": "black", "linestyle": ":", "label": "simulated"}


def _span(likelihood: DataArray) -> tuple[float, float]:
    """Return the range of a marginal's parameter, to one step beyond where it is visible."""
    values = likelihood[likelihood.dims[0]].values
    seen = np.flatnonzero(likelihood.values >= _VISIBLE * float(likelihood.max()))
    return values[max(seen[0] - 1, 0)], values[min(seen[-1] + 1, len(values) - 1)]


def _lensing_at_peak(node: Dataset) -> float:
    """Return the lensing amplitude that goes with the best r. `lensing_best` ignores any prior."""
    return float(node["lensing_likelihood"].idxmax())


def _r_axis(axes: Any) -> None:
    axes.set_xlabel("r")
    axes.locator_params(axis="x", nbins=5)
    axes.xaxis.set_major_formatter(lambda value, _: plain_numbers(round(value, 12)))


def _likelihood_figure(node: Dataset, truth: float | None) -> Figure:
    has_lensing = node.sizes["lensing"] > 1
    figure = Figure((4.45 * (1 + has_lensing), 3.6), layout="constrained")
    panels = figure.subplots(1, 1 + has_lensing, squeeze=False)[0]
    r, curve = node["r"].values, (node["r_likelihood"] / node["r_likelihood"].max()).values
    panels[0].plot(r, curve, color=COLOURS[1])
    if np.isfinite(upper := float(node["r_upper"])):
        below, label = np.linspace(max(0, r[0]), upper, 200), f"r < {upper:.2g} (95%)"
        heights = np.interp(below, r, curve)
        panels[0].fill_between(below, heights, color=COLOURS[1], alpha=0.2, label=label)
    panels[0].set(ylabel="likelihood over its peak", ylim=(0, 1.05), title="Likelihood of r")
    if has_lensing:
        joint = node["likelihood"].transpose("lensing", "r")
        panels[1].contourf(
            r, node["lensing"], joint, [*_CONTOURS, 2], colors=["#c5d2ef", "#7f9cdd"]
        )
        panels[1].plot(node["r_best"], _lensing_at_peak(node), "+", color="black")
        panels[1].set(ylabel="lensing amplitude", title="r and lensing")
        panels[1].set_ylim(_span(node["lensing_likelihood"]))
    ends = [*_span(node["r_likelihood"]), *([] if truth is None else [truth])]
    for axes in panels:
        axes.set_xlim(min(ends) - 0.02 * np.ptp(ends), max(ends) + 0.02 * np.ptp(ends))
        _r_axis(axes)
        if truth is not None:
            axes.axvline(truth, **_TRUTH)
    if panels[0].get_legend_handles_labels()[0]:
        panels[0].legend(fontsize=8)
    return figure


def _power_figure(node: Dataset) -> Figure:
    figure = Figure((6.4, 3.6), layout="constrained")
    axes, ell = figure.add_subplot(), node["ell"].values
    r, upper, lensing = float(node["r_best"]), float(node["r_upper"]), _lensing_at_peak(node)
    parts = {
        "lensing": lensing * node["bb_lensing"],
        "noise": node["bb_noise"],
        "foregrounds, from the\nerrors of their spectra": node["bb_residual"],
    }
    total = sum(parts.values(), r * node["bb_tensor"])
    axes.errorbar(ell, node["bb"], node["bb_rms"], fmt="o", ms=3, color="black", label="measured")
    axes.plot(ell, total, color="0.5", label="best model")
    for (label, power), colour in zip(parts.items(), COLOURS, strict=False):
        if (power > 0).any():
            axes.plot(ell, power, color=colour, label=label)
    if np.isfinite(upper):
        label = f"tensors at the\nlimit, r = {upper:.2g}"
        axes.plot(ell, upper * node["bb_tensor"], "--", color=COLOURS[3], label=label)
    top = max(float((node["bb"] + node["bb_rms"]).max()), float(total.max()))
    multipole_axis(axes, ell)
    log_axis(axes, "y")
    axes.set(
        ylabel="C_ℓ (µK²)",
        title="B-mode power",
        ylim=(float(total[total > 0].min()) / 100, 2 * top),
    )
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    return figure


def _realisations_figure(node: Dataset) -> Figure:
    columns = min(3, count := node.sizes["true_r"])
    rows = -(-count // columns)
    figure = Figure((4.45 * columns, 3.2 * rows), layout="constrained")
    for index, true_r in enumerate(node["true_r"].values):
        own, axes = node.isel(true_r=index), figure.add_subplot(rows, columns, index + 1)
        found = own["r_best"].values[np.isfinite(own["r_best"].values)]
        heights = axes.hist(found, "sqrt", color=COLOURS[1], alpha=0.45)[0]
        axes.axvline(true_r, **_TRUTH)
        for row, (label, error) in enumerate(
            {"mean ± scatter": own["sigma_r"], "± median error": own["r_error"].median()}.items()
        ):
            place = (true_r + float(own["bias"]), (1.16 - 0.08 * row) * np.max(heights))
            axes.errorbar(*place, xerr=float(error), fmt="o", color=COLOURS[2 * row], label=label)
        axes.set(ylabel="realisations", title=f"Best r, where r = {true_r:g}")
        axes.set_ylim(0, 1.5 * np.max(heights))
        axes.locator_params(axis="y", integer=True)
        _r_axis(axes)
        axes.legend(fontsize=7, ncols=3, loc="upper center", columnspacing=1)
    return figure


def _frequency_figure(node: Dataset) -> Figure:
    node, rows = node.sortby("highest_ghz"), node.sizes["true_r"]
    figure, ghz = Figure((8.9, 3.2 * rows), layout="constrained"), node["highest_ghz"].values
    for row, (of_r, of_chi2) in enumerate(figure.subplots(rows, 2, squeeze=False)):
        for index, model in enumerate(node["model"].values):
            own = node.isel(true_r=row, model=index)
            bias, sigma, colour = own["bias"], own["sigma_r"], COLOURS[index % len(COLOURS)]
            style: Any = {"marker": "o", "ms": 3, "color": colour, "label": model}
            of_r.errorbar(ghz, bias, own["bias_error"], **style)
            of_r.fill_between(ghz, bias - sigma, bias + sigma, color=colour, alpha=0.15, lw=0)
            of_chi2.plot(ghz, own["reduced_chi2"].median("realisation"), **style)
        linear = 10 ** np.ceil(np.log10(float(node["sigma_r"][..., row].min()) or 1))
        if np.abs(node["bias"][..., row]).max() > 30 * linear:  # it would flatten a good model
            of_r.set_yscale("symlog", linthresh=linear)
            of_r.yaxis.set_major_formatter(plain_numbers)
        of_r.axhline(0, color="black", linestyle=":")
        of_r.set(ylabel="bias of r", title=f"Where r = {float(node['true_r'][row]):g}")
        of_chi2.set(ylabel="median reduced χ²", title="Whether the fit would show its fault")
        if node["reduced_chi2"].max() > 20:
            log_axis(of_chi2, "y")
        for axes in (of_r, of_chi2):
            axes.set_xlabel("highest frequency (GHz)")
        of_r.legend(fontsize=8)
    return figure


def cosmology_pictures(tree: DataTree) -> list[Picture]:
    """Return the pictures of `/cosmology` and of the realisations, where the result has them."""
    pictures = []
    if "cosmology" in tree.children:
        node = tree["cosmology"].to_dataset().load()
        pictures += [
            picture(
                "r_likelihood",
                "The likelihood of the tensor-to-scalar ratio r, with all else at its best. A curve "
                "that is still high at r = 0 gives only an upper limit, and the shading holds 95% of "
                "its area at r ≥ 0. The contours hold about 68% and 95%, with any prior on lensing, "
                "and their tilt shows how far lensing can stand in for r.",
                _likelihood_figure(node, simulated_r(tree)),
            ),
            picture(
                "bb_power",
                "The cleaned CMB's B-mode power, with nothing subtracted, and the parts of its model. "
                "The points should follow the grey line. Tensors show at the lowest ℓ, where they must "
                "stand out from the lensing, the noise and the foregrounds.",
                _power_figure(node),
            ),
        ]
    if "realisations" in tree.children:
        pictures.append(
            picture(
                "realisations",
                "The best r of each realisation. The mean's distance from the dotted line is the bias. "
                "If the quoted errors are right, the two bars are about as long as each other.",
                _realisations_figure(tree["realisations"].to_dataset().load()),
            )
        )
    if "realisations_by_frequency" in tree.children:
        pictures.append(
            picture(
                "realisations_by_frequency",
                "The bias of r under each model, when the bands end at each frequency. The shading is "
                "± σ(r), so a bias matters where it leaves the dotted line. Such a bias would go "
                "unnoticed where the reduced χ² stays near 1.",
                _frequency_figure(tree["realisations_by_frequency"].to_dataset().load()),
            )
        )
    return pictures
