"""Sky components and their emission laws, which include Eq. 2 of the hot/cold paper.

A law gives the Rayleigh-Jeans temperature, in kelvin, of one unit of amplitude.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationError, model_validator

from dustsep.model.variation import Fit
from dustsep.physics.constants import CMB_TEMPERATURE, KELVIN_PER_GHZ
from dustsep.physics.emission import MICRO, cmb_to_rj, modified_blackbody
from dustsep.settings import Array, Name, Positive, Prior, Settings

QUADRUPOLE = "kinematic_quadrupole"  # the name of both the component and its template
PLANE_MONOPOLES = {"monopole_q": "Q", "monopole_u": "U"}  # the names of those components
SCALE = "scale"  # the parameter that multiplies a template

_RELATIVE_STEP = 1e-5


class Quantity(NamedTuple):
    """What a law says of one of its parameters."""

    unit: str = "1"
    limits: tuple[float, float] | None = None  # of a fit that is given no bounds
    is_reciprocal: bool = False  # fitted as 1/value, in which χ²'s valleys are straighter


def _read_switch(entry: Any) -> Any:
    """Under `fit`, `true` and a bare key ask for a flat prior."""
    if isinstance(entry, Prior):
        return entry.model_dump()
    return {} if entry is True or entry is None else entry


_FitEntry = Annotated[
    Annotated[Fit, Tag("<prior>")] | Annotated[Literal[False], Tag("<held>")],
    Discriminator(lambda entry: "<held>" if entry is False else "<prior>"),
    BeforeValidator(_read_switch),
]


class Law(Settings):
    """A component: with a `template` it is that map times `scale`, and otherwise free per pixel.

    `fit` has a prior for each parameter that is to be fitted, or False for one that is to be held.
    """

    template: Name | None = None
    scale: float = 1.0
    fit: dict[str, _FitEntry] = {}
    polarised: bool = True  # whether it has Q and U, where the dataset does

    unit: ClassVar[str] = "uK_RJ"
    spectral: ClassVar[dict[str, Quantity]] = {}
    is_dust: ClassVar[bool] = False  # thermal dust, which must be positive and follows H I
    is_smooth: ClassVar[bool] = True  # has no corners, so that a short quadrature is exact

    @model_validator(mode="before")
    @classmethod
    def _templates_are_unpolarised(cls, values: Any) -> Any:
        """A template of the Galaxy is an intensity, unless its component says otherwise."""
        is_galactic = isinstance(values, dict) and values.get("template") and cls is not Cmb
        return {"polarised": False} | values if is_galactic else values

    @model_validator(mode="after")
    def _parameters_exist(self) -> Self:
        if self.template is None and self.scale != 1:
            raise ValueError("`scale` multiplies a template, and this component has none")
        for key, prior in self.fit.items():
            if key not in self.quantities:
                known = ", ".join(self.quantities) or "none"
                raise ValueError(f"fit.{key} is no parameter of this component, which has: {known}")
            for bound in (prior and prior.bounds) or ():
                if fault := self.fault_in(key, bound):
                    raise ValueError(f"fit.{key}.bounds has the value {bound:g}: {fault}")
        return self

    @property
    def quantities(self) -> dict[str, Quantity]:
        """The parameters that can be scanned or fitted."""
        return self.spectral | ({SCALE: Quantity()} if self.template else {})

    def fault_in(self, key: str, value: float) -> str:
        """Why a parameter cannot have this value, or an empty string if it can."""
        try:
            type(self).model_validate(self.model_dump(exclude={"fit"}) | {key: value})
        except ValidationError as error:
            return error.errors()[0]["msg"]
        return ""

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        """K_RJ per unit of amplitude over (point, frequency). Each of `values` is (point, 1)."""
        raise NotImplementedError

    def slopes(self, ghz: Array, values: Mapping[str, Array], keys: Sequence[str]) -> list[Array]:
        """The emission, and then its derivative in each of `keys`."""
        rows = [self.emission(ghz, values)]
        for key in keys:
            step = _RELATIVE_STEP * (np.abs(values[key]) + (abs(getattr(self, key)) or 1))
            ahead, behind = (
                self.emission(ghz, {**values, key: values[key] + each}) for each in (step, -step)
            )
            rows.append((ahead - behind) / (2 * step))
        return rows

    def spectrum(self, ghz: Array) -> Array:
        """K_RJ per unit of amplitude, at the component's own values."""
        own = {key: np.array([[getattr(self, key)]], float) for key in self.spectral}
        return self.emission(ghz, own).reshape(np.shape(ghz))


class Cmb(Law):
    """CMB fluctuations."""

    sed: Literal["cmb"] = "cmb"
    unit: ClassVar[str] = "uK_CMB"

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        return MICRO * cmb_to_rj(ghz)


class KinematicQuadrupole(Law):
    """The second-order Doppler term of the Sun's motion."""

    unit: ClassVar[str] = "uK_CMB"

    @property
    def quantities(self) -> dict[str, Quantity]:
        return {}  # its size is known

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        half_x = KELVIN_PER_GHZ * ghz / CMB_TEMPERATURE / 2
        return np.asarray(MICRO * cmb_to_rj(ghz) * half_x / np.tanh(half_x))


class Dust(Law):
    """Thermal dust, as a modified blackbody."""

    sed: Literal["mbb"] = "mbb"
    T: Annotated[float, Field(ge=1, le=1e4)]
    beta: Annotated[float, Field(ge=-5, le=10)]
    reference_ghz: Positive = 545.0
    is_dust: ClassVar[bool] = True
    spectral: ClassVar[dict[str, Quantity]] = {
        "T": Quantity("K", is_reciprocal=True),
        "beta": Quantity(limits=(0.5, 3.5)),
    }

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        return MICRO * modified_blackbody(ghz, values["T"], values["beta"], self.reference_ghz)

    def slopes(self, ghz: Array, values: Mapping[str, Array], keys: Sequence[str]) -> list[Array]:
        def log_slope(key: str) -> Array:
            if key == "beta":
                return np.log(ghz / self.reference_ghz)
            x, x0 = (KELVIN_PER_GHZ * each / values["T"] for each in (ghz, self.reference_ghz))
            return (x0 / np.expm1(-x0) - x / np.expm1(-x)) / values["T"]

        emission = self.emission(ghz, values)
        return [emission, *(emission * log_slope(key) for key in keys)]


class FreeFree(Law):
    """Optically thin bremsstrahlung."""

    sed: Literal["freefree"] = "freefree"
    T: Positive = 7000.0
    reference_ghz: Positive = 100.0
    polarised: bool = False
    spectral: ClassVar[dict[str, Quantity]] = {"T": Quantity("K")}

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        gaunt, at_reference = (
            np.logaddexp(5.960 - np.sqrt(3) / np.pi * np.log(each * (values["T"] / 1e4) ** -1.5), 1)
            for each in (ghz, self.reference_ghz)
        )
        return MICRO * (self.reference_ghz / ghz) ** 2 * gaunt / at_reference


class PowerLaw(Law):
    """T_RJ ∝ ν^(β + curvature × ln ν), as of synchrotron."""

    sed: Literal["powerlaw"] = "powerlaw"
    beta: Annotated[float, Field(ge=-10, le=10)]
    curvature: Annotated[float, Field(ge=-2, le=2)] = 0.0
    reference_ghz: Positive
    spectral: ClassVar[dict[str, Quantity]] = {
        "beta": Quantity(limits=(-7, 3)),
        "curvature": Quantity(limits=(-1, 1)),
    }

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        logs = np.log(ghz / self.reference_ghz)
        return MICRO * np.exp((values["beta"] + values["curvature"] * logs) * logs)


class SpinningDust(Law):
    """T_RJ ∝ ν⁻² exp(-½ (ln(ν / nu_peak) / width)²), whose intensity peaks at `nu_peak` GHz."""

    sed: Literal["spinning_dust"] = "spinning_dust"
    nu_peak: Positive = 22.0
    width: Annotated[float, Field(ge=0.1)] = 0.6
    reference_ghz: Positive = 22.8
    polarised: bool = False
    spectral: ClassVar[dict[str, Quantity]] = {
        "nu_peak": Quantity("GHz", (5, 80)),
        "width": Quantity(limits=(0.2, 1.5)),
    }

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        here, there = (
            np.log(each / values["nu_peak"]) / values["width"] for each in (ghz, self.reference_ghz)
        )
        return MICRO * (self.reference_ghz / ghz) ** 2 * np.exp((there**2 - here**2) / 2)


class Tabulated(Law):
    """A spectrum in a table: a power law between rows, and 0 beyond them.

    `stretch` moves it to that many times the frequency.
    """

    sed: Literal["table"] = "table"
    ghz: Annotated[tuple[Positive, ...], Field(min_length=2)]
    values: tuple[Positive, ...]
    quantity: Literal["rayleigh_jeans", "intensity"]
    reference_ghz: Positive
    stretch: Positive = 1.0
    spectral: ClassVar[dict[str, Quantity]] = {"stretch": Quantity()}
    is_smooth: ClassVar[bool] = False

    @model_validator(mode="after")
    def _is_a_table(self) -> Self:
        if len(self.values) != len(self.ghz) or (np.diff(self.ghz) <= 0).any():
            raise ValueError("`ghz` must rise, with one of `values` for each")
        if not self.ghz[0] <= self.reference_ghz / self.stretch <= self.ghz[-1]:
            raise ValueError("reference_ghz lies outside the table")
        return self

    def emission(self, ghz: Array, values: Mapping[str, Array]) -> Array:
        nodes = np.log(self.ghz)
        logs = np.log(self.values) - 2 * nodes * (self.quantity == "intensity")
        wanted = np.log(np.append(ghz, self.reference_ghz) / values["stretch"])
        found = np.exp(np.interp(wanted, nodes, logs, left=-np.inf, right=-np.inf))
        return MICRO * found[:, :-1] / np.where(found[:, -1:] > 0, found[:, -1:], np.nan)


class Line(Law):
    """A narrow line. It has no continuous spectrum: see `Band.line_response`."""

    sed: Literal["line"] = "line"
    frequency_ghz: Positive
    polarised: bool = False
    unit: ClassVar[str] = "K km/s"


class PlaneMonopole(Law):
    """The monopoles of Q or of U. Like a line, it has a response of its own in each band."""

    plane: Literal["Q", "U"]


def with_quadrupole(components: Mapping[str, Law], present: bool) -> dict[str, Law]:
    """The components, and the kinematic quadrupole where the maps still hold it."""
    extra = {QUADRUPOLE: KinematicQuadrupole(template=QUADRUPOLE)} if present else {}
    return {**components, **extra}


def varying_fits(components: Mapping[str, Law]) -> dict[tuple[str, str], Fit]:
    """Return the `fit` of each parameter that varies, by its component and its key."""
    entries = (
        ((name, key), fit) for name, law in components.items() for key, fit in law.fit.items()
    )
    return {which: fit for which, fit in entries if fit and fit.varies}
