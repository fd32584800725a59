"""Define what the samplers know of a model: its log density, and Gaussians that approximate it.

A `Density` takes a position of shape (coordinate,), and returns the log density and its gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dustsep.settings import Array

Density = Callable[[Array], tuple[float, Array]]


@dataclass(frozen=True, eq=False)
class Gaussian:
    """This is the distribution of centre + root @ z, where z holds standard normal values.

    `centre` has shape (coordinate,), `root` is square, and the covariance is root @ root.T.
    """

    centre: Array
    root: Array

    @classmethod
    def of_draws(cls, draws: Array) -> "Gaussian":
        """Return the Gaussian with the mean and covariance of draws of shape (draw, coordinate)."""
        covariance = np.atleast_2d(np.cov(draws.T))
        scale = np.sqrt(np.diag(covariance)) + np.finfo(float).tiny ** 0.25
        # A little shrinkage keeps the root whole when the draws are few or stuck.
        correlation = covariance / scale / scale[:, None] + 1e-9 * np.eye(len(scale))
        return cls(draws.mean(axis=0), scale[:, None] * np.linalg.cholesky(correlation))

    @property
    def widths(self) -> Array:
        """Return the marginal standard deviation of each coordinate."""
        return np.linalg.norm(self.root, axis=1)

    @property
    def log_volume(self) -> float:
        """Return the log of the density's integral divided by its peak value.

        For the covariance C, this is ½ ln det(2π C).
        """
        return float(np.linalg.slogdet(self.root)[1] + len(self.root) * np.log(2 * np.pi) / 2)

    def whiten(self, points: Array) -> Array:
        """Return z = root⁻¹ (point - centre) for points of shape (..., coordinate)."""
        return (points - self.centre) @ np.linalg.inv(self.root).T


def covariance_root(covariance: Array) -> Array:
    """Return a square matrix R with Rᵀ R = covariance, which may be singular.

    The rows of R are independent 1σ shifts, so z @ R has this covariance for standard normal z.
    """
    scale = np.sqrt(np.abs(np.diag(covariance)) + np.finfo(float).tiny)
    values, vectors = np.linalg.eigh(covariance / scale / scale[:, None])
    return np.asarray((scale[:, None] * vectors * np.sqrt(np.maximum(values, 0))).T)
