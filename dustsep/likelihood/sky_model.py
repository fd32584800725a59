"""A model's components as a dataset's bands see them."""

from collections.abc import Mapping, Sequence

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.likelihood.design import MAX_FREE, MAX_TEMPLATES, LinearModel, design_shape
from dustsep.model.instrument import Instrument
from dustsep.model.laws import QUADRUPOLE, Law, Line, with_quadrupole
from dustsep.physics.bands import Band
from dustsep.settings import Array
from dustsep.sky.layers import MapInfo
from dustsep.sky.prepared import ResolutionGroup

_NEGLIGIBLE_WING = 1e-8  # of a line's signal-to-noise in its best band
_MAX_CONDITION = 1e5
_REMEDY = (
    "Use more bands (such as single horns), give a component a `template` (such as a CO map), "
    "or drop one with '~model.components.<name>'."
)


def _check_bands(bands: Sequence[Band], components: Mapping[str, Law], free: list[str]) -> None:
    if len(bands) <= len(free):
        raise UserError(
            f"{len(bands)} bands cannot test a model with {len(free)} free components "
            f"({', '.join(free)}): χ² would be 0 everywhere. {_REMEDY}"
        )
    if all(band.gain is None for band in bands):
        raise UserError(
            "every band has `gain: fit`, which leaves the overall scale free. "
            "Give at least one band's gain as a number."
        )
    lines = [name for name, law in components.items() if isinstance(law, Line)]
    for band in bands:
        # Dropping the CO lines from a model is ordinary; naming a line that never was is not.
        for name in band.line_responses.keys() - {*lines, "co10", "co21", "co32"}:
            raise UserError(f"dataset.bands.{band.name}.co_response: the model has no line {name}.")
    response = Instrument(bands).mixing_matrix({name: components[name] for name in free})
    for name, column in zip(free, response.T, strict=True):
        if not column.any():
            raise UserError(
                f"no band sees the component {name}. Give the bands a `bandpass` or "
                f"`co_response`, or drop it with '~model.components.{name}'."
            )


def check_model(
    bands: Sequence[Band], maps: Mapping[str, MapInfo], components: Mapping[str, Law]
) -> None:
    """Refuse a model that does not suit the dataset, as far as can be told without its pixels."""
    free = [name for name, law in components.items() if law.template is None]
    if len(free) > MAX_FREE or len(components) - len(free) >= MAX_TEMPLATES:
        raise UserError(
            f"model.components: the limits are {MAX_FREE} free components and "
            f"{MAX_TEMPLATES - 1} with templates."
        )
    for name, law in components.items():
        if law.template is None:
            continue
        if law.template not in maps:
            raise UserError(
                f"model.components.{name} needs the template `{law.template}`, which is not under "
                f"dataset.maps. Add it there, or drop the component with '~model.components.{name}'."
            )
        with concerning(f"dataset.maps.{law.template}"):
            maps[law.template].template_factor(law.unit)
    _check_bands(bands, components, free)


class SkyModel:
    """Gives the linear model at any spectral parameters. Low-resolution bands come last.

    θ holds every band's monopole and then the fitted gains.
    """

    def __init__(
        self,
        group: ResolutionGroup,
        components: Mapping[str, Law],
        low: ResolutionGroup | None = None,
    ) -> None:
        check_model(group.bands, group.map_info, components)
        self.main_count = count = len(group.bands)
        self.bands = group.bands + (low.bands[count:] if low else ())
        if any(band.gain is None for band in self.bands[count:]):
            raise UserError(
                "a band with an `nside` of its own calibrates the others. Give its `gain` as a number."
            )
        self.own_components = dict(components)
        self.components = with_quadrupole(components, QUADRUPOLE in group.map_info)
        self.free = [name for name, law in self.components.items() if law.template is None]
        self.templated = [name for name in self.components if name not in self.free]
        self.instrument = Instrument(self.bands)
        self.band_weights = np.append(
            group.typical_weights, low.typical_weights[count:] if low else []
        )
        self.gain_bands = np.flatnonzero([band.gain is None for band in self.bands])
        self.has_free_monopole = np.array([band.monopole is None for band in self.bands])
        self.start_gain = np.array([band.gain or 1.0 for band in self.bands])
        self.start_theta = np.array(
            [band.monopole or 0.0 for band in self.bands] + [1.0] * len(self.gain_bands)
        )
        self.main_places = np.append(
            np.arange(count), len(self.bands) + np.arange(len(self.gain_bands))
        )
        templates = [
            (law, str(law.template)) for law in map(self.components.__getitem__, self.templated)
        ]
        self.template_factors = np.array(
            [group.map_info[name].template_factor(law.unit) for law, name in templates]
        )
        self.template_rows = tuple(list(group.map_info).index(name) for _, name in templates)
        self._order = self.free + self.templated
        self._scales = np.append(np.ones(len(self.free)), self.template_factors)
        self._own = (
            self.instrument.mixing_matrix({name: self.components[name] for name in self._order})
            * self._scales
        )
        response = self._own[:, : len(self.free)]
        is_line = np.array([isinstance(self.components[name], Line) for name in self.free], bool)
        response[(np.abs(self.whitened(response)[0]) < _NEGLIGIBLE_WING) & is_line] = 0
        self.shapes = {
            bands: design_shape(
                response[:bands],
                is_line,
                self.template_rows,
                self.start_gain[:bands],
                self.gain_bands,
            )
            for bands in (count, len(self.bands))
        }
        if names := self.confused(self.at({})):
            raise UserError(f"these bands cannot tell {' and '.join(names)} apart. {_REMEDY}")

    def whitened(self, response: Array) -> tuple[Array, Array]:
        """A response in units of the noise, with columns of length 1; and their old lengths."""
        white = response * np.sqrt(self.band_weights[: len(response)])[:, None]
        lengths = np.maximum(np.linalg.norm(white, axis=0), np.finfo(float).tiny)
        return white / lengths, lengths

    def gains(self, theta: Array) -> Array:
        """Every band's gain, over the last axis."""
        gain = np.tile(self.start_gain, (*theta.shape[:-1], 1))
        gain[..., self.gain_bands] = theta[..., len(self.bands) :]
        return gain

    def responses(self, names: Sequence[str], points: Array) -> tuple[Array, Array]:
        """Of the free components and of the templates, over (point, band, component)."""
        matrices = np.tile(self._own, (len(points), 1, 1))
        owners = [name.rpartition("_") for name in names]
        for component in {owner for owner, _, _ in owners}:
            columns = [index for index, owner in enumerate(owners) if owner[0] == component]
            place, law = self._order.index(component), self.components[component]
            rows = [tuple(row) for row in points[:, columns].tolist()]
            keys = [owners[index][2] for index in columns]
            found = {
                row: self.instrument.column(
                    component, law.model_copy(update=dict(zip(keys, row, strict=True)))
                )
                for row in set(rows)
            }
            matrices[:, :, place] = [found[row] for row in rows]
            matrices[:, :, place] *= self._scales[place]
        free = len(self.free)
        return np.ascontiguousarray(matrices[..., :free]), np.ascontiguousarray(
            matrices[..., free:]
        )

    def at(self, parameters: Mapping[str, float]) -> LinearModel:
        responses, templates = self.responses(
            list(parameters), np.array([list(parameters.values())])
        )
        return LinearModel(responses[0], templates[0], self.shapes)

    def confused(self, model: LinearModel) -> list[str]:
        """The free components that the bands cannot tell apart, if any."""
        if not self.free:
            return []
        _, values, vectors = np.linalg.svd(
            self.whitened(model.response[: self.main_count])[0], full_matrices=False
        )
        blind = np.abs(vectors[values * _MAX_CONDITION < 1]).max(axis=0, initial=0)
        return [name for name, share in zip(self.free, blind, strict=True) if share > 0.05]
