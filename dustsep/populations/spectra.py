"""§9 of the mixture paper: each population's (T, β) from the spread of its flux ratios."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import erfcinv

from dustsep.populations.blackbody import Blackbody
from dustsep.sampling.density import covariance_root
from dustsep.settings import Array

MIN_PIXELS = 20
_GRID = (241, 251)
_KDE_SAMPLE, _KDE_NODES = 4000, 400
_BRIGHTNESS_BINS, _MOCK_SKIES = 16, 3


@dataclass(frozen=True, eq=False)
class PopulationSpectra:
    """Every value is NaN for a population with too few confident pixels."""

    ratios: Array  # (population, frequency, the 16th, 50th and 84th percentile)
    ln_likelihood: Array  # (population, T, β), with its peak at 0
    best: Array  # (population, T and β)
    model_ratios: Array  # (population, frequency), at the best
    separation: Array  # (population, population), in σ


def log_kde(sample: Array, at: Array) -> Array:
    """A Gaussian kernel estimate with Scott's bandwidth, found at some nodes and interpolated."""
    width = sample.std(ddof=1) * len(sample) ** -0.2
    sample = (
        np.quantile(sample, (np.arange(_KDE_SAMPLE) + 0.5) / _KDE_SAMPLE)
        if len(sample) > _KDE_SAMPLE
        else sample
    )
    # Nodes crowd where the sample is, and thin out over the rest of the range asked for.
    centre, ends = np.median(sample), np.array([at.min(), at.max()])
    low, high = np.arcsinh((ends - centre) / width)
    nodes = centre + width * np.sinh(np.linspace(low, high, _KDE_NODES))
    exponents = -0.5 * ((nodes[:, None] - sample) / width) ** 2
    peak = exponents.max(axis=1)
    values = peak + np.log(
        np.exp(exponents - peak[:, None]).mean(axis=1) / (width * np.sqrt(2 * np.pi))
    )
    return np.interp(at, nodes, values)


def flux_ratios(x: Array, y: Array, probability: Array, confident: Array) -> Array:
    """(y - offset) / x in the confident pixels.

    The offset comes from all pixels, weighted by probability: the confident ones alone are cut
    along the very line in question.
    """
    present = np.isfinite(y)
    if (confident & present).sum() < MIN_PIXELS:
        return np.empty(0)
    offset = np.polyfit(x[present], y[present], 1, w=np.sqrt(probability[present]))[1]
    chosen = confident & present & (x != 0)
    return (y[chosen] - offset) / x[chosen]


def _separation(ln_likelihood: Array) -> Array:
    """The σ level, for two parameters, at which two populations' contours touch."""
    separation = np.zeros((len(ln_likelihood),) * 2)
    for i, j in combinations(range(len(ln_likelihood)), 2):
        level = np.minimum(ln_likelihood[i], ln_likelihood[j]).max()
        sigmas = np.sqrt(2) * erfcinv(np.exp(level)) if level > -700 else np.sqrt(-2 * level)
        separation[i, j] = separation[j, i] = sigmas
    return separation


def _one_population(maps: Array, residual: Array, random: np.random.Generator) -> Array:
    """Maps with the same lines and Gaussian scatter, whose pair's residual has the same order.

    Any labels that the pair gave therefore cut this sky, which has one population, in the same way.
    """
    mock, table = np.full_like(maps, np.nan), np.vstack([residual, maps[1:]])
    mock[0], whole = maps[0], np.flatnonzero(np.isfinite(table).all(axis=0))
    bins = np.clip(len(whole) // (5 * MIN_PIXELS), 1, _BRIGHTNESS_BINS)
    for members in np.array_split(whole[np.argsort(maps[0, whole])], bins):
        if len(members) < MIN_PIXELS:
            continue
        slope, offset = np.polyfit(maps[0, members], table[:, members].T, 1)
        lines = np.outer(slope, maps[0, members]) + offset[:, None]
        left = table[:, members] - lines
        drawn = random.standard_normal(left.T.shape) @ covariance_root(np.cov(left))
        ranks = left[0].argsort().argsort()
        mock[1:, members] = (lines + drawn[drawn[:, 0].argsort()][ranks].T)[1:]
    return mock


class RatioSpectra:
    """`probability` and `is_sure` are over (population, point)."""

    def __init__(self, blackbody: Blackbody, probability: Array, is_sure: Array) -> None:
        self.probability, self.is_sure = probability, is_sure
        self.temperatures = np.linspace(*blackbody.ranges.T_range, _GRID[0])
        self.betas = np.linspace(*blackbody.ranges.beta_range, _GRID[1])
        self._models = np.moveaxis(blackbody.slopes(self.temperatures, self.betas), -1, 0).copy()

    def fit(self, maps: Array) -> PopulationSpectra:
        """Fit maps over (frequency, point), of which the first is the reference."""
        count, models = len(self.probability), self._models
        ratios = np.full((count, len(models), 3), np.nan)
        ln_likelihood = np.full((count, *_GRID), np.nan)
        best, model_ratios = np.full((count, 2), np.nan), np.full((count, len(models)), np.nan)
        for population, own in enumerate(zip(self.probability, self.is_sure, strict=True)):
            terms = []
            for index, values in enumerate(maps[1:]):
                if len(sample := flux_ratios(maps[0], values, *own)):
                    ratios[population, index] = np.percentile(sample, [16, 50, 84])
                    terms.append(log_kde(sample, models[index]))
            if len(terms) >= 2:
                ln_likelihood[population] = (total := np.sum(terms, axis=0)) - total.max()
                row, column = np.unravel_index(total.argmax(), _GRID)
                best[population] = (self.temperatures[row], self.betas[column])
                model_ratios[population] = models[:, row, column]
        return PopulationSpectra(
            ratios, ln_likelihood, best, model_ratios, _separation(ln_likelihood)
        )

    def one_population_separation(
        self, maps: Array, residual: Array, random: np.random.Generator
    ) -> Array:
        """Return the mean separation of skies with one population, when they are cut as this one was.

        The labels select pixels on the very ratios that are then compared, so it is far from 0.
        """
        mocks = (_one_population(maps, residual, random) for _ in range(_MOCK_SKIES))
        return np.asarray(np.mean([self.fit(mock).separation for mock in mocks], axis=0))
