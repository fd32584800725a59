"""Whether chains have converged."""

from dataclasses import dataclass

import numpy as np

from dustsep.settings import Array

MAX_R_HAT = 1.02
MIN_EFFECTIVE_DRAWS = 100
MAX_DIVERGENT_SHARE = 0.01
EMPTY_POINTS = 5.0  # a mixture's population with less probability than this is empty


@dataclass(frozen=True, eq=False)
class Diagnostics:
    r_hat: Array  # rank-normalised and split, for each quantity
    effective_draws: Array
    divergences: int
    draws: int

    @property
    def converged(self) -> bool:
        # A stuck chain has R̂ = NaN, which fails here as it should.
        return bool(
            (self.r_hat < MAX_R_HAT).all()
            and (self.effective_draws >= MIN_EFFECTIVE_DRAWS).all()
            and self.divergences <= MAX_DIVERGENT_SHARE * self.draws
        )


def diagnose(draws: Array, divergences: int = 0) -> Diagnostics:
    """`draws` is (chain, draw, quantity)."""
    from arviz_stats.base import array_stats

    arrays = np.moveaxis(draws, 2, 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        r_hat, effective = array_stats.rhat(arrays), array_stats.ess(arrays)
    r_hat = np.where((np.ptp(arrays, axis=2) == 0).any(axis=1), np.nan, r_hat)
    return Diagnostics(r_hat, np.asarray(effective), divergences, arrays[0].size)
