"""A model's components as a dataset's bands see them: the mixing matrix and its derivatives."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dustsep.model.instrument import Instrument, ShiftableInstrument
from dustsep.model.laws import SCALE, Law, Line, PlaneMonopole
from dustsep.model.parameters import (
    Bounds,
    Parameter,
    Parameters,
    Space,
    band_parameters,
    line_parameter,
    plane_monopole_parameter,
    spectral_parameters,
)
from dustsep.model.planes import Holdings, Template
from dustsep.physics.bands import Band
from dustsep.settings import Array
from dustsep.sky.stokes import plane_name

_NEGLIGIBLE_WING = 1e-8  # of a line's signal-to-noise in its best band
_NEGLIGIBLE_DOUBT = 1e-5  # likewise, of the prior's width of a response that is worth fitting
_MAX_CONDITION = 1e5


class Mixing(NamedTuple):
    """Mixing matrices at several points, with their derivatives in the parameters of a `Space`.

    A pixel's model is (amplitudes, templates, 1) @ matrix. Each parameter changes one component
    or one band, so its derivative is the outer product of `by_component` and `by_band`.
    """

    matrix: Array  # (point, component, band), with gains applied; the last row has the monopoles
    by_component: Array  # (point, parameter, component)
    by_band: Array  # (point, parameter, band)
    is_linear: bool  # whether the second derivatives are zero


class SkyModel:
    """Turns vectors of parameters into mixing matrices.

    Components are in the order `free` and then `templated`. The first `main_count` bands are at
    full resolution, and any others at a low one.
    """

    def __init__(
        self,
        bands: Sequence[Band],
        band_weights: Array,
        main_count: int,
        components: Mapping[str, Law],
        templates: Mapping[str, Template],
        dust_temperatures: Bounds | None = None,
        stokes: str = "I",
    ) -> None:
        """`band_weights` are each band's typical 1/σ² in a pixel, with a row for each plane."""
        self.plane_weights = np.atleast_2d(band_weights)  # 0 where a band lacks the plane
        self.bands, self.band_weights, self.main_count = (
            tuple(bands),
            self.plane_weights[0],
            main_count,
        )
        self.components, self.templates = dict(components), dict(templates)
        self._dust_temperatures = dust_temperatures
        self.free = [name for name in components if name not in templates]
        self.templated = list(templates)
        self.order = self.free + self.templated
        self.holdings = Holdings.of(
            stokes, {name: components[name] for name in self.free}, templates
        )
        self.template_rows = tuple(self.holdings.known[0, :-1].tolist())  # in the first plane
        self.is_dust = np.array([components[name].is_dust for name in self.order], bool)
        self.is_line = np.array([isinstance(components[name], Line) for name in self.free], bool)
        self.gain_bands = np.flatnonzero([band.gain is None for band in bands])
        self.has_free_monopole = np.array([band.monopole is None for band in bands])
        self.instrument = Instrument(bands)
        spectral, of_bands = (
            spectral_parameters(components, dust_temperatures),
            band_parameters(bands),
        )
        lines = [
            each
            for name, law in components.items()
            if isinstance(law, Line)
            for each in self._seen_responses(name, law, of_bands[: len(bands)])
        ]
        lines += [
            plane_monopole_parameter(name, law.plane, band, weight**-0.5)
            for name, law in components.items()
            if isinstance(law, PlaneMonopole)
            for band, weight in zip(bands, self.plane_weights[stokes.index(law.plane)], strict=True)
            if weight
        ]
        self.parameters = Parameters([*spectral.values(), *lines, *of_bands])
        self._places = {(e.owner, e.key): place for place, e in enumerate(spectral.values())}
        # The row and column in the mixing matrix of each line response that is in the vector.
        columns = [band.name for band in bands]
        cells = [(self.order.index(each.owner), columns.index(each.key)) for each in lines]
        self._line_rows, self._line_bands = np.array(cells, int).reshape(-1, 2).T
        self.is_seen = np.array(
            [[not isinstance(components[n], Line)] * len(bands) for n in self.order]
        )
        self.is_seen[self._line_rows, self._line_bands] = True
        self._own = {
            n: self.instrument.column(n, law)
            for n, law in components.items()
            if not (law.spectral or isinstance(law, PlaneMonopole))
        }

    def with_components(
        self, components: Mapping[str, Law], planes: int | None = None
    ) -> "SkyModel":
        """Another model of the full-resolution bands, in all planes or the first few.

        A component keeps its name's template.
        """
        count, templates = (
            self.main_count,
            {n: t for n, t in self.templates.items() if n in components},
        )
        bands, weights = self.bands[:count], self.plane_weights[:planes, :count]
        stokes = self.holdings.stokes[:planes]
        return SkyModel(
            bands, weights, count, components, templates, self._dust_temperatures, stokes
        )

    @property
    def template_maps(self) -> dict[str, tuple[str, int, float]]:
        """For each map that a user's template gives: its component, its row and its factor."""
        return {
            plane_name(name, plane): (name, row, template.factor)
            for name, template in self.templates.items()
            for plane, row in template.rows.items()
            if self.components[name].quantities
        }

    @property
    def map_units(self) -> dict[str, str]:
        """The unit of each component's map in each plane."""
        laws, stokes = self.components.items(), self.holdings.stokes
        return {plane_name(name, plane): law.unit for name, law in laws for plane in stokes}

    def _seen_responses(
        self, name: str, line: Line, shifts: Sequence[Parameter]
    ) -> list[Parameter]:
        """Leaving out the far wings of a line lets the pixel pass skip most bands for it."""
        found = [line_parameter(name, line, *each) for each in zip(self.bands, shifts, strict=True)]
        sizes = np.array([(abs(each.value), each.prior.sigma or 0) for each in found]).T
        sizes *= np.sqrt(self.band_weights)
        shares = sizes / (np.linalg.norm(sizes[0]) or 1)
        reference = found[shares[0].argmax()]  # it is held, and so defines the map's unit
        return [
            each
            if doubt > _NEGLIGIBLE_DOUBT and each is not reference
            else replace(each, is_fitted=False)
            for each, (share, doubt) in zip(found, shares.T, strict=True)
            if share > _NEGLIGIBLE_WING or doubt > _NEGLIGIBLE_DOUBT
        ]

    @cached_property
    def _shiftable(self) -> ShiftableInstrument:
        return ShiftableInstrument(self.bands)

    def _read(self, name: str, vectors: Array, keys: list[str], weights: Array | None) -> Array:
        """A component's readings and their derivatives in `keys`, over (point, 1 + key, band).

        Those come in a first axis, after which `weights` of the shifted copies add their slopes.
        """
        law = self.components[name]
        values = {key: vectors[:, self._places[name, key], None] for key in law.spectral}
        if len(vectors) > 1 and all((each == each[0]).all() for each in values.values()):
            values = {key: each[:1] for key, each in values.items()}  # a scan holds most laws still

        def spectra(ghz: Array) -> Array:
            return np.stack(law.slopes(ghz, values, keys), axis=-2).reshape(
                -1, 1 + len(keys), len(ghz)
            )

        if isinstance(law, Line | PlaneMonopole):
            readings = np.zeros((1 if weights is None else 2, len(vectors), 1, len(self.bands)))
            is_own = self._line_rows == self.order.index(name)
            readings[0, :, 0, self._line_bands[is_own]] = vectors[:, self.parameters.line][
                :, is_own
            ].T
            return readings
        if weights is None:
            if not law.spectral:
                return self._own[name][None, None, None]
            return self.instrument.read(spectra, is_smooth=law.is_smooth)[None]
        readings = self._shiftable.read(spectra, is_smooth=law.is_smooth)
        return self._shiftable.interpolate(readings * self._shiftable.holds(law), weights)

    def _unit_mixing(self, vectors: Array, space: Space | None) -> Mixing:
        """The mixing at unit gain and with no monopole, and its derivatives in all but those."""
        entries, shifts = space.entries if space else [], vectors[:, self.parameters.shift]
        count, size, bands = len(vectors), len(self.order) + 1, len(self.bands)
        is_shifted = shifts.any() or any(each.role == "shift" for each in entries)
        weights = ShiftableInstrument.interpolators(shifts) if is_shifted else None
        rows = np.zeros((1 + is_shifted, count, size, bands))  # and then their slopes in the shift
        by_component, by_band = (np.zeros((count, len(entries), each)) for each in (size, bands))
        factors = np.ones((count, size))
        for row, name in enumerate(self.order):
            own = {
                each.key: index
                for index, each in enumerate(entries)
                if each.role == "spectral" and each.owner == name
            }
            keys = [key for key in own if key != SCALE]
            readings = self._read(name, vectors, keys, weights)
            if name in self.templates:
                factors[:, row] = self.templates[name].factor
            if SCALE in own:
                by_band[:, own[SCALE]] = readings[0, :, 0] * factors[:, row, None]
            if (name, SCALE) in self._places:
                factors[:, row] *= vectors[:, self._places[name, SCALE]]
            readings = readings * factors[:, row, None, None]
            rows[:, :, row] = readings[:, :, 0]
            by_band[:, [own[key] for key in keys]] = readings[0, :, 1:]
            by_component[:, list(own.values()), row] = 1
        if space:
            places, moved = space.among(self.parameters.line)
            by_band[:, places, self._line_bands[moved]] = 1
            by_component[:, places, self._line_rows[moved]] = factors[:, self._line_rows[moved]]
        if space and is_shifted:
            places, moved = space.among(self.parameters.shift)
            by_band[:, places, moved] = 1
            by_component[:, places] = rows[1][:, :, moved].swapaxes(1, 2)
        return Mixing(rows[0], by_component, by_band, space is None or space.is_linear)

    def responses(self, vectors: Array) -> Array:
        """The mixing matrices at unit gain and with no monopole, over (point, component, band)."""
        return self._unit_mixing(vectors, None).matrix

    def mixing(self, vectors: Array, space: Space, responses: Array | None = None) -> Mixing:
        """The mixing at (point, parameter) vectors. Known `responses` serve a linear space."""
        layout, gain = self.parameters, vectors[:, None, self.parameters.gain]
        if responses is None:
            responses, by_component, by_band, _ = self._unit_mixing(vectors, space)
            by_band *= gain
        else:
            by_component, by_band = (
                np.zeros((len(gain), len(space), n)) for n in responses.shape[1:]
            )
        places, bands = space.among(layout.gain)
        by_band[:, places, bands], by_component[:, places] = (
            1,
            responses[:, :, bands].swapaxes(1, 2),
        )
        places, bands = space.among(layout.monopole)
        by_band[:, places, bands] = by_component[:, places, -1] = 1
        return Mixing(self.matrix(vectors, responses), by_component, by_band, space.is_linear)

    def matrix(self, vectors: Array, responses: Array | None = None) -> Array:
        """The mixing matrix, over (component, band), of one vector or of each in a stack."""
        if vectors.ndim == 1:
            return self.matrix(vectors[None])[0]
        responses = self.responses(vectors) if responses is None else responses
        matrix = responses * vectors[:, None, self.parameters.gain]
        matrix[:, -1] = vectors[:, self.parameters.monopole]
        return matrix

    def whitened(self, matrices: Array, plane: int = 0) -> tuple[Array, Array]:
        """The free components' rows in units of the noise, each of length 1; and their lengths."""
        white = matrices[..., : len(self.free), :] * np.sqrt(
            self.plane_weights[plane, : matrices.shape[-1]]
        )
        lengths = np.maximum(np.linalg.norm(white, axis=-1), np.finfo(float).tiny)
        return white / lengths[..., None], lengths

    def _normal(self, matrices: Array, plane: int) -> tuple[Array, Array, Array]:
        """A component that the plane does not hold has no response there, and a 1 on the diagonal."""
        white, lengths = self.whitened(np.nan_to_num(matrices[..., : self.main_count]), plane)
        if not plane:
            return white @ white.swapaxes(-1, -2), white, lengths
        is_held = self.holdings.is_held[plane, : len(self.free)]
        white *= is_held[:, None]
        return white @ white.swapaxes(-1, -2) + np.diag(~is_held), white, lengths

    def is_separable(self, matrices: Array, planes: Iterable[int] | None = None) -> Array:
        """For each matrix, whether the full-resolution bands tell the free components apart.

        That is in all planes, or in those given.
        """
        is_separable = np.isfinite(matrices).all(axis=(-1, -2))
        for plane in planes or range(len(self.plane_weights)):
            lowest = np.linalg.eigvalsh(self._normal(matrices, plane)[0]).min(axis=-1, initial=1)
            is_separable &= lowest * _MAX_CONDITION**2 > 1
        return np.asarray(is_separable)

    def is_solvable(self, present: Array, plane: int = 0) -> Array:
        """Whether the bands that are `present`, over (band, pixel), determine a plane's amplitudes."""
        codes = np.ascontiguousarray(np.packbits(present, axis=0).T)
        _, first, kinds = np.unique(
            codes.view(f"V{codes.shape[1]}").ravel(), return_index=True, return_inverse=True
        )
        matrix = self.matrix(self.parameters.start)[:, : self.main_count]
        return self.is_separable(matrix * present[:, first].T[:, None], [plane])[kinds]

    def confused(self, matrix: Array, plane: int = 0) -> list[str]:
        """The free components that the bands cannot tell apart in a plane, if any."""
        values, vectors = np.linalg.eigh(self._normal(matrix, plane)[0])
        blind = np.abs(vectors[:, values * _MAX_CONDITION**2 < 1]).max(axis=1, initial=0)
        return [name for name, share in zip(self.free, blind, strict=True) if share > 0.05]

    def estimators(self, matrices: Array, plane: int = 0) -> Array:
        """What takes a pixel of typical noise from its data in a plane to its amplitudes there.

        It is over (..., free component, full-resolution band).
        """
        normal, white, lengths = self._normal(matrices, plane)
        inverse = np.linalg.inv(normal + 1e-14 * np.eye(len(self.free))) / lengths[..., None]
        return inverse @ white * np.sqrt(self.plane_weights[plane, : self.main_count])
