"""Zero levels, which the data leave open: a constant in a map can be taken from the monopoles.

Dust has zero intercept against H I where that is diffuse. Anything else has zero mean at high
latitude. The rules move no χ².
"""

from typing import NamedTuple

import numpy as np

from dustsep.inference.calibration import Calibrator
from dustsep.likelihood.coverage import HI
from dustsep.likelihood.design import DIFFUSE, POLAR, Pixels
from dustsep.likelihood.sky_model import SkyModel
from dustsep.model.laws import Dust
from dustsep.settings import Array

_MIN_PIXELS = 10


class _Rule(NamedTuple):
    """level = Σ (constant + slope × H I) × amplitude, over the pixels with `bits`."""

    bits: int
    constant: float
    slope: float


def _intercept_rule(hi: Array) -> _Rule | None:
    if len(hi) < _MIN_PIXELS or hi.min() == hi.max():
        return None
    mean = hi.mean(dtype=float)
    slope = -mean / (len(hi) * hi.var(dtype=float))
    return _Rule(DIFFUSE, 1 / len(hi) - slope * mean, slope)


class ZeroLevels:
    def __init__(self, sky: SkyModel, pixels: Pixels, map_names: list[str]) -> None:
        self.pixels = pixels
        self.hi_row = map_names.index(HI) if HI in map_names else None
        polar = np.count_nonzero(pixels.flags & POLAR)
        mean = _Rule(POLAR, 1 / polar, 0.0) if polar >= _MIN_PIXELS else None
        intercept = None
        if self.hi_row is not None:
            intercept = _intercept_rule(pixels.maps[self.hi_row][pixels.flags & DIFFUSE > 0])
        rules = [intercept if isinstance(sky.components[n], Dust) else mean for n in sky.free]
        self.rules = {index: rule for index, rule in enumerate(rules) if rule}
        self.has_rule = np.array([rule is not None for rule in rules], bool)

    def comparisons(self) -> list[tuple[int, int, int]]:
        """The sums that `measure` needs from the pixel pass."""
        hi = 2 * len(self.has_rule) + (self.hi_row or 0)
        return [(row, hi if rule.slope else row, rule.bits) for row, rule in self.rules.items()]

    def measure(self, sums: Array) -> Array:
        """How far each map lies above its rule."""
        levels = np.zeros(len(self.has_rule))
        for (row, rule), (_, x, _, _, xy, _) in zip(self.rules.items(), sums, strict=True):
            levels[row] = rule.constant * x + rule.slope * xy
        return levels

    def weights(self, part: slice) -> Array:
        """The (component, pixel) weights whose sums with the maps `measure` returns."""
        weights = np.zeros((len(self.has_rule), part.stop - part.start))
        for row, rule in self.rules.items():
            hi = self.pixels.maps[self.hi_row, part].astype(float) if rule.slope else 0.0
            members = self.pixels.flags[part] & rule.bits > 0
            weights[row] = np.where(members, rule.constant + rule.slope * hi, 0)
        return weights

    def shifter(self, calibrator: Calibrator) -> Array:
        """The matrix from measured levels to the constants that are taken from the maps.

        Known monopoles leave fewer free levels than rules; the rules are then met by least squares.
        """
        scale = calibrator.amplitude_scale * self.has_rule
        free = calibrator.free_levels
        return np.asarray(free @ np.linalg.pinv(free * scale[:, None], rcond=1e-6) * scale)

    def is_fixed(self, calibrator: Calibrator) -> Array:
        """For each map, whether rules and known monopoles settle its level."""
        free = calibrator.free_levels
        left = (free - self.shifter(calibrator) @ free) * calibrator.amplitude_scale[:, None]
        return np.asarray(np.abs(left).max(axis=1, initial=0) < 1e-4)
