"""One mixture model's fit: its steps, which ranks can share, and what it finds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit

from dustsep.cluster.team import Team
from dustsep.populations.coordinates import NAMES, Coordinates
from dustsep.populations.likelihood import BRIGHT, FRACTION, LINK, SLOPE, TILT, VARIANCE
from dustsep.populations.posterior import LinePosterior
from dustsep.populations.search import Search, nearest_labelling, search, slopes_by_direction
from dustsep.sampling.density import Density, Gaussian
from dustsep.sampling.diagnostics import EMPTY_POINTS, Diagnostics, diagnose
from dustsep.sampling.evidence import Evidence, Proposal, importance_evidence
from dustsep.sampling.hmc import Chain, Hmc, run_chain
from dustsep.sampling.nested import Dynesty, Guide, nested_sample
from dustsep.sampling.streams import stream
from dustsep.settings import Array

RIVAL_LOG_MASS = 10.0  # a maximum within this of the best is a rival
_PILED_SIGMAS = 2.0
SHARE_DRAWS = 200


@dataclass(frozen=True, eq=False)
class MixtureFit:
    """Populations are in order of rising mean slope."""

    draws: dict[str, Array]  # over (chain, draw, population)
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
    slope_range: Array  # (scatter along x or y, population)
    at_bounds: list[str]
    probability: Array  # (population, point), with a last row for any outliers
    chi2: Array  # likewise: t² over its variance

    @property
    def empty(self) -> Array:
        """Which populations hold next to no points."""
        return self.probability[: self.draws["slope"].shape[-1]].sum(axis=1) < EMPTY_POINTS


def densities(density: Density, team: Team) -> Callable[[Array], Array]:
    """The log density at each of many positions."""

    def of_all(positions: Array) -> Array:
        parts = np.array_split(positions, team.threads)
        return np.concatenate(team.map(lambda part: [density(z)[0] for z in part], parts))

    return of_all


def _at_bounds(coordinates: Coordinates, positions: Array) -> list[str]:
    """The parameters whose posterior is piled against an end of its prior."""
    found = []
    units = expit(positions)
    labels = [
        (f"{NAMES[VARIANCE if column == BRIGHT else column]} of population {line}", column)
        for line in range(coordinates.model.populations)
        for column in coordinates.columns
    ] + [("the outlier fraction", -1)] * coordinates.model.outliers
    for (label, column), mean, width in zip(
        labels, units.mean(axis=0), units.std(axis=0), strict=True
    ):
        if column in (FRACTION, LINK, TILT) or width > 0.15:  # the prior's own width is 0.29
            continue
        # No scatter, or no outliers, is a finding and not the prior's doing.
        if mean < _PILED_SIGMAS * width and column not in (VARIANCE, BRIGHT, -1):
            found.append(f"{label} is at its lower prior bound")
        if 1 - mean < _PILED_SIGMAS * width:
            found.append(f"{label} is at its upper prior bound")
    return found


class MixtureJob:
    """`search`, then `chain` for each chain, then `finish`. Each step has its own random stream."""

    def __init__(
        self, posterior: LinePosterior, sampler: Hmc | Dynesty, seed: int, name: str
    ) -> None:
        self.posterior, self.sampler, self.coordinates = posterior, sampler, posterior.coordinates
        self._labels = (seed, "mixture", name, posterior.model.label)

    def _stream(self, *labels: str | int) -> np.random.Generator:
        return stream(*self._labels, *labels)

    def search(self) -> Search:
        return search(self.posterior, self._stream("search"))

    def chain(self, found: Search, index: int) -> Chain:
        assert isinstance(self.sampler, Hmc)
        return run_chain(
            self.posterior, found.maxima[0].shape, self.sampler, self._stream("chain", index)
        )

    def _proposal(self, found: Search, draws: Array | None = None) -> Proposal:
        """About each maximum that matters, in every labelling."""
        masses = np.array([each.log_mass for each in found.maxima]) - found.maxima[0].log_mass
        shares = np.maximum(np.exp(masses[masses > -RIVAL_LOG_MASS]), 0.03)
        parts = [each.shape for each in found.maxima[: len(shares)]]
        if draws is not None:
            parts = [*parts, Gaussian.of_draws(draws)]
            shares = np.append(shares, 2 * shares.sum())
        return Proposal(parts, shares, self.coordinates.relabellings)

    def evidence(self, found: Search, posterior: tuple[Array, Array] | None = None) -> Evidence:
        """By importance sampling. `posterior` holds draws and their log densities."""
        proposal = self._proposal(found, posterior and posterior[0])
        random = self._stream("evidence")
        return importance_evidence(
            densities(self.posterior, self.posterior.team_for(self.posterior.team.threads)),
            proposal,
            random,
            posterior=posterior,
        )

    def nested(self, found: Search) -> tuple[Array, Evidence]:
        assert isinstance(self.sampler, Dynesty)
        coordinates = self.coordinates
        guide = Guide(self._proposal(found))
        random = self._stream("nested")

        def over_guide(z: Array) -> float:
            return self.posterior(z)[0] - guide.log_density(z)

        def likelihood(z: Array) -> float:
            return self.posterior.likelihood(z)[0]

        if self.sampler.guided:
            return nested_sample(
                over_guide, guide.from_cube, guide.dimensions, self.sampler, random
            )
        return nested_sample(
            likelihood, coordinates.from_cube, coordinates.parameter_count, self.sampler, random
        )

    def _aligned(self, found: Search, positions: Array) -> Array:
        """Draws with one labelling. Populations may differ in variance alone, so all parameters count."""
        flat = positions.reshape(-1, self.coordinates.size)
        flat = nearest_labelling(self.coordinates, found.maxima[0].shape, flat)[0]
        return nearest_labelling(self.coordinates, Gaussian.of_draws(flat), flat)[0].reshape(
            positions.shape
        )

    def _by_slope(self, positions: Array) -> Array:
        """The indices of z that put the mean slopes in rising order."""
        slopes = np.concatenate(self.coordinates.tables(positions))[:, :-1, SLOPE]
        return self.coordinates.reordering(np.argsort(slopes.mean(axis=0)))

    def _sample(self, found: Search, chains: Sequence[Chain]) -> tuple[Array, Evidence, bool]:
        """The draws, the evidence, and whether a nested run agrees with importance sampling."""
        if not chains:
            (draws, evidence), check = self.nested(found), self.evidence(found)
            agrees = abs(evidence.log_value - check.log_value) < 4 * np.hypot(
                evidence.error, check.error
            )
            return self._aligned(found, draws[None]), evidence, bool(agrees)
        positions = self._aligned(found, np.array([chain.positions for chain in chains]))
        densities = np.concatenate([chain.log_densities for chain in chains])
        return (
            positions,
            self.evidence(found, (positions.reshape(-1, self.coordinates.size), densities)),
            True,
        )

    def finish(self, found: Search, chains: Sequence[Chain]) -> MixtureFit:
        coordinates, model = self.coordinates, self.posterior.model
        positions, evidence, agrees = self._sample(found, chains)
        order = self._by_slope(positions)
        positions = positions[..., order]
        flat = positions.reshape(-1, coordinates.size)
        draws = coordinates.values(positions)
        fitted = [NAMES[column] for column in coordinates.columns] + [
            "outlier_fraction"
        ] * model.outliers
        quantities = np.concatenate(
            [draws[name].reshape(*positions.shape[:2], -1) for name in fitted], axis=2
        )
        diagnostics = (
            diagnose(quantities, sum(chain.divergences for chain in chains)) if chains else None
        )
        peaks = np.array([each.position for each in (found.likeliest, *found.maxima)])
        peaks = nearest_labelling(coordinates, Gaussian.of_draws(flat), peaks)[0]
        masses = np.array([each.log_mass - found.maxima[0].log_mass for each in found.maxima])
        slope_range = np.full((2, model.populations), np.nan)
        if model.scatter != "none":
            slope_range = slopes_by_direction(self.posterior, peaks[1])
        probability, chi2 = self.posterior.shares(flat[:: max(1, len(flat) // SHARE_DRAWS)])
        return MixtureFit(
            draws=draws,
            shape=Gaussian.of_draws(flat),
            fitted=fitted,
            evidence=evidence,
            diagnostics=diagnostics,
            converged=diagnostics.converged if diagnostics else agrees,
            gradients=sum(chain.gradients for chain in chains),
            likeliest=coordinates.values(peaks[0]),
            ln_likelihood=found.likeliest.log_density,
            flat_excess=found.flat_excess,
            maxima=coordinates.values(peaks[1:]) | {"log_mass": masses},
            slope_range=slope_range,
            at_bounds=_at_bounds(coordinates, flat),
            probability=probability,
            chi2=chi2,
        )

    def run(self, found: Search | None = None) -> MixtureFit:
        found = found or self.search()
        count = self.sampler.chains if isinstance(self.sampler, Hmc) else 0
        chains = self.posterior.team_for(count).map(partial(self.chain, found), range(count))
        return self.finish(found, chains)
