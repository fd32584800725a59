"""The rival that several populations must beat: one population that need not be Gaussian.

With many bands, each pixel's T and β first go through the real blackbody, whose bend is taken out
of the data. One Gaussian line is fitted to what remains, and whitens each pixel's residuals. Each
whitened direction may then be a skewed or heavy-tailed hump. Every step has a known Jacobian, so
the rival is a density in the same data as the mixtures.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dustsep.populations.blackbody import Blackbody
from dustsep.populations.conditional.frame import MISSING
from dustsep.populations.conditional.posterior import ConditionalPosterior
from dustsep.populations.hump import fit_hump
from dustsep.populations.points import Points
from dustsep.populations.search import Search, search
from dustsep.settings import Array
from dustsep.sky import sphere

_PIECE = 1 << 15
_STEP_WIDTHS = np.array([0.25, 0.4])  # of a pixel's ln T and β, where its bands cannot fix them
_NEWTON_STEPS, _DIFFERENCE, _LEAST_JACOBIAN = 3, 0.02, 0.3
_COHERENT = 0.15  # a direction in which neighbours correlate by more has patches of its own
_LEAST_BRIGHT = 250
_HUMPS = 3  # the directions that may be other than Gaussian


class Gain(NamedTuple):
    """How much better a model is than the one Gaussian line."""

    ln_evidence: float
    ln_likelihood: float
    parameters: int


class OneLine:
    """The residuals about the best single line. Directions in band space are in the maps' units."""

    def __init__(
        self, posterior: ConditionalPosterior, found: Search, random: np.random.Generator
    ) -> None:
        self.posterior, self.found, self.frame = posterior, found, posterior.frame
        self.position, self.random = found.likeliest.position, random
        self.residuals = self.frame.residuals.T - posterior.means(self.position)[0]
        # A missing value is drawn from its vast variance, so that its whitened value is normal too.
        is_missing = self.frame.noise.T == MISSING
        self.residuals[is_missing] = random.normal(0, math.sqrt(MISSING), is_missing.sum())

    def brightest(self, members: Array) -> Array:
        """Return the quarter of some points in which the line stands highest above the noise."""
        points, slopes = self.posterior.points, self.posterior.band_slopes(self.position)[0]
        noise = points.variance[1:] + np.outer(slopes**2, points.variance[0])
        is_seen = np.isfinite(points.values[1:])
        ratio = points.values[0] ** 2 * (slopes**2 @ np.where(is_seen, 1 / noise, 0))
        count = max(members.sum() // 4, _LEAST_BRIGHT)
        return np.asarray(members & (ratio >= np.sort(ratio[members])[-count:].min(initial=np.inf)))

    def _whitened(self, directions: Array) -> Iterator[tuple[slice, Array, Array]]:
        """For each piece of the points: their whitened residuals, and some whitened columns."""
        for part in sphere.chunks(len(self.residuals), _PIECE):
            whitener = np.linalg.inv(
                np.linalg.cholesky(self.posterior.covariances(self.position, part))
            )
            white = np.einsum("pij,pj->pi", whitener, self.residuals[part])
            yield part, white, whitener @ (directions / self.frame.unit[1:, None])

    def scores(self, leading: list[Array]) -> Array:
        """Return the residuals in σ, over (point, direction), along orthogonal directions.

        The first is along the first of `leading`, the second in the plane of the first two, and so on.
        """
        root = self.frame.unit[1:, None] * self.frame.correlation_root
        columns = np.linalg.solve(root, np.column_stack([*leading, root]))
        scores = np.empty_like(self.residuals)
        for part, white, basis in self._whitened(root @ np.linalg.qr(columns)[0]):
            turn, triangle = np.linalg.qr(basis)
            scores[part] = np.einsum("pi,pij->pj", white, turn) * np.sign(
                np.einsum("pii->pi", triangle)
            )
        return scores

    def least_gaussian(self) -> list[Array]:
        """Return directions in order of how far their fourth moments are from a Gaussian's."""
        root, white = (
            self.frame.unit[1:, None] * self.frame.correlation_root,
            self.scores([]).clip(-6, 6),
        )
        moments, directions = np.linalg.eigh(
            (white.T * (white**2).sum(axis=1)) @ white / len(white)
        )
        return list((root @ directions).T[np.argsort(-np.abs(moments - len(root) - 2))])

    def straightened(self, blackbody: Blackbody) -> tuple[Points, float, Array]:
        """Take the blackbody's bend in T and β out of the points.

        This returns the new points, the log of the map's Jacobian, and the directions of T and β.
        """
        frame, points = self.frame, self.posterior.points
        tangent, bend = blackbody.surface(self.posterior.values(self.position)["slope"][0])
        # The pivot is where the dust, and so its scatter, would vanish.
        zero = min(max(frame.pivot, -frame.origin[0] / frame.unit[0]), frame.x.min())
        dust, values, log_jacobian = frame.unit[0] * (frame.x - zero), points.values.copy(), 0.0
        for part, white, whitener in self._whitened(np.eye(len(tangent))):
            whitener *= dust[part, None, None]
            by_step = (whitener @ tangent).swapaxes(1, 2)
            solver = np.linalg.solve(
                by_step @ by_step.swapaxes(1, 2) + np.diag(_STEP_WIDTHS**-2), by_step
            )
            from_slopes, seen = solver @ whitener, np.einsum("pij,pj->pi", solver, white)
            steps = seen
            for _ in range(_NEWTON_STEPS):  # for the steps in ln T and β that, once bent, are seen
                slopes = np.stack(
                    [bend(steps + d) - bend(steps - d) for d in _DIFFERENCE * np.eye(2)], axis=2
                )
                jacobian = np.eye(2) + from_slopes @ slopes / (2 * _DIFFERENCE)
                jacobian[np.linalg.det(jacobian) < _LEAST_JACOBIAN] = np.eye(2)
                miss = seen - steps - np.einsum("pij,pj->pi", from_slopes, bend(steps))
                steps = steps + np.linalg.solve(jacobian, miss[..., None])[..., 0]
            values[1:, part] -= dust[part] * bend(steps).T
            log_jacobian -= float(np.log(np.linalg.det(jacobian)).sum())
        return replace(points, values=values), points.weight * log_jacobian, tangent

    def humps(self, leading: list[Array]) -> Gain:
        """Fit a hump along each of the first directions, and keep those that are worth their parameters."""
        scores, weight = self.scores(leading).T[:_HUMPS], self.posterior.points.weight
        cost = math.log(weight * len(self.residuals)) / 2  # of a parameter, by Schwarz's rule
        turns = self.posterior.bands - 1  # the parameters of a direction
        humps = self.posterior.team.map(lambda each: fit_hump(each, self.frame.level), scores)
        kept = [each for each in humps if weight * each.gain > cost * (each.parameters + turns)]
        gain, count = (
            weight * sum(each.gain for each in kept),
            sum(each.parameters + turns for each in kept),
        )
        return Gain(gain - cost * count, gain, count)


def patchy_directions(scores: Array) -> int:
    """Count the directions in band space in which consecutive points' residuals correlate."""
    lagged = scores[1:].T @ scores[:-1] / len(scores)
    return int((np.linalg.eigvalsh(lagged + lagged.T) / 2 > _COHERENT).sum())


def rival_gain(line: OneLine, separation: Array, blackbody: Blackbody | None) -> Gain:
    """Fit the rival. `separation` is the direction in which two populations would differ."""
    own, bases, bent = line.posterior, [[separation]], (0.0, 0.0)
    if blackbody and own.bands > 2:
        points, log_jacobian, tangent = line.straightened(blackbody)
        posterior = ConditionalPosterior(points, own.model, own.team)
        found = search(posterior, line.random)
        gains = (
            found.maxima[0].log_mass + log_jacobian - line.found.maxima[0].log_mass,
            found.likeliest.log_density + log_jacobian - line.found.likeliest.log_density,
        )
        if gains[0] > 0:
            line, bent = OneLine(posterior, found, line.random), gains
        bases.append(list(tangent.T[::-1]))
    if own.bands > 1:
        bases.append(line.least_gaussian())
    best = max(map(line.humps, bases))
    return Gain(bent[0] + best.ln_evidence, bent[1] + best.ln_likelihood, best.parameters)
