"""Climbing to a maximum by Newton's method, with curvature from differences of the gradient."""

from dataclasses import dataclass

import numpy as np

from dustsep.sampling.density import Density, Gaussian
from dustsep.settings import Array

_LARGEST_DIFFERENCE = 1e-5
_MAX_HALVINGS = 25


@dataclass(frozen=True, eq=False)
class Maximum:
    log_density: float
    shape: Gaussian

    @property
    def position(self) -> Array:
        return self.shape.centre

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the integral about it."""
        return self.log_density + self.shape.log_volume


def _curvature(density: Density, position: Array, gradient: Array, steps: Array) -> Array:
    shifted = position + np.diag(steps)
    rows = (gradient - np.array([density(point)[1] for point in shifted])) / steps[:, None]
    return np.nan_to_num((rows + rows.T) / 2, posinf=0, neginf=0)


def _root(curvature: Array, reach: float) -> Array:
    """A root of the inverse, with saddles turned over and no width beyond `reach`."""
    scale = np.sqrt(np.abs(np.diag(curvature)) + reach**-2)
    values, vectors = np.linalg.eigh(curvature / scale / scale[:, None])
    turned = (vectors * np.abs(values)) @ vectors.T + np.diag((reach * scale) ** -2.0 + 1e-13)
    return np.linalg.inv(np.linalg.cholesky(turned)).T / scale[:, None]


def climb(
    density: Density,
    start: Array,
    widths: Array | float,
    *,
    tolerance: float = 1e-3,
    reach: float = 3.0,
    max_steps: int = 100,
    difference: float = 0.01,
) -> Maximum:
    """Rise until a step promises less than `tolerance` in log density.

    `widths` is a first guess at how far each coordinate may move before the density changes shape.
    No step moves a coordinate by more than `reach`. `difference` is the step, in σ, that gives the
    curvature.
    """
    position, (value, gradient) = start, density(start)
    differences = np.minimum(_LARGEST_DIFFERENCE, 1e-3 * widths * np.ones_like(start))
    root = np.diag(differences)
    for _ in range(max_steps if np.isfinite(value) else 0):
        curvature = _curvature(density, position, gradient, differences)
        root = _root(curvature, 10 * reach)
        differences = np.minimum(
            _LARGEST_DIFFERENCE, difference / np.sqrt(np.abs(np.diag(curvature)) + 1)
        )
        white = gradient @ root
        step, promise = root @ white, white @ white / 2
        step /= max(1, np.abs(step).max() / reach)
        for _ in range(_MAX_HALVINGS):
            new_value, new_gradient = density(position + step)
            if new_value >= value:
                position, value, gradient = position + step, new_value, new_gradient
                break
            step /= 2
        else:
            break
        if promise < tolerance:
            break
    return Maximum(value if np.isfinite(value) else -np.inf, Gaussian(position, root))
