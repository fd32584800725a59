"""Weight maps by their noise. The rest of the solve knows the noise only through these classes."""

import math
from collections.abc import Callable

import numpy as np

from dustsep.likelihood.harmonic.fields import Field
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

_LEAST_OWN_VARIANCE = 1e-6  # of a value whose noise is not merely that of the planes before it
_FLAT_TO = 0.005  # a filter is followed until it is this near its last value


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

    def _through(self, maps: Array, middle: Callable[[Array], Array]) -> Array:
        """Return L⁻ᵀ middle(L⁻¹ maps). `middle` must return a new array."""
        if self._lower:
            maps = np.array(np.broadcast_to(maps, self._weight.shape))
        for (first, second), lower in self._lower.items():
            maps[second] -= lower * maps[first]
        maps = middle(maps)
        for (first, second), lower in reversed(self._lower.items()):
            maps[first] -= lower * maps[second]
        return maps

    def weigh(self, maps: Array, region: Array | None = None) -> Array:
        """Return N⁻¹ times the maps, whatever finite values they have in missing pixels.

        If a `region` is given, each pixel counts only by its share in that.
        """
        weight = self._weight if region is None else self._weight * region
        return self._through(maps, lambda independent: weight * independent)

    def pixel_weights(self, planes: slice) -> Array:
        """Return each pixel's block of N⁻¹ for some planes, of shape (plane, plane, ..., pixel)."""
        units = np.eye(len(self._weight), dtype=self._weight.dtype)[planes]
        units = units.reshape(*units.shape, *[1] * (self._weight.ndim - 1))
        return np.array([self.weigh(unit)[planes] for unit in units])

    def _standard_draw(self, random: np.random.Generator) -> Array:
        return random.standard_normal(self._weight.size).reshape(self._weight.shape)

    def draw(self, random: np.random.Generator) -> Array:
        """Return maps of this noise, with arbitrary values in the missing pixels."""
        noise = self._standard_draw(random)
        noise /= np.sqrt(np.where(self.is_present, self._weight, 1))
        for (first, second), lower in reversed(self._lower.items()):
            noise[second] += lower * noise[first]
        return noise


class ColouredNoise(PixelNoise):
    """This is one band's noise with a spectrum, on whole RING maps of shape (plane, 1, pixel).

    Divided by its white rms in each pixel, the noise is isotropic. `colour` is its power over that
    of white noise, of shape (plane, ℓ). The weights filter a map as if its holes held zeros, which
    is unbiased but not the best there. The draws have the true covariance everywhere.
    """

    def __init__(
        self, weight: Array, correlation: dict[tuple[int, int], Array], colour: Array, threads: int
    ) -> None:
        super().__init__(weight, correlation)
        self._colour, self._threads = colour[:, : 2 * sphere.nside_of(weight) + 1], threads

    def _filter(self, maps: Array, power: float) -> Array:
        """Scale the maps' multipoles by a power of the colour, in place. This is symmetric."""
        nside, area = sphere.nside_of(maps), 4 * math.pi / maps.shape[-1]
        for own in np.split(np.arange(len(maps)), [len(maps) % 2]):  # I, and then Q and U
            if not own.size:
                continue
            planes, factors = maps[own[0] : own[-1] + 1, 0], self._colour[own[0]] ** power
            varying = np.flatnonzero(np.abs(factors / factors[-1] - 1) > _FLAT_TO)
            if varying.size:
                field, lmax = Field("I" if len(own) == 1 else "QU", own), max(int(varying[-1]), 2)
                alm = field.from_rings(planes[:, None], lmax, self._threads)
                alm *= (area * (factors / factors[-1] - 1))[harmonics.multipoles(lmax)]
                planes += field.to_rings(alm, lmax, nside, self._threads)[:, 0]
            planes *= factors[-1]
        return maps

    def weigh(self, maps: Array, region: Array | None = None) -> Array:
        """Return N⁻¹ times the maps. A `region` applies to them once their noise is white."""

        def middle(independent: Array) -> Array:
            root = np.sqrt(self._weight, dtype=float)
            white = self._filter(root * independent, -0.5)
            white *= 1 if region is None else region
            return root * self._filter(white, -0.5)

        return self._through(maps, middle)

    def _standard_draw(self, random: np.random.Generator) -> Array:
        return self._filter(super()._standard_draw(random), 0.5)


def _quotient(values: Array, divisor: Array) -> Array:
    """Divide, with 0 wherever the divisor is 0."""
    return np.divide(values, divisor, out=np.zeros_like(divisor), where=divisor > 0)
