"""A model's components as a dataset's bands see them."""

from collections.abc import Mapping, Sequence

import numpy as np

from dustsep.components.design import MAX_FREE, MAX_TEMPLATES, LinearModel
from dustsep.errors import UserError, concerning
from dustsep.physics.bands import Band
from dustsep.physics.emission import QUADRUPOLE, Law, Line, with_parameters, with_quadrupole
from dustsep.physics.mixing import Instrument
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
            maps[law.template].template_factor(law)
    _check_bands(bands, components, free)


class SkyModel:
    """Gives the linear model at any spectral parameters."""

    def __init__(self, group: ResolutionGroup, components: Mapping[str, Law]) -> None:
        check_model(group.bands, group.map_info, components)
        self.bands = group.bands
        self.components = with_quadrupole(components, QUADRUPOLE in group.map_info)
        self.free = [name for name, law in self.components.items() if law.template is None]
        self.templated = [name for name in self.components if name not in self.free]
        self.instrument = Instrument(group.bands)
        self.band_weights = group.typical_weights
        self.gain_bands = np.flatnonzero([band.gain is None for band in self.bands])
        self.has_free_monopole = np.array([band.monopole is None for band in self.bands])
        self.start_gain = np.array([band.gain or 1.0 for band in self.bands])
        self.start_monopole = np.array([band.monopole or 0.0 for band in self.bands])
        self._is_line = np.array([isinstance(self.components[n], Line) for n in self.free], bool)
        templates = [
            (law, str(law.template)) for law in map(self.components.__getitem__, self.templated)
        ]
        self.template_factors = np.array(
            [group.map_info[t].template_factor(law) for law, t in templates]
        )
        self.template_rows = tuple(list(group.map_info).index(name) for _, name in templates)
        if names := self.confused(self.at({})):
            raise UserError(f"these bands cannot tell {' and '.join(names)} apart. {_REMEDY}")

    def whitened(self, response: Array) -> tuple[Array, Array]:
        """A response in units of the noise, with columns of length 1; and their old lengths."""
        white = response * np.sqrt(self.band_weights)[:, None]
        lengths = np.maximum(np.linalg.norm(white, axis=0), np.finfo(float).tiny)
        return white / lengths, lengths

    def at(self, parameters: Mapping[str, float]) -> LinearModel:
        laws = with_parameters(self.components, parameters)
        response = self.instrument.mixing_matrix({name: laws[name] for name in self.free})
        templates = self.instrument.mixing_matrix({name: laws[name] for name in self.templated})
        response[(np.abs(self.whitened(response)[0]) < _NEGLIGIBLE_WING) & self._is_line] = 0
        templates *= self.template_factors
        return LinearModel(response, templates, self.template_rows, self.gain_bands, self._is_line)

    def confused(self, model: LinearModel) -> list[str]:
        """The free components that the bands cannot tell apart, if any."""
        if not self.free:
            return []
        _, values, vectors = np.linalg.svd(self.whitened(model.response)[0], full_matrices=False)
        blind = np.abs(vectors[values * _MAX_CONDITION < 1]).max(axis=0, initial=0)
        return [name for name, share in zip(self.free, blind, strict=True) if share > 0.05]
