"""Sky components and their emission laws: Eq. 2 of the hot/cold paper.

A law gives the Rayleigh-Jeans temperature, in kelvin, of one unit of amplitude.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from dustsep.physics.constants import (
    CMB_TEMPERATURE,
    KELVIN_PER_GHZ,
)
from dustsep.physics.emission import MICRO, cmb_to_rj, modified_blackbody
from dustsep.settings import Array, Name, Positive, Settings

QUADRUPOLE = "kinematic_quadrupole"  # the name of both the component and its template


class Law(Settings):
    """With a `template`, a component is that map times `scale`; otherwise it is free per pixel."""

    template: Name | None = None
    scale: float = 1.0

    unit: ClassVar[str] = "uK_RJ"
    spectral_units: ClassVar[dict[str, str]] = {}

    @model_validator(mode="after")
    def _scale_needs_template(self) -> Self:
        if self.template is None and self.scale != 1:
            raise ValueError("`scale` multiplies a template, and this component has none")
        return self

    def parameter_units(self) -> dict[str, str]:
        """The parameters that a grid can scan."""
        return self.spectral_units | ({"scale": "1"} if self.template else {})

    def spectrum(self, ghz: Array) -> Array:
        """K_RJ per unit of amplitude."""
        raise NotImplementedError


class Cmb(Law):
    """CMB fluctuations."""

    sed: Literal["cmb"] = "cmb"
    unit: ClassVar[str] = "uK_CMB"

    def spectrum(self, ghz: Array) -> Array:
        return MICRO * cmb_to_rj(ghz)


class KinematicQuadrupole(Law):
    """The second-order Doppler term of the Sun's motion."""

    unit: ClassVar[str] = "uK_CMB"

    def spectrum(self, ghz: Array) -> Array:
        half_x = KELVIN_PER_GHZ * ghz / CMB_TEMPERATURE / 2
        return np.asarray(MICRO * cmb_to_rj(ghz) * half_x / np.tanh(half_x))


class Dust(Law):
    """A modified blackbody."""

    sed: Literal["mbb"] = "mbb"
    T: Annotated[float, Field(ge=1, le=1e4)]
    beta: Annotated[float, Field(ge=-5, le=10)]
    reference_ghz: Positive = 545.0
    spectral_units: ClassVar[dict[str, str]] = {"T": "K", "beta": "1"}

    def spectrum(self, ghz: Array) -> Array:
        return MICRO * modified_blackbody(ghz, self.T, self.beta, self.reference_ghz)


class FreeFree(Law):
    """Optically thin bremsstrahlung."""

    sed: Literal["freefree"] = "freefree"
    T: Positive = 7000.0
    reference_ghz: Positive = 100.0
    spectral_units: ClassVar[dict[str, str]] = {"T": "K"}

    def _gaunt(self, ghz: Array | float) -> Array:
        exponent = 5.960 - np.sqrt(3) / np.pi * np.log(ghz * (self.T / 1e4) ** -1.5)
        return np.asarray(np.logaddexp(exponent, 1.0))

    def spectrum(self, ghz: Array) -> Array:
        gaunt = self._gaunt(ghz) / self._gaunt(self.reference_ghz)
        return np.asarray(MICRO * (self.reference_ghz / ghz) ** 2 * gaunt)


class PowerLaw(Law):
    """T_RJ ∝ ν^(β + curvature × ln ν), as of synchrotron."""

    sed: Literal["powerlaw"] = "powerlaw"
    beta: Annotated[float, Field(ge=-10, le=10)]
    curvature: Annotated[float, Field(ge=-2, le=2)] = 0.0
    reference_ghz: Positive
    spectral_units: ClassVar[dict[str, str]] = {"beta": "1", "curvature": "1"}

    def spectrum(self, ghz: Array) -> Array:
        logs = np.log(ghz / self.reference_ghz)
        return MICRO * np.exp((self.beta + self.curvature * logs) * logs)


class Tabulated(Law):
    """A spectrum in a table, as of spinning dust: a power law between rows, and 0 beyond them.

    `stretch` moves it to that many times the frequency.
    """

    sed: Literal["table"] = "table"
    ghz: Annotated[tuple[Positive, ...], Field(min_length=2)]
    values: tuple[Positive, ...]
    quantity: Literal["rayleigh_jeans", "intensity"]
    reference_ghz: Positive
    stretch: Positive = 1.0
    spectral_units: ClassVar[dict[str, str]] = {"stretch": "1"}

    @model_validator(mode="after")
    def _is_a_table(self) -> Self:
        if len(self.values) != len(self.ghz) or (np.diff(self.ghz) <= 0).any():
            raise ValueError("`ghz` must rise, with one of `values` for each")
        if not self.ghz[0] <= self.reference_ghz / self.stretch <= self.ghz[-1]:
            raise ValueError("reference_ghz lies outside the table")
        return self

    def spectrum(self, ghz: Array) -> Array:
        nodes = np.log(self.ghz)
        logs = np.log(self.values) - 2 * nodes * (self.quantity == "intensity")
        wanted = np.log(np.append(ghz, self.reference_ghz) / self.stretch)
        values = np.exp(np.interp(wanted, nodes, logs, left=-np.inf, right=-np.inf))
        return MICRO * values[:-1] / values[-1]


class Line(Law):
    """A narrow line. It has no continuous spectrum: see `Band.line_response`."""

    sed: Literal["line"] = "line"
    frequency_ghz: Positive
    unit: ClassVar[str] = "K km/s"


Component = Annotated[
    Cmb | Dust | FreeFree | PowerLaw | Tabulated | Line, Field(discriminator="sed")
]


def parameters_of(components: Mapping[str, Law]) -> dict[str, float]:
    """Every scannable parameter, named `<component>_<parameter>`."""
    return {
        f"{name}_{parameter}": getattr(law, parameter)
        for name, law in components.items()
        for parameter in law.parameter_units()
    }


def parameter_units(components: Mapping[str, Law]) -> dict[str, str]:
    """The unit of each of `parameters_of`."""
    units = [unit for law in components.values() for unit in law.parameter_units().values()]
    return dict(zip(parameters_of(components), units, strict=True))


def with_parameters(components: Mapping[str, Law], values: Mapping[str, float]) -> dict[str, Law]:
    """The components with some parameters replaced."""
    changed = dict(components)
    for key, value in values.items():
        name, _, parameter = key.rpartition("_")
        if getattr(changed[name], parameter) != value:
            changed[name] = changed[name].model_copy(update={parameter: float(value)})
    return changed


def with_quadrupole(components: Mapping[str, Law], present: bool) -> dict[str, Law]:
    """The components, and the kinematic quadrupole where the maps still hold it."""
    extra = {QUADRUPOLE: KinematicQuadrupole(template=QUADRUPOLE)} if present else {}
    return {**components, **extra}
