"""A dataset's bands at their own resolution, as the harmonic solver takes them."""

from dataclasses import replace

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.problem import Problem
from dustsep.likelihood.design import REGION
from dustsep.likelihood.harmonic.preconditioner import whitened
from dustsep.likelihood.harmonic.settings import Native, Resolution, band_limits
from dustsep.likelihood.harmonic.system import NativeBand, System
from dustsep.model.laws import QUADRUPOLE
from dustsep.physics.emission import quadrupole_template
from dustsep.settings import MAX_NSIDE, Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.layers import Layer, MapInfo
from dustsep.workflows.config import RunConfig
from dustsep.workflows.inputs import resolved, source_of

_MODES_PER_NSIDE = 2  # beyond this, HEALPix pixels alias too much to be inverted


class _Template:
    def __init__(self, layer: Layer, window: Array, threads: int) -> None:
        from dustsep.sky.resampling import filled

        self.about = layer.about
        self.present = np.isfinite(layer.values)
        self.threads = threads
        self.window = window[: _MODES_PER_NSIDE * sphere.nside_of(self.present) + 1]
        self.alm = harmonics.analyse_exactly(
            filled(layer.values).astype(float), len(self.window) - 1, threads
        )
        self.variance = None if layer.variance is None else layer.variance * layer.oversampling
        self._last: tuple[tuple[int, bytes], Array] | None = None

    def seen(self, window: Array, nside: int) -> Array:
        """Through a band's window, and NaN in its holes. It is never sharpened."""
        if self._last is None or self._last[0] != (nside, window.tobytes()):
            lmax = len(self.window) - 1
            ratio = np.minimum(window[: lmax + 1] / np.maximum(self.window, 1e-300), 1)
            values = harmonics.synthesise(
                self.alm * ratio[harmonics.multipoles(lmax)], lmax, nside, self.threads
            )
            self._last = (
                (nside, window.tobytes()),
                np.where(sphere.at_nside(self.present, nside) == 1, values, np.nan),
            )
        return self._last[1]

    def layer(self, window: Array, nside: int) -> Layer:
        """Likewise, with white noise of its own noise's large-scale power."""
        variance = self.variance
        if variance is not None:
            variance = sphere.at_nside(variance, nside) * sphere.pixel_count(nside) / len(variance)
        return Layer(self.about, self.seen(window, nside), variance)


def _bands(
    config: RunConfig, settings: Native, problem: Problem, templates: Array
) -> list[NativeBand]:
    """Their windows reach the highest multipole that the finest map can hold."""
    sky = problem.sky
    threads = problem.team.threads
    dataset = resolved(config)[0]
    source, group = source_of(dataset, threads), problem.group
    lmax = _MODES_PER_NSIDE * MAX_NSIDE
    sources = [str(sky.components[name].template) for name in sky.templated]
    subtracted = {
        band.name: getattr(dataset.bands[band.name], "subtract", ()) for band in sky.bands
    }
    maps = {}
    for name in dict.fromkeys(sources + [each for names in subtracted.values() for each in names]):
        if name == QUADRUPOLE:
            layer = Layer(MapInfo(), quadrupole_template(sphere.directions(8)))
            maps[name] = _Template(layer, np.ones(3), threads)
        else:
            maps[name] = _Template(*source.native(f"maps.{name}", settings.nside, lmax), threads)
    factors = np.array([group.map_info[name].regressed_factor for name in sources])
    region, bands = problem.pixels.flags[: group.pixel_count] & REGION > 0, []
    for band, responses in zip(sky.bands, templates * factors, strict=True):
        layer, window = source.native(f"bands.{band.name}", settings.nside, lmax)
        nside = sphere.nside_of(layer.values)
        template = np.zeros(len(layer.values))
        for name, response in zip(sources, responses, strict=True):
            template += response * maps[name].seen(window, nside)
        for name in subtracted[band.name]:
            layer = layer.less(maps[name].layer(window, nside))
        assert layer.variance is not None
        present = np.isfinite(layer.values + template) & (layer.variance > 0)
        rows = (layer.values, 1 / np.where(present, layer.variance, 1), template)
        data, weight, template = (
            sphere.to_ring(np.where(present, row, 0).astype(np.float32)) for row in rows
        )
        bands.append(
            NativeBand(
                window, data, weight, template, sphere.to_ring(sphere.at_nside(region, nside) == 1)
            )
        )
        if not (weight * bands[-1].region).any():
            raise UserError(f"no whole pixel of {band.name} lies in the mask. Widen the mask.")
    return bands


def native_system(config: RunConfig, settings: Native, problem: Problem, vector: Array) -> System:
    """The harmonic system of a dataset's native maps, with the spectra of one vector."""
    sky = problem.sky
    response, templates = np.split(sky.responses(vector[None])[0, :-1].T, [len(sky.free)], axis=1)
    bands = _bands(config, settings, problem, templates)
    highest = _MODES_PER_NSIDE * max(sphere.nside_of(band.data) for band in bands)
    asked = [settings.components.get(name, Resolution()) for name in sky.free]
    for name, each in zip(sky.free, asked, strict=True):
        if (each.lmax or 0) > highest:
            raise UserError(
                f"sampler.components.{name}.lmax: these maps hold no more than ℓ = {highest}."
            )
    precision = np.array(
        [each.prior.precision(highest) if each.prior else np.zeros(highest + 1) for each in asked]
    )
    white = whitened(
        np.array([band.window[: highest + 1] for band in bands]),
        response,
        np.array([band.weight.sum(dtype=float) for band in bands]),
        precision,
    )
    limits = band_limits(white, [each.lmax for each in asked])
    end = limits.max() + 1
    bands = [replace(band, window=band.window[:end]) for band in bands]
    return System(bands, response, limits, precision[:, :end], problem.team.threads)
