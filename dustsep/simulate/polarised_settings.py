"""What `dataset=sim_polarised` is made of."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from dustsep.settings import Name, NonNegative, Positive, Settings
from dustsep.simulate.settings import BrightnessUnit, ObservedBand, Simulation
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.settings import MAX_BANDS
from dustsep.sky.stokes import Stokes

_Temperature = Annotated[float, Field(ge=3, le=1000)]
_Index = Annotated[float, Field(ge=-5, le=5)]
_IndexRms = Annotated[NonNegative, Field(le=1)]
_Correlation = Annotated[float, Field(ge=-1, le=1)]


class PolarisedBand(ObservedBand):
    """A band whose depths are in its unit times arcminutes, as forecasts state them."""

    unit: BrightnessUnit = "uK_CMB"
    depth_p: Positive | None = None  # of each of Q and U; without it, the band has only I
    depth_i: Positive | None = None  # by default, `depth_p` / √2
    monopole: Literal["fit"] | float = 0.0
    instrument: Name | None = None
    footprint: Literal["full", "so_sat"] = "full"

    @model_validator(mode="after")
    def _can_be_observed(self) -> Self:
        if self.nside:
            raise ValueError("every band of this sky is at dataset.nside. Leave out its `nside`")
        if not (self.depth_p or self.depth_i):
            raise ValueError("give `depth_p`, or `depth_i` for a band with no Q and U")
        return self

    def depth_in(self, plane: str) -> float:
        polarised = self.depth_p or math.nan
        return (self.depth_i or polarised / math.sqrt(2) if plane == "I" else polarised) / 60


class SimulatedDust(Settings):
    """Each `_rms` is that of a smooth change over the sky. `scale` multiplies the amplitudes."""

    T: _Temperature = 20.0
    beta: _Index = 1.54
    T_rms: NonNegative = 1.5
    beta_rms: _IndexRms = 0.04
    scale: NonNegative = 1.0


class HotDust(SimulatedDust):
    T: _Temperature = 30.0
    beta: _Index = 1.75
    T_rms: NonNegative = 0.0
    beta_rms: _IndexRms = 0.0


class ColdDust(HotDust):
    T: _Temperature = 11.0
    beta: _Index = 1.85


class SimulatedSynchrotron(Settings):
    beta: _Index = -3.0
    beta_rms: _IndexRms = 0.06
    scale: NonNegative = 1.0


class Foregrounds(Settings):
    """The Galaxy: dust and synchrotron from a `file`, or else drawn from the other keys."""

    file: str | None = None
    dust: SimulatedDust = SimulatedDust()
    sync: SimulatedSynchrotron = SimulatedSynchrotron()
    dust_sync_correlation: _Correlation = 0.3
    two_dusts: bool = False  # `hot` and `cold` in place of `dust`
    hot: HotDust = HotDust()
    cold: ColdDust = ColdDust()
    hot_share: Annotated[float, Field(ge=0, le=1)] = 0.5  # of the two dusts' mean I at 545 GHz
    hot_cold_correlation: _Correlation = 0.8

    @model_validator(mode="after")
    def _uses_every_key(self) -> Self:
        changed = self.model_dump(exclude_defaults=True).keys()
        if self.file:
            unused, remedy = changed - {"file"}, "beside `file`, whose maps replace the Galaxy"
        elif self.two_dusts:
            unused, remedy = changed & {"dust"}, "with two_dusts=true. Set `hot` and `cold`"
        else:
            unused = changed & {"hot", "cold", "hot_share", "hot_cold_correlation"}
            remedy = "without two_dusts=true"
        if unused:
            raise ValueError(f"`{min(unused)}` has no effect {remedy}")
        return self


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


class _Instruments(Settings):
    """This is a base of its own so that the choice is read before the bands that it selects."""

    instrument: Annotated[tuple[Name, ...], BeforeValidator(_as_list)] = ()


class PolarisedSimulation(Simulation, _Instruments):
    kind: Literal["sim_polarised"] = "sim_polarised"
    stokes: Stokes = "QU"
    realisation: Annotated[int, Field(ge=0)] = 0
    r: NonNegative = 0.0
    lensing: NonNegative = 1.0
    uneven_noise: bool = False
    kinematic_quadrupole: Literal[False] = False
    foregrounds: Foregrounds = Foregrounds()
    bands: Annotated[dict[Name, PolarisedBand], Field(min_length=1, max_length=MAX_BANDS)]

    can_be_polarised: ClassVar[bool] = True

    @field_validator("bands")
    @classmethod
    def _keep_those_chosen(
        cls, bands: dict[str, PolarisedBand], info: ValidationInfo
    ) -> dict[str, PolarisedBand]:
        chosen = info.data.get("instrument", ())
        known = dict.fromkeys(band.instrument for band in bands.values() if band.instrument)
        kept = {name: band for name, band in bands.items() if band.instrument in (None, *chosen)}
        if absent := [name for name in chosen if name not in known]:
            raise ValueError(
                f"none is of dataset.instrument={absent[0]}. Choose from: {', '.join(known)}, "
                "or null for your own bands alone"
            )
        if not kept:
            raise ValueError(
                "none is left. Choose a dataset.instrument, or add your own, with `depth_p` for Q and U"
            )
        return kept

    def files(self) -> dict[str, Path]:
        file = self.foregrounds.file
        return {"dataset.foregrounds.file": resolve_path(file)} if file else {}
