"""How well the model fits: the hot/cold paper's Figures 7, 8 and 13, and the chains."""

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from xarray import Dataset, DataTree

from dustsep.report.chain_figures import corner_figure, trace_figure
from dustsep.report.drawing import Picture, log_axis, picture
from dustsep.report.polarised_figures import polarised_residual_pictures
from dustsep.report.sky_figures import panel_figure, residual_figure
from dustsep.report.text import parameter_label
from dustsep.sky import harmonics, sphere

_SMOOTHING_ARCMIN = 120.0
_SHOWN_NSIDE = 64


def _efficiency(best: Dataset) -> Figure:
    figure = Figure((4.45, 3.6))
    axes = figure.add_axes((0.18, 0.14, 0.78, 0.78))
    axes.plot(
        best["frequency"],
        np.maximum(100 * (1 - best["efficiency"]), 1e-9),
        "o",
        markersize=4,
        alpha=0.7,
    )
    axes.set(
        xlabel="frequency (GHz)", ylabel="dust variance left unexplained (%)", title="Efficiency"
    )
    ticks = np.unique(best["frequency"]).round()
    log_axis(axes, "x", ticks[np.diff(np.log(ticks), prepend=-np.inf) > 0.37])
    log_axis(axes, "y")
    return figure


def _small(values: np.ndarray) -> np.ndarray:
    return sphere.degrade(values, min(_SHOWN_NSIDE, sphere.nside_of(values)))


def _frequencies(residuals: Dataset) -> Figure:
    """Above, the dust; below, the residual on a scale a hundred times finer."""
    rows: list[list[tuple[str, np.ndarray]]] = [[], []]
    for ghz in residuals["frequency"].values:
        dust, left = (
            harmonics.smooth(
                _small(residuals[key].sel(frequency=ghz).values.astype(float)), _SMOOTHING_ARCMIN
            )
            for key in ("frequency_dust", "frequency_residual")
        )
        top = float(np.nanpercentile(np.abs(dust), 90)) if np.isfinite(dust).any() else 1.0
        rows[0].append((f"{ghz:g} GHz dust, ±{top:.2g} MJy/sr", dust / top))
        rows[1].append((f"residual, ±{top / 100:.2g}", 100 * left / top))
    columns = min(6, len(rows[0]))
    panels = [
        row[index] if index < len(row) else None
        for start in range(0, len(rows[0]), columns)
        for row in rows
        for index in range(start, start + columns)
    ]
    return panel_figure(
        panels, columns, "share of each panel's range", (Normalize(-1, 1), "RdBu_r")
    )


def _chain_pictures(tree: DataTree) -> list[Picture]:
    best = tree["best"].to_dataset()
    posterior = tree["posterior"].to_dataset()
    draws = {
        parameter_label(str(name), values.units): values.values
        for name, values in posterior.items()
        if values.ndim == 2
    }
    gains = {
        f"gain {name}": posterior["gain"].sel(band=name).values
        for name in best["band"].values[best["gain_rms"].values > 0][:4]
    }
    if "sampler_converged" not in best or not (draws or gains):
        return []
    pictures = [picture("trace", "The chains.", trace_figure(draws | gains))]
    return pictures + ([picture("corner", "The posterior.", corner_figure(draws))] if draws else [])


def _intensity_pictures(tree: DataTree) -> list[Picture]:
    if "residuals" not in tree.children:
        return []
    residuals = tree["residuals"].to_dataset().load()
    return [
        picture(
            "frequencies",
            "Data less every term but dust, and the residual, smoothed to 2°.",
            _frequencies(residuals),
        ),
        picture(
            "residuals",
            "Each band's residual.",
            residual_figure(residuals["residual"], residuals["noise_rms"]),
        ),
        picture(
            "efficiency",
            "One point for each band. Noise counts as unexplained.",
            _efficiency(tree["best"].to_dataset()),
        ),
    ]


def fit_sections(tree: DataTree) -> dict[str, list[Picture]]:
    """Return the pictures of the residuals and of the chains, by section title."""
    residuals = _intensity_pictures(tree) + polarised_residual_pictures(tree)
    return {"Residuals": residuals, "Chains": _chain_pictures(tree)}
