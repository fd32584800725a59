"""A multiband model's maxima, draws and evidence, and the spectra of its populations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dustsep.errors import UserError
from dustsep.model.instrument import Instrument
from dustsep.populations.fit import RIVAL_LOG_MASS, SHARE_DRAWS, densities
from dustsep.populations.multiband.posterior import BandPosterior
from dustsep.populations.settings import SpectrumRanges
from dustsep.sampling.density import Gaussian
from dustsep.sampling.diagnostics import Diagnostics, diagnose
from dustsep.sampling.evidence import Evidence, Proposal, importance_evidence
from dustsep.sampling.hmc import Chain
from dustsep.sampling.maxima import Maximum, climb, distinct_in_any_order
from dustsep.settings import Array

_THINNED = 4096
_FIRST_WIDTH = 0.1
_ROUGH_STEPS, _POLISH_STEPS, _POLISHED = 5, 12, 3
_climb = partial(climb, reach=1.0, glide=40)
# A spread trades against the scatter along a curved ridge, which the weights alone do not show.
_ROUGH_ERROR = 3.0
_GRID_POINTS, _GRID_SIGMAS = 401, 6.0


@dataclass(frozen=True, eq=False)
class BandFit:
    """Populations are in order of rising slope in the first band."""

    draws: dict[str, Array]
    diagnostics: Diagnostics
    rival_maxima: int
    probability: Array  # (population, point)


def _starts(posterior: BandPosterior, random: np.random.Generator) -> Iterator[Array]:
    """The points split by their residuals: along the main directions, by size, and by colour."""
    points, count = posterior.points, posterior.populations
    rough = points.rough_residuals
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(rough)))
    white = (vectors / np.sqrt(np.maximum(values, 1e-12))).T[::-1] @ rough
    scores = [*white[:2], *(white[:2] * points.x), (white**2).sum(axis=0)]
    scores += list(random.normal(size=(2 * count, len(white))) @ white)
    for index, score in enumerate(scores[: None if count > 1 else 1]):
        shares = random.dirichlet(np.full(count, 3.0)) + 0.1 if index else np.ones(count)
        edges = (np.cumsum(shares)[:-1] / shares.sum() * len(score)).astype(int)
        yield posterior.position(np.split(np.argsort(score), edges))


def _filled_maxima(posterior: BandPosterior, random: np.random.Generator) -> list[Maximum]:
    """Those reached from starts that give every population some of the points."""
    team, has_spread = posterior.team, posterior.sample.has_spread
    thinned = BandPosterior(
        posterior.points.thinned(_THINNED), posterior.populations, has_spread=has_spread
    )
    rough = team.map(
        lambda start: _climb(thinned, start, _FIRST_WIDTH, tolerance=0.05, max_steps=_ROUGH_STEPS),
        _starts(thinned, random),
    )
    starts = distinct_in_any_order(rough, posterior.relabellings, 2.0)[:_POLISHED]
    polished = team.map(
        lambda start: _climb(posterior, start.position, start.shape.root, max_steps=_POLISH_STEPS),
        starts,
    )
    return distinct_in_any_order(polished, posterior.relabellings, 1.0)


def _with_empty_lines(
    posterior: BandPosterior, filled: int, random: np.random.Generator
) -> list[Maximum]:
    """A line with no points roams its prior. The curvature at no true maximum describes that."""
    fewer = BandPosterior(posterior.points, filled, posterior.team)
    density = partial(posterior, empty=posterior.populations - filled)
    maxima = []
    for each in _filled_maxima(fewer, random)[:1]:
        size = len(each.position)
        start, root = posterior.prior_mean.copy(), np.diag(posterior.prior_width)
        start[:size], root[:size, :size] = each.position, each.shape.root
        logits = start.reshape(posterior.populations, -1)[:, -2]
        logits[filled:] = -np.log(len(posterior.points))
        maxima.append(
            _climb(density, start, root, tolerance=0.05, reach=posterior.prior_width.max())
        )
    return maxima


def find_maxima(posterior: BandPosterior, random: np.random.Generator) -> list[Maximum]:
    """The one with the most mass first."""
    maxima = _filled_maxima(posterior, random)
    if not maxima:
        raise UserError("the likelihood is zero at every start. Check the units and the noise.")
    for filled in range(posterior.populations - 1, 0, -1):
        maxima += _with_empty_lines(posterior, filled, random)
    return sorted(maxima, key=lambda each: -each.log_mass)


def _contenders(maxima: list[Maximum]) -> list[Gaussian]:
    return [each.shape for each in maxima if each.log_mass > maxima[0].log_mass - RIVAL_LOG_MASS]


def evidence_of(
    posterior: BandPosterior,
    maxima: list[Maximum],
    chains: Sequence[Chain],
    random: np.random.Generator,
) -> Evidence:
    """Half of any draws shape the proposal, and the other half check it."""
    parts, checks = _contenders(maxima), None
    if chains:
        first, second = np.array_split(np.concatenate([chain.positions for chain in chains]), 2)
        parts.append(Gaussian.of_draws(first))
        checks = second, np.concatenate([chain.log_densities for chain in chains])[len(first) :]
    proposal = Proposal(parts, np.ones(len(parts)), posterior.relabellings)
    evidence = importance_evidence(
        densities(posterior, posterior.team),
        proposal,
        random,
        posterior=checks,
        target_error=0.2 if chains else 0.5,
    )
    is_rough = posterior.sample.has_spread and not chains
    return evidence._replace(error=max(evidence.error, _ROUGH_ERROR)) if is_rough else evidence


def finish(posterior: BandPosterior, maxima: list[Maximum], chains: Sequence[Chain]) -> BandFit:
    positions = np.array([chain.positions for chain in chains])
    places = np.arange(positions.shape[2]).reshape(posterior.populations, -1)
    flat = np.concatenate(positions)
    order = places[np.argsort(maxima[0].position[places[:, 0]])].ravel()
    draws = posterior.values(positions[..., order])
    quantities = np.concatenate(
        [each.reshape(*positions.shape[:2], -1) for each in draws.values()], axis=2
    )
    quantities = quantities[..., np.sort(np.unique(quantities[0, 0], return_index=True)[1])]
    diagnostics = diagnose(
        quantities[..., np.ptp(quantities, axis=(0, 1)) > 0],
        sum(chain.divergences for chain in chains),
    )
    probability = posterior.shares(flat[:: max(1, len(flat) // SHARE_DRAWS), order])
    return BandFit(draws, diagnostics, len(_contenders(maxima)) - 1, probability)


def spectrum_draws(
    slopes: Array,
    instrument: Instrument,
    factors: Array,
    settings: SpectrumRanges,
    random: np.random.Generator,
) -> tuple[Array, float]:
    """(T, β) for each draw of one population's slopes, and the χ² of the best modified blackbody.

    Where that χ² exceeds its degrees of freedom, the draws are widened to match. `factors` makes
    the reference, and then each other axis, from the bands.
    """
    from scipy.optimize import least_squares

    shape = Gaussian.of_draws(slopes)
    limits = np.array([settings.T_range, settings.beta_range])

    def misfit(temperatures: Array, betas: Array) -> Array:
        responses = np.tensordot(factors, instrument.dust_responses(temperatures, betas), 1)
        return shape.whiten(np.moveaxis(responses[1:] / responses[0], 0, -1))

    best = least_squares(
        lambda p: misfit(p[:1], p[1:]).ravel(), limits.mean(axis=1), bounds=limits.T, x_scale="jac"
    )
    widening = max(1, 2 * best.cost / max(1, slopes.shape[1] - 2))
    reach = _GRID_SIGMAS * np.sqrt(widening * np.diag(np.linalg.pinv(best.jac.T @ best.jac)))
    axes = np.linspace(
        np.maximum(best.x - reach, limits[:, 0]),
        np.minimum(best.x + reach, limits[:, 1]),
        _GRID_POINTS,
    ).T
    chi2 = (misfit(*axes) ** 2).sum(axis=2).ravel() / widening
    weights = np.exp((chi2.min() - chi2) / 2)
    rows, columns = np.divmod(
        random.choice(len(weights), len(slopes), p=weights / weights.sum()), _GRID_POINTS
    )
    return np.array([axes[0, rows], axes[1, columns]]), 2 * best.cost
