"""The simulated skies: the hot/cold model, patches of dust populations, and bare lines."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb, Dust, Law
from dustsep.model.parameters import spectral_parameters
from dustsep.physics.bands import Band
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.simulate import galaxy
from dustsep.simulate.cib import cib_laws, cib_maps
from dustsep.simulate.cmb import cmb_alms
from dustsep.simulate.faults import correlated_noise, moved_components, wrong_template
from dustsep.simulate.fields import gaussian_field, power_law, stokes_maps, windowed
from dustsep.simulate.foregrounds import Painter
from dustsep.simulate.noise import WhiteNoise
from dustsep.simulate.observation import Observation
from dustsep.simulate.polarised import PolarisedObservation
from dustsep.simulate.polarised_settings import Foregrounds, PolarisedSimulation
from dustsep.simulate.settings import (
    GalaxySimulation,
    LineSimulation,
    PopulationSimulation,
    Simulation,
)
from dustsep.sky import harmonics, sphere
from dustsep.sky.layers import Layer
from dustsep.sky.stokes import plane_name

_REFERENCE_GHZ = 857.0
_MICROKELVIN_PER_MJY = 44.32  # Rayleigh-Jeans, at the reference
_MJY_PER_HI = 0.9  # at the reference, for 1e20 cm⁻²
_STEP = 1e-4


class GalaxyObservation(Observation):
    settings: GalaxySimulation
    map_names = ("near", "halpha", "freefree", "hi", "cii", "cmb")

    @cached_property
    def _components(self) -> dict[str, Law]:
        stated = {str(name): law for name, law in self.settings.truth.components.items()}
        return moved_components(stated, self.settings.faults, self.settings.seed)

    @cached_property
    def _cib(self) -> dict[str, Array]:
        settings = self.settings
        if not settings.faults.cib:
            return {}
        return cib_maps(
            settings.faults.cib, settings.nside, settings.seed, self.threads, self.scratch
        )

    def signal(self, instrument: Instrument, part: slice) -> Array:
        laws = self._components | (cib_laws() if self._cib else {})
        sky = self.sky | self._cib
        maps = np.reshape([sky[name][part] for name in laws], (-1, part.stop - part.start))
        return instrument.mixing_matrix(laws)[0] @ maps

    def given_map(self, name: str) -> Array:
        error = self.settings.faults.template_error
        if name != "near" or not error:
            return self.sky[name]
        return wrong_template(self.sky[name], error, self.settings.seed, self.threads)

    def drift(self, name: str) -> Array | None:
        knee = self.settings.faults.noise_knee
        if not knee or self.settings.bands[name].nside:
            return None
        random = stream(self.settings.seed, "drift", name)
        return correlated_noise(knee, self.settings.nside, random, self.threads)

    def truth(self) -> dict[str, Any]:
        components = {name: law.model_dump() for name, law in self._components.items()}
        return super().truth() | {"components": components}

    def true_parameters(self) -> dict[str, float]:
        """The sky's parameters with the faults applied, named like `cold_T` and `near_scale`."""
        return {name: each.value for name, each in spectral_parameters(self._components).items()}

    def true_shift(self, name: str) -> float:
        rms = self.settings.faults.bandpass_shift
        if not rms or self.settings.bands[name].edges_ghz is None:
            return 0.0
        return rms * stream(self.settings.seed, "bandpass shift", name).normal()

    def true_maps(self) -> dict[str, tuple[Array, str]]:
        names = [name for name, law in self._components.items() if law.template is None]
        return {name: (self.sky[name], galaxy.UNITS[name]) for name in names}


class PolarisedGalaxyObservation(GalaxyObservation):
    """The same sky and intensity maps, with Q and U of the CMB and of hot and cold dust."""

    @cached_property
    def _dust(self) -> dict[str, Array]:
        painter = Painter(self.settings.nside, self.settings.seed, self.threads)
        correlation = Foregrounds().hot_cold_correlation
        maps = painter.hot_and_cold(self.sky["hot"], self.sky["cold"], correlation)
        return {name: planes[1:] for name, planes in maps.items()}

    @cached_property
    def _cmb_alms(self) -> Array:
        def streams(label: str) -> np.random.Generator:
            # E must correlate with the draw that made the intensity.
            return stream(self.settings.seed, "sky", "cmb" if label == "scalar T" else label)

        return cmb_alms(self.settings.nside, self.lmax, 0, 1, streams)[1:]

    def _polarisation(self, name: str, fwhm_arcmin: float | None) -> Array:
        """Return a component's Q and U through a beam, which dust feels only if beams are real."""
        nside = self.settings.nside
        window = harmonics.pixel_window(nside, self.lmax)
        if name == "cmb":
            return stokes_maps(self._cmb_alms, fwhm_arcmin, window, nside, self.threads)
        if self.settings.real_beams:
            return windowed(self._dust[name], fwhm_arcmin, window, self.threads)
        return self._dust[name]

    def _unsmoothed(self, name: str) -> Array:
        """Return a component's Q and U before any real beam, as the true intensities are."""
        return self._polarisation(name, 0 if self.settings.real_beams else self.resolutions.main[1])

    @cached_property
    def _polarised_laws(self) -> dict[str, Law]:
        laws = self._components.items()
        return {name: law for name, law in laws if name in ("cmb", *self._dust) and law.polarised}

    def _band_polarisation(self, band: Band) -> Layer:
        settings, own, laws = self.settings, self.settings.bands[band.name], self._polarised_laws
        nside, common = self.resolutions.of_band(own)
        noise = WhiteNoise.of(band.name, own, "QU", nside, settings.noise_scale, is_uneven=True)
        values = noise.draw(settings.seed, "noise", band.name)
        if own.depth_in("Q") > 0:
            width = self.widths[band.name] if settings.real_beams else common
            responses = own.true_gain * Instrument([self._true_band(band)]).mixing_matrix(laws)[0]
            for name, response in zip(laws, responses, strict=True):
                values += response * self._polarisation(name, width)
            values += [[self.true_monopole(band.name, plane)] for plane in "QU"]
        return Layer(band, values, noise.rms**2, correlation=noise.correlation)

    def _cmb_map_polarisation(self, intensity: Layer) -> Layer:
        variance = np.tile(2 * np.asarray(intensity.variance), (2, 1))
        white = stream(self.settings.seed, "map noise", "cmb QU").standard_normal(variance.shape)
        values = self._unsmoothed("cmb") + np.sqrt(variance) * white
        return Layer(intensity.about, values, variance)

    def observed(self, key: str) -> Layer:
        intensity = super().observed(key)
        if isinstance(intensity.about, Band):
            if self.settings.bands[intensity.about.name].nside:  # its group has only I
                return intensity
            layer = self._band_polarisation(intensity.about)
        elif key == "maps.cmb":
            layer = self._cmb_map_polarisation(intensity)
        else:
            return intensity
        values, variance = (
            np.vstack([getattr(intensity, part), getattr(layer, part)], dtype=np.float32)
            for part in ("values", "variance")
        )
        if self.settings.stokes == "QU":
            return replace(layer, values=values[1:], variance=variance[1:])
        # The noise of I is independent of that of Q and U.
        pairs = None if layer.correlation is None else layer.correlation * [[0], [0], [1]]
        return Layer(layer.about, values, variance, correlation=pairs)

    def true_maps(self) -> dict[str, tuple[Array, str]]:
        maps = super().true_maps() if "I" in self.settings.stokes else {}
        for name in self._polarised_laws:
            planes = self._unsmoothed(name)
            for plane, values in zip("QU", planes, strict=True):
                maps[plane_name(name, plane)] = values, galaxy.UNITS[name]
        return maps


class PopulationObservation(Observation):
    """Dust that follows H I, and belongs in each pixel to one of some populations."""

    settings: PopulationSimulation
    map_names = ("cmb", "hi")

    @cached_property
    def fields(self) -> dict[str, Array]:
        settings, truth = self.settings, self.settings.truth

        def field(name: str, power: Array) -> Array:
            values = gaussian_field(
                power, settings.nside, stream(settings.seed, "sky", name), self.threads
            )
            return values / values.std()

        smooth = power_law(settings.nside, -4.5, 180 / truth.cloud_deg)
        clouds = field("populations", smooth)
        shares = [each.fraction for each in truth.populations.values()]
        # The fractions hold where the mixture paper looks: on the faintest 40% of the sky.
        faint = clouds[self.sky["hi"] < np.quantile(self.sky["hi"], 0.4)]
        labels = np.digitize(clouds, np.quantile(faint, np.cumsum(shares)[:-1] / sum(shares)))
        brightness = (
            _MJY_PER_HI
            * self.sky["hi"]
            * np.exp(0.1 * field("gas", power_law(settings.nside, -2.4, 10)))
        )
        white = stream(settings.seed, "sky", "scatter").standard_normal(
            (2, len(labels)), np.float32
        )
        variation = truth.beta_variation * field("variation", smooth)
        return {
            "label": labels.astype(np.uint8),
            "brightness": brightness,
            "variation": variation,
            "white": white,
        }

    def signal(self, instrument: Instrument, part: slice) -> Array:
        fields = {name: values[..., part] for name, values in self.fields.items()}
        values = instrument.mixing_matrix({"cmb": Cmb()})[0, 0] * self.sky["cmb"][part].astype(
            float
        )
        for label, population in enumerate(self.settings.truth.populations.values()):
            laws = {
                str(step): Dust(
                    T=population.T + step[0],
                    beta=population.beta + step[1],
                    reference_ghz=_REFERENCE_GHZ,
                )
                for step in ((0, 0), (_STEP, 0), (0, _STEP))
            }
            own, *moved = _MICROKELVIN_PER_MJY * instrument.mixing_matrix(laws)[0]
            by_temperature, by_beta = (np.array(moved) - own) / _STEP
            dust = fields["brightness"] * (own + by_beta * fields["variation"])
            dust += [
                by_temperature * population.T_scatter,
                by_beta * population.beta_scatter,
            ] @ fields["white"]
            values += np.where(fields["label"] == label, dust, 0)
        return values

    def true_maps(self) -> dict[str, tuple[Array, str]]:
        return {
            "label": (self.fields["label"], "1"),
            "brightness": (self.fields["brightness"], "MJy/sr"),
        }


class LineObservation(Observation):
    settings: LineSimulation

    @cached_property
    def labels(self) -> Array:
        counts = self.settings.truth.counts
        labels = np.full(sphere.pixel_count(self.settings.nside), np.nan)
        labels[: sum(counts)] = np.repeat(np.arange(len(counts)), counts)
        return stream(self.settings.seed, "labels").permutation(labels)

    def rms(self, name: str, nside: int, directions: Array) -> Array:
        return np.full(len(directions), self.settings.bands[name].depth)

    def signal(self, instrument: Instrument, part: slice) -> Array:
        slopes = np.array(self.settings.truth.slopes)
        if instrument.bands[0].name == next(iter(self.settings.bands)):
            slopes = np.ones_like(slopes)
        x = stream(self.settings.seed, "x", part.start).random(part.stop - part.start)
        return (
            x * np.interp(self.labels[part], np.arange(len(slopes)), slopes) + 0 * self.labels[part]
        )

    def true_maps(self) -> dict[str, tuple[Array, str]]:
        return {"label": (self.labels, "1")}


def observation_of(
    settings: Simulation, threads: int = 1, scratch: Path | None = None
) -> Observation:
    kinds: dict[type[Simulation], type[Observation]] = {
        GalaxySimulation: GalaxyObservation
        if settings.stokes == "I"
        else PolarisedGalaxyObservation,
        PopulationSimulation: PopulationObservation,
        LineSimulation: LineObservation,
        PolarisedSimulation: PolarisedObservation,
    }
    return kinds[type(settings)](settings, threads, scratch)
