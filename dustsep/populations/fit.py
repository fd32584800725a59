"""One mixture model's draws and evidence, in steps that ranks can share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dustsep.populations.points import Points
from dustsep.populations.posterior import Posterior
from dustsep.populations.search import MANY_COORDINATES, Search, nearest_labelling
from dustsep.populations.widening import widened
from dustsep.sampling.density import Gaussian
from dustsep.sampling.diagnostics import EMPTY_POINTS, Diagnostics, diagnose
from dustsep.sampling.evidence import Evidence, Proposal, importance_evidence
from dustsep.sampling.hmc import Chain, Hmc, run_chain
from dustsep.sampling.nested import Dynesty, Guide, nested_sample
from dustsep.sampling.warp import Warp
from dustsep.settings import Array

RIVAL_LOG_MASS = 10.0  # a maximum within this of the best is a rival
_SHARE_DRAWS = 200
_ROUGH_ERROR, _ROUGH_DRAWS = 0.2, 2000  # of an evidence that only a verdict needs

Streams = Callable[..., np.random.Generator]  # from some labels to their own random stream


@dataclass(frozen=True, eq=False)
class MixtureFit:
    """Populations are in order of rising mean slope, which with many bands is the first band's."""

    draws: dict[str, Array]  # over (chain, draw, population), and then any bands
    shape: Gaussian  # of the draws, in the sampler's coordinates
    fitted: list[str]  # the names among them that are not held
    evidence: Evidence
    diagnostics: Diagnostics | None  # None for nested sampling
    converged: bool
    gradients: int
    likeliest: dict[str, Array]
    ln_likelihood: float
    flat_excess: float
    maxima: dict[str, Array]  # over (maximum, population); `log_mass` is relative to the first
    slope_range: Array | None  # (scatter along x or y, population)
    at_bounds: list[str]
    probability: Array  # (population, point), with a last row for any outliers
    chi2: Array  # likewise: about each line

    @property
    def empty(self) -> Array:
        """Which populations hold next to no points."""
        return self.probability[: self.draws["slope"].shape[2]].sum(axis=1) < EMPTY_POINTS


def diagnose_draws(draws: dict[str, Array], fitted: list[str], divergences: int) -> Diagnostics:
    """Check the chains of every fitted parameter."""
    quantities = [draws[name].reshape(*draws[name].shape[:2], -1) for name in fitted]
    return diagnose(np.concatenate(quantities, axis=2), divergences)


def with_gain_errors(
    draws: dict[str, Array], points: Points, random: np.random.Generator
) -> dict[str, Array]:
    """Give each draw a calibration of its own, which all of its populations share."""
    if not any(points.gain_rms):
        return draws
    shape = (*draws["slope"].shape[:2], 1, len(points.gain_rms))
    gains = np.exp(random.standard_normal(shape) * points.gain_rms)
    x, y = (gains[..., axis] for axis in points.pair or (slice(1), slice(1, None)))
    factors = {"slope": y / x, "offset": y, "variance": y**2, "variance_growth": (y / x) ** 2}
    factors |= {"spread": y / x, "pivot": x, "covariance": y[..., None] * y[..., None, :]}
    return {name: values * factors.get(name, 1) for name, values in draws.items()}


class MixtureJob:
    """After the search, call `chain` for each chain, and then `finish`."""

    def __init__(
        self, posterior: Posterior, found: Search, sampler: Hmc | Dynesty, streams: Streams
    ) -> None:
        self.posterior, self.found, self.sampler, self.streams = posterior, found, sampler, streams

    @cached_property
    def _warp(self) -> Warp:
        return Warp.about(self.posterior, self.found.maxima[0].shape, self.streams("warp"))

    def chain(self, index: int) -> Chain:
        """Run one HMC chain about the maximum with the most mass."""
        assert isinstance(self.sampler, Hmc)
        posterior, random = self.posterior, self.streams("chain", index)
        return run_chain(posterior, posterior.log_density, self._warp, self.sampler, random)

    def _proposal(self, draws: Array | None = None) -> Proposal:
        """About each maximum that matters, in every labelling."""
        maxima = self.found.maxima
        masses = np.array([each.log_mass for each in maxima]) - maxima[0].log_mass
        shares = np.maximum(np.exp(masses[masses > -RIVAL_LOG_MASS]), 0.03)
        parts = [each.shape for each in maxima[: len(shares)]]
        if draws is not None:
            parts = [*parts, Gaussian.of_draws(draws)]
            shares = np.append(shares, 2 * shares.sum())
        return Proposal(parts, shares, self.posterior.relabellings)

    def _densities(self, positions: Array) -> Array:
        team = self.posterior.team_for(self.posterior.team.threads)
        parts = np.array_split(positions, team.threads)
        return np.concatenate(
            team.map(lambda part: [self.posterior.log_density(z) for z in part], parts)
        )

    def rough_evidence(self) -> Evidence:
        """Estimate ln Z by importance sampling about the maxima, with no chain."""
        return importance_evidence(
            self._densities,
            self._proposal(),
            self.streams("rough evidence"),
            target_error=_ROUGH_ERROR,
            max_draws=_ROUGH_DRAWS,
        )

    def evidence(self, draws: Array | None = None, log_densities: Array | None = None) -> Evidence:
        """Estimate ln Z closely. Half of any draws shape the proposal, and the rest check it."""
        shaping, checks = None, None
        if draws is not None and log_densities is not None:
            half = len(draws) // 2
            shaping, checks = draws[:half], (draws[half:], log_densities[half:])
        return importance_evidence(
            self._densities,
            self._proposal(shaping),
            self.streams("evidence"),
            posterior=checks,
            target_error=_ROUGH_ERROR if self.posterior.size > MANY_COORDINATES else 0.02,
        )

    def nested(self) -> tuple[Array, Evidence]:
        """Return draws and the evidence from nested sampling."""
        assert isinstance(self.sampler, Dynesty)
        posterior, guide, random = self.posterior, Guide(self._proposal()), self.streams("nested")

        def over_guide(z: Array) -> float:
            return posterior.log_density(z) - guide.log_density(z)

        def likelihood(z: Array) -> float:
            return posterior.likelihood(z)[0]

        if self.sampler.guided:
            return nested_sample(
                over_guide, guide.from_cube, guide.dimensions, self.sampler, random
            )
        return nested_sample(
            likelihood, posterior.from_cube, posterior.parameter_count, self.sampler, random
        )

    def _aligned(self, positions: Array) -> Array:
        """Draws with one labelling. Populations may differ in variance alone, so all parameters count."""
        orders, flat = self.posterior.relabellings, np.concatenate(positions)
        flat = nearest_labelling(orders, self.found.maxima[0].shape, flat)[0]
        return nearest_labelling(orders, Gaussian.of_draws(flat), flat)[0].reshape(positions.shape)

    def _sample(self, chains: Sequence[Chain]) -> tuple[Array, Evidence, bool]:
        """The draws, the evidence, and whether a nested run agrees with importance sampling."""
        if not chains:
            (draws, evidence), check = self.nested(), self.evidence()
            gap, error = evidence.log_value - check.log_value, np.hypot(evidence.error, check.error)
            return self._aligned(draws[None]), evidence, bool(abs(gap) < 4 * error)
        positions = self._aligned(np.array([chain.positions for chain in chains]))
        densities = np.concatenate([chain.log_densities for chain in chains])
        return positions, self.evidence(np.concatenate(positions), densities), True

    def finish(self, chains: Sequence[Chain]) -> MixtureFit:
        """Join the chains, or with none run nested sampling, and find what follows from the draws."""
        posterior, found = self.posterior, self.found
        positions, evidence, agrees = self._sample(chains)
        slopes = posterior.values(positions[:, ::10])["slope"].mean(axis=(0, 1))
        positions = positions[
            ..., posterior.reordering(slopes.reshape(len(slopes), -1)[:, 0].argsort())
        ]
        flat, draws = np.concatenate(positions), posterior.values(positions)
        divergences = sum(chain.divergences for chain in chains)
        diagnostics = diagnose_draws(draws, posterior.fitted, divergences) if chains else None
        peaks = np.array([each.position for each in (found.likeliest, *found.maxima)])
        peaks = nearest_labelling(posterior.relabellings, Gaussian.of_draws(flat), peaks)[0]
        masses = np.array([each.log_mass - found.maxima[0].log_mass for each in found.maxima])
        probability, chi2 = posterior.shares(flat[:: max(1, len(flat) // _SHARE_DRAWS)])
        quoted = posterior.values(widened(posterior, positions, peaks[1]))
        return MixtureFit(
            draws=with_gain_errors(quoted, posterior.points, self.streams("gains")),
            shape=Gaussian.of_draws(flat),
            fitted=posterior.fitted,
            evidence=evidence,
            diagnostics=diagnostics,
            converged=diagnostics.converged if diagnostics else agrees,
            gradients=sum(chain.gradients for chain in chains),
            likeliest=posterior.values(peaks[0]),
            ln_likelihood=found.likeliest.log_density,
            flat_excess=found.flat_excess,
            maxima=posterior.values(peaks[1:]) | {"log_mass": masses},
            slope_range=posterior.slope_range(peaks[1]),
            at_bounds=posterior.at_bounds(flat),
            probability=probability,
            chi2=chi2,
        )

    def run(self) -> MixtureFit:
        """Take every step on this rank."""
        count = self.sampler.chains if isinstance(self.sampler, Hmc) else 0
        return self.finish(self.posterior.team_for(count).map(self.chain, range(count)))
