"""How a user describes files, bands, datasets and masks."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dustsep.physics.bands import Convention
from dustsep.settings import Name, NonNegative, Nside, Positive, Settings

MAX_BANDS = 256


def resolve_path(name: str, root: str | None = None) -> Path:
    return (Path(root or ".").expanduser() / Path(name).expanduser()).absolute()


class Source(Settings):
    """Where a map is. What is given here overrides the file's header."""

    file: str | None = None
    column: str | int | None = None
    hdu: str | int | None = None
    unit: str | None = None
    ordering: str | None = None
    frame: str | None = None


class MapFile(Source):
    file: str

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value


class Noise(Source):
    """A file and its `kind`, or one `rms` for every pixel. Hit counts need both."""

    kind: Literal["variance", "rms", "inverse_variance", "hits"] | None = None
    rms: Positive | None = None
    at_nside: Nside | None = None
    scale: Positive = 1.0

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.file is None:
            if self.rms is None or self.kind not in (None, "rms"):
                raise ValueError("give `file` and `kind`, or a constant `rms`")
        elif self.kind is None:
            raise ValueError(
                "say what the file holds: kind: variance, rms, inverse_variance or hits"
            )
        elif (self.kind == "hits") != (self.rms is not None):
            raise ValueError(
                "beside a file, `rms` is the noise of one hit; only `kind: hits` takes it"
            )
        elif self.at_nside is not None:
            raise ValueError("`at_nside` belongs to a constant `rms`")
        return self


class BandpassFile(Settings):
    file: str
    hdu: str | int | tuple[str | int, ...] | None = None  # several are averaged
    column: str | int | None = None
    unit: str | None = None  # of the first column
    convention: Convention = "intensity"

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value


def _fit_or_number(value: Any) -> Any:
    if isinstance(value, bool) or not (value == "fit" or isinstance(value, int | float)):
        raise ValueError("must be `fit` or a number")
    return value


Fit = Literal["fit"]


class BandCalibration(Settings):
    """What the fit is told about a band, whether it is observed or simulated."""

    frequency_ghz: Positive
    gain: Annotated[Fit | Positive, BeforeValidator(_fit_or_number)] = 1.0
    monopole: Annotated[Fit | float, BeforeValidator(_fit_or_number)] = "fit"
    co_response: dict[Name, float] = {}


class BandFiles(BandCalibration):
    map: MapFile
    noise: Noise
    bandpass: BandpassFile | None = None


class AuxiliaryMap(MapFile):
    """A template or a tracer."""

    factor: float | None = None
    fwhm_arcmin: NonNegative | None = None
    noise: Noise | None = None


class FileDataset(Settings):
    kind: Literal["files"] = "files"
    root: str | None = None
    nside: Nside
    kinematic_quadrupole: bool = False
    bands: Annotated[dict[Name, BandFiles], Field(min_length=1, max_length=MAX_BANDS)]
    maps: dict[Name, AuxiliaryMap] = {}

    def files(self) -> dict[str, Path]:
        """Every input file, by the key that names it."""
        parts: dict[str, Source | BandpassFile | None] = {}
        for name, band in self.bands.items():
            for key in ("map", "noise", "bandpass"):
                parts[f"bands.{name}.{key}"] = getattr(band, key)
        for name, entry in self.maps.items():
            parts |= {f"maps.{name}": entry, f"maps.{name}.noise": entry.noise}
        return {
            f"dataset.{key}.file": resolve_path(part.file, self.root)
            for key, part in parts.items()
            if part and part.file
        }


class Cut(Source):
    """One set of pixels: those that pass every test given. A `file` replaces `sky_fraction`."""

    sky_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0  # the faintest part of the sky
    brightness_ghz: Positive | None = None  # it is judged nearest to this; by default the highest
    min_latitude_deg: Annotated[float, Field(ge=0, lt=90)] | None = None
    ra_deg: tuple[float, float] | None = None  # eastward from the first
    dec_deg: tuple[float, float] | None = None


class Mask(Cut):
    """The `region`; `gain` and `monopole` are the same unless given."""

    gain: Cut | None = None
    monopole: Cut | None = None
    sources: tuple[MapFile, ...] = ()  # applied to all three

    def sources_by_key(self) -> dict[str, Source]:
        parts = {"mask": self, "mask.gain": self.gain, "mask.monopole": self.monopole}
        sources = {f"mask.sources.{index}": part for index, part in enumerate(self.sources)}
        return {key: part for key, part in (parts | sources).items() if part and part.file}

    def files(self) -> dict[str, Path]:
        sources = self.sources_by_key().items()
        return {f"{key}.file": resolve_path(str(part.file)) for key, part in sources}
