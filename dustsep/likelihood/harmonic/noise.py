"""Weight maps by their noise. The rest of the solve knows the noise only through this class."""

import numpy as np

from dustsep.settings import Array

_LEAST_OWN_VARIANCE = 1e-6  # of a value whose noise is not merely that of the planes before it


class PixelNoise:
    """This is noise that is independent between pixels, and may be correlated between planes.

    Each pixel's covariance is kept as L D Lᵀ, where L is lower triangular with a unit diagonal. A
    missing value has no weight and no correlation, so the others keep their own covariance.
    """

    def __init__(self, weight: Array, correlation: dict[tuple[int, int], Array]) -> None:
        """Take 1 / variance, of shape (plane, ..., pixel) and 0 where a value is missing.

        `correlation` has the coefficient of each pair of planes, or is empty if they have none.
        """
        self._weight = weight.copy() if correlation else weight  # 1 / D
        self._lower: dict[tuple[int, int], Array] = {}  # by (column, row), in the columns' order
        for (first, second), coefficient in sorted(correlation.items()):
            root = np.sqrt(weight[first]) * np.sqrt(weight[second])
            covariance = _quotient(coefficient, root)
            for earlier in range(first):
                shared = self._lower[earlier, first] * self._lower[earlier, second]
                covariance -= _quotient(shared, self._weight[earlier])
            self._lower[first, second] = lower = covariance * self._weight[first]
            left = 1 - lower * covariance * self._weight[second]
            self._weight[second] /= np.maximum(left, _LEAST_OWN_VARIANCE)

    @property
    def is_present(self) -> Array:
        """Return where there is a value, in the shape of the maps."""
        return self._weight > 0

    def weigh(self, maps: Array) -> Array:
        """Return N⁻¹ times the maps, whatever finite values they have in missing pixels."""
        if not self._lower:
            return self._weight * maps
        weighted = np.array(np.broadcast_to(maps, self._weight.shape))
        for (first, second), lower in self._lower.items():
            weighted[second] -= lower * weighted[first]
        weighted *= self._weight
        for (first, second), lower in reversed(self._lower.items()):
            weighted[first] -= lower * weighted[second]
        return weighted

    def pixel_weights(self, planes: slice) -> Array:
        """Return each pixel's block of N⁻¹ for some planes, of shape (plane, plane, ..., pixel)."""
        units = np.eye(len(self._weight), dtype=self._weight.dtype)[planes]
        units = units.reshape(*units.shape, *[1] * (self._weight.ndim - 1))
        return np.array([self.weigh(unit)[planes] for unit in units])

    def draw(self, random: np.random.Generator) -> Array:
        """Return maps of this noise, with arbitrary values in the missing pixels."""
        noise = random.standard_normal(self._weight.size).reshape(self._weight.shape)
        noise /= np.sqrt(np.where(self.is_present, self._weight, 1))
        for (first, second), lower in reversed(self._lower.items()):
            noise[second] += lower * noise[first]
        return noise


def _quotient(values: Array, divisor: Array) -> Array:
    """Divide, with 0 wherever the divisor is 0."""
    return np.divide(values, divisor, out=np.zeros_like(divisor), where=divisor > 0)
