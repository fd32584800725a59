"""§9 of the mixture paper: each population's (T, β) from the spread of its flux ratios."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import erfcinv

from dustsep.model.instrument import Instrument
from dustsep.populations.settings import Spectra
from dustsep.settings import Array

MIN_PIXELS = 20
_GRID = (241, 251)
_KDE_SAMPLE, _KDE_NODES = 4000, 400


@dataclass(frozen=True, eq=False)
class PopulationSpectra:
    """NaN for a population with too few confident pixels."""

    pixels: Array  # (population,)
    ratios: Array  # (population, frequency, the 16th, 50th and 84th percentile)
    temperatures: Array
    betas: Array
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


def population_spectra(
    reference: Array,
    others: Sequence[Array],
    probability: Array,
    confident: Array,
    instrument: Instrument,
    factors: Array,
    settings: Spectra,
) -> PopulationSpectra:
    """Maps are over the points. `factors` makes the reference, then each of the others, from bands."""
    temperatures = np.linspace(*settings.T_range, _GRID[0])
    betas = np.linspace(*settings.beta_range, _GRID[1])
    responses = np.tensordot(factors, instrument.dust_responses(temperatures, betas), 1)
    models, count = responses[1:] / responses[0], len(probability)
    ratios = np.full((count, len(others), 3), np.nan)
    ln_likelihood = np.full((count, *_GRID), np.nan)
    best = np.full((count, 2), np.nan)
    model_ratios = np.full((count, len(others)), np.nan)
    for population in range(count):
        terms = []
        for index, values in enumerate(others):
            if len(
                sample := flux_ratios(
                    reference, values, probability[population], confident[population]
                )
            ):
                ratios[population, index] = np.percentile(sample, [16, 50, 84])
                terms.append(log_kde(sample, models[index]))
        if len(terms) >= 2:
            ln_likelihood[population] = (total := np.sum(terms, axis=0)) - total.max()
            row, column = np.unravel_index(total.argmax(), _GRID)
            best[population] = (temperatures[row], betas[column])
            model_ratios[population] = models[:, row, column]
    return PopulationSpectra(
        confident.sum(axis=1),
        ratios,
        temperatures,
        betas,
        ln_likelihood,
        best,
        model_ratios,
        _separation(ln_likelihood),
    )
