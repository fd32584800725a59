"""The prior on the differences between neighbouring cells, and how its widths are learned.

Each field has a typical width. The sky is rougher in some places than in others, so each of some
zones has a factor of its own, which the fields of one component share. Where the data cannot tell
which of those fields is the rough one, a prior has them share the roughness evenly.
"""

from typing import NamedTuple

import numpy as np

from dustsep.settings import Array
from dustsep.sky import sphere

ZONE_NSIDE = 4
ZONES = sphere.pixel_count(ZONE_NSIDE)

_FIRST_STRENGTH, _STRENGTHS = 1e3, (0.1, 1e8)
_SETTLED = 0.2  # in σ of the log of a strength
_ZONE_PRIOR = 10.0  # a zone's factor is held at 1 as firmly as if so many values had shown that
# Data hardly tell a dust's T from its β, so each is expected to have half of the roughness, ± 0.1.
_SHARE_PRIOR = 24.0
_ZONES_SETTLED = 2.0  # of χ² left to gain


class Smoothness(NamedTuple):
    """The precision of a difference in a field's coordinate is its strength times its zone's factor."""

    strengths: Array  # by field in cells
    factors: Array  # (field in cells, zone)

    @classmethod
    def first(cls, fields: int) -> "Smoothness":
        """Return the smoothness from which a fit starts."""
        return cls(np.full(fields, _FIRST_STRENGTH), np.ones((fields, ZONES)))

    @property
    def precisions(self) -> Array:
        """The precision of a difference, over (field in cells, zone)."""
        return self.strengths[:, None] * self.factors

    def penalty(self, sharing: Array) -> float:
        """Return -2 ln of the factors' own prior. `sharing` is as for `learned`."""
        each = (self.factors - np.log(self.factors) - 1).sum(axis=1)
        return float(_ZONE_PRIOR * each @ (1 / np.maximum(sharing.sum(axis=1), 1)))

    def learned(self, determined: Array, roughness: Array, sharing: Array) -> "Smoothness":
        """Return a step towards the evidence's maximum, by MacKay's rule; or itself, if it is there.

        `determined` is the number of differences that the data determine and `roughness` the sum of
        their squares, each over (field in cells, zone). `sharing` is over (field, field), and is true
        where both are smooth and of one component.
        """
        count, squares = determined.sum(axis=1), (self.factors * roughness).sum(axis=1)
        shares = np.maximum(count, 1e-9) / np.maximum(sharing @ np.maximum(count, 1e-9), 1e-9)
        firmness = np.minimum(_SHARE_PRIOR, sharing @ count / 4)
        count = np.maximum(count - firmness * (1 - sharing.sum(axis=1) * shares), count / 4)
        wanted = np.maximum(count, 1e-9) / (squares + 1e-300)
        wanted = np.clip(np.clip(wanted, self.strengths / 100, self.strengths * 100), *_STRENGTHS)
        is_off = np.abs(count - self.strengths * squares) > _SETTLED * np.sqrt(
            2 * np.maximum(count, 1)
        )
        is_off &= (np.abs(np.log(wanted / self.strengths)) > 0.02) & sharing.diagonal()
        strengths = np.where(is_off, wanted, self.strengths)

        counts = sharing @ np.maximum(determined, 0) + _ZONE_PRIOR
        factors = counts / (sharing @ (wanted[:, None] * roughness) + _ZONE_PRIOR)
        are_off = (counts * np.log(factors / self.factors) ** 2).sum(axis=1) / 2 > _ZONES_SETTLED
        if not (is_off.any() or are_off.any()):
            return self
        return Smoothness(strengths, np.where(are_off[:, None], factors, self.factors))
