"""Estimate the evidence, a density's integral, by importance sampling from Student's t mixtures."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dustsep.sampling.density import Gaussian
from dustsep.settings import Array

# Each part of a proposal is mostly close to its Gaussian, with a share of heavy tails:
# (share, degrees of freedom, scale).
_TAILS = ((0.85, 30.0, 1.0), (0.15, 3.0, 1.3))
_BATCH = 500


class Evidence(NamedTuple):
    """This holds the natural log of the evidence, ln Z, and the standard error of ln Z."""

    log_value: float
    error: float


def log_sum_exp(values: Array, axis: int = 0) -> Array:
    """Return ln Σ exp(values) along an axis, without overflow."""
    return np.logaddexp.reduce(values, axis=axis)


class Proposal:
    """A proposal is a mixture of heavy-tailed distributions, one about each Gaussian in `parts`.

    `shares` are the parts' weights, and are normalised here. Each row of `symmetries` is a
    permutation of the coordinates that leaves the target density unchanged, such as a relabelling
    of populations. The mixture is averaged over these permutations.
    """

    def __init__(self, parts: Sequence[Gaussian], shares: Array, symmetries: Array) -> None:
        self.parts = list(parts)
        self.shares = shares / shares.sum()
        self.symmetries = symmetries

    def draw(self, count: int, random: np.random.Generator) -> Array:
        """Draw points of shape (count, coordinate) from the mixture.

        They lie near only one permuted copy of each part. By symmetry, the other copies would add
        nothing to the estimate of the evidence.
        """
        shares, freedoms, scales = np.transpose(_TAILS)
        tail = random.choice(len(_TAILS), count, p=shares)
        stretch = scales[tail] * np.sqrt(freedoms[tail] / random.chisquare(freedoms[tail]))
        points = random.standard_normal((count, len(self.parts[0].centre))) * stretch[:, None]
        owners = random.choice(len(self.parts), count, p=self.shares)
        for index, part in enumerate(self.parts):
            points[owners == index] = part.centre + points[owners == index] @ part.root.T
        return points

    def log_density(self, points: Array) -> Array:
        """Return the proposal's normalised log density at points of shape (point, coordinate)."""
        size, total = points.shape[1], np.full(len(points), -np.inf)
        for part, part_share in zip(self.parts, self.shares, strict=True):
            peak = math.log(part_share / len(self.symmetries)) - part.log_volume
            for order in self.symmetries:
                distance = (part.whiten(points[:, order]) ** 2).sum(axis=1)
                for share, freedom, scale in _TAILS:
                    norm = math.lgamma((freedom + size) / 2) - math.lgamma(freedom / 2)
                    norm += math.log(share) - size / 2 * math.log(freedom / 2 * scale**2)
                    shape = -(freedom + size) / 2 * np.log1p(distance / (freedom * scale**2))
                    total = np.logaddexp(total, peak + norm + shape)
        return total

    def widened(self, points: Array, log_weights: Array) -> "Proposal":
        """Return a proposal with new parts at the eight points of highest importance weight.

        Those are the points where this proposal fell furthest short of the target density.
        """
        parts, main = [], self.parts[int(np.argmax(self.shares))]
        for index in np.argsort(-log_weights)[:8]:
            parts.append(Gaussian(points[index], 0.7 * main.root))
        shares = np.concatenate([self.shares, np.full(len(parts), 0.4 / len(parts))])
        return Proposal(self.parts + parts, shares, self.symmetries)


def importance_evidence(
    log_densities: Callable[[Array], Array],
    proposal: Proposal,
    random: np.random.Generator,
    *,
    posterior: tuple[Array, Array] | None = None,
    target_error: float = 0.02,
    max_draws: int = 24_000,
) -> Evidence:
    """Estimate ln Z, drawing until its error is below `target_error` or `max_draws` are spent.

    `log_densities` gives the unnormalised log posterior at points of shape (point, coordinate), and
    Z is the mean over the draws of the posterior divided by the proposal.

    The scatter of those weights misses any mass that the proposal never reaches. `posterior` may
    hold posterior draws and their log densities, which do reach it. The error is then the larger of
    the two estimates, and a poor proposal is first widened.
    """
    checks = posterior[1] - proposal.log_density(posterior[0]) if posterior else None
    if posterior and checks is not None and np.ptp(checks) > 0 and _is_poor(checks):
        # Half of the draws improve the proposal, and the other half stay fit to check it.
        half = len(checks) // 2
        proposal = proposal.widened(posterior[0][:half], checks[:half])
        checks = posterior[1][half:] - proposal.log_density(posterior[0][half:])
    log_weights = np.empty(0)
    while True:
        points = proposal.draw(max(_BATCH, len(log_weights) // 2), random)
        values = np.nan_to_num(log_densities(points), nan=-np.inf, neginf=-np.inf)
        log_weights = np.concatenate([log_weights, values - proposal.log_density(points)])
        log_value = float(log_sum_exp(log_weights)) - math.log(len(log_weights))
        variance = float(np.var(np.exp(log_weights - log_value)))
        if checks is not None:
            variance = max(variance, float(np.exp(np.minimum(checks - log_value, 50)).mean()) - 1)
        error = math.sqrt(math.log1p(variance / len(log_weights)))
        if error < target_error or len(log_weights) >= max_draws:
            return Evidence(log_value, error)


def _is_poor(log_weights: Array) -> bool:
    return bool(log_weights.max() - np.median(log_weights) > 5)
