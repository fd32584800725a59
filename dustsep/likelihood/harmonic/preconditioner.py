"""Approximate the inverse of the normal matrix, allowing for both the beams and uneven noise.

At each ℓ, the components' responses in the bands, in units of the noise, span an orthonormal frame.
The frames are turned to lie as close as they can to that of ℓ = 0, in which the normal matrix is a
small block in each pixel. So the inverse costs one pair of spherical harmonic transforms for each
component. Compare Seljebotn et al. 2019, whose method needs a pair for each band.
"""

import math

import numpy as np

from dustsep.kernels.jit import kernel
from dustsep.likelihood.harmonic.system import System, scales
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

_BLOCK_NSIDE = 256  # the noise's pattern is followed to this resolution
_HOLE_WEIGHT = 0.1  # the weight given to a hole, as a share of the median weight


@kernel
def by_blocks(blocks: Array, index: Array, columns: Array) -> Array:
    """Multiply each column k of `columns` by the matrix `blocks[index[k]]`.

    `blocks` has shape (matrix, i, j), `columns` has shape (j, k), and the result has shape (i, k).
    """
    result = np.zeros((blocks.shape[1], len(index)), columns.dtype)
    for column in range(len(index)):
        block = blocks[index[column]]
        for i in range(blocks.shape[1]):
            for j in range(blocks.shape[2]):
                result[i, column] += block[i, j] * columns[j, column]
    return result


def whitened(windows: Array, response: Array, total_weights: Array, precision: Array) -> Array:
    """Return each band's response to each component at each ℓ, in units of the band's mean noise.

    `windows` has shape (band, ℓ) and `response` has shape (band, component). `total_weights` is
    each band's inverse variance summed over its pixels, and `precision` is the prior's 1 / C_ℓ, of
    shape (component, ℓ).

    The result has shape (ℓ, row, component). Its rows are the bands, followed by one row for each
    component's prior.
    """
    bands = (windows.T * np.sqrt(total_weights / (4 * math.pi)))[:, :, None] * response
    return np.concatenate(
        [bands, np.sqrt(precision.T)[:, :, None] * np.eye(len(precision))], axis=1
    )


def _pattern(weight: Array, nside: int) -> Array:
    """Return a band's RING weights over their mean, as a NESTED map at `nside`.

    Holes are given a small weight, so that every pixel's block can be inverted.
    """
    nested = sphere.to_nested(weight)
    nested = sphere.degrade(nested, min(nside, sphere.nside_of(nested)))
    nested = np.maximum(nested, _HOLE_WEIGHT * np.median(nested[nested > 0]) * (nested == 0))
    return np.repeat(nested / weight.mean(dtype=float), sphere.pixel_count(nside) // len(nested))


class Preconditioner:
    """This is an approximate inverse of the normal matrix of a `System`, at the given gains."""

    def __init__(self, system: System, gain: Array) -> None:
        self.system, self.gain, (bands, size) = system, gain, system.response.shape
        self.nside = system.nside
        self.total_weights = np.zeros(bands)
        for group in system.groups:
            self.total_weights[group.members] = group.weight.sum(axis=1, dtype=float)
        self.white = whitened(
            system.windows, system.response * gain[:, None], self.total_weights, system.precision
        )
        self.white *= (np.arange(system.lmax + 1)[:, None] <= system.limits)[:, None]
        lengths = np.maximum(np.linalg.norm(self.white, axis=1, keepdims=True), 1e-300)
        frames, values, turns = np.linalg.svd(self.white / lengths, full_matrices=False)
        inverse = np.where(values > 1e-9, 1 / np.maximum(values, 1e-9), 0)
        roots = inverse[:, :, None] * turns / np.where(lengths > 1e-300, lengths, np.inf)
        # Least squares: (ℓ, component, row of `white`).
        self.fit = np.swapaxes(frames @ roots, 1, 2)
        left, _, right = np.linalg.svd(frames[0].T @ (frames * (inverse > 0)[:, None]))
        self._into = left @ right @ roots
        self._back = np.ascontiguousarray(np.swapaxes(self._into, 1, 2))
        coarse = min(self.nside, _BLOCK_NSIDE)
        blocks = np.zeros((sphere.pixel_count(coarse), size * size))
        for group in system.groups:
            rows = frames[0, group.members]
            products = (rows[:, :, None] * rows[:, None]).reshape(len(rows), -1)
            blocks += np.array([_pattern(row, coarse) for row in group.weight]).T @ products
        area = 4 * math.pi / sphere.pixel_count(self.nside)
        self._blocks = (np.linalg.inv(blocks.reshape(-1, size, size)) * area).astype(np.float32)
        owners = (
            np.arange(sphere.pixel_count(self.nside), dtype=np.int32) // (self.nside // coarse) ** 2
        )
        self._owners, self._scales = sphere.to_ring(owners), scales(system.lmax)

    def absorbed(self, monopole: Array, gain: Array, coefficients: Array) -> Array:
        """Return the part of a change in calibration that the coefficients would absorb.

        `monopole` and `gain` are the changes in each band's monopole and gain, and `coefficients`
        is the current sky. The result has shape (component, ℓm), and is the least-squares answer
        for noise that is even across the sky.
        """
        fit, white = self.fit[:, :, : len(gain)], self.white[:, : len(gain)]
        result = by_blocks(fit * (gain / self.gain) @ white, self.system.ell, coefficients)
        result[:, 0] += fit[0] @ (monopole * np.sqrt(self.total_weights))
        return result

    def __call__(self, coefficients: Array) -> Array:
        """Apply the approximate inverse to coefficients of shape (component, ℓm)."""
        system = self.system
        alm = (by_blocks(self._into, system.ell, coefficients) / self._scales).astype(np.complex64)
        maps = harmonics.to_rings(alm, system.lmax, self.nside, system.threads)
        alm = harmonics.from_rings(
            by_blocks(self._blocks, self._owners, maps), system.lmax, system.threads
        )
        return by_blocks(self._back, system.ell, alm * self._scales)
