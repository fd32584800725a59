"""The reference's true Q and U in each pixel, given its noisy ones.

The true vectors are taken to point every way alike, and their lengths to follow a mixture of blurred
rings, which is fitted with the noise deconvolved. The expected vector then has none of the noise
bias of √(Q² + U²). Vectors are over (Q and U, point), and covariances over (2, 2, point).
"""

import math
from typing import NamedTuple

import numpy as np

from dustsep.errors import UserError
from dustsep.populations.points import spread_sample
from dustsep.settings import Array
from dustsep.sky import sphere

# Rings overlap, and so do the Gaussians that make up each, so the distribution has no ripples.
_RING_RATIO, _BLUR, _ANGLES = 1.3, 0.25, 16
_FINEST, _RANGE = 0.3, 1e5  # the smallest ring: in the noise's rms, and at most below the largest
_SAMPLE, _PIECE, _STEPS = 50_000, 1024, 150
_LEAST_SIGMAS = 6.0  # by which the reference's signal must stand out


class TrueVectors(NamedTuple):
    """What is known of the true vectors. `pull` is the inverse noise times (seen - `mean`)."""

    mean: Array
    covariance: Array
    pull: Array
    scale_rms: float  # the relative error that all means share, as their distribution is fitted


def turned(vectors: Array, direction: Array) -> Array:
    """Return the parts of vectors along a unit vector and across it."""
    (q, u), (cos, sin) = vectors, direction
    return np.array([cos * q + sin * u, cos * u - sin * q])


def turned_covariance(covariance: Array, direction: Array) -> Array:
    """Return the covariance of what `turned` gives."""
    return turned(turned(covariance, direction).swapaxes(0, 1), direction)


def direction_of(vectors: Array) -> Array:
    """Return unit vectors, which lie along Q where there is no length."""
    angle = np.arctan2(vectors[1], vectors[0])
    return np.array([np.cos(angle), np.sin(angle)])


def inverse(covariance: Array) -> Array:
    """Invert each 2 × 2 covariance."""
    (qq, qu), (_, uu) = covariance
    return np.asarray(np.array([[uu, -qu], [-qu, qq]]) / (qq * uu - qu**2))


def _radii(length: Array, noise: Array) -> Array:
    least = max(_FINEST * math.sqrt(np.quantile(np.trace(noise), 0.1) / 2), length.max() / _RANGE)
    count = max(math.ceil(math.log(length.max() / least, _RING_RATIO)), 1)
    return np.append(0, least * _RING_RATIO ** np.arange(count + 1))


def _ring_terms(length: Array, noise: Array, radii: Array) -> tuple[Array, Array, Array]:
    """Return each ring's log density at points (`length`, 0), and its relative derivatives.

    Those are minus the first, over (2, ring, point), and the second, over (2, 2, ring, point).
    """
    angles = 2 * np.pi * np.arange(_ANGLES) / _ANGLES
    cos, sin = np.cos(angles), np.sin(angles)
    shapes, radius = np.array([cos, sin, cos**2, cos * sin, sin**2]), radii[:, None]
    blur = np.where(radius > 0, _BLUR * radius, radii[1]) ** 2
    weight = inverse(noise[:, :, None] + np.eye(2)[..., None, None] * blur)
    (a, b), (_, c) = weight
    terms = radius * np.array(
        [a * length, b * length, -a * radius / 2, -b * radius, -c * radius / 2]
    )
    powers = np.tensordot(shapes.T, terms, 1)
    highest = powers.max(axis=0)
    shares = np.exp(powers - highest)
    whole = shares.sum(axis=0)
    moments = np.tensordot(shapes, shares, 1) / whole
    centre, squares = moments[:2], moments[[[2, 3], [3, 4]]]
    spread = radius**2 * (squares - centre[:, None] * centre)
    pull = weight[0] * (length - radius * centre[0]) - weight[1] * radius * centre[1]
    second = np.einsum("ij...,jk...,kl...->il...", weight, spread, weight)
    logs = highest - a * length**2 / 2 + np.log(whole) + np.log(a * c - b * b) / 2
    return logs, pull, second + pull[:, None] * pull - weight


def _densities(logs: Array) -> Array:
    return np.asarray(np.exp(logs - logs.max(axis=0)))


def _ring_weights(length: Array, noise: Array, radii: Array) -> Array:
    """Fit the rings' weights, by expectation and maximisation."""
    parts, weights = sphere.chunks(len(length), _PIECE), np.ones(len(radii))
    densities = np.hstack(
        [_densities(_ring_terms(length[part], noise[..., part], radii)[0]) for part in parts]
    )
    for _ in range(_STEPS):
        weights = weights * (densities @ (1 / (weights @ densities))) / len(length) + 1e-12
    return weights


def true_vectors(seen: Array, noise: Array) -> TrueVectors:
    """Return the mean and the covariance of each point's true Q and U."""
    length, direction = np.hypot(*seen), direction_of(seen)
    # In each point's own frame, the sum over angles cannot depend on the frame that was given.
    floor = 1e-14 * np.median(length[length > 0]) ** 2  # for a reference with no noise
    noise = turned_covariance(noise, direction) + floor * np.eye(2)[..., None]
    radii, chosen = _radii(length, noise), spread_sample(len(length), _SAMPLE)
    weights = _ring_weights(length[chosen], noise[..., chosen], radii)
    pull, second = np.empty_like(seen), np.empty_like(noise)
    for part in sphere.chunks(len(length), _PIECE):
        logs, pulls, seconds = _ring_terms(length[part], noise[..., part], radii)
        shares = weights[:, None] * _densities(logs)
        shares /= shares.sum(axis=0)
        pull[:, part], second[..., part] = ((each * shares).sum(-2) for each in (pulls, seconds))
    # Tweedie's formulae give the moments from the derivatives of the density of what is seen.
    own = np.array([length, 0 * length])
    mean = own - np.einsum("ijp,jp->ip", noise, pull)
    curvature = second - pull[:, None] * pull
    covariance = noise + np.einsum("ijp,jkp,klp->ilp", noise, curvature, noise)
    # Stein's identity gives Σ true · mean whatever the true lengths, even if no rings are so narrow.
    products = (length * mean[0] - np.trace(covariance)) / np.trace(noise)
    squares = (mean**2).sum(axis=0) / np.trace(noise)
    scale = products.sum() / squares.sum()
    error = float(np.linalg.norm(products - scale * squares) / squares.sum())
    if not scale > _LEAST_SIGMAS * error:
        raise UserError(
            "the reference's Q and U are hardly above their noise, so there is no slope to fit. "
            "Check its noise, or use larger pixels."
        )
    mean, back = scale * mean, direction * [[1], [-1]]
    pull = np.einsum("ijp,jp->ip", inverse(noise), own - mean)
    return TrueVectors(
        turned(mean, back), turned_covariance(covariance, back), turned(pull, back), error / scale
    )
