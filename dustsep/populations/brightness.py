"""The reference map's true brightness, and how the populations' fractions follow it."""

import numpy as np
from scipy.special import softmax

from dustsep.settings import Array

_GAUSSIANS = 8
_SIGMAS_IN_SPAN = 2.563  # from the 10th to the 90th percentile of a Gaussian
_QUIET = 1e-3  # a noise variance below this share of the brightness's needs only a rough fit
_UNKNOWN = 1e16  # the variance that stands for no value, over that of the brightness

Gaussians = tuple[Array, Array, Array]  # weights, means and variances


def _given(x: Array, variance: Array, gaussians: Gaussians) -> tuple[Array, Array, Array]:
    """Over (Gaussian, point): its share of the point, and the true x's mean and variance in it."""
    weights, means, widths = (each[:, None] for each in gaussians)
    whole = widths + variance
    logs = np.log(weights) - 0.5 * ((x - means) ** 2 / whole + np.log(whole))
    shares = np.exp(logs - logs.max(axis=0))
    return (
        shares / shares.sum(axis=0),
        means + widths / whole * (x - means),
        widths * variance / whole,
    )


def _deconvolved(x: Array, variance: Array, steps: int) -> Gaussians:
    """Fit the distribution of the true x, by expectation and maximisation."""
    parts = np.array_split(np.sort(x), min(_GAUSSIANS, 1 + len(x) // 30))
    gaussians = (
        np.full(len(parts), 1 / len(parts)),
        np.array([part.mean() for part in parts]),
        np.array([4 * part.var() + 1e-6 for part in parts]),
    )
    for _ in range(steps):
        shares, means, widths = _given(x, variance, gaussians)
        counts = shares.sum(axis=1) + 1e-9
        centres = (shares * means).sum(axis=1) / counts
        spread = (shares * ((means - centres[:, None]) ** 2 + widths)).sum(axis=1) / counts
        gaussians = (counts / len(x), centres, spread + 1e-9)
    return gaussians


def true_brightness(x: Array, variance: Array) -> tuple[Array, Array]:
    """Return the mean and the variance of the true x at each point, where x may be NaN.

    The true values are taken to follow a mixture of Gaussians, fitted as in Kelly 2007. That is
    what keeps noise in x from flattening a slope.
    """
    is_seen = np.isfinite(x)
    if is_seen.all() and not variance.any():
        return x, variance
    centre, unit = centre_and_width(x[is_seen])
    x = np.where(is_seen, (x - centre) / unit, 0)
    variance = np.where(is_seen, variance / unit**2, _UNKNOWN)
    count, steps = (3000, 15) if variance[is_seen].mean() < _QUIET else (30_000, 60)
    seen = np.random.default_rng(0).permutation(np.flatnonzero(is_seen))[:count]
    shares, means, widths = _given(x, variance, _deconvolved(x[seen], variance[seen], steps))
    mean = (shares * means).sum(axis=0)
    return centre + unit * mean, unit**2 * (shares * (widths + (means - mean) ** 2)).sum(axis=0)


def centre_and_width(x: Array) -> tuple[float, float]:
    """Return the middle of x's 10th and 90th percentiles, and the σ that their distance implies."""
    faint, bright = np.quantile(x, [0.1, 0.9])
    return float(faint + bright) / 2, float(bright - faint or x.std()) / _SIGMAS_IN_SPAN


def brightness_level(deviation: Array) -> Array:
    """Return what a population's log odds follow: the brightness in σ, softly kept within ±3."""
    return deviation / np.sqrt(1 + deviation**2 / 9)


def mean_fractions(log_odds: Array, tilt: Array, levels: Array, counts: Array) -> Array:
    """Average the fractions, over (..., population), over levels with these counts of points."""
    return softmax(log_odds[..., None] + tilt[..., None] * levels, axis=-2) @ counts / counts.sum()
