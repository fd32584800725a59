"""A Galaxy of polarised dust and synchrotron, whose spectra vary over the sky.

Each component's Q and U are a Gaussian pattern of E and B, times an envelope that follows its
intensity, plus the part that the Galaxy's ordered magnetic field gives.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dustsep.model.laws import Dust, Law, PowerLaw
from dustsep.physics.bands import Band
from dustsep.physics.emission import modified_blackbody
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.simulate import fields, galaxy
from dustsep.simulate.polarised_settings import Foregrounds, SimulatedDust
from dustsep.sky import harmonics, sphere

DUST_GHZ, SYNCHROTRON_GHZ, TWO_DUSTS_GHZ = 353.0, 30.0, 545.0

_VALUES_AT_ONCE = 1 << 20
_DUST_PATTERN = {"slope": -2.6, "b_to_e": 0.37}
_SYNCHROTRON_PATTERN = {"slope": -2.8, "b_to_e": 0.25}
_DUST_AT_353 = 0.6  # µK_RJ there, for each µK_RJ of the intensity sky's dust at 545 GHz
# The rms of P / I on scales above a degree where the sky is faint, and the ordered field's Q / I.
_DUST_FRACTION, _SYNCHROTRON_FRACTION = 0.11, 0.16
_ORDERED_SHARE = 0.4


@dataclass(frozen=True, eq=False)
class Foreground:
    """This is one component: its law, its amplitudes, and a map of each index of the law."""

    law: Law
    amplitudes: Array  # over (I Q U, pixel), in µK_RJ at the law's reference
    indices: dict[str, Array]

    def response(self, band: Band) -> Array:
        """Return what a band reads in each pixel for an amplitude of 1."""
        ghz, weights = band.quadrature
        own = {key: np.array([[getattr(self.law, key)]]) for key in self.law.spectral}
        readings = np.empty(self.amplitudes.shape[1])
        for part in sphere.chunks(len(readings), _VALUES_AT_ONCE // len(ghz)):
            here = {key: values[part, None].astype(float) for key, values in self.indices.items()}
            readings[part] = self.law.emission(ghz, own | here) @ weights
        return readings


def _mixed(first: Array, second: Array, correlation: float) -> Array:
    """Return a unit field that has this correlation with the `first` of two independent ones."""
    return correlation * first + np.sqrt(1 - correlation**2) * second


@dataclass(frozen=True)
class Painter:
    """A painter draws the random maps of one Galaxy."""

    nside: int
    seed: int
    threads: int = 1

    def white(self, name: str) -> Array:
        """Return coefficients of E and B with unit power."""
        draw = partial(fields.gaussian_alm, np.ones(3 * self.nside))
        return np.array([draw(stream(self.seed, "polarisation", name, mode)) for mode in "EB"])

    def smooth(self, name: str) -> Array:
        """Return a field with mean 0 and rms 1, most of which is on scales above 10°."""
        power = fields.power_law(self.nside, -3.5, 4.0)
        random = stream(self.seed, "sky", name)
        values = fields.gaussian_field(power, self.nside, random, self.threads).astype(float)
        return (values - values.mean()) / values.std()

    def _polarised(
        self, intensity: Array, fraction: Array, white: Array, slope: float, b_to_e: float
    ) -> Array:
        window = np.sqrt(fields.power_law(self.nside, slope, 2.0) / (1 + b_to_e))
        window *= harmonics.pixel_window(self.nside, len(window) - 1)
        alms = white * [[1], [np.sqrt(b_to_e)]]
        pattern = fields.stokes_maps(alms, 0, window, self.nside, self.threads)
        pattern[0] += _ORDERED_SHARE * (1 - sphere.directions(self.nside)[:, 2] ** 2)
        return np.vstack([intensity, intensity * fraction * pattern])

    def polarised_dust(self, intensity: Array, white: Array) -> Array:
        """Return I, Q and U of dust, which is less polarised along the plane's long sight lines."""
        fraction = _DUST_FRACTION * self._depolarisation(7.0)
        return self._polarised(intensity, fraction, white, **_DUST_PATTERN)

    def _depolarisation(self, height_deg: float) -> Array:
        return 1 - 0.8 * np.exp(-np.abs(sphere.latitude_deg(self.nside)) / height_deg)

    def synchrotron(self, white: Array) -> Array:
        """Return I, Q and U of synchrotron in µK_RJ at 30 GHz: a halo, a thick disc and a ridge."""
        height = np.abs(sphere.latitude_deg(self.nside))
        inward = (1 + sphere.directions(self.nside)[:, 0]) / 2
        intensity = 35 + (40 + 110 * inward**2) * np.exp(-height / 18)
        intensity += 700 * inward**4 * np.exp(-height / 3)
        intensity *= np.exp(0.25 * self.smooth("synchrotron"))
        fraction = _SYNCHROTRON_FRACTION * self._depolarisation(5.0)
        return self._polarised(intensity, fraction, white, **_SYNCHROTRON_PATTERN)

    def hot_and_cold(self, hot: Array, cold: Array, correlation: float) -> dict[str, Array]:
        """Return I, Q and U of two dusts, whose patterns of polarisation have this correlation."""
        white = self.white("dust")
        return {
            "cold": self.polarised_dust(cold, white),
            "hot": self.polarised_dust(hot, _mixed(white, self.white("hot"), correlation)),
        }


def _dust(
    name: str, settings: SimulatedDust, amplitudes: Array, ghz: float, painter: Painter
) -> Foreground:
    # Log-normal, so that no temperature is negative however great the rms.
    width = np.sqrt(np.log1p((settings.T_rms / settings.T) ** 2))
    indices = {
        "beta": settings.beta + settings.beta_rms * painter.smooth(f"{name} beta"),
        "T": settings.T * np.exp(width * painter.smooth(f"{name} T") - width**2 / 2),
    }
    law = Dust(T=settings.T, beta=settings.beta, reference_ghz=ghz)
    return Foreground(law, settings.scale * amplitudes, indices)


def _two_dusts(
    settings: Foregrounds, sky: dict[str, Array], painter: Painter
) -> dict[str, Foreground]:
    """Share out the single dust's mean intensity at 545 GHz."""
    single = SimulatedDust()
    to_545 = modified_blackbody(TWO_DUSTS_GHZ, single.T, single.beta, DUST_GHZ)
    total = to_545 * _dust_intensity(sky).mean()
    hot, cold = (
        share * total * (shape := sky[name] + sky["near"] / 2) / shape.mean()
        for name, share in (("hot", settings.hot_share), ("cold", 1 - settings.hot_share))
    )
    maps = painter.hot_and_cold(hot, cold, settings.hot_cold_correlation)
    return {
        name: _dust(name, getattr(settings, name), amplitudes, TWO_DUSTS_GHZ, painter)
        for name, amplitudes in maps.items()
    }


def _dust_intensity(sky: dict[str, Array]) -> Array:
    return _DUST_AT_353 * (sky["cold"] + sky["hot"] + sky["near"]).astype(float)


def drawn_foregrounds(
    settings: Foregrounds, painter: Painter, scratch: Path | None = None
) -> dict[str, Foreground]:
    """Return `dust`, or `cold` and `hot`, and then `sync`."""
    sky = galaxy.galaxy(painter.nside, painter.seed, painter.threads, scratch)
    white = painter.white("dust")
    if settings.two_dusts:
        dusts = _two_dusts(settings, sky, painter)
    else:
        amplitudes = painter.polarised_dust(_dust_intensity(sky), white)
        dusts = {"dust": _dust("dust", settings.dust, amplitudes, DUST_GHZ, painter)}
    own = settings.sync
    white = _mixed(white, painter.white("sync"), settings.dust_sync_correlation)
    synchrotron = Foreground(
        PowerLaw(beta=own.beta, reference_ghz=SYNCHROTRON_GHZ),
        own.scale * painter.synchrotron(white),
        {"beta": own.beta + own.beta_rms * painter.smooth("sync beta")},
    )
    return dusts | {"sync": synchrotron}
