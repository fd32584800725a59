"""A dataset's bands at their own resolution, as the harmonic solver takes them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dustsep.cluster.turns import in_turns
from dustsep.cluster.world import World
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
from dustsep.workflows import checkpoints
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context, user_console
from dustsep.workflows.inputs import resolved, source_of

_MODES_PER_NSIDE = 2  # beyond this, HEALPix pixels alias too much to be inverted
_LMAX = _MODES_PER_NSIDE * MAX_NSIDE
_MAPS = ("data", "weight", "template", "region", "correlation")  # of a band, each kept in a file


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
        present = np.isfinite(self._layer.values)
        if sphere.nside_of(present) != nside:
            present = _at_nside(present, nside) == 1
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


class NativeBands:
    """This makes any one band, with the templates' emission at the spectra of one vector.

    All of `ranks` must build it together. A band's window reaches the highest multipole that the
    finest map can hold.
    """

    def __init__(
        self,
        config: RunConfig,
        settings: Native,
        problem: Problem,
        vector: Array,
        ranks: World | None = None,
        scratch: Path | None = None,
    ) -> None:
        sky, threads = problem.sky, problem.team.threads
        self._problem, self._vector, self._finest = problem, vector, settings.nside
        self._dataset = dataset = resolved(config)[0]
        self._source = source_of(dataset, threads, scratch)
        self._responses = dict(zip(sky.order, sky.responses(vector[None])[0], strict=False))
        self._templated = {
            n: str(sky.components[n].template) for n in sky.templated if n not in PLANE_MONOPOLES
        }
        self._subtracted = {
            band.name: getattr(dataset.bands[band.name], "subtract", ()) for band in sky.bands
        }
        self._region = problem.pixels.flags[: problem.group.pixel_count] & REGION > 0

        def template(name: str) -> _Template:
            if name == QUADRUPOLE:
                layer = Layer(MapInfo(), quadrupole_template(sphere.directions(8)))
                return _Template(layer, np.ones(3), threads)
            return _Template(*self._source.native(f"maps.{name}", self._finest, _LMAX), threads)

        names = dict.fromkeys([*self._templated.values(), *chain(*self._subtracted.values())])
        self._maps = dict(zip(names, in_turns(ranks or World(), template, names), strict=True))

    def __call__(self, index: int) -> NativeBand:
        """Return the band that has this place in the sky model."""
        sky, group = self._problem.sky, self._problem.group
        band = sky.bands[index]
        layer, window = self._source.native(f"bands.{band.name}", self._finest, _LMAX)
        stokes, nside = (
            "I" if layer.values.ndim == 1 else group.stokes,
            sphere.nside_of(layer.values),
        )
        template = np.zeros((len(stokes), sphere.pixel_count(nside)))
        for name, source_name in self._templated.items():
            seen = np.atleast_2d(self._maps[source_name].seen(window, nside))
            for plane in {*sky.templates[name].rows} & {*stokes}:
                factor = group.map_info[plane_name(source_name, plane)].regressed_factor
                row = stokes.index(plane)
                template[row] += self._responses[name][index] * factor * seen[row]
        for name in self._subtracted[band.name]:
            layer = layer.less(self._maps[name].layer(window, nside))
        if stokes != "I":
            # A monopole that is fitted keeps its value from the common resolution.
            monopoles = [
                self._responses[name][index] * self._vector[sky.parameters.gain][index]
                if held is None
                else held
                for name, held in zip(PLANE_MONOPOLES, band.polarised_monopoles, strict=True)
            ]
            layer = replace(layer, values=layer.values - np.c_[[0, *monopoles][-len(stokes) :]])
        native = _native_band(layer, window, template, self._region, stokes)
        if native.stokes and not (native.weight * native.region).any():
            raise UserError(f"no whole pixel of {band.name} lies in the mask. Widen the mask.")
        if spectrum := self._dataset.bands[band.name].noise_spectrum:
            colour = [spectrum.colour(plane, _MODES_PER_NSIDE * nside) for plane in native.stokes]
            return replace(native, colour=np.array(colour))
        return native


def _stored_bands(
    config: RunConfig,
    settings: Native,
    problem: Problem,
    vector: Array,
    context: Context,
    folder: Path,
) -> list[NativeBand]:
    """Return every band with its maps mapped from `folder`. The ranks make those that it lacks."""
    world = context.world
    jobs = {f"native-band-{index}": index for index in range(len(problem.sky.bands))}

    def has_all() -> bool:
        folder.mkdir(exist_ok=True)
        return all((folder / f"{job}.done").exists() for job in jobs)

    def path(job: str, name: str) -> Path:
        return folder / f"{job}-{name}.done"

    def write(job: str) -> NativeBand:
        band = make(jobs[job])
        names = [name for name in _MAPS if getattr(band, name) is not None]
        for name in names:
            with path(job, name).open("wb") as file:
                np.save(file, np.ascontiguousarray(getattr(band, name)))
        return replace(band, **dict.fromkeys(names, np.empty(0)))  # type: ignore[arg-type]

    def mapped(job: str, band: NativeBand) -> NativeBand:
        names = [name for name in _MAPS if getattr(band, name) is not None]
        maps = {name: np.asarray(np.load(path(job, name), mmap_mode="r")) for name in names}
        return replace(band, **maps)  # type: ignore[arg-type]

    if not world.from_root(has_all):
        make = NativeBands(config, settings, problem, vector, world, folder)
    paths = checkpoints.fill("Reading native maps", list(jobs), write, folder, context)
    bare = world.from_root(lambda: {job: checkpoints.load(path) for job, path in paths.items()})
    return [mapped(job, band) for job, band in bare.items()]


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


def native_system(
    config: RunConfig,
    settings: Native,
    problem: Problem,
    vector: Array,
    shared: tuple[Context, Path] | None = None,
) -> System:
    """The harmonic system of a dataset's native maps, with the spectra of one vector.

    `shared` gives the ranks, which all call this, and the folder that keeps the bands' maps. Without
    it, this rank works alone, with files that vanish when the system does.
    """
    if shared is None:
        alone = Context(World(), problem.team, user_console(quiet=True))
        with TemporaryDirectory(
            prefix="native-", dir=config.cache_folder, ignore_cleanup_errors=True
        ) as folder:
            return native_system(config, settings, problem, vector, (alone, Path(folder)))
    sky = problem.sky
    is_polarised = {name: sky.components[name].polarised for name in sky.free}
    settings.check_priors(problem.group.stokes, is_polarised)
    fields = fields_of(problem.group.stokes, list(is_polarised.values()))
    response = sky.responses(vector[None])[0, : len(sky.free)].T
    bands = _stored_bands(config, settings, problem, vector, *shared)
    highest = _MODES_PER_NSIDE * max(band.nside for band in bands)
    asked = {name: settings.components.get(name, Resolution()) for name in sky.free}
    precision = np.array(
        [asked[name].precision(plane, highest) for name, plane in unknowns_of(fields, sky.free)]
    )

    def choose_limits() -> Array:
        limits = np.empty(len(precision), int)
        for field in fields:
            # Noise that is strong on large scales says nothing of what the beams resolve.
            white = [replace(band, colour=None) for band in bands]
            sensitivity = Sensitivity(field, white, response, precision)
            field.part_of(limits)[:] = _limits(sensitivity, list(asked.values()), sky.free)
        return limits

    world = shared[0].world
    limits = world.from_root(choose_limits)
    end = limits.max() + 1
    cut = [replace(band, window=band.window[:, :end]) for band in bands]
    return System(cut, response, fields, limits, precision[:, :end], problem.team.threads, world)
