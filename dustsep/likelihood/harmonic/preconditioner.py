"""Approximate the inverse of the normal matrix, allowing for both the beams and uneven noise.

At each ℓ, the components' responses in the bands, in units of the noise, span an orthonormal frame.
The frames are turned to lie as close as they can to that of ℓ = 0, in which the normal matrix is a
small block in each pixel. So the inverse costs one pair of spherical harmonic transforms for each
component. Compare Seljebotn et al. 2019, whose method needs a pair for each band.

Each field is inverted by itself. The blocks follow the noise's covariance between Q and U, and the
iterations are left to find its covariance between intensity and polarisation.
"""

import math

import numpy as np

from dustsep.likelihood.harmonic.blocks import by_blocks
from dustsep.likelihood.harmonic.fields import scales
from dustsep.likelihood.harmonic.system import Sensitivity, System
from dustsep.settings import Array
from dustsep.sky import sphere

_BLOCK_NSIDE = 256  # the noise's pattern is followed to this resolution
_HOLE_WEIGHT = 0.1  # the weight given to a hole, as a share of the median weight


def _pattern(weights: Array, nside: int) -> Array:
    """Return a band's RING weights, of shape (plane, plane, pixel), as NESTED maps at `nside`.

    Holes are given a small weight, so that every pixel's block can be inverted.
    """
    nested = sphere.degrade(sphere.to_nested(weights), min(nside, sphere.nside_of(weights)))
    diagonal = np.einsum("iip->ip", nested)  # a view
    diagonal[diagonal == 0] = _HOLE_WEIGHT * np.median(diagonal[diagonal > 0])
    return np.repeat(nested, sphere.pixel_count(nside) // nested.shape[-1], axis=-1)


class _FieldInverse:
    """This is the preconditioner of one field, whose coefficients are (plane, component, ℓm)."""

    def __init__(self, system: System, sensitivity: Sensitivity, gain: Array) -> None:
        self.system, self.sensitivity, self.gain = system, sensitivity, gain
        self.field, self.nside = sensitivity.field, sensitivity.nside
        self.white = sensitivity.whitened(gain)
        limits = self.field.part_of(system.limits)[:, None, None]
        self.white *= np.arange(system.lmax + 1)[:, None, None] <= limits
        lengths = np.maximum(np.linalg.norm(self.white, axis=-2, keepdims=True), 1e-300)
        frames, values, turns = np.linalg.svd(self.white / lengths, full_matrices=False)
        inverse = np.where(values > 1e-9, 1 / np.maximum(values, 1e-9), 0)
        roots = inverse[..., None] * turns / np.where(lengths > 1e-300, lengths, np.inf)
        # Least squares: (plane, ℓ, component, row of `white`).
        self.fit = np.swapaxes(frames @ roots, -1, -2)
        reference = frames[0, 0]  # it has no prior, so E and B share it
        left, _, right = np.linalg.svd(reference.T @ (frames * (inverse > 0)[..., None, :]))
        self._into = left @ right @ roots
        self._back = np.ascontiguousarray(np.swapaxes(self._into, -1, -2))
        coarse = min(self.nside, _BLOCK_NSIDE)
        area = 4 * math.pi / sphere.pixel_count(self.nside)
        self._blocks = (np.linalg.inv(self._normal(reference, coarse)) * area).astype(np.float32)
        owners = (
            np.arange(sphere.pixel_count(self.nside), dtype=np.int32) // (self.nside // coarse) ** 2
        )
        self._owners, self._scales = sphere.to_ring(owners), scales(system.lmax)

    def _normal(self, frame: Array, nside: int) -> Array:
        """Return each pixel's normal matrix in a frame, with a row for each (plane, component)."""
        planes, size = len(self.field.stokes), frame.shape[1]
        blocks = np.zeros((sphere.pixel_count(nside), planes, planes, size, size))
        for group in self.system.groups_with(self.field):
            weights = group.noise.pixel_weights(self.field.planes_in(group.stokes))
            patterns = np.array([_pattern(each, nside) for each in np.moveaxis(weights, 2, 0)])
            means = self.sensitivity.total_weights[group.members] / weights.shape[-1]
            rows = frame[group.members] / np.sqrt(means)[:, None]
            blocks += np.tensordot(patterns.T, rows[:, :, None] * rows[:, None], 1)
        return blocks.swapaxes(2, 3).reshape(-1, planes * size, planes * size)

    def _by_multipole(self, blocks: Array, coefficients: Array) -> Array:
        pairs = zip(blocks, coefficients, strict=True)
        return np.array([by_blocks(own, self.system.ell, plane) for own, plane in pairs])

    def absorbed(self, monopole: Array, gain: Array, coefficients: Array) -> Array:
        """Return this field's part of `Preconditioner.absorbed`."""
        fit, white = self.fit[..., : len(gain)], self.white[:, :, : len(gain)]
        result = self._by_multipole(fit * (gain / self.gain) @ white, coefficients)
        if not self.field.spin:
            result[..., 0] += fit[:, 0] @ (monopole * np.sqrt(self.sensitivity.total_weights))
        return result

    def __call__(self, coefficients: Array) -> Array:
        """Apply the approximate inverse."""
        lmax, threads = self.system.lmax, self.system.threads
        alm = (self._by_multipole(self._into, coefficients) / self._scales).astype(np.complex64)
        maps = self.field.to_rings(alm, lmax, self.nside, threads)
        weighted = by_blocks(self._blocks, self._owners, maps.reshape(-1, maps.shape[-1]))
        alm = self.field.from_rings(weighted.reshape(maps.shape), lmax, threads)
        return self._by_multipole(self._back, np.ascontiguousarray(alm * self._scales))


class Preconditioner:
    """This is an approximate inverse of the normal matrix of a `System`, at the given gains."""

    def __init__(self, system: System, gain: Array) -> None:
        self._parts = [_FieldInverse(system, each, gain) for each in system.sensitivities]

    def absorbed(self, monopole: Array, gain: Array, coefficients: Array) -> Array:
        """Return the part of a change in calibration that the coefficients would absorb.

        `monopole` and `gain` are the changes in each band's monopole and gain, and `coefficients`
        is the current sky. The result has shape (row, ℓm), and is the least-squares answer for
        noise that is even across the sky.
        """
        result = np.empty_like(coefficients)
        for part in self._parts:
            own = part.field.part_of(coefficients)
            part.field.part_of(result)[:] = part.absorbed(monopole, gain, own)
        return result

    def __call__(self, coefficients: Array) -> Array:
        """Apply the approximate inverse to coefficients of shape (row, ℓm)."""
        result = np.empty_like(coefficients)
        for part in self._parts:
            part.field.part_of(result)[:] = part(part.field.part_of(coefficients))
        return result
