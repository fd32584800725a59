"""What a simulated dataset is made of."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from dustsep.errors import UserError
from dustsep.model.laws import Dust
from dustsep.model.registry import Component
from dustsep.physics.units import parse_unit
from dustsep.settings import Count, Name, NonNegative, Nside, Positive, Settings
from dustsep.sky.settings import MAX_BANDS, BandCalibration
from dustsep.sky.stokes import Stokes

SkyComponent = Literal["cmb", "cold", "hot", "near", "halpha", "freefree", "co10", "co21", "co32"]

_HIGHEST_POLARISED_GHZ = 400.0


def _check_unit(text: str) -> str:
    try:
        return parse_unit(text).name
    except UserError as error:
        raise ValueError(str(error)) from None


BrightnessUnit = Annotated[str, AfterValidator(_check_unit)]


class ObservedBand(BandCalibration):
    """What every simulated band has, however its noise is stated."""

    unit: BrightnessUnit
    edges_ghz: tuple[Positive, Positive] | None = None  # without them, one frequency
    true_gain: Positive = 1.0

    def depth_in(self, plane: str) -> float:
        """Return the rms of I, Q or U over one square degree, or NaN if the band lacks it."""
        raise NotImplementedError


class SimulatedBand(ObservedBand):
    depth: Positive  # rms over one square degree, in `unit`
    polarised: bool | None = None  # by default, if Planck's detectors at this frequency were

    @model_validator(mode="after")
    def _is_polarised_at_full_resolution(self) -> Self:
        if self.polarised and self.nside:
            raise ValueError("a simulated band with an `nside` of its own cannot be `polarised`")
        return self

    def depth_in(self, plane: str) -> float:
        if plane == "I":
            return self.depth
        by_default = self.frequency_ghz < _HIGHEST_POLARISED_GHZ and not self.nside
        is_polarised = by_default if self.polarised is None else self.polarised
        return math.sqrt(2) * self.depth if is_polarised else math.nan


class Simulation(Settings):
    nside: Annotated[Nside, Field(ge=4)]
    stokes: Stokes = "I"
    seed: int
    noise_scale: Positive = 1.0
    kinematic_quadrupole: bool = False
    use_low_resolution: bool = True
    real_beams: bool = False
    bands: Annotated[Mapping[Name, ObservedBand], Field(min_length=1, max_length=MAX_BANDS)]

    can_be_polarised: ClassVar[bool] = False

    @field_validator("stokes")
    @classmethod
    def _has_such_a_sky(cls, stokes: str) -> str:
        if stokes != "I" and not cls.can_be_polarised:
            raise ValueError("this sky has no Q and U. Use dataset=sim_polarised or dataset=sim")
        return stokes

    @field_validator("bands")
    @classmethod
    def _keep_those_with_data(
        cls, bands: Mapping[str, ObservedBand], info: ValidationInfo
    ) -> Mapping[str, ObservedBand]:
        if info.data.get("stokes") != "QU":
            return bands
        if kept := {name: band for name, band in bands.items() if band.depth_in("Q") > 0}:
            return kept
        raise ValueError("no band has Q and U, which dataset.stokes=QU needs")

    def files(self) -> dict[str, Path]:
        """Return every input file, by the key that names it."""
        return {}


class DepthSimulation(Simulation):
    """A sky whose bands state one `depth`, that of their intensity."""

    bands: Annotated[dict[Name, SimulatedBand], Field(min_length=1, max_length=MAX_BANDS)]


class GalaxyTruth(Settings):
    components: dict[SkyComponent, Component]


class Faults(Settings):
    """How far the simulation departs from what the fit assumes. The limits keep it physical."""

    parameter_scatter: Annotated[NonNegative, Field(le=0.2)] = 0.0
    template_scale: Annotated[NonNegative, Field(le=1)] = 0.0
    bandpass_shift: Annotated[NonNegative, Field(le=0.1)] = 0.0
    cib: NonNegative = 0.0
    noise_knee: NonNegative = 0.0
    template_error: Annotated[NonNegative, Field(le=1)] = 0.0


class GalaxySimulation(DepthSimulation):
    kind: Literal["sim"] = "sim"
    truth: GalaxyTruth
    faults: Faults = Faults()

    can_be_polarised: ClassVar[bool] = True

    @model_validator(mode="after")
    def _has_a_scale_to_move(self) -> Self:
        near = self.truth.components.get("near")
        if self.faults.template_scale and not (isinstance(near, Dust) and near.template):
            raise ValueError(
                "faults.template_scale needs truth.components.near to be dust with a template"
            )
        return self


class Population(Settings):
    """Scatters are at 1 MJy/sr of 857 GHz, and add the same emission to faint and bright pixels."""

    T: Annotated[float, Field(ge=2, le=1000)]
    beta: Annotated[float, Field(ge=-4, le=9)]
    fraction: Positive
    beta_scatter: NonNegative = 0.0
    T_scatter: NonNegative = 0.0


class PopulationTruth(Settings):
    populations: Annotated[dict[Name, Population], Field(min_length=1)]
    # The rms of a smooth change in β, whose effect grows with brightness.
    beta_variation: NonNegative = 0.0
    cloud_deg: Positive = 12.0


class PopulationSimulation(DepthSimulation):
    kind: Literal["sim_populations"] = "sim_populations"
    truth: PopulationTruth


class LineTruth(Settings):
    slopes: tuple[float, ...]
    counts: tuple[Count, ...]


class LineSimulation(DepthSimulation):
    """Points on lines through the origin, with x flat on [0, 1], in some pixels of two bands.

    Here a band's `depth` is its rms in a pixel.
    """

    kind: Literal["sim_lines"] = "sim_lines"
    truth: LineTruth

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if len(self.bands) != 2 or len(self.truth.slopes) != len(self.truth.counts):
            raise ValueError("it needs two bands, and a count for each slope")
        if sum(self.truth.counts) > 12 * self.nside**2:
            raise ValueError("there are more points than pixels; raise nside")
        return self
