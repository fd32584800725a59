"""How surely a pixel belongs to a population, and whether the populations are patches of sky."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

_SHUFFLES = 199
_BRIGHTNESS_BINS = 32
_TURNS = 24
_FLOOR = 1e-4  # of a smoothed probability: transforms are no more exact than this


def significance(probability: Array, confidence: Array | float = 1.0) -> Array:
    """Eqs. 6 and 8, √(π / (1 - π)), over (population, point). 1 - π is the sum of the other rows.

    Its "3σ" means π ≥ 0.9, and is no Gaussian tail.
    """
    others = (1 - np.eye(len(probability))) @ probability + probability * (1 - confidence)
    return np.sqrt(probability * confidence / np.where(others > 0, others, np.nan))


def cdf_factor(chi2: Array, bands: int) -> Array:
    """Eq. 7: the chance of lying farther from the line than the point does."""
    return np.asarray(chdtrc(bands, chi2))


def on_sky(values: Array, used: Array) -> Array:
    """(..., point) as (..., pixel), NaN elsewhere."""
    sky = np.full((*values.shape[:-1], len(used)), np.nan)
    sky[..., used] = values
    return sky


def smoothed(probability: Array, used: Array, fwhm_arcmin: float) -> Array:
    """§7.2: each probability averaged over a Gaussian beam, within the points used."""
    rows = np.array([harmonics.smooth(row, fwhm_arcmin)[used] for row in on_sky(probability, used)])
    rows = np.clip(rows, _FLOOR, 1)
    return rows / rows.sum(axis=0)


class Coherence(NamedTuple):
    """Moran's I of the probabilities between neighbouring pixels."""

    observed: float
    shuffled_mean: float
    shuffled_rms: float
    p_value: float


def coherence(probability: Array, used: Array, x: Array, random: np.random.Generator) -> Coherence:
    """Against pixels shuffled among those of like brightness.

    Bright pixels get surer labels and lie together, so a free shuffle would find coherence in any sky.
    """
    first, second = sphere.neighbour_pairs(used)
    centred = (probability - probability.mean(axis=1, keepdims=True)).astype(np.float32)
    spread = float((centred**2).sum(axis=0).mean())
    if not len(first) or spread < 1e-12:
        return Coherence(*[np.nan] * 4)
    # The second of two mirrors the first.
    centred = centred[: max(1, len(centred) - (len(centred) == 2))]
    scale = len(first) * float((centred**2).sum(axis=0).mean())

    def moran(values: Array) -> float:
        return sum(float(np.dot(row[first], row[second])) for row in values) / scale

    bins = np.array_split(np.argsort(x), _BRIGHTNESS_BINS)
    order = np.arange(len(x))
    shuffled = np.empty(_SHUFFLES)
    for index in range(_SHUFFLES):
        for members in bins:
            order[members] = random.permutation(members)
        shuffled[index] = moran(centred[:, order])
    observed = moran(centred)
    p_value = (1 + np.count_nonzero(shuffled >= observed)) / (1 + _SHUFFLES)
    return Coherence(observed, float(shuffled.mean()), float(shuffled.std()), p_value)


def correlation(x: Array, y: Array) -> float:
    """Pearson's, where both are present; NaN if either is constant."""
    both = np.isfinite(x + y)
    if both.sum() < 3 or np.ptp(x[both]) < 1e-9 or np.ptp(y[both]) == 0:
        return np.nan
    return float(np.corrcoef(x[both], y[both])[0, 1])


def rotated_correlations(probability: Array, used: Array, other: Array) -> Array:
    """(turn, population): the correlations with a whole-sky map turned about the Galactic pole,
    and mirrored in the plane. That keeps its patchiness and its run with latitude."""
    pixels = sphere.grid(sphere.nside_of(used))
    angles = pixels.pix2ang(np.flatnonzero(used))
    results = []
    for turn in range(1, 2 * _TURNS):
        colatitude = angles[:, 0] if turn < _TURNS else np.pi - angles[:, 0]
        longitude = (angles[:, 1] + 2 * np.pi * turn / _TURNS) % (2 * np.pi)
        turned = other[pixels.ang2pix(np.column_stack([colatitude, longitude]))]
        results.append([correlation(row, turned) for row in probability])
    return np.array(results)
