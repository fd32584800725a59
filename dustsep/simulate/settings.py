"""What a simulated dataset is made of."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dustsep.errors import UserError
from dustsep.physics.emission import Component
from dustsep.physics.units import parse_unit
from dustsep.settings import Name, Nside, Positive, Settings
from dustsep.sky.settings import MAX_BANDS, BandCalibration

SkyComponent = Literal["cmb", "cold", "hot", "near", "halpha", "freefree", "co10", "co21", "co32"]


def _check_unit(text: str) -> str:
    try:
        return parse_unit(text).name
    except UserError as error:
        raise ValueError(str(error)) from None


class SimulatedBand(BandCalibration):
    unit: Annotated[str, AfterValidator(_check_unit)]
    edges_ghz: tuple[Positive, Positive] | None = None  # without them, one frequency
    depth: Positive  # rms over one square degree, in `unit`
    true_gain: Positive = 1.0


class Truth(Settings):
    components: dict[SkyComponent, Component]


class Simulation(Settings):
    kind: Literal["sim"] = "sim"
    nside: Annotated[Nside, Field(ge=4)]
    seed: int
    noise_scale: Positive = 1.0
    kinematic_quadrupole: bool = True
    bands: Annotated[dict[Name, SimulatedBand], Field(min_length=1, max_length=MAX_BANDS)]
    truth: Truth
