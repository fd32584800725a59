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

from dustsep.likelihood.harmonic.bands import Piece, parents
from dustsep.likelihood.harmonic.blocks import by_blocks
from dustsep.likelihood.harmonic.fields import scales
from dustsep.likelihood.harmonic.holes import find_holes
from dustsep.likelihood.harmonic.system import PATTERN_NSIDE, Sensitivity, System
from dustsep.settings import Array
from dustsep.sky import sphere

_HOLE_WEIGHT = 0.1  # the weight given to a hole, as a share of the median weight
_PIECE = 1 << 14


def _multiply(blocks: Array, index: Array, columns: Array, result: Array) -> None:
    """Write `by_blocks` into `result`, a piece at a time, so that it may overwrite `columns`."""
    for part in sphere.chunks(len(index), _PIECE):
        result[:, part] = by_blocks(blocks, index[part], np.ascontiguousarray(columns[:, part]))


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
        coarse = min(self.nside, PATTERN_NSIDE)
        self._owners, self._scales = parents(self.nside, coarse), scales(system.lmax)
        self._area = 4 * math.pi / len(self._owners)
        self._blocks = self._pixel_blocks(reference, coarse)
        self._holes = find_holes(system, sensitivity, self.white[0] @ self._back[0])
        for hole in self._holes:  # its modes are added to the inverse of a sky without it
            depths = np.where(hole.depths > 0, hole.depths, _HOLE_WEIGHT)
            inverse = np.linalg.inv(reference.T * depths @ reference) * self._area
            self._blocks[self._owners[hole.pixels]] = np.kron(np.eye(len(self.white)), inverse)

    def _pixel_blocks(self, frame: Array, nside: int) -> Array:
        """Invert each RING pixel's normal matrix in a frame, with a row for each (plane, component).

        Holes are given a small weight, so that every block can be inverted.
        """
        bands, totals = self.system.patterns, self.sensitivity.total_weights
        members = [int(index) for index in np.flatnonzero(totals)]
        means = totals[members] / [bands[index].weight.shape[-1] for index in members]
        rows = frame[members] / np.sqrt(means)[:, None]
        size = len(self.field.stokes) * frame.shape[1]

        def hole_weight(index: int) -> float:
            weight = bands[index].weight[self.field.planes_in(bands[index].stokes)]
            return _HOLE_WEIGHT * float(np.median(weight[weight > 0]))

        floors = dict(zip(members, self.system.share(hole_weight, members), strict=True))

        def pattern(index: int, part: slice) -> Array:
            band = bands[index]
            is_coarser = band.nside < nside
            noise = Piece(bands, [index], slice(None) if is_coarser else part).white_noise
            weights = noise.pixel_weights(self.field.planes_in(band.stokes))[:, :, 0]
            if is_coarser:
                weights = weights[..., parents(nside, band.nside)[part]]
            diagonal = np.einsum("iip->ip", weights)  # a view
            diagonal[diagonal == 0] = floors[index]
            return weights

        def invert(part: slice) -> Array:
            patterns = np.array([pattern(index, part) for index in members])
            normal = np.tensordot(patterns.T, rows[:, :, None] * rows[:, None], 1)
            inverse = np.linalg.inv(normal.swapaxes(2, 3).reshape(-1, size, size))
            return (inverse * self._area).astype(np.float32)

        parts = sphere.chunks(sphere.pixel_count(nside), _PIECE)
        return np.concatenate(list(self.system.share(invert, parts)))

    def _by_multipole(self, blocks: Array, coefficients: Array, result: Array) -> None:
        """Write each ℓ's block times the coefficients into `result`, which may be the same array."""
        for own, plane, into in zip(blocks, coefficients, result, strict=True):
            _multiply(own, self.system.ell, plane, into)

    def absorbed(self, monopole: Array, gain: Array, coefficients: Array) -> Array:
        """Return this field's part of `Preconditioner.absorbed`."""
        fit, white = self.fit[..., : len(gain)], self.white[:, :, : len(gain)]
        result = np.empty_like(coefficients)
        self._by_multipole(fit * (gain / self.gain) @ white, coefficients, result)
        result[..., 0] += self.monopoles(monopole)
        return result

    def monopoles(self, monopole: Array) -> Array:
        """Return the a_00 that absorb the bands' monopoles, of shape (plane, component)."""
        own = self.sensitivity
        white = monopole * np.sqrt(own.total_weights) * own.windows[:, 0] * (not self.field.spin)
        return self.fit[:, 0, :, : len(monopole)] @ white

    def apply(self, coefficients: Array, result: Array) -> None:
        """Write the approximate inverse times the coefficients into `result`."""
        field, system = self.field, self.system
        lmax, threads, components = system.lmax, system.threads, range(coefficients.shape[1])
        self._by_multipole(self._into, coefficients, result)
        maps = np.empty((*result.shape[:2], len(self._owners)), np.float32)

        def synthesise(index: int) -> Array:
            alm = (result[:, index, None] / self._scales).astype(np.complex64)
            return field.to_rings(alm, lmax, self.nside, threads)[:, 0]

        def analyse(index: int) -> Array:
            return field.from_rings(maps[:, index, None], lmax, threads)[:, 0]

        for index, planes in enumerate(system.share(synthesise, components)):
            maps[:, index] = planes
        rows = maps.reshape(-1, maps.shape[-1])
        hidden = [hole.correction(maps) for hole in self._holes]
        _multiply(self._blocks, self._owners, rows, rows)
        for hole, values in zip(self._holes, hidden, strict=True):
            maps[..., hole.pixels] += values
        for index, alm in enumerate(system.share(analyse, components)):
            np.multiply(alm, self._scales, out=result[:, index])
        self._by_multipole(self._back, result, result)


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

    def offsets(self, monopole: Array) -> Array:
        """Return the constant by which each row's map moves, as `absorbed` has it for monopoles."""
        rows = [part.monopoles(monopole).ravel() for part in self._parts]
        return np.concatenate(rows) / math.sqrt(4 * math.pi)

    def __call__(self, coefficients: Array) -> Array:
        """Apply the approximate inverse to coefficients of shape (row, ℓm)."""
        result = np.empty_like(coefficients)
        for part in self._parts:
            part.apply(part.field.part_of(coefficients), part.field.part_of(result))
        return result
