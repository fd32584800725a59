"""What a user can ask to have made at the best point, beyond its maps."""

from typing import Literal

from dustsep.settings import Nside, Settings


class Systematics(Settings):
    """How far each assumption is shifted. 0 leaves one out."""

    gain_545: float = 0.006  # of the held gains of the bands near 545 GHz
    bandpass_centre: float = 0.002  # of every measured bandpass, as a share of its frequency
    co_response: float = 0.05  # up and down in turn, as a common factor changes nothing
    zero_level: float = 2.0  # taken from each free dust map, in its own unit


class Products(Settings):
    """The further products, and their resolution."""

    # Of residuals, comparisons and the single spectrum; or the dataset's, if lower.
    nside: Nside = 128
    single_dust: tuple[Literal["model", "data"], ...] = ("model", "data")
    # Whether two free dusts are compared with one that varies, and a poor fit with varying spectra.
    varying_rivals: bool = True
    jackknife: bool = True
    systematics: Systematics | None = Systematics()
