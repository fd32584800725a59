"""A mixture of lines and its priors."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dustsep.settings import Name, Positive, Settings
from dustsep.sky.settings import Cut

Populations = Annotated[int, Field(ge=1, le=5)]
Scatter = Literal["constant", "proportional", "none"]
Likelihood = Literal["conditional", "paper"]

_PAPER_PAIRS = [
    (f"ghz{x}", f"ghz{y}") for x, y in ((857, 545), (857, 353), (857, 217), (545, 353), (545, 217))
]


class Priors(Settings):
    """The paper's priors. Offsets are in y's unit, and the variance's limit in var x + var y."""

    slope_angle: tuple[float, float] = (0.0, math.pi / 2)  # flat in arctan(slope)
    offset_mean: float = 0.0
    offset_sigma: Positive = 1.0
    offset_limit: Positive = 2.0  # from the mean
    variance_limit: Positive = 2.0
    outlier_limit: Annotated[float, Field(gt=0, lt=1)] = 0.2

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if (
            not -math.pi / 2 - 1e-4
            <= self.slope_angle[0]
            < self.slope_angle[1]
            <= math.pi / 2 + 1e-4
        ):
            raise ValueError("slope_angle is [low, high] in radians, within ±π/2")
        return self


class Lines(Settings):
    """One model of the points. Some defaults follow `likelihood` and `stokes`."""

    stokes: Literal["I", "QU"] = "I"
    populations: Populations = 2
    likelihood: Likelihood = "conditional"
    scatter: Scatter = "proportional"
    offset: bool = True
    fit_fractions: bool = True
    fraction_trend: bool = True
    outliers: bool = False
    noise_projection: Literal["exact", "paper"] = "exact"  # `paper` is its Eq. 4
    priors: Priors = Priors()

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {key: value for key, value in values.items() if (key, value) != ("offset", None)}
        if values.get("stokes") == "IQU":  # as a dataset has it
            values["stokes"] = "I"
        if values.get("stokes") == "QU":
            can_couple = values.get("populations") != 1 and not (
                values.get("outliers") or values.get("fraction_trend")
            )
            values = {"offset": False} | values
            if "spatial" in cls.model_fields:
                values = {"spatial": can_couple} | values
        if values.get("likelihood") == "paper":
            return {"scatter": "constant", "fraction_trend": False} | values
        return {"fraction_trend": False} | values if values.get("spatial") else values

    @model_validator(mode="after")
    def _suits_the_likelihood(self) -> Self:
        if self.likelihood != "paper" and (self.priors, self.noise_projection) != (
            Priors(),
            "exact",
        ):
            raise ValueError(
                "`priors` and `noise_projection` belong to likelihood=paper. The default likelihood "
                "scales its priors to the points, so leave them out, or set likelihood=paper"
            )
        return self

    @model_validator(mode="after")
    def _suits_polarisation(self) -> Self:
        if self.is_polarised and self.likelihood == "paper":
            raise ValueError("likelihood=paper is for intensity. Leave it out with stokes=QU")
        if self.is_polarised and self.offset:
            raise ValueError(
                "lines in Q and U pass through zero, so set offset=false. A band's known offsets "
                "are its `monopole_q` and `monopole_u`"
            )
        return self

    @property
    def is_polarised(self) -> bool:
        """Whether the points are Q and U."""
        return self.stokes == "QU"

    @property
    def has_trend(self) -> bool:
        """Whether the fractions follow x."""
        return self.fraction_trend and self.fit_fractions and self.populations > 1

    @property
    def label(self) -> str:
        """The number of populations, and each way in which this is not its likelihood's usual model."""
        usual = Lines(likelihood=self.likelihood)
        is_mixed = self.populations > 1 and self.fit_fractions
        departures = {
            "noscatter" if self.scatter == "none" else self.scatter: self.scatter != usual.scatter,
            "nooffset": not (self.offset or self.is_polarised),
            "equal": self.populations > 1 and not self.fit_fractions,
            "outliers": self.outliers,
            "trend" if self.has_trend else "notrend": is_mixed
            and self.has_trend != usual.has_trend,
        }
        return "_".join([f"k{self.populations}", *filter(departures.get, departures)])

    def with_populations(self, count: int) -> "Lines":
        """The same model with another number of populations."""
        own = {name: getattr(self, name) for name in Lines.model_fields}
        return Lines.model_validate(own | {"populations": count})


class Variation(Settings):
    """A model to compare with: the main one, with these changes."""

    populations: Populations | None = None
    scatter: Scatter | None = None
    offset: bool | None = None
    fit_fractions: bool | None = None
    fraction_trend: bool | None = None
    outliers: bool | None = None


class SpectrumRanges(Settings):
    """The limits within which a population's modified blackbody is sought."""

    T_range: tuple[Positive, Positive] = (10.0, 40.0)
    beta_range: tuple[float, float] = (0.5, 3.0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if any(low >= high for low, high in (self.T_range, self.beta_range)):
            raise ValueError("each range is [low, high]")
        return self


class Spectra(SpectrumRanges):
    """Each population's (T, β), from the pixels that one pair assigns to it with confidence."""

    pair: tuple[Name, Name] | None = None  # by default 857 × 353 GHz, or else the first
    min_significance: Positive = 3.0


class SpatialLines(Lines):
    """A model whose neighbouring labels may be coupled, as they are by default in Q and U."""

    spatial: bool = False

    @model_validator(mode="after")
    def _suits_the_spatial_prior(self) -> Self:
        if self.spatial and (self.outliers or self.fraction_trend or self.populations == 1):
            raise ValueError(
                "`spatial` needs two or more populations, with no `outliers` or `fraction_trend`"
            )
        return self

    @property
    def main(self) -> Lines:
        """The model that is asked for."""
        return self.with_populations(self.populations)


class SkyMixture(SpatialLines):
    """What a mixture on the sky has, be it of pairs or of all bands."""

    fit_rival: bool = True
    smoothing_arcmin: Positive = 60.0


class Multiband(SkyMixture):
    """The analysis of all bands at once."""

    likelihood: Literal["conditional"] = "conditional"
    bands: tuple[Name, ...] | None = None
    reference: Name | None = None
    spectra: SpectrumRanges = SpectrumRanges()


class Mixture(SkyMixture):
    """The analysis of pairs of maps."""

    pairs: tuple[tuple[Name, Name], ...]  # in Q and U, none leaves the choice to the bands
    compare: tuple[Variation, ...] = ()
    use_reference: bool = True
    high_pass: Cut | None = None  # the pixels on which Eq. 9's filter is applied
    spectra: Spectra | None = Spectra()

    @model_validator(mode="before")
    @classmethod
    def _usual_pairs(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("pairs", ()) is None:
            return values | {"pairs": () if values.get("stokes") == "QU" else _PAPER_PAIRS}
        return values

    @model_validator(mode="after")
    def _needs_no_intensity(self) -> Self:
        if self.is_polarised and self.high_pass:
            raise ValueError("`high_pass` filters intensity alone. Leave it out with stokes=QU")
        if self.is_polarised and self.spectra and self.spectra.pair:
            raise ValueError("pairs in Q and U give no spectra. For T and β, use model=multiband")
        if self.is_polarised and any(each.offset for each in self.compare):
            raise ValueError("lines in Q and U pass through zero, so `compare` takes no offset")
        return self

    @model_validator(mode="after")
    def _sound_pairs(self) -> Self:
        if not (self.pairs or self.is_polarised):
            raise ValueError("`pairs` needs at least one pair")
        if len(set(self.pairs)) < len(self.pairs) or any(x == y for x, y in self.pairs):
            raise ValueError("each of `pairs` needs two different maps, and may be listed once")
        if self.spectra and self.spectra.pair and self.spectra.pair not in self.pairs:
            raise ValueError("spectra.pair must be one of `pairs`")
        return self

    @property
    def compared(self) -> list[Lines]:
        """The models to fit beside the main one."""
        changes = (each.model_dump(exclude_none=True) for each in self.compare)
        return [self.main.model_copy(update=each) for each in changes]

    @property
    def featured_pair(self) -> tuple[str, str]:
        """The pair whose labels the spectra and the detailed figures use."""
        if self.spectra and self.spectra.pair:
            return self.spectra.pair
        return next(
            (pair for pair in self.pairs if "857" in pair[0] and "353" in pair[1]), self.pairs[0]
        )
