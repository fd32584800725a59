"""A mixture of lines and its priors."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dustsep.settings import Name, Positive, Settings
from dustsep.sky.settings import Cut

Populations = Annotated[int, Field(ge=1, le=5)]
Scatter = Literal["constant", "proportional", "none"]


class Priors(Settings):
    """Offsets are in y's unit. The variance's limit is a multiple of var x + var y."""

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
    """One model of the points."""

    populations: Populations = 2
    scatter: Scatter = "constant"
    offset: bool = True
    fit_fractions: bool = True
    fraction_trend: bool = False
    outliers: bool = False
    noise_projection: Literal["exact", "paper"] = "exact"  # `paper` is its Eq. 4
    priors: Priors = Priors()

    @property
    def has_trend(self) -> bool:
        """Whether the fractions follow x."""
        return self.fraction_trend and self.fit_fractions and self.populations > 1

    @property
    def label(self) -> str:
        scatter = {"constant": "", "proportional": "_proportional", "none": "_noscatter"}
        is_equal = self.populations > 1 and not self.fit_fractions
        extras = "_nooffset" * (not self.offset) + "_equal" * is_equal + "_outliers" * self.outliers
        return f"k{self.populations}{scatter[self.scatter]}{extras}{'_trend' * self.has_trend}"

    @property
    def rival(self) -> "Lines":
        """One population whose slope varies, which must be beaten before several are claimed."""
        return self.model_copy(update={"populations": 1, "scatter": "proportional"})

    @property
    def with_trend(self) -> "Lines":
        """It shows whether constant fractions have biased the lines."""
        return self.model_copy(update={"fraction_trend": True})


class Variation(Settings):
    """A model to compare with: the main one, with these changes."""

    populations: Populations | None = None
    scatter: Scatter | None = None
    offset: bool | None = None
    fit_fractions: bool | None = None
    fraction_trend: bool | None = None
    outliers: bool | None = None


class SpectrumRanges(Settings):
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


class Mixture(Lines):
    """The analysis of pairs of maps."""

    pairs: Annotated[tuple[tuple[Name, Name], ...], Field(min_length=1)]
    compare: tuple[Variation, ...] = ()
    fit_rival: bool = True
    spatial: bool = False
    smoothing_arcmin: Positive = 60.0
    high_pass: Cut | None = None  # the pixels on which Eq. 9's filter is applied
    spectra: Spectra | None = Spectra()

    @model_validator(mode="after")
    def _sound_pairs(self) -> Self:
        if len(set(self.pairs)) < len(self.pairs) or any(x == y for x, y in self.pairs):
            raise ValueError("each of `pairs` needs two different maps, and may be listed once")
        if self.spectra and self.spectra.pair and self.spectra.pair not in self.pairs:
            raise ValueError("spectra.pair must be one of `pairs`")
        if self.spatial and (self.outliers or self.fraction_trend or self.populations == 1):
            raise ValueError(
                "`spatial` needs two or more populations, with no `outliers` or `fraction_trend`"
            )
        return self

    @property
    def main(self) -> Lines:
        return Lines(**{name: getattr(self, name) for name in Lines.model_fields})

    def _asked(self) -> dict[str, Lines]:
        main = self.main
        others = [
            main.model_copy(update=each.model_dump(exclude_none=True)) for each in self.compare
        ]
        return {model.label: model for model in (main, *others)}

    def models(self) -> dict[str, Lines]:
        """The main model, those to compare with it, and the rivals, by their labels."""
        rivals = (self.main.rival, self.main.with_trend) if self.fit_rival else ()
        return self._asked() | {model.label: model for model in rivals}

    @property
    def trend_rival(self) -> str | None:
        """Its label, if the model with a trend is there only as a rival."""
        label = self.main.with_trend.label
        return None if label in self._asked() else label

    @property
    def featured_pair(self) -> tuple[str, str]:
        """The pair whose labels the spectra and the detailed figures use."""
        if self.spectra and self.spectra.pair:
            return self.spectra.pair
        return next(
            (pair for pair in self.pairs if "857" in pair[0] and "353" in pair[1]), self.pairs[0]
        )
