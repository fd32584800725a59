"""Draw NESTED HEALPix maps in the Mollweide projection, or close up if they cover a small patch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import AsinhNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import IdentityTransform
from xarray import DataArray, DataTree

from dustsep.report.drawing import DPI, Picture, picture, plain_numbers
from dustsep.report.text import unit_label
from dustsep.results.layout import stokes_of
from dustsep.settings import Array
from dustsep.sky import sphere

_WIDTH = 480
_TICK_LENGTH = 5  # pixels
_MAX_NSIDE = 128
_HOLE_COLOUR = (204, 204, 204, 255)
_PATCH_SHARE = 0.15
_MASK_USES = {"region": "χ²", "gain": "gains", "monopole": "monopoles"}


@lru_cache(maxsize=4)
def _projection(nside: int) -> Array:
    """Return the pixel under each point of a Mollweide image, or -1 outside the ellipse.

    East is to the left.
    """
    x, y = np.meshgrid(np.linspace(-1, 1, _WIDTH), np.linspace(-1, 1, _WIDTH // 2))
    inside = x * x + y * y < 1
    angle = np.arcsin(y[inside])
    colatitude = np.arccos((2 * angle + np.sin(2 * angle)) / np.pi)
    longitude = -np.pi * x[inside] / np.cos(angle) % (2 * np.pi)
    pixels = np.full(x.shape, -1)
    pixels[inside] = sphere.grid(nside).ang2pix(np.column_stack([colatitude, longitude]))
    return pixels


def _close_up(values: Array) -> Array | None:
    """Return the pixel under each point of a gnomonic image of the pixels that are present.

    The result is None unless those pixels form one small patch.
    """
    present, nside = np.isfinite(values), sphere.nside_of(values)
    if not 0 < present.mean() < _PATCH_SHARE:
        return None
    directions = sphere.directions(nside)[present]
    centre = directions.mean(axis=0) + 1e-9
    centre /= np.linalg.norm(centre)
    if (directions @ centre).min() < 0.5:
        return None
    west = np.cross(centre, [0, 0, 1]) / np.hypot(*centre[:2])
    basis = np.array([west, np.cross(west, centre)])
    flat = (directions / (directions @ centre)[:, None]) @ basis.T
    step = 1.1 * max(np.ptp(flat, axis=0) / [_WIDTH, _WIDTH // 2]) + 1 / nside / _WIDTH
    x, y = np.meshgrid(np.arange(_WIDTH) - _WIDTH / 2, np.arange(_WIDTH // 2) - _WIDTH / 4)
    places = np.stack([x, y], axis=-1) * step + (flat.min(axis=0) + flat.max(axis=0)) / 2
    return sphere.grid(nside).vec2pix(centre + places @ basis)


def displayed(stored: DataArray) -> Array:
    """Read a stored map in pieces, and average it down to nside 128 if it is finer.

    A figure cannot show more pixels than that.
    """
    children = max(1, stored.size // sphere.pixel_count(_MAX_NSIDE))
    parts = sphere.chunks(stored.size)
    return np.concatenate(
        [sphere.average_children(stored[p].values.astype(float), children) for p in parts]
    )


def colour_scale(values: Array) -> tuple[Normalize, str]:
    """Choose the normalisation and the name of the colour map that suit a map's values.

    The scale is linear if the values spread narrowly or on both sides of zero. Otherwise it is an
    asinh scale, which is logarithmic away from zero.
    """
    finite = values[np.isfinite(values)]
    if not finite.size or finite.min() == finite.max():
        level = float(finite[0]) if finite.size else 0.0
        return Normalize(level - 1, level + 1), "viridis"
    low, median, high = np.percentile(finite, [0.5, 50, 99.8])
    if low < 0 < high and 0.4 < -low / high < 2.5:
        return Normalize(-max(-low, high), max(-low, high)), "RdBu_r"
    width = float(np.percentile(np.abs(finite), 60)) / 2
    if width == 0 or high - low < 8 * abs(median):
        return Normalize(low, high), "viridis"
    return AsinhNorm(width, low, high), "inferno" if high > -low else "inferno_r"


def _painted(values: Array, pixels: Array, scale: ScalarMappable) -> Array:
    """Return a map's image as RGBA bytes, with its holes in grey.

    Laying these on a figure as they are is far faster than drawing them in axes.
    """
    image = values[pixels]
    colours = np.array(scale.to_rgba(np.ma.masked_invalid(image), bytes=True))
    colours[np.isnan(image)] = _HOLE_COLOUR
    colours[pixels < 0] = 255
    return colours


def _ticks(norm: Any) -> list[float]:
    """Return round values that are spread evenly along the colour bar."""
    if isinstance(norm, AsinhNorm):
        ticks = {
            float(f"{value:.1g}") for value in np.asarray(norm.inverse(np.linspace(0.06, 0.94, 5)))
        }
    else:
        ticks = {
            float(f"{value:.8g}")
            for value in np.round(MaxNLocator(4).tick_values(norm.vmin or 0, norm.vmax or 0), 12)
        }
    return sorted(tick for tick in ticks if 0 <= norm(tick) <= 1)


def map_figure(
    title: str,
    values: Array,
    units: str,
    scale: tuple[Normalize, Any] | None = None,
    ticks: dict[float, str] | None = None,
) -> Figure:
    """Draw one NESTED map with a title and a colour bar. NaN pixels are grey.

    `scale` is a normalisation and a colour map, by default from `colour_scale`. `ticks` maps values
    on the colour bar to their labels.
    """
    figure = Figure(((_WIDTH + 10) / DPI, 3.0), DPI)
    mappable, pixels = ScalarMappable(*(scale or colour_scale(values))), _close_up(values)
    pixels = _projection(sphere.nside_of(values)) if pixels is None else pixels
    figure.figimage(_painted(values, pixels, mappable), 5, 60, origin="lower")
    figure.text(0.5, 0.94, title, ha="center", size=11)
    _add_bar(figure, (0.2, 0.12, 0.6, 0.04), mappable, ticks)
    figure.text(0.815, 0.125, unit_label(units))
    return figure


def _add_bar(
    figure: Figure, place: Any, scale: ScalarMappable, ticks: dict[float, str] | None = None
) -> None:
    """Draw a horizontal colour bar on the figure itself, as axes would double the time of a map."""
    left, bottom, width, height = np.round(np.multiply(place, np.tile(figure.bbox.size, 2)))
    colours = scale.get_cmap()((np.arange(width) + 0.5) / width, bytes=True)
    figure.figimage(np.tile(colours, (int(height), 1, 1)), left, bottom)
    right, top = left + width, bottom + height
    lines = [[(left, bottom), (right, bottom), (right, top), (left, top), (left, bottom)]]
    ticks = ticks or {tick: plain_numbers(tick) for tick in _ticks(scale.norm)}
    places = left + width * np.asarray(scale.norm(np.array(list(ticks), float)))
    for x, label in zip(places, ticks.values(), strict=True):
        lines.append([(x, bottom), (x, bottom - _TICK_LENGTH)])
        figure.text(x, bottom - 2 * _TICK_LENGTH, label, ha="center", va="top", transform=None)
    style: Any = {"colors": "black", "linewidths": 0.8, "transform": IdentityTransform()}
    figure.add_artist(LineCollection(lines, zorder=1, **style))


def panel_figure(
    panels: Sequence[tuple[str, Array] | None],
    columns: int,
    label: str,
    scale: tuple[Normalize, Any],
) -> Figure:
    """Draw small maps in a grid, with one colour scale and one colour bar named by `label`.

    Each of `panels` is a title and a NESTED map, or None for a gap. The maps share an nside.
    """
    shown = {index: panel for index, panel in enumerate(panels) if panel}
    pixels, mappable = _projection(sphere.nside_of(shown[0][1]))[::2, ::2], ScalarMappable(*scale)
    height, width, rows = pixels.shape[0] + 20, pixels.shape[1] + 6, -(-len(panels) // columns)
    inches = rows * height / DPI + 0.6
    figure = Figure((columns * width / DPI, inches), DPI)
    for index, (title, values) in shown.items():
        left = index % columns * width + 3
        bottom = round(inches * DPI) - (index // columns + 1) * height
        figure.figimage(_painted(values, pixels, mappable), left, bottom, origin="lower")
        figure.text(
            left + width / 2, bottom + height - 16, title, ha="center", size=8, transform=None
        )
    span = min(0.7, 3.5 / figure.get_figwidth())
    _add_bar(figure, (0.5 - span / 2, 0.42 / inches, span, 0.1 / inches), mappable)
    figure.text(0.5, 0.04 / inches, label, ha="center", size=8)
    return figure


def residual_figure(residual: DataArray, noise_rms: DataArray, label: str = "residual") -> Figure:
    """Draw a panel for each band that has a residual, in units of the band's noise."""
    panels = [
        (name, displayed(residual.sel(band=name)) / float(noise_rms.sel(band=name)))
        for name in residual["band"].values
    ]
    panels = [panel for panel in panels if np.isfinite(panel[1]).any()] or panels
    scale = Normalize(-3, 3), "RdBu_r"
    return panel_figure(panels, min(6, len(panels)), f"{label} over the band's median noise", scale)


def component_pictures(tree: DataTree) -> list[Picture]:
    """Return pictures of each component's intensity, the rms of each dust map, and χ² in each pixel."""
    maps = tree["maps"].to_dataset()
    components = tree.attrs["config"]["model"]["components"]
    dust = list(tree["best"].to_dataset()["dust_map"].values)
    captions = {
        name: f"{name}: {'its template, scaled' if components[name]['template'] else 'best fit'}."
        for name in [*dust, *components]
        if name in components
    }
    captions |= {
        f"{name}_rms": f"The rms of {name}, with the errors of all that was fitted."
        for name in dust
    }
    captions["chi2"] = "χ² in each pixel, summed over the bands."
    if "Q" in stokes_of(tree):
        captions["chi2"] = (
            "χ² in each pixel, summed over the bands and the Stokes parameters. Where the model fits, "
            "it shows no structure. Pixels outside the region are shown, but did not count."
        )
    return [
        picture(f"map_{name}", caption, map_figure(name, displayed(maps[name]), maps[name].units))
        for name, caption in captions.items()
        if name in maps
    ]


def mask_picture(tree: DataTree) -> Picture:
    """Return a picture of how many masks keep each pixel, as in the hot/cold paper's Figure 1."""
    masks = tree["masks"].to_dataset()
    count = np.sum([displayed(masks[name]) > 0.5 for name in masks], axis=0)
    scale = Normalize(-0.5, 3.5), colormaps["cividis"].resampled(4)
    figure = map_figure(
        "How many masks keep each pixel",
        count.astype(float),
        "masks",
        scale,
        {n: str(n) for n in range(4)},
    )
    kept = ", ".join(
        f"{masks[name].values.mean():.0%} for {use}"
        for name, use in _MASK_USES.items()
        if name != "monopole" or "I" in stokes_of(tree)
    )
    return picture("masks", f"The sky that is kept: {kept}.", figure)


def native_pictures(tree: DataTree) -> list[Picture]:
    """Return a picture of each component's map in `/native`, or none if the result lacks it."""
    if "native" not in tree.children:
        return []
    own = tree["native"].to_dataset()
    return [
        picture(
            f"native_{name}",
            f"{name}, with a {fwhm:.4g}′ beam.",
            map_figure(name, displayed(own[name]), own[name].units),
        )
        for name, fwhm in zip(own["component"].values, own["fwhm"].values, strict=True)
    ]
