"""Observe the sky of `dataset=sim_polarised`, once or in many realisations."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb
from dustsep.physics.bands import Band
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.simulate.cmb import cmb_alms
from dustsep.simulate.fields import stokes_maps, windowed
from dustsep.simulate.foregrounds import Foreground, Painter, drawn_foregrounds
from dustsep.simulate.noise import WhiteNoise
from dustsep.simulate.observation import Observation
from dustsep.simulate.polarised_settings import PolarisedSimulation
from dustsep.sky import harmonics, sphere
from dustsep.sky.layers import Layer
from dustsep.sky.prepared import ResolutionGroup, calibrated, to_blocks
from dustsep.sky.stokes import plane_name, plane_pairs

# A tenth of the sky, about where the Simons Observatory's small telescopes go deepest.
_SO_RA_DEG, _SO_DEC_DEG = (-50, 87), (-60, -20)


def _in_so_patch(nside: int) -> Array:
    ra, dec = sphere.equatorial_deg(nside, slice(None))
    (west, east), (south, north) = _SO_RA_DEG, _SO_DEC_DEG
    return ((ra - west) % 360 < east - west) & (south < dec) & (dec < north)


@dataclass(frozen=True, eq=False)
class _Channel:
    """This is all of a band's map that is the same in every realisation."""

    band: Band
    fixed: Array  # the foregrounds and offsets, over (plane, pixel)
    cmb_response: float
    noise: WhiteNoise


class PolarisedObservation(Observation):
    """A Galaxy that `seed` fixes, with a CMB and noise for each number of a realisation."""

    settings: PolarisedSimulation

    @cached_property
    def widths(self) -> dict[str, float | None]:
        """Each band's FWHM. Without real beams, a map has its pixel window and no beam."""
        bands, is_real = self.settings.bands.items(), self.settings.real_beams
        return {name: (band.fwhm_arcmin or 0.0) if is_real else None for name, band in bands}

    @cached_property
    def foregrounds(self) -> dict[str, Foreground]:
        """The Galaxy's components, by the names that a model would give them."""
        settings = self.settings
        if files := list(settings.files().values()):
            from dustsep.simulate.foreground_files import read_foregrounds  # astropy is slow

            return read_foregrounds(files[0], settings.nside)
        painter = Painter(settings.nside, settings.seed, self.threads)
        return drawn_foregrounds(settings.foregrounds, painter, self.scratch)

    def check_files(self) -> None:
        if self.settings.files():
            _ = self.foregrounds

    @property
    def _rows(self) -> list[int]:
        """The dataset's planes among I, Q and U, which are also its fields among T, E and B."""
        return ["IQU".index(plane) for plane in self.settings.stokes]

    def _planes(self, maps: Array, fwhm_arcmin: float | None) -> Array:
        """Return the dataset's planes of a foreground's I, Q and U, through any real beam."""
        if not self.settings.real_beams:
            return maps[self._rows]
        # They have the pixel window already.
        return windowed(maps[self._rows], fwhm_arcmin, np.ones(self.lmax + 1), self.threads)

    def _cmb(self, number: int, r: float | None, fwhm_arcmin: float | None) -> Array:
        settings = self.settings
        streams = partial(stream, settings.seed, "cmb", number)
        r = settings.r if r is None else r
        alms = cmb_alms(settings.nside, self.lmax, r, settings.lensing, streams)
        window = harmonics.pixel_window(settings.nside, self.lmax)
        return stokes_maps(alms[self._rows], fwhm_arcmin, window, settings.nside, self.threads)

    def cmb(self, number: int, r: float | None = None) -> Array:
        """Return a realisation's CMB in µK over (plane, pixel), by default at the dataset's `r`.

        It has the pixel window and any common beam. Another `r` rescales only its tensor field.
        """
        return self._cmb(number, r, self.resolutions.main[1])

    @cached_property
    def _own_cmb(self) -> Array:
        return self.cmb(self.settings.realisation)

    def _channel(self, name: str) -> _Channel:
        settings, own, band = self.settings, self.settings.bands[name], self.about(f"bands.{name}")
        assert isinstance(band, Band)
        total = sum(each.amplitudes * each.response(band) for each in self.foregrounds.values())
        offsets = [[self.true_monopole(name, plane)] for plane in settings.stokes]
        noise = WhiteNoise.of(
            name, own, settings.stokes, settings.nside, settings.noise_scale, settings.uneven_noise
        )
        if own.footprint == "so_sat":
            noise.rms[:, ~_in_so_patch(settings.nside)] = np.nan
        return _Channel(
            band,
            own.true_gain * self._planes(np.asarray(total), self.widths[name]) + offsets,
            own.true_gain * Instrument([band]).column("cmb", Cmb())[0],
            noise,
        )

    @cached_property
    def _channels(self) -> list[_Channel]:
        return [self._channel(name) for name in self.settings.bands]

    def _observed(self, channel: _Channel, number: int, r: float | None, cmb: Array) -> Layer:
        """Return a band's map. `cmb` is that at the common beam, which serves if there is none."""
        name, noise = channel.band.name, channel.noise
        if self.settings.real_beams:
            cmb = self._cmb(number, r, self.widths[name])
        values = channel.fixed + channel.cmb_response * cmb
        values += noise.draw(self.settings.seed, "noise", number, name)
        planes = 0 if self.settings.stokes == "I" else slice(None)
        data, variance = (each[planes].astype(np.float32) for each in (values, noise.rms**2))
        return Layer(channel.band, data, variance, correlation=noise.correlation)

    def observed(self, key: str) -> Layer:
        channel = self._channel(key.partition(".")[2])
        return self._observed(channel, self.settings.realisation, None, self._own_cmb)

    def realisation(self, number: int, r: float | None = None) -> tuple[ResolutionGroup, Array]:
        """Return what `dataset.realisation=number` would prepare, in memory, and its true CMB.

        The foregrounds are computed once, for all calls. `r` replaces the dataset's.
        """
        settings, cmb = self.settings, self.cmb(number, r)
        layers = [
            self._at_common_beam(f"bands.{each.band.name}", self._observed(each, number, r, cmb))
            for each in self._channels
        ]
        values, variance = (
            np.stack([np.atleast_2d(getattr(layer, key)) for layer in layers], axis=1, dtype="f4")
            for key in ("values", "variance")
        )
        planes = np.array(list(map(to_blocks, values, variance)))
        pairs = plane_pairs(settings.stokes) * any(each.correlation is not None for each in layers)
        correlations = np.zeros((*planes.shape[1:3], len(pairs), planes.shape[-1]), np.float32)
        for index, layer in enumerate(layers):
            if layer.correlation is not None:
                correlations[:, index] = to_blocks(layer.correlation, np.ones(1))[:, :, 0]
        for index, pair in enumerate(pairs):
            correlations[:, :, index] *= planes[list(pair), :, :, 1].all(axis=0)
        bands = (each.band for each in self._channels)
        group = ResolutionGroup(
            nside=settings.nside,
            bands=tuple(calibrated(band, settings.bands[band.name]) for band in bands),
            planes=planes,
            maps=np.empty((0, len(correlations) * planes.shape[-1]), np.float32),
            map_info={},
            fwhm_arcmin=self.resolutions.main[1],
            noise_oversampling=max(layer.oversampling for layer in layers),
            sky_oversampling=self.resolutions.sky_oversampling,
            stokes=settings.stokes,
            correlations=correlations,
            noise_windows={
                name: layer.noise_window
                for name, layer in zip(settings.bands, layers, strict=True)
                if layer.noise_window is not None
            },
        )
        return group, cmb

    def true_maps(self) -> dict[str, tuple[Array, str]]:
        amplitudes, maps = {"cmb": (self._own_cmb, Cmb.unit)}, {}
        for name, each in self.foregrounds.items():
            amplitudes[name] = (
                self._planes(each.amplitudes, self.resolutions.main[1]),
                each.law.unit,
            )
            for key, values in each.indices.items():
                maps[f"{name}_{key}"] = values, each.law.spectral[key].unit
        return {
            plane_name(name, plane): (values, unit)
            for name, (planes, unit) in amplitudes.items()
            for plane, values in zip(self.settings.stokes, planes, strict=True)
        } | maps

    def truth(self) -> dict[str, Any]:
        components = {name: each.law.model_dump() for name, each in self.foregrounds.items()}
        cmb = self.settings.model_dump(include={"r", "lensing", "realisation"})
        return cmb | {"components": {"cmb": Cmb().model_dump()} | components} | super().truth()
