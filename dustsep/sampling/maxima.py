"""Climb to a maximum by Newton's method, with the curvature from differences of the gradient."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from dustsep.sampling.density import Density, Gaussian
from dustsep.settings import Array

_DIFFERENCE = 0.01  # in σ
_LARGEST_DIFFERENCE = 1e-4
_MAX_HALVINGS = 25


@dataclass(frozen=True, eq=False)
class Maximum:
    """A local maximum has a log density, and a Gaussian `shape` from the curvature there."""

    log_density: float
    shape: Gaussian

    @property
    def position(self) -> Array:
        """Return the coordinates of the maximum."""
        return self.shape.centre

    @property
    def log_mass(self) -> float:
        """Return Laplace's approximation to the log of the density's integral about this peak."""
        return self.log_density + self.shape.log_volume


def distinct(
    maxima: Iterable[Maximum], are_apart: Callable[[Maximum, Maximum], bool]
) -> list[Maximum]:
    """Return the maxima from highest to lowest, without duplicates.

    A maximum is kept if its log density is finite and `are_apart(higher, it)` holds for each higher
    maximum that was kept.
    """
    kept: list[Maximum] = []
    for each in sorted(maxima, key=lambda each: -each.log_density):
        if np.isfinite(each.log_density) and all(are_apart(other, each) for other in kept):
            kept.append(each)
    return kept


def distinct_in_any_order(maxima: Iterable[Maximum], orders: Array, sigmas: float) -> list[Maximum]:
    """Return the distinct maxima, highest first, of a density that has permutation symmetries.

    Each row of `orders` is a permutation of the coordinates that leaves the density unchanged. A
    maximum is distinct if, under every permutation, it lies more than `sigmas` from each higher
    one, measured in the higher one's Gaussian.
    """

    def are_apart(kept: Maximum, other: Maximum) -> bool:
        return bool(
            np.linalg.norm(kept.shape.whiten(other.position[orders]), axis=1).min() > sigmas
        )

    return distinct(maxima, are_apart)


def _root(density: Density, position: Array, gradient: Array, guess: Array, reach: float) -> Array:
    """Return a square root of the inverse curvature of the log density.

    Curvature of the wrong sign, as at a saddle, is turned over, and no width exceeds `reach`.
    Differences are taken along the columns of `guess`, an earlier root. Along the coordinates,
    rounding would swamp the shallow directions of a narrow valley.
    """
    steps = guess * np.minimum(_DIFFERENCE, _LARGEST_DIFFERENCE / np.abs(guess).max(axis=0))
    rows = (gradient - np.array([density(point)[1] for point in position + steps.T])) @ steps
    curvature = np.nan_to_num((rows + rows.T) / 2, posinf=0, neginf=0)
    floor = steps.T @ steps / reach**2
    scale = np.sqrt(np.abs(np.diag(curvature)) + np.diag(floor))
    values, vectors = np.linalg.eigh(curvature / scale / scale[:, None])
    turned = (vectors * (np.abs(values) + 1e-13)) @ vectors.T + floor / scale / scale[:, None]
    root = steps @ (np.linalg.inv(np.linalg.cholesky(turned)).T / scale[:, None])
    # The same covariance, with columns that cannot collapse.
    return np.asarray(np.linalg.qr(root.T, mode="r")).T


def _first_guess(widths: Array | float, size: int) -> Array:
    return np.asarray(widths) if np.ndim(widths) == 2 else np.diag(0.1 * widths * np.ones(size))


def shape_at(
    density: Density, position: Array, widths: Array | float, reach: float = 3.0
) -> Gaussian:
    """Return the Gaussian centred on `position` that has the log density's curvature there.

    `widths` is a first guess at its size, as in `climb`. No width exceeds ten times `reach`.
    """
    gradient = density(position)[1]
    root = _first_guess(widths, len(position))
    for _ in range(3):
        root = _root(density, position, gradient, root, 10 * reach)
    return Gaussian(position, root)


def glide(density: Density, shape: Gaussian, steps: int) -> Array:
    """Return the position after some steps of L-BFGS from `shape`'s centre, in units of its σ."""
    from scipy.optimize import minimize

    def loss(white: Array) -> tuple[float, Array]:
        value, gradient = density(shape.centre + shape.root @ white)
        return (-value, -gradient @ shape.root) if np.isfinite(value) else (np.inf, 0 * white)

    options = {"maxfun": steps, "ftol": 0, "gtol": 0.01}
    found = minimize(loss, 0 * shape.centre, jac=True, method="L-BFGS-B", options=options)
    return np.asarray(shape.centre + shape.root @ found.x)


def climb(
    density: Density,
    start: Array,
    widths: Array | float,
    *,
    tolerance: float = 1e-3,
    reach: float = 3.0,
    max_steps: int = 100,
    glide_steps: int = 0,
) -> Maximum:
    """Climb from `start` until a Newton step promises less than `tolerance` in log density.

    `widths` is a first guess at how far each coordinate may move before the density changes shape,
    or else a square root of the covariance. No Newton step moves a coordinate by more than `reach`.
    Where many coordinates make the curvature costly, up to `glide_steps` of L-BFGS follow each of
    Newton's.

    The climb also ends after `max_steps`, or when no step gains, and returns the point reached.
    """
    position = start
    value, gradient = density(start)
    root = _first_guess(widths, len(start))
    for _ in range(max_steps if np.isfinite(value) else 0):
        root = _root(density, position, gradient, root, 10 * reach)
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
        if glide_steps:
            position = glide(density, Gaussian(position, root), glide_steps)
            value, gradient = density(position)
    return Maximum(value if np.isfinite(value) else -np.inf, Gaussian(position, root))
