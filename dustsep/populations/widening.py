"""Widen a posterior where patches of the sky disagree by more than independent pixels would.

Populations lie in clouds and spectra vary in patches, which the likelihood does not know. The
gradient of ln L scatters between patches, and that gives the sandwich estimate of the covariance.
"""

import numpy as np

from dustsep.populations.posterior import Posterior
from dustsep.sampling.density import Gaussian
from dustsep.settings import Array

_LEAST_PATCHES, _PATCHES_A_PARAMETER, _POINTS_IN_A_PATCH = 24, 2, 10
_CLEAR_EXCESS = 1.5  # over the largest variance that chance gives


def widened(posterior: Posterior, positions: Array, peak: Array) -> Array:
    """Stretch draws, over (chain, draw, coordinate), in each direction in which patches scatter more."""
    count = max(_LEAST_PATCHES, _PATCHES_A_PARAMETER * posterior.size)
    if len(posterior.points) < _POINTS_IN_A_PATCH * count:
        return positions
    if (scores := posterior.patch_scores(peak, count)) is None:
        return positions
    shape = Gaussian.of_draws(np.concatenate(positions))
    variances, directions = np.linalg.eigh(count * np.atleast_2d(np.cov((scores @ shape.root).T)))
    by_chance = (1 + np.sqrt(posterior.size / count)) ** 2  # Marchenko and Pastur's edge
    if not variances[-1] > _CLEAR_EXCESS * by_chance:
        return positions
    stretch = directions * np.sqrt(np.maximum(variances, 1)) @ directions.T
    return np.asarray(shape.centre + shape.whiten(positions) @ stretch @ shape.root.T)
