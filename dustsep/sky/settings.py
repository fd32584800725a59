"""How a user describes files, bands, datasets and masks."""

from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from dustsep.errors import UserError, concerning
from dustsep.physics.bands import MAX_SHIFT
from dustsep.settings import Array, Name, NonNegative, Nside, Positive, Prior, Settings
from dustsep.sky.file_settings import BandpassFile, File, TableFile, resolve_path
from dustsep.sky.stokes import Stokes

MAX_BANDS = 256


class Source(File):
    """Where a map is. What is given here overrides the file's header."""

    hdu: str | int | None = None
    unit: str | None = None
    ordering: str | None = None
    frame: str | None = None
    missing: float | None = None  # a value that marks missing pixels
    find_missing: bool | None = None  # false keeps the values that only look like markers
    format: Literal["healpix", "firas", "firas_line", "edenhofer"] = "healpix"
    ghz: Positive | None = None  # the line's, with `firas_line`


class StokesSource(Source):
    """A file that may hold Q and U too. Its `column` is that of the intensity."""

    column_q: str | int | None = None
    column_u: str | int | None = None
    convention: str | None = None  # COSMO or IAU


class MapFile(StokesSource):
    file: str
    trust_unit: bool = False  # even if the values are implausible in it


class Noise(StokesSource):
    """A file and its `kind`, several `files` that differ by noise, or one `rms` or `depth`.

    A key that ends in `_qu` takes the place of the plain one for Q and U.
    """

    kind: (
        Literal["variance", "rms", "inverse_variance", "hits", "firas", "half_mission", "ensemble"]
        | None
    ) = None
    files: tuple[str, ...] | str | None = None  # a list, a folder or a pattern
    rms: Positive | None = None
    rms_qu: Positive | None = None
    depth: Positive | None = None  # the rms over a square arcminute
    depth_qu: Positive | None = None
    at_nside: Nside | None = None
    scale: Positive = 1.0
    scale_qu: Positive | None = None
    column_qu: str | int | None = None  # these three are of the covariances between planes
    column_iq: str | int | None = None
    column_iu: str | int | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        has_rms, has_depth = bool(self.rms or self.rms_qu), bool(self.depth or self.depth_qu)
        if has_depth and (has_rms or self.file or self.files or self.at_nside):
            raise ValueError("`depth` stands in place of `file`, `files`, `rms` and `at_nside`")
        pairs = (self.column_qu, self.column_iq, self.column_iu)
        if pairs != (None,) * 3 and self.kind not in ("variance", "inverse_variance", "hits"):
            raise ValueError(
                "`column_qu`, `column_iq` and `column_iu` go with kind: variance, inverse_variance "
                "or hits"
            )
        if self.kind in ("half_mission", "ensemble") or self.files is not None:
            if (
                self.kind not in ("half_mission", "ensemble")
                or not self.files
                or self.file
                or has_rms
            ):
                raise ValueError(
                    "`files` goes with kind: half_mission or ensemble, in place of `file` and `rms`"
                )
        elif self.file is None:
            if not (has_rms or has_depth) or self.kind not in (None, "rms"):
                raise ValueError("give `file` and `kind`, or a constant `rms` or `depth`")
            return self
        elif self.kind is None:
            raise ValueError(
                "say what the file holds: kind: variance, rms, inverse_variance or hits"
            )
        elif (self.kind == "hits") != has_rms:
            raise ValueError(
                "`kind: hits` needs `rms`, the noise of one hit, and no other file takes it"
            )
        if self.at_nside is not None:
            raise ValueError("`at_nside` belongs to a constant `rms`")
        return self

    def paths(self, root: str | None) -> list[Path]:
        """Those of `files`."""
        if not isinstance(self.files, str):
            paths = [resolve_path(name, root) for name in self.files or ()]
        elif (named := resolve_path(self.files, root)).is_dir():
            paths = sorted(named.glob("[!.]*.fit*"))
        else:
            paths = sorted(named.parent.glob(named.name))
        if len(set(paths)) < max(2, len(paths)) or (self.kind == "half_mission" and len(paths) > 2):
            wanted = "two" if self.kind == "half_mission" else "two or more"
            raise UserError(
                f"noise.files needs {wanted} different files, and {self.files} gives {len(set(paths))}."
            )
        return paths


def _fit_or_number(value: Any) -> Any:
    if isinstance(value, bool) or not (value == "fit" or isinstance(value, int | float)):
        raise ValueError("must be `fit` or a number")
    return value


def _auto_fit_or_number(value: Any) -> Any:
    is_small = type(value) in (int, float) and abs(value) <= MAX_SHIFT
    if not (is_small or value in ("auto", "fit")):
        raise ValueError(f"must be `auto`, `fit`, a prior, or a fraction within ±{MAX_SHIFT}")
    return value


def _kind_of(value: Any) -> str:
    return "<prior>" if isinstance(value, dict | Prior) else "<plain>"


Fit = Literal["fit"]
_Prior = Annotated[Prior, Tag("<prior>")]
Gain = Annotated[
    Annotated[Fit | Positive, BeforeValidator(_fit_or_number), Tag("<plain>")] | _Prior,
    Discriminator(_kind_of),
]
Shift = Annotated[
    Annotated[Literal["auto", "fit"] | float, BeforeValidator(_auto_fit_or_number), Tag("<plain>")]
    | _Prior,
    Discriminator(_kind_of),
]


class NoiseSpectrum(Settings):
    """A band's noise power over that of its stated white noise, as a function of ℓ.

    It is 1 + (knee / ℓ)^slope, or a `table` of [ℓ, power] that is interpolated in logarithms and
    keeps its end values. A key that ends in `_qu` takes the place of the plain ones for Q and U.
    """

    knee: NonNegative | None = None
    knee_qu: NonNegative | None = None
    slope: Annotated[float, Field(gt=0, le=4)] = 1.0
    table: tuple[tuple[Positive, Positive], ...] | None = None
    table_qu: tuple[tuple[Positive, Positive], ...] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.knee is None) == (self.table is None) or None not in (self.knee_qu, self.table_qu):
            raise ValueError("give `knee` or `table`, and at most one of `knee_qu` and `table_qu`")
        for table in (self.table, self.table_qu):
            if table is not None and (not table or any(a[0] >= b[0] for a, b in pairwise(table))):
                raise ValueError("a table is a list of [ℓ, power], with ℓ rising")
        return self

    def colour(self, plane: str, lmax: int) -> Array:
        """Return the ratio in I, Q or U for ℓ = 0 to `lmax`. The monopole takes that of ℓ = 1."""
        ell, knee, table = np.maximum(np.arange(lmax + 1), 1), self.knee, self.table
        if plane != "I" and (self.knee_qu, self.table_qu) != (None, None):
            knee, table = self.knee_qu, self.table_qu
        if table:
            return np.exp(np.interp(np.log(ell), *np.log(table).T))
        return 1 + ((knee or 0) / ell) ** self.slope


class BandCalibration(Settings):
    """What the fit is told about a band, whether it is observed or simulated."""

    frequency_ghz: Positive
    gain: Gain = 1.0
    shift: Shift = "auto"
    monopole: Annotated[Fit | float, BeforeValidator(_fit_or_number)] = "fit"
    monopole_q: Annotated[Fit | float, BeforeValidator(_fit_or_number)] = 0.0
    monopole_u: Annotated[Fit | float, BeforeValidator(_fit_or_number)] = 0.0
    co_response: dict[Name, float] = {}
    has_cmb: bool = True  # false if the CMB's fluctuations have been taken off the map
    fwhm_arcmin: NonNegative | None = None
    nside: Nside | None = None  # of a band that keeps its own, lower resolution
    noise_spectrum: NoiseSpectrum | None = None  # only `sampler=cg` weights by it


class Survey(Settings):
    """How a band scanned the sky, which sets the zodiacal light in its map."""

    elongation_deg: Annotated[float, Field(ge=60, le=120)] = 90.0  # from the Sun to the beam
    observer: Literal["earth", "l2"] = "earth"
    dates: tuple[date, date] | None = None  # the first and last; by default, whole years

    @model_validator(mode="after")
    def _runs_forward(self) -> Self:
        if self.dates and self.dates[0] >= self.dates[1]:
            raise ValueError("`dates` is [first, last], with the first before the last")
        return self


_SURVEYS = {
    "planck": {"elongation_deg": 95, "observer": "l2"},
    "firas": {"elongation_deg": 94, "dates": ("1989-11-24", "1990-09-21")},
}


def _named_survey(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    if isinstance(value, str) and value not in _SURVEYS:
        raise ValueError(f"must be {', '.join(_SURVEYS)}, true, false, or a survey's own keys")
    return _SURVEYS[value] if isinstance(value, str) else value


# The values of `dataset.stokes` for which a band or map is part of the dataset.
UsedIn = Annotated[tuple[Stokes, ...], Field(exclude=True, min_length=1)]


class BandFiles(BandCalibration):
    map: MapFile
    noise: Noise
    polarised: bool | None = None  # by default, if its file has Q and U
    used_in: UsedIn = get_args(Stokes)
    splits: tuple[MapFile, ...] = ()  # maps of the same sky, whose noises are independent
    bandpass: BandpassFile | None = None
    beam: TableFile | None = None  # B_ℓ, in place of `fwhm_arcmin`
    apodise_arcmin: NonNegative = 0.0
    subtract: tuple[Name, ...] = ()
    solar_dipole: bool | None = None  # by default, as the dataset says
    zodiacal_light: Annotated[Survey | None, BeforeValidator(_named_survey)] = None  # to remove

    @model_validator(mode="after")
    def _splits_differ(self) -> Self:
        if self.splits and len(set(self.splits)) < max(2, len(self.splits)):
            raise ValueError("`splits` needs two or more different maps")
        return self

    def split_maps(self, root: str | None) -> tuple[MapFile, ...]:
        """Return the band's `splits`, which by default are the files of a half-mission noise."""
        if self.splits or self.noise.kind != "half_mission":
            return self.splits
        keys = self.noise.model_dump(include=set(StokesSource.model_fields) - {"file"})
        return tuple(MapFile(file=str(path), **keys) for path in self.noise.paths(root))


class FactorFromData(Settings):
    regress: Name  # a band
    beside: tuple[Name, ...] = ()  # other maps in the same fit
    min_latitude_deg: Annotated[float, Field(ge=0, lt=90)] = 10.0


class AuxiliaryMap(MapFile):
    """A template, a tracer, or a map to subtract."""

    factor: float | FactorFromData | None = None
    fwhm_arcmin: NonNegative | None = None
    beam: TableFile | None = None
    apodise_arcmin: NonNegative = 0.0
    noise: Noise | None = None
    polarised: bool | None = None  # by default, if its file has Q and U
    used_in: UsedIn = get_args(Stokes)
    optional: bool = False  # without the file, it is left out
    otherwise: "AuxiliaryMap | None" = None  # without the file, this stands in
    note: str | None = None  # for every result that uses it


class FileDataset(Settings):
    kind: Literal["files"] = "files"
    root: str | None = None
    nside: Nside
    stokes: Stokes = "I"
    fwhm_arcmin: Positive | None = None
    kinematic_quadrupole: bool = False
    solar_dipole: bool = False
    use_low_resolution: bool = True
    bands: Annotated[dict[Name, BandFiles], Field(min_length=1, max_length=MAX_BANDS)]
    maps: dict[Name, AuxiliaryMap] = {}
    source_masks: tuple[MapFile, ...] = ()
    galactic_masks: MapFile | None = None  # where mask=lr40 and lr60 look
    variables: dict[str, str | float | None] = {}  # for the file's own interpolations
    stokes_variables: Annotated[dict[Stokes, dict[str, Any]], Field(exclude=True)] = {}  # likewise
    notes: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        wanted = [
            (f"bands.{name}.subtract", each)
            for name, band in self.bands.items()
            for each in band.subtract
        ]
        for name, entry in self.maps.items():
            if isinstance(entry.factor, FactorFromData):
                wanted += [(f"maps.{name}.factor.beside", each) for each in entry.factor.beside]
                if (band := self.bands.get(entry.factor.regress)) is None or band.nside:
                    raise ValueError(f"maps.{name}.factor.regress must name a full-resolution band")
        for key, name in wanted:
            if name not in self.maps:
                raise ValueError(f"{key} names {name}, which is not under `maps`")
        if "kinematic_quadrupole" in self.maps:
            raise ValueError("maps.kinematic_quadrupole is a reserved name")
        return self

    @model_validator(mode="after")
    def _only_what_is_used(self) -> Self:
        for entries in (self.maps, self.bands):
            for name in [name for name, each in entries.items() if self.stokes not in each.used_in]:
                del entries[name]
        if not self.bands:
            raise ValueError(f"no band has {self.stokes} in its `used_in`")
        for name, band in self.bands.items():
            subtract = tuple(each for each in band.subtract if each in self.maps)
            self.bands[name] = band.model_copy(update={"subtract": subtract})
        for name, entry in self.maps.items():
            if isinstance(entry.factor, FactorFromData) and entry.factor.regress not in self.bands:
                raise ValueError(
                    f"maps.{name}.factor.regress names a band that `used_in` leaves out"
                )
        return self

    @property
    def subtracted(self) -> set[str]:
        return {name for band in self.bands.values() for name in band.subtract}

    def parts(self) -> dict[str, File]:
        """Everything that names an input, by its key."""
        parts: dict[str, File | None] = {}
        for name, band in self.bands.items():
            parts |= {
                f"bands.{name}.{key}": getattr(band, key)
                for key in ("map", "noise", "bandpass", "beam")
            }
            parts |= {f"bands.{name}.splits.{n}": each for n, each in enumerate(band.splits)}
        for name, entry in self.maps.items():
            parts |= {
                f"maps.{name}": entry,
                f"maps.{name}.noise": entry.noise,
                f"maps.{name}.beam": entry.beam,
            }
        parts |= {f"source_masks.{index}": part for index, part in enumerate(self.source_masks)}
        return {f"dataset.{key}": part for key, part in parts.items() if part}

    def files(self) -> dict[str, Path]:
        """Every input file, by the key that names it."""
        files = {}
        for key, part in self.parts().items():
            if part.file:
                files[f"{key}.file"] = resolve_path(part.file, self.root)
            elif isinstance(part, Noise) and part.files:
                with concerning(key):
                    files |= {
                        f"{key}.files.{index}": path
                        for index, path in enumerate(part.paths(self.root))
                    }
        return files


class OtherMaps(FileDataset):
    """A dataset whose bands take their values from `other_maps`, and all else from their own.

    Unless they `have_sky`, as a noise simulation does not, their values are not judged against it.
    """

    other_maps: dict[Name, MapFile]
    have_sky: bool

    def parts(self) -> dict[str, File]:
        others = {f"the other map of {name}": each for name, each in self.other_maps.items()}
        return super().parts() | others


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
    low_monopole: Cut | None = None  # for the low-resolution bands
    sources: tuple[MapFile, ...] = ()  # taken out of the maps before they are smoothed and averaged

    @property
    def is_split(self) -> bool:
        return bool(self.gain or self.monopole or self.low_monopole)

    def sources_by_key(self) -> dict[str, Source]:
        parts = {
            "mask": self,
            "mask.gain": self.gain,
            "mask.monopole": self.monopole,
            "mask.low_monopole": self.low_monopole,
        }
        sources = {f"mask.sources.{index}": part for index, part in enumerate(self.sources)}
        return {key: part for key, part in (parts | sources).items() if part and part.file}

    def files(self) -> dict[str, Path]:
        sources = self.sources_by_key().items()
        return {f"{key}.file": resolve_path(str(part.file)) for key, part in sources}
