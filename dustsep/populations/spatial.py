"""A Potts prior on the labels: a pixel favours each label by `coupling` for each neighbour with it.

Gibbs sampling takes the labels, the coupling and the lines in turn. The coupling and the labels'
own log odds are drawn from the pseudo-likelihood, as the Potts normalisation has no closed form.
"""

from dataclasses import replace

import numpy as np

from dustsep.cluster.team import stop_if_abandoned
from dustsep.kernels.jit import inline, kernel
from dustsep.populations.fit import MixtureFit, diagnose_draws, with_gain_errors
from dustsep.populations.posterior import Posterior
from dustsep.sampling.hmc import Hmc, Walker
from dustsep.sampling.maxima import climb
from dustsep.sampling.nested import Dynesty
from dustsep.settings import Array
from dustsep.sky import sphere

_SIDES = 4
_PRIOR_WIDTH = 2.0  # of the coupling and of each log odds, about 0
_NEWTON_STEPS = 10
_SWEEPS = 4  # of the labels and the coupling, for each draw of the lines


@inline
def _pattern(labels: Array, around: Array, point: int, powers: Array) -> int:
    """The neighbours' count of each label, as digits. The last of `labels` stands for none."""
    pattern = 0
    for side in range(_SIDES):
        pattern += powers[labels[around[point, side]]]
    return pattern


@kernel
def sweep_labels(
    labels: Array, around: Array, likelihood: Array, priors: Array, uniform: Array, shares: Array
) -> Array:
    """Draw each label in turn, add its chances to `shares`, and count (pattern, label) afterwards."""
    count, tally = priors.shape[1], np.zeros(priors.shape)
    powers, chances = np.zeros(count + 1, np.int64), np.empty(count)
    for label in range(count):
        powers[label] = (_SIDES + 1) ** label
    for point in range(len(around)):
        pattern, whole, chosen = _pattern(labels, around, point, powers), 0.0, 0
        for label in range(count):
            chances[label] = likelihood[label, point] * priors[pattern, label]
            whole += chances[label]
        left, scale = uniform[point] * whole, 1 / whole
        for label in range(count):
            shares[label, point] += chances[label] * scale
            left -= chances[label]
            chosen += left > 0
        labels[point] = min(chosen, count - 1)
    for point in range(len(around)):
        tally[_pattern(labels, around, point, powers), labels[point]] += 1
    return tally


def _draw_potts(features: Array, tally: Array, peak: Array, normals: Array) -> Array:
    """From the Gaussian about the pseudo-likelihood's peak, which moves on from the last one."""
    seen, size = tally.any(axis=1), len(peak)
    features = features[seen]
    tally = tally[seen]
    prior = np.eye(size) / _PRIOR_WIDTH**2
    for _ in range(_NEWTON_STEPS):
        chances = np.exp(features @ peak)
        chances /= chances.sum(axis=1, keepdims=True)
        centred = (features - chances[:, None] @ features).reshape(-1, size)
        curvature = (
            centred.T * (tally.sum(axis=1, keepdims=True) * chances).ravel()
        ) @ centred + prior
        root = np.linalg.inv(np.linalg.cholesky(curvature))
        white = root @ (tally.ravel() @ centred - prior @ peak)
        peak += white @ root / max(1, np.linalg.norm(white @ root))
        if white @ white < 10:
            break
    return peak + normals @ root


class SpatialChain:
    """One Gibbs chain over the labels, the Potts prior's parameters and the lines."""

    def __init__(
        self, posterior: Posterior, around: Array, start: Array, random: np.random.Generator
    ) -> None:
        self.posterior, self.around, self.random, self.z = posterior, around, random, start
        count, points = posterior.model.populations, len(around)
        digits = (
            np.arange((_SIDES + 1) ** count)[:, None]
            // (_SIDES + 1) ** np.arange(count)
            % (_SIDES + 1)
        )
        odds = np.broadcast_to(np.eye(count)[:, 1:], (len(digits), count, count - 1))
        # (pattern, label, parameter).
        self._features = np.ascontiguousarray(np.dstack([digits, odds]))
        self._peak, self.potts = np.zeros((2, count))
        self.labels = np.append(np.zeros(points, np.uint8), np.uint8(count))
        self.shares = np.zeros((count, points))
        self._given_labels, self._set_labels = posterior.given_labels()

    def relabel(self) -> None:
        """Draw the labels and the coupling a few times, with the lines held."""
        posterior, points = self.posterior, len(self.around)
        likelihood = (
            posterior.shares(self.z[None])[0] / posterior.values(self.z)["fraction"][:, None]
        )
        likelihood = np.ascontiguousarray(likelihood**posterior.points.weight)
        for _ in range(_SWEEPS):
            priors = np.exp(self._features @ self.potts)
            uniform = self.random.random(points, np.float32)
            tally = sweep_labels(self.labels, self.around, likelihood, priors, uniform, self.shares)
            self.potts = _draw_potts(
                self._features, tally, self._peak, self.random.standard_normal(len(self.potts))
            )
        self._set_labels(self.labels[:-1])

    @np.errstate(over="ignore", invalid="ignore")
    def run(self, settings: Hmc, widths: Array) -> tuple[Array, Array, int]:
        """The lines' positions, the couplings, and the divergences."""
        positions = np.empty((settings.draws, len(self.z)))
        couplings = np.empty(settings.draws)
        divergences = 0
        for draw in range(-settings.warmup, settings.draws):
            stop_if_abandoned()
            self.relabel()
            if draw in (-settings.warmup, -settings.warmup // 2):
                walker = Walker(
                    self._given_labels, climb(self._given_labels, self.z, widths).shape, self.random
                )
                walker.walk(10, settings.target_acceptance)
            walker.reshape(walker.shape)  # the labels have changed the density
            step = walker.walk(1)
            self.z = step.positions[0]
            if draw >= 0:
                positions[draw], couplings[draw] = self.z, self.potts[0]
                divergences += step.divergences
            else:
                self.shares[:] = 0
        return positions, couplings, divergences


def with_spatial_prior(
    fit: MixtureFit, posterior: Posterior, sampler: Hmc | Dynesty, random: np.random.Generator
) -> MixtureFit:
    """The draws and probabilities under the Potts prior. The evidence and maxima stay as they were."""
    settings = sampler if isinstance(sampler, Hmc) else Hmc()
    around = sphere.neighbour_places(posterior.points.used)
    chains = [
        SpatialChain(posterior, around, fit.shape.centre, each)
        for each in random.spawn(settings.chains)
    ]
    runs = posterior.team_for(len(chains)).map(
        lambda chain: chain.run(settings, fit.shape.root), chains
    )
    positions, couplings, divergences = map(np.array, zip(*runs, strict=True))
    draws = posterior.values(positions) | {"coupling": couplings}
    fitted = [*fit.fitted, "coupling"]
    diagnostics = diagnose_draws(draws, fitted, int(divergences.sum()))
    shares = np.sum([chain.shares for chain in chains], axis=0)
    return replace(
        fit,
        draws=with_gain_errors(draws, posterior.points, random),
        fitted=fitted,
        diagnostics=diagnostics,
        converged=diagnostics.converged,
        probability=shares / shares.sum(axis=0),
    )
