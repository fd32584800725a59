"""A dataset's bands at their own resolution, as the harmonic solver takes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.problem import Problem
from dustsep.likelihood.design import REGION
from dustsep.likelihood.harmonic.bands import NativeBand
from dustsep.likelihood.harmonic.fields import SPINS, Field, fields_of
from dustsep.likelihood.harmonic.settings import Native, Resolution, band_limits
from dustsep.likelihood.harmonic.system import Sensitivity, System
from dustsep.model.laws import PLANE_MONOPOLES, QUADRUPOLE
from dustsep.physics.emission import quadrupole_template
from dustsep.settings import MAX_NSIDE, Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.layers import Layer, MapInfo
from dustsep.sky.stokes import field_rows, plane_name, plane_pairs
from dustsep.workflows.config import RunConfig
from dustsep.workflows.inputs import resolved, source_of

_MODES_PER_NSIDE = 2  # beyond this, HEALPix pixels alias too much to be inverted
_LMAX = _MODES_PER_NSIDE * MAX_NSIDE


class _Template:
    """An auxiliary map, as any band sees it. Windows are given as they are for intensity."""

    def __init__(self, layer: Layer, window: Array, threads: int) -> None:
        from dustsep.sky.resampling import filled

        self.threads = threads
        variance = None if layer.variance is None else layer.variance * layer.oversampling
        self._layer = replace(layer, variance=variance, oversampling=1.0)
        self._window = window[: _MODES_PER_NSIDE * sphere.nside_of(layer.values) + 1]
        whole = np.array([filled(plane) for plane in np.atleast_2d(layer.values)], float)
        self._alms = [
            harmonics.analyse_exactly(whole[rows], len(self._window) - 1, threads)
            for rows in field_rows(len(whole))
        ]
        self._last: tuple[tuple[int, bytes], Array] | None = None

    def _seen(self, window: Array, nside: int) -> Array:
        lmax, planes = len(self._window) - 1, []
        ratio = np.minimum(window[: lmax + 1] / np.maximum(self._window, 1e-300), 1)
        for alm in self._alms:
            own = ratio if alm.ndim == 1 else harmonics.polarised_window(ratio)
            smoothed = alm * own[harmonics.multipoles(lmax)]
            planes.append(harmonics.synthesise(smoothed, lmax, nside, self.threads))
        present = _at_nside(np.isfinite(self._layer.values), nside) == 1
        return np.where(present, np.vstack(planes).reshape(present.shape), np.nan)

    def seen(self, window: Array, nside: int) -> Array:
        """Through a band's window, and NaN in its holes. It is never sharpened."""
        if self._last is None or self._last[0] != (nside, window.tobytes()):
            self._last = (nside, window.tobytes()), self._seen(window, nside)
        return self._last[1]

    def layer(self, window: Array, nside: int) -> Layer:
        """Likewise, with white noise of its own noise's large-scale power."""
        variance, correlation = self._layer.variance, self._layer.correlation
        if variance is not None:
            variance = _at_nside(variance, nside) * sphere.pixel_count(nside) / variance.shape[-1]
        if correlation is not None:
            correlation = _at_nside(correlation, nside)
        values = self.seen(window, nside)
        return replace(self._layer, values=values, variance=variance, correlation=correlation)


def _at_nside(values: Array, nside: int) -> Array:
    return np.apply_along_axis(sphere.at_nside, -1, values, nside)


def _native_band(
    layer: Layer, window: Array, template: Array, region: Array, stokes: str
) -> NativeBand:
    """Return a band in RING order, without the fields of which it has no pixel."""
    assert layer.variance is not None
    values, variance = np.atleast_2d(layer.values, layer.variance)
    present = np.isfinite(values + template) & (variance > 0)
    own = "".join(
        field
        for field in SPINS
        if field in stokes and present[[stokes.index(plane) for plane in field]].any()
    )
    kept = [stokes.index(plane) for plane in own]
    data, weight, template = (
        sphere.to_ring(np.where(present, rows, 0)[kept].astype(np.float32))
        for rows in (values, 1 / np.where(present, variance, 1), template)
    )
    pairs = [index for index, pair in enumerate(plane_pairs(stokes)) if {*pair} <= {*kept}]
    correlation = None
    if pairs and layer.correlation is not None:
        correlation = sphere.to_ring(np.nan_to_num(layer.correlation[pairs]).astype(np.float32))
    windows = np.array([window, *[harmonics.polarised_window(window)] * 2])
    region = sphere.to_ring(sphere.at_nside(region, sphere.nside_of(values)) == 1)
    windows = windows[["IQU".index(plane) for plane in own]]
    return NativeBand(windows, data, weight, template, region, own, correlation)


def native_bands(
    config: RunConfig, settings: Native, problem: Problem, vector: Array
) -> Iterator[NativeBand]:
    """Yield each band, with the templates' emission at the spectra of one vector.

    Their windows reach the highest multipole that the finest map can hold.
    """
    sky, group, threads = problem.sky, problem.group, problem.team.threads
    dataset = resolved(config)[0]
    source = source_of(dataset, threads)
    responses = dict(zip(sky.order, sky.responses(vector[None])[0], strict=False))
    sources = {
        n: str(sky.components[n].template) for n in sky.templated if n not in PLANE_MONOPOLES
    }
    subtracted = {
        band.name: getattr(dataset.bands[band.name], "subtract", ()) for band in sky.bands
    }
    maps = {}
    for name in dict.fromkeys([*sources.values(), *chain(*subtracted.values())]):
        if name == QUADRUPOLE:
            layer = Layer(MapInfo(), quadrupole_template(sphere.directions(8)))
            maps[name] = _Template(layer, np.ones(3), threads)
        else:
            maps[name] = _Template(*source.native(f"maps.{name}", settings.nside, _LMAX), threads)
    region = problem.pixels.flags[: group.pixel_count] & REGION > 0
    for index, band in enumerate(sky.bands):
        layer, window = source.native(f"bands.{band.name}", settings.nside, _LMAX)
        stokes, nside = (
            "I" if layer.values.ndim == 1 else group.stokes,
            sphere.nside_of(layer.values),
        )
        template = np.zeros((len(stokes), sphere.pixel_count(nside)))
        for name, source_name in sources.items():
            seen = np.atleast_2d(maps[source_name].seen(window, nside))
            for plane in {*sky.templates[name].rows} & {*stokes}:
                factor = group.map_info[plane_name(source_name, plane)].regressed_factor
                row = stokes.index(plane)
                template[row] += responses[name][index] * factor * seen[row]
        for name in subtracted[band.name]:
            layer = layer.less(maps[name].layer(window, nside))
        if stokes != "I":
            # A monopole that is fitted keeps its value from the common resolution.
            monopoles = [
                responses[name][index] * vector[sky.parameters.gain][index]
                if held is None
                else held
                for name, held in zip(PLANE_MONOPOLES, band.polarised_monopoles, strict=True)
            ]
            layer = replace(layer, values=layer.values - np.c_[[0, *monopoles][-len(stokes) :]])
        native = _native_band(layer, window, template, region, stokes)
        if native.stokes and not (native.weight * native.region).any():
            raise UserError(f"no whole pixel of {band.name} lies in the mask. Widen the mask.")
        yield native


def _limits(sensitivity: Sensitivity, asked: Sequence[Resolution], names: Sequence[str]) -> Array:
    """Return the band limit of each of a field's components, which its planes share."""
    field, highest = sensitivity.field, _MODES_PER_NSIDE * sensitivity.nside
    for index in field.components:
        if not field.spin <= (asked[index].lmax or highest) <= highest:
            raise UserError(
                f"sampler.components.{names[index]}.lmax: these maps of {' and '.join(field.stokes)} "
                f"hold no less than ℓ = {field.spin}, and no more than ℓ = {highest}."
            )
    given = [asked[index].lmax for index in field.components]
    found = [band_limits(white[: highest + 1], given) for white in sensitivity.whitened()]
    return np.maximum(np.min(found, axis=0), field.spin)


def unknowns_of(fields: Sequence[Field], names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the component and plane of each row of the coefficients, and so of each map."""
    return [
        (names[i], plane) for field in fields for plane in field.stokes for i in field.components
    ]


def native_system(config: RunConfig, settings: Native, problem: Problem, vector: Array) -> System:
    """The harmonic system of a dataset's native maps, with the spectra of one vector."""
    sky = problem.sky
    is_polarised = {name: sky.components[name].polarised for name in sky.free}
    settings.check_priors(problem.group.stokes, is_polarised)
    fields = fields_of(problem.group.stokes, list(is_polarised.values()))
    response = sky.responses(vector[None])[0, : len(sky.free)].T
    bands = list(native_bands(config, settings, problem, vector))
    highest = _MODES_PER_NSIDE * max(band.nside for band in bands)
    asked = {name: settings.components.get(name, Resolution()) for name in sky.free}
    precision = np.array(
        [asked[name].precision(plane, highest) for name, plane in unknowns_of(fields, sky.free)]
    )
    limits = np.empty(len(precision), int)
    for field in fields:
        sensitivity = Sensitivity(field, bands, response, precision)
        field.part_of(limits)[:] = _limits(sensitivity, list(asked.values()), sky.free)
    end = limits.max() + 1
    bands = [replace(band, window=band.window[:, :end]) for band in bands]
    return System(bands, response, fields, limits, precision[:, :end], problem.team.threads)
