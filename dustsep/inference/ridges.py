"""Importance sampling of a posterior that lies along thin, curved ridges with several maxima.

No Gaussian fits such a posterior, but a short piece of a ridge is nearly one. So a draw takes two
steps. A point u is drawn from a blurred copy of the posterior, which a mixture of Gaussians can
describe. The optimiser then finds the piece of ridge that a short tether to u reaches, and the
parameters are drawn from the Gaussian there. The weights are exact, however rough either step is.
"""

from typing import NamedTuple

import numpy as np

from dustsep.cluster.team import Team
from dustsep.inference.objective import Objective
from dustsep.inference.optimiser import Minima, minimise
from dustsep.kernels.algebra import inverse_roots
from dustsep.likelihood.protocol import Derivatives
from dustsep.model.parameters import Space
from dustsep.sampling.evidence import log_sum_exp
from dustsep.settings import Array

_TETHER = 0.01  # as a share of the range between a parameter's bounds
_SPAN = 0.09  # likewise, the length over which the blurred ridge is taken as straight
_FREEDOM = 12.0  # of Student's t, whose tails cover what the Gaussians miss
_WIDE_SHARE, _WIDE = 0.15, 2.0
_MINIMA_SHARE = 0.05
_TOLERANCE, _MAX_STEPS = 0.5, 12
_LAST_STEP = 20.0  # of χ², which one Newton step gains where all is nearly linear
_BATCH = 100
_MAX_LOOSE_SHIFTS, _TIGHT_SHIFT = 12, 3e-4


class Draws(NamedTuple):
    """Positions, the objective there, and the logs of their importance weights."""

    position: Array
    value: Array
    log_weight: Array

    @property
    def weights(self) -> Array:
        """The weights, which add up to 1."""
        top = self.log_weight.max(initial=np.finfo(float).min)
        return (weights := np.exp(self.log_weight - top)) / max(weights.sum(), 1)

    @property
    def effective(self) -> float:
        """How many independent draws these are worth."""
        return float(1 / squares) if (squares := (self.weights**2).sum()) else 0.0

    def where(self, is_kept: Array) -> "Draws":
        """The same draws, with no weight outside a part of the posterior."""
        return self._replace(log_weight=np.where(is_kept, self.log_weight, -np.inf))

    def tamed(self) -> "Draws":
        """With no weight above √n times the mean, which trades a little bias for far less noise."""
        limit = log_sum_exp(self.log_weight) - np.log(len(self.log_weight)) / 2
        return self._replace(log_weight=np.minimum(self.log_weight, limit))

    @classmethod
    def joined(cls, parts: list["Draws"]) -> "Draws":
        """Several sets of draws as one."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Mixture(NamedTuple):
    """The blurred posterior, as Gaussians about nodes on the ridges. This is all that is learned."""

    position: Array  # (node, coordinate)
    follow: Array  # (node, spectral coordinate, coordinate): the ridge's direction at the node
    covariance: Array  # of the spectral coordinates, in units of their ranges
    share: Array


def resampled(weights: Array, count: int, offset: float) -> tuple[Array, Array]:
    """Which weights `count` evenly spaced marks fall on, and how many fall on each.

    `offset`, between 0 and 1, places the first mark.
    """
    totals = np.cumsum(weights)
    return np.unique(
        np.searchsorted(totals, (np.arange(count) + offset) / count * totals[-1]),
        return_counts=True,
    )


def _gaussians(found: Minima, space: Space) -> tuple[Array, Array]:
    """The centres of the Gaussians at some minima, and rows that are independent 1σ steps.

    Against a bound the posterior falls off exponentially, and the Gaussian takes its mean and width.
    """
    margin = 1e-9 * np.where(np.isfinite(space.reach), space.reach, 0)
    is_low = (found.position <= space.low + margin) & (found.gradient > 0)
    is_high = (found.position >= space.high - margin) & (found.gradient < 0)
    push, own = found.gradient * (is_low | is_high), np.arange(len(space))
    curvature = found.curvature.copy()
    curvature[:, own, own] += push**2
    roots = inverse_roots(curvature)
    pull = (2 * push - found.gradient)[..., None]  # off a bound, this is one more Newton step
    return found.position + (roots.swapaxes(1, 2) @ (roots @ pull))[..., 0], roots


def _white(has_tails: Array, count: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Normal values, or Student's in the columns that have tails; and their log density."""
    white = random.standard_normal((count, len(has_tails)))
    white[:, has_tails] = random.standard_t(_FREEDOM, (count, has_tails.sum()))
    terms = np.where(has_tails, (_FREEDOM + 1) * np.log1p(white**2 / _FREEDOM), white**2)
    return white, -terms.sum(axis=1) / 2


def _log_determinants(triangles: Array) -> Array:
    return np.log(np.diagonal(triangles, 0, 1, 2)).sum(axis=1)


def _with_loose_shifts(space: Space, curvature: Array) -> Array:
    """The shapes of the spectra, and then the loosest shifts until the others are all tight."""
    is_shape, is_shift = (
        space.is_shape.copy(),
        np.array([each.role == "shift" for each in space.entries]),
    )
    for _ in range(_MAX_LOOSE_SHIFTS * is_shift.any()):
        rest = np.flatnonzero(~is_shape)
        widths = (
            np.linalg.norm(inverse_roots(curvature[np.ix_(rest, rest)][None])[0], axis=0)
            * is_shift[rest]
        )
        if not widths.max() > _TIGHT_SHIFT:
            break
        is_shape[rest[widths.argmax()]] = True
    return is_shape


class RidgeSampler:
    """Draws from exp(-objective / 2), with priors that are flat in the parameters' own values.

    The ridges bend in the parameters that shape a spectrum. Given those, the rest is nearly Gaussian.
    """

    def __init__(self, objective: Objective, best: Array, team: Team) -> None:
        """`best` is the position of the lowest minimum."""
        self.objective, self.space, self.team = objective, objective.space, team
        is_shape = _with_loose_shifts(self.space, objective(best[None]).curvature[0])
        self.shapes, self._others = np.flatnonzero(is_shape), np.flatnonzero(~is_shape)
        self._rest = Space(self.space.parameters, self.space.places[self._others])
        self.ranges = (self.space.high - self.space.low)[self.shapes]

    def scaled(self, positions: Array) -> Array:
        """The shapes' coordinates, in units of the ranges between their bounds."""
        return positions[:, self.shapes] / self.ranges

    def tethered(
        self, starts: Array, anchors: Array, lengths: Array | float, tolerance: float = _TOLERANCE
    ) -> Minima:
        """The minima when Gaussian priors of some lengths pull the scaled shapes toward `anchors`."""
        stiffness = np.broadcast_to(np.reshape(lengths, (-1, 1)) ** -2.0, anchors.shape)

        def function(positions: Array, items: Array) -> Derivatives:
            found, offsets = self.objective(positions), self.scaled(positions) - anchors[items]
            found.gradient[:, self.shapes] += stiffness[items] * offsets / self.ranges
            found.curvature[:, self.shapes, self.shapes] += stiffness[items] / self.ranges**2
            return found._replace(value=found.value + (stiffness[items] * offsets**2).sum(axis=1))

        starts = np.clip(starts, self.space.low, self.space.high)
        return minimise(function, starts, self.space, tolerance=tolerance, max_steps=_MAX_STEPS)

    def _pieces(self, starts: Array, anchors: Array, tether: float) -> tuple[Array, Array, Array]:
        """Each piece of ridge's centre; and its scaled shapes' covariance with all, and their own."""
        centres, roots = _gaussians(self.tethered(starts, anchors, tether), self.space)
        with_all = (roots[:, :, self.shapes] / self.ranges).swapaxes(1, 2) @ roots
        return centres, with_all, with_all[:, :, self.shapes] / self.ranges

    def _is_inside(self, positions: Array) -> Array:
        is_within = ((self.space.low < positions) & (positions < self.space.high)).all(axis=1)
        return is_within & (self.space.ordered(positions) == positions).all(axis=1)

    def _about(self, starts: Array, anchors: Array, random: np.random.Generator) -> Draws:
        """A draw for each anchor. Its weight leaves out the density of the anchors."""
        space, outer, count = self.space, self.objective, len(starts)
        centres, with_all, covariance = self._pieces(starts, anchors, _TETHER)
        whiteners = inverse_roots(covariance)
        white, log_density = _white(np.ones(len(self.shapes), bool), count, random)
        drawn = centres + (white[:, None] @ whiteners @ with_all)[:, 0]
        positions = np.where(np.isfinite(drawn), drawn, starts).clip(space.low, space.high)
        inner = Objective(
            outer.sky, outer.likelihood, self._rest, outer.vectors(positions), outer.temperature
        )
        found = minimise(
            inner,
            positions[:, self._others],
            self._rest,
            tolerance=_LAST_STEP,
            max_steps=_MAX_STEPS,
        )
        centres, roots = _gaussians(found, self._rest)
        white, own_density = _white(self._rest.is_spectral, count, random)
        drawn[:, self._others] = centres + (white[:, None] @ roots)[:, 0]
        log_density += own_density + _log_determinants(whiteners) - _log_determinants(roots)
        inside = self._is_inside(drawn)
        positions[inside] = drawn[inside]
        values, stretch = (
            outer.value(positions),
            (((self.scaled(positions) - anchors) / _TETHER) ** 2).sum(axis=1),
        )
        log_weights = (
            np.log(np.abs(space.slopes(positions))).sum(axis=1)
            - (values + stretch) / 2
            - log_density
        )
        return Draws(
            positions, values, np.where(inside & np.isfinite(log_weights), log_weights, -np.inf)
        )

    def _nodes(self, points: Array, shares: Array) -> Mixture:
        """Nodes near some points, each as long as a blurred ridge stays straight."""
        parts = self.team.map(
            lambda part: self._pieces(part, self.scaled(part), _SPAN),
            np.array_split(points, -(-2 * len(points) // _BATCH)),
        )
        centres, with_all, covariance = map(np.concatenate, zip(*parts, strict=True))
        good = np.isfinite(with_all).all(axis=(1, 2)) & np.isfinite(centres).all(axis=1)
        follow = np.linalg.solve(
            covariance[good] + _TETHER**2 * np.eye(len(self.shapes)), with_all[good]
        )
        return Mixture(centres[good], follow, covariance[good], shares[good] / shares[good].sum())

    def _batch(self, mixture: Mixture, random: np.random.Generator) -> Draws:
        blur, centres = _TETHER**2 * np.eye(len(self.shapes)), self.scaled(mixture.position)
        covariances = np.concatenate(
            [mixture.covariance + blur, _WIDE**2 * mixture.covariance + blur]
        )
        shares = np.outer([1 - _WIDE_SHARE, _WIDE_SHARE], mixture.share).ravel()
        whiteners, parts = inverse_roots(covariances), random.choice(len(shares), _BATCH, p=shares)
        offsets = np.linalg.solve(
            whiteners[parts], random.standard_normal((_BATCH, len(self.shapes), 1))
        )[..., 0]
        nodes = parts % len(centres)
        anchors = centres[nodes] + offsets
        white = (anchors - np.tile(centres, (2, 1))[:, None]) @ whiteners.swapaxes(1, 2)
        peaks = np.log(shares) + _log_determinants(whiteners)
        log_density = log_sum_exp(peaks[:, None] - (white**2).sum(axis=2) / 2)
        starts = mixture.position[nodes] + (offsets[:, None] @ mixture.follow[nodes])[:, 0]
        draws = self._about(starts, anchors, random)
        return draws._replace(log_weight=draws.log_weight - log_density)

    def draw(self, mixture: Mixture, count: int, random: np.random.Generator) -> Draws:
        """At least `count` weighted draws, in batches that do not depend on the threads."""
        randoms = random.spawn(-(-count // _BATCH))
        return Draws.joined(self.team.map(lambda own: self._batch(mixture, own), randoms))

    def about_minima(self, minima: Array) -> Mixture:
        """A first mixture, with a node at each minimum."""
        return self._nodes(minima, np.ones(len(minima)))

    def learn(
        self, pool: Draws, weights: Array, minima: Array, nodes: int, random: np.random.Generator
    ) -> Mixture:
        """A mixture with nodes where these weights of some draws lie, and a few at the minima."""
        chances = np.sqrt(
            weights
        )  # this spreads the nodes into the tails, where they are needed most
        chosen, repeats = resampled(chances, nodes, random.random())
        shares = repeats * np.sqrt(chances[chosen])
        kept = np.full(len(minima), _MINIMA_SHARE * shares.sum() / len(minima))
        return self._nodes(np.vstack([pool.position[chosen], minima]), np.append(shares, kept))
