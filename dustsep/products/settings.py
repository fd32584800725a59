"""What a user can ask to have made at the best point, beyond its maps."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dustsep.settings import Count, NonNegative, Nside, Positive, Prior, Settings


class Systematics(Settings):
    """How far each assumption is shifted. 0 leaves one out."""

    gain_545: float = 0.006  # of the held gains of the bands near 545 GHz
    bandpass_centre: float = 0.002  # of every measured bandpass, as a share of its frequency
    co_response: float = 0.05  # up and down in turn, as a common factor changes nothing
    zero_level: float = 2.0  # taken from each free dust map, in its own unit


class AngularSpectra(Settings):
    """The angular power spectra of the free components. None leaves a choice to the program."""

    lmax: Annotated[Count, Field(ge=2)] | None = None  # 2 nside, and at most 200
    bins: tuple[Count, ...] | None = None  # each bin's first ℓ, and then the last bin's end
    apodise_deg: NonNegative | None = None  # 8, or less on a narrow mask
    purify: bool = True
    pixel_window: bool = True  # whether the maps are averages over their pixels
    draws: Annotated[Count, Field(ge=8)] | None = None  # 24 for intensity, 64 with Q and U
    splits: bool | None = None  # whether data splits are crossed; they are up to nside 512

    @property
    def asked_lmax(self) -> int | None:
        """The highest multipole that the user asked for, in either way."""
        return self.bins[-1] - 1 if self.bins else self.lmax

    @model_validator(mode="after")
    def _bins_rise(self) -> Self:
        if self.bins is None:
            return self
        if len(self.bins) < 2 or any(low >= high for low, high in pairwise((1, *self.bins))):
            raise ValueError("`bins` is a rising list of at least two edges, from 2 or more")
        if self.lmax is not None:
            raise ValueError("give `bins` or `lmax`, as the last edge of the bins is lmax + 1")
        return self


class Cosmology(Settings):
    """The likelihood of r and the lensing amplitude."""

    lensing: Prior | None = None  # by default 1 ± 0.05, unless the data reject that; {} is flat
    residual_sigma: Positive = (
        0.3  # of the log of a factor on the power from the parameters' errors
    )

    @model_validator(mode="after")
    def _is_unbounded(self) -> Self:
        prior = self.lensing or Prior()
        if prior.bounds or (prior.mean is not None and not prior.sigma):
            raise ValueError("`lensing` takes a `sigma`, with or without a `mean`, and no `bounds`")
        return self


class Products(Settings):
    """The further products, and their resolution."""

    # Of residuals, comparisons and the single spectrum; or the dataset's, if lower.
    nside: Nside = 128
    single_dust: tuple[Literal["model", "data"], ...] = ("model", "data")
    # Whether two free dusts are compared with one that varies, and a poor fit with varying spectra.
    varying_rivals: bool = True
    jackknife: bool = True
    systematics: Systematics | None = Systematics()
    spectra: AngularSpectra | None = AngularSpectra()
    cosmology: Cosmology | None = Cosmology()  # where the spectra have the B modes of a CMB
