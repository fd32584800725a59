"""A sky that looks like the Galaxy: a plane, clouds, filaments, and the CMB behind them.

Its maps obey the fit's zero-level rules, so fitted maps can be compared with them directly.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.simulate.fields import blank_map, cmb_power, gaussian_field, power_law
from dustsep.sky import harmonics, sphere

CII_FWHM_ARCMIN = 420.0

UNITS = {
    "cmb": "uK_CMB",
    **dict.fromkeys(("cold", "hot", "near", "halpha", "freefree"), "uK_RJ"),
    **dict.fromkeys(("co10", "co21", "co32"), "K km/s"),
    "hi": "1e20 cm-2",
    "cii": "nW m-2 sr-1",
}

_CO_RATIOS = {"co10": 0.04, "co21": 0.024, "co32": 0.012}
_SLOPES_AND_KNEES = {
    **dict.fromkeys(("clouds", "cold", "hot", "near", *_CO_RATIOS), (-2.7, 4.0)),
    **dict.fromkeys(("filaments", "loops"), (-3.6, 8.0)),
    "warp": (-4.0, 4.0),
    "molecules": (-2.4, 10.0),
    "ionised": (-3.0, 8.0),
}
_PIECE = 1 << 16


def _emission(field: Mapping[str, Array], directions: Array) -> tuple[dict[str, Array], Array]:
    """Some pixels of the maps before their zero levels are set, and which are polar."""

    def ridges(name: str, width: float) -> Array:
        """Thin winding lines: where a smooth field crosses zero."""
        return np.exp(-np.abs(field[name]) / width)

    latitude = np.degrees(np.arcsin(directions[:, 2])).astype(np.float32)
    inward = ((1 + directions[:, 0]) / 2).astype(np.float32)  # 1 toward the Galactic centre
    height = np.abs(latitude + 0.6 * field["warp"])
    polar = sphere.is_beyond(latitude, 30)
    clouds = np.exp(0.42 * field["clouds"]) * (1 + 0.8 * ridges("filaments", 0.15))
    hi = (
        1.25 / (np.sin(np.radians(height)) + 0.025) + 60 * inward * np.exp(-height / 2.5)
    ) * clouds
    dense = np.clip((hi - 4) / 16, 0, 1)
    molecular = np.maximum(hi * np.exp(0.7 * field["molecules"]) - 40, 0) * ~polar
    starlight = 1 + 4 * inward**3 * np.exp(-height / 4)
    nearby = np.exp(0.7 * field["near"]) * (1 + 1.5 * ridges("loops", 0.12))
    ionised = (0.5 + 9 * np.exp(-height / 9)) * np.exp(0.9 * field["ionised"])
    sky = {
        "hi": hi,
        "cold": 9 * hi * np.exp((0.05 + 0.2 * dense) * field["cold"]) + 3 * molecular,
        "hot": 2.5 * hi * starlight * np.exp((0.1 + 0.4 * dense) * field["hot"]),
        "near": (10 + 130 * np.exp(-np.abs(latitude) / 14)) * nearby,
        "halpha": -3 * ionised,
        "freefree": 2 * ionised * starlight**2,
    }
    sky |= {
        name: ratio * molecular * np.exp(0.15 * field[name]) for name, ratio in _CO_RATIOS.items()
    }
    return sky, polar


def galaxy(nside: int, seed: int, threads: int = 1, folder: Path | None = None) -> dict[str, Array]:
    """Float32 amplitude maps, templates and tracers, in the units of `UNITS`."""

    def field(name: str, power: Array) -> Array:
        kept = blank_map(nside, folder)
        kept[:] = gaussian_field(power, nside, stream(seed, "sky", name), threads)
        return kept

    fields = {
        name: field(name, power_law(nside, *shape)) for name, shape in _SLOPES_AND_KNEES.items()
    }
    sky = {name: blank_map(nside, folder) for name in UNITS if name != "cmb"}
    sky["cmb"] = field("cmb", cmb_power(nside))
    gram, polar_sums = np.zeros((4, 4)), np.zeros(2)
    for part in sphere.chunks(len(sky["cmb"]), _PIECE):
        here = {name: values[part] for name, values in fields.items()}
        piece, polar = _emission(here, sphere.directions(nside, part))
        for name, values in piece.items():
            sky[name][part] = values
        rows = np.array([np.ones(len(polar)), piece["hi"], piece["cold"], piece["hot"]])
        gram += (rows * (piece["hi"] < 4)) @ rows.T
        polar_sums += sky["cmb"][part][polar].sum(dtype=float), polar.sum()
    for name, intercept in zip(
        ("cold", "hot"), np.linalg.solve(gram[:2, :2], gram[:2, 2:])[0], strict=True
    ):
        sky[name] -= np.float32(intercept)
    sky["cmb"] -= np.float32(polar_sums[0] / polar_sums[1])
    for part in sphere.chunks(len(sky["cmb"]), _PIECE):
        # It cannot hide more dust than there is.
        limit = 0.25 * (sky["cold"][part] + sky["hot"][part] + sky["near"][part])
        sky["halpha"][part] = limit * np.tanh(sky["halpha"][part] / limit)
    np.multiply(sky["hot"], 0.1, out=sky["cii"])
    if sphere.pixel_arcmin(nside) * 1.5 <= CII_FWHM_ARCMIN:
        window = harmonics.trimmed(harmonics.gaussian_beam(CII_FWHM_ARCMIN, 3 * nside - 1))
        sky["cii"][:] = harmonics.convolve(sky["cii"], window, threads)
    return sky
