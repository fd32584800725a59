"""What the samplers know of a model: its log density and gradient, and Gaussians near it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dustsep.settings import Array

Density = Callable[[Array], tuple[float, Array]]


@dataclass(frozen=True, eq=False)
class Gaussian:
    """centre + root @ (standard normal values)."""

    centre: Array
    root: Array

    @classmethod
    def of_draws(cls, draws: Array) -> "Gaussian":
        covariance = np.atleast_2d(np.cov(draws.T))
        scale = np.sqrt(np.diag(covariance)) + np.finfo(float).tiny ** 0.25
        # A little shrinkage keeps the root whole when the draws are few or stuck.
        correlation = covariance / scale / scale[:, None] + 1e-9 * np.eye(len(scale))
        return cls(draws.mean(axis=0), scale[:, None] * np.linalg.cholesky(correlation))

    @property
    def widths(self) -> Array:
        return np.linalg.norm(self.root, axis=1)

    @property
    def log_volume(self) -> float:
        """The log of the density's integral over its peak value."""
        return float(np.linalg.slogdet(self.root)[1] + len(self.root) * np.log(2 * np.pi) / 2)

    def whiten(self, points: Array) -> Array:
        return (points - self.centre) @ np.linalg.inv(self.root).T


def covariance_root(covariance: Array) -> Array:
    """Rows r with Σ r rᵀ = covariance, which may be singular."""
    scale = np.sqrt(np.abs(np.diag(covariance)) + np.finfo(float).tiny)
    values, vectors = np.linalg.eigh(covariance / scale / scale[:, None])
    return np.asarray((scale[:, None] * vectors * np.sqrt(np.maximum(values, 0))).T)
