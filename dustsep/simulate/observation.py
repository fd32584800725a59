"""Observing the simulated Galaxy with horns that each have their own bandpass and noise."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dustsep.model.instrument import Instrument
from dustsep.model.laws import with_quadrupole
from dustsep.physics.bands import Band, Bandpass
from dustsep.physics.emission import quadrupole_template
from dustsep.physics.units import parse_unit
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.simulate import galaxy
from dustsep.simulate.noise import covariance_of, relative_rms
from dustsep.simulate.settings import Simulation
from dustsep.sky import harmonics, sphere, spin
from dustsep.sky.layers import Layer, MapInfo, Resolutions
from dustsep.sky.polarised_resampling import PolarisedResampling
from dustsep.sky.resampling import Resampling, reader_of
from dustsep.sky.stokes import plane_name

_MONOPOLE_SPREAD = 15.0  # in units of a band's depth
_HFI_BEAMS = {100: 9.66, 143: 7.22, 217: 4.90, 353: 4.92, 545: 4.67, 857: 4.22}  # GHz: arcmin
_PIECE = 1 << 16
_MAP_DEPTHS = {"cmb": 1.9}  # the mixture paper's estimate for SMICA


def horn_bandpass(name: str, low_ghz: float, high_ghz: float) -> Bandpass:
    """A soft-edged top hat, shifted, tilted and rippled in a way that the horn's name fixes."""
    shift, tilt, phase = stream(0, "bandpass", name).uniform(-1, 1, 3)
    ghz = np.linspace(0.8 * low_ghz, 1.2 * high_ghz, 241)
    x = (2 * ghz / (1 + 0.015 * shift) - low_ghz - high_ghz) / (high_ghz - low_ghz)
    shape = (1 + 0.15 * tilt * x + 0.08 * np.sin(7 * x + np.pi * phase)) / (1 + x**24)
    return Bandpass(ghz.round(4), (shape / shape.max()).round(7))


def _resampled(layer: Layer, steps: Resampling) -> Layer:
    """Return a layer after the steps that the same map would take if it came from a file."""
    layer = replace(layer, oversampling=1 / steps.noise_share, noise_window=steps.window)
    if layer.values.ndim == 1:
        noise = np.zeros_like(layer.values) if layer.variance is None else layer.variance
        values, variance = steps(reader_of(layer.values), reader_of(noise))
        return replace(layer, values=values, variance=None if layer.variance is None else variance)
    count = len(layer.values)
    if np.isnan(layer.values[-1]).all():  # the band has no Q or U
        intensity, blank = _resampled(layer.intensity, steps), layer.values[1:]
        values, variance = (
            np.vstack([np.asarray(each), blank]) for each in (intensity.values, intensity.variance)
        )
        return replace(layer, values=values, variance=variance)
    stokes = "IQU"[-count:]
    values, covariance = PolarisedResampling(steps, stokes)(
        reader_of(layer.values), reader_of(covariance_of(layer))
    )
    correlation = None if layer.correlation is None else spin.correlation_of(covariance, stokes)
    return replace(layer, values=values, variance=covariance[:count], correlation=correlation)


class Observation:
    """Any band or map of a simulated dataset, the same whichever rank makes it."""

    map_names: tuple[str, ...] = ()

    def __init__(self, settings: Simulation, threads: int = 1, scratch: Path | None = None) -> None:
        self.settings, self.threads, self.scratch = settings, threads, scratch
        self.keys = [f"bands.{name}" for name in settings.bands] + [
            f"maps.{name}" for name in self.map_names
        ]

    @cached_property
    def widths(self) -> dict[str, float | None]:
        """Each band's FWHM. Real beams are as many pixels wide as Planck's are at nside 2048."""
        widths = {}
        for name, band in self.settings.bands.items():
            real = float(np.interp(band.frequency_ghz, list(_HFI_BEAMS), list(_HFI_BEAMS.values())))
            is_real = self.settings.real_beams and band.fwhm_arcmin is None
            widths[name] = real * 2048 / self.settings.nside if is_real else band.fwhm_arcmin
        return widths

    @cached_property
    def resolutions(self) -> Resolutions:
        return Resolutions.of(self.settings.bands, self.widths, self.settings.nside)

    @property
    def lmax(self) -> int:
        """The highest multipole of the CMB, and with real beams of the whole sky."""
        return 2 * self.settings.nside if self.settings.real_beams else 3 * self.settings.nside - 1

    def _window(self, fwhm_arcmin: float | None, nside: int, lmax: int) -> Array:
        return harmonics.gaussian_beam(fwhm_arcmin or 0, lmax) * harmonics.pixel_window(nside, lmax)

    def _through_beam(self, values: Array, fwhm_arcmin: float | None, nside: int) -> Array:
        lmax = self.lmax
        alm = harmonics.analyse(values.astype(float), lmax, self.threads)
        alm *= self._window(fwhm_arcmin, nside, lmax)[harmonics.multipoles(lmax)]
        return harmonics.synthesise(alm, lmax, nside, self.threads)

    @cached_property
    def sky(self) -> dict[str, Array]:
        return galaxy.galaxy(self.settings.nside, self.settings.seed, self.threads, self.scratch)

    def check_files(self) -> None:
        """Raise `UserError` if a file that the sky is made from cannot serve."""

    def signal(self, instrument: Instrument, part: slice) -> Array:
        """What an instrument of one band sees, less any kinematic quadrupole."""
        raise NotImplementedError

    def true_maps(self) -> dict[str, tuple[Array, str]]:
        """What a fit should recover, with units."""
        raise NotImplementedError

    def truth(self) -> dict[str, Any]:
        """The numbers that made the data, as `truth.json` holds them."""
        bands = self.settings.bands
        return self.settings.model_dump(include={"truth"}).get("truth", {}) | {
            "gain": {name: band.true_gain for name, band in bands.items()},
            **{
                plane_name("monopole", plane): {
                    name: self.true_monopole(name, plane)
                    for name, band in bands.items()
                    if band.depth_in(plane) > 0
                }
                for plane in self.settings.stokes
            },
            "band_shift": {name: self.true_shift(name) for name in bands},
        }

    def true_shift(self, name: str) -> float:
        """The fraction by which a band's true bandpass lies above the stated one in frequency."""
        return 0.0

    def given_map(self, name: str) -> Array:
        """A template or tracer as the fit is given it, before any beam or noise."""
        return self.sky[name]

    def drift(self, name: str) -> Array | None:
        """A band's correlated noise, if it has any, in units of its white noise's rms."""
        return None

    def true_monopole(self, name: str, plane: str = "I") -> float:
        """The stated offset of a band's I, Q or U, or a random one if it is to be fitted."""
        band = self.settings.bands[name]
        if (stated := getattr(band, plane_name("monopole", plane))) != "fit":
            return float(stated)
        random = stream(self.settings.seed, plane_name("monopole", plane), name)
        return _MONOPOLE_SPREAD * band.depth_in(plane) * random.normal()

    def rms(self, name: str, nside: int, directions: Array) -> Array:
        return (
            self.settings.bands[name].depth_in("I")
            * 60
            / sphere.pixel_arcmin(nside)
            * relative_rms(directions, name)
        )

    def about(self, key: str) -> Band | MapInfo:
        """What `bands.<name>` or `maps.<name>` is."""
        section, _, name = key.partition(".")
        if section == "maps":
            blur = galaxy.CII_FWHM_ARCMIN if name == "cii" else 0.0
            return MapInfo(galaxy.UNITS[name], blur_arcmin=blur)
        band = self.settings.bands[name]
        bandpass = band.edges_ghz and horn_bandpass(name, *band.edges_ghz)
        unit = parse_unit(band.unit)
        return Band(
            name,
            band.frequency_ghz,
            unit,
            bandpass,
            line_responses=band.co_response,
            has_cmb=band.has_cmb,
        )

    def _true_band(self, band: Band) -> Band:
        if band.bandpass is None:
            return band
        ghz = band.bandpass.ghz * (1 + self.true_shift(band.name))
        return replace(band, bandpass=Bandpass(ghz, band.bandpass.transmission))

    def _observe(self, band: Band) -> Layer:
        settings = self.settings
        name = band.name
        instrument = Instrument([self._true_band(band)])
        quadrupole = instrument.mixing_matrix(
            with_quadrupole({}, settings.kinematic_quadrupole)
        ).sum()
        nside = self.resolutions.of_band(settings.bands[name])[0]
        own = settings.bands[name]

        def sky(part: slice) -> Array:
            if not quadrupole:
                return self.signal(instrument, part)
            directions = sphere.directions(settings.nside, part)
            return self.signal(instrument, part) + quadrupole * quadrupole_template(directions)

        seen: Callable[[slice], Array] = sky
        if settings.real_beams:
            whole = np.concatenate(
                [sky(part) for part in sphere.chunks(sphere.pixel_count(settings.nside), _PIECE)]
            )
            seen = self._through_beam(whole, self.widths[name], nside).__getitem__
        elif own.nside:
            parts = [
                sky(part).astype(np.float32)
                for part in sphere.chunks(sphere.pixel_count(settings.nside), _PIECE)
            ]
            seen = self.resolutions.lower(np.concatenate(parts)).__getitem__
        drift = self.drift(name)
        values, variance = np.empty((2, sphere.pixel_count(nside)), np.float32)
        for part in sphere.chunks(len(values), _PIECE):
            sigma = settings.noise_scale * self.rms(name, nside, sphere.directions(nside, part))
            noise = sigma * stream(settings.seed, "noise", name, part.start).standard_normal(
                len(sigma)
            )
            if drift is not None:
                noise += sigma * drift[part]
            values[part] = own.true_gain * seen(part) + self.true_monopole(name) + noise
            variance[part] = sigma**2
        return Layer(band, values, variance)

    def _own_width(self, key: str) -> float:
        about = self.about(key)
        return (self.widths[about.name] or 0) if isinstance(about, Band) else about.blur_arcmin

    def native(self, key: str, _: int | None, lmax: int) -> tuple[Layer, Array]:
        """As observed with real beams, and its beam times its pixel window."""
        layer = self.observed(key)
        return layer, self._window(self._own_width(key), sphere.nside_of(layer.values), lmax)

    def layer(self, key: str, _: object = None) -> Layer:
        """At the common resolution."""
        return self._at_common_beam(key, self.observed(key))

    def _at_common_beam(self, key: str, layer: Layer) -> Layer:
        if not self.settings.real_beams:
            return layer
        from dustsep.sky.beams import Beam  # astropy is slow to import

        about = layer.about
        nside = sphere.nside_of(layer.values)
        own = self._own_width(key)
        resolution = (
            self.resolutions.of_band(self.settings.bands[about.name])
            if isinstance(about, Band)
            else self.resolutions.main
        )
        common = resolution[1] or 0
        steps = Resampling(
            nside, nside, window=Beam(own).widening_to(common, nside), threads=self.threads
        )
        if isinstance(about, MapInfo):
            about = replace(about, blur_arcmin=float(np.sqrt(max(own**2 - common**2, 0))))
        return replace(_resampled(layer, steps), about=about)

    def observed(self, key: str) -> Layer:
        about, name = self.about(key), key.partition(".")[2]
        if isinstance(about, Band):
            return self._observe(about)
        values = self.given_map(name)
        if self.settings.real_beams:
            values = self._through_beam(values, 0, self.settings.nside).astype(np.float32)
        if name not in _MAP_DEPTHS:
            return Layer(about, values)
        rms = (
            _MAP_DEPTHS[name]
            * self.settings.noise_scale
            * 60
            / sphere.pixel_arcmin(self.settings.nside)
        )
        noise = stream(self.settings.seed, "map noise", name).standard_normal(
            len(values), np.float32
        )
        return Layer(about, values + rms * noise, np.full(len(values), rms**2, np.float32))
