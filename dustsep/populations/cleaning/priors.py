"""What a band's settings say of its gain, before any data are looked at."""

import math
from typing import NamedTuple

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.settings import Prior

UNKNOWN_GAIN_RMS = 0.1


class Gain(NamedTuple):
    value: float
    rms: float = 0.0

    @property
    def relative_rms(self) -> float:
        return self.rms / self.value


def assumed_gain(band: Band) -> Gain:
    """Return the band's stated gain, or its prior's mean and rms, or else 1 with an rms of 10%."""
    if band.gain is not None:
        return Gain(band.gain)
    prior = band.gain_prior or Prior()
    gain = Gain(1.0 if prior.mean is None else prior.mean, prior.sigma or UNKNOWN_GAIN_RMS)
    if prior.bounds:
        low, high = prior.bounds
        if prior.sigma or low < 1 < high:
            from scipy.stats import truncnorm  # slow to import

            cut = truncnorm(*((each - gain.value) / gain.rms for each in prior.bounds), *gain)
            gain = Gain(float(cut.mean()), float(cut.std()))
        else:
            gain = Gain((low + high) / 2, (high - low) / math.sqrt(12))
    if not 0 < gain.value < math.inf:
        raise UserError(f"dataset.bands.{band.name}.gain: its prior must have a positive mean.")
    return gain
