"""A sky that looks like the Galaxy: a plane, clouds, filaments, and the CMB behind them.

Its maps obey the fit's zero-level rules, so fitted maps can be compared with them directly.
"""

import numpy as np

from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.simulate.fields import cmb_power, gaussian_field, power_law
from dustsep.sky import harmonics, sphere

CII_FWHM_ARCMIN = 420.0

UNITS = {
    "cmb": "uK_CMB",
    **dict.fromkeys(("cold", "hot", "near", "halpha", "freefree"), "uK_RJ"),
    **dict.fromkeys(("co10", "co21", "co32"), "K km/s"),
    "hi": "1e20 cm-2",
    "cii": "nW m-2 sr-1",
}


def _without_intercept(dust: Array, hi: Array) -> Array:
    diffuse = hi < 4
    return np.asarray(dust - np.float32(np.polyfit(hi[diffuse].astype(float), dust[diffuse], 1)[1]))


def galaxy(nside: int, seed: int, threads: int = 1) -> dict[str, Array]:
    """Float32 amplitude maps, templates and tracers, in the units of `UNITS`."""

    def field(name: str, slope: float = -2.7, knee: float = 4.0) -> Array:
        return gaussian_field(
            power_law(nside, slope, knee), nside, stream(seed, "sky", name), threads
        )

    def ridges(name: str, width: float) -> Array:
        """Thin winding lines: where a smooth field crosses zero."""
        return np.asarray(np.exp(-np.abs(field(name, -3.6, 8.0)) / width))

    latitude = sphere.latitude_deg(nside)
    inward = np.empty_like(latitude)  # 1 toward the Galactic centre, 0 away from it
    for part in sphere.chunks(len(inward)):
        inward[part] = (1 + sphere.directions(nside, part)[:, 0]) / 2
    height = np.abs(latitude + 0.6 * field("warp", -4.0))
    polar = sphere.beyond_latitude(nside, 30)

    clouds = np.exp(0.42 * field("clouds")) * (1 + 0.8 * ridges("filaments", 0.15))
    slab = 1.25 / (np.sin(np.radians(height)) + 0.025) + 60 * inward * np.exp(-height / 2.5)
    hi = slab * clouds
    dense = np.clip((hi - 4) / 16, 0, 1)
    molecular = np.maximum(hi * np.exp(0.7 * field("molecules", -2.4, 10.0)) - 40, 0) * ~polar
    starlight = 1 + 4 * inward**3 * np.exp(-height / 4)
    sky = {
        "hi": hi,
        "cold": _without_intercept(
            9 * hi * np.exp((0.05 + 0.2 * dense) * field("cold")) + 3 * molecular, hi
        ),
        "hot": _without_intercept(
            2.5 * hi * starlight * np.exp((0.1 + 0.4 * dense) * field("hot")), hi
        ),
    }
    for name, ratio in (("co10", 0.04), ("co21", 0.024), ("co32", 0.012)):
        sky[name] = ratio * molecular * np.exp(0.15 * field(name))
    nearby = np.exp(0.7 * field("near")) * (1 + 1.5 * ridges("loops", 0.12))
    sky["near"] = (10 + 130 * np.exp(-np.abs(latitude) / 14)) * nearby
    ionised = (0.5 + 9 * np.exp(-height / 9)) * np.exp(0.9 * field("ionised", -3.0, 8.0))
    limit = 0.25 * (
        sky["cold"] + sky["hot"] + sky["near"]
    )  # it cannot hide more dust than there is
    sky["halpha"] = -limit * np.tanh(3 * ionised / limit)
    sky["freefree"] = 2 * ionised * starlight**2
    cmb = gaussian_field(cmb_power(nside), nside, stream(seed, "sky", "cmb"), threads)
    sky["cmb"] = cmb - np.float32(cmb[polar].mean(dtype=float))
    sky["cii"] = 0.1 * sky["hot"]
    if sphere.pixel_arcmin(nside) * 1.5 <= CII_FWHM_ARCMIN:
        sky["cii"] = harmonics.smooth(sky["cii"], CII_FWHM_ARCMIN, threads)
    return {name: sky[name].astype(np.float32) for name in UNITS}
