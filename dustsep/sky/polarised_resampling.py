"""Bring a file's Q and U to the working pixels as a spin-2 field, with their noise's covariance."""

from dataclasses import dataclass

import numpy as np

from dustsep.settings import Array
from dustsep.sky import harmonics, sphere, spin
from dustsep.sky.resampling import Reader, Resampling, reader_of
from dustsep.sky.stokes import field_rows, plane_pairs

_CHUNK = sphere.CHUNK // 8  # as a pixel has up to nine rows


def _whole(read: Reader, rows: int, nside: int) -> Array:
    values = np.empty((rows, sphere.pixel_count(nside)), np.float32)
    for part in sphere.chunks(values.shape[1], _CHUNK):
        values[:, part] = read(part)
    return values


@dataclass(frozen=True, eq=False)
class PolarisedResampling:
    """This takes the planes `stokes`, which are QU or IQU, through the `steps` of one file.

    Its readers give (plane, pixel) for the values, and `spin.covariance_rows` for their noise.
    """

    steps: Resampling
    stokes: str

    def _usable(self, values: Array, covariance: Array) -> Array:
        """Return the values, missing wherever their noise is, and with Q and U missing together."""
        values = values + 0 * covariance[: len(self.stokes)]
        values[-2:] += 0 * values[-2:].sum(axis=0)
        return values

    def _transform(self, read: Reader, covariance: Reader) -> tuple[Reader, Reader, Array | None]:
        """Return the Galactic planes, their noise before smoothing, and what rotation adds to it."""
        steps, count = self.steps, len(self.stokes)
        values = _whole(lambda p: self._usable(read(p), covariance(p)), count, steps.native)
        fields = field_rows(count)
        if steps.frame == "galactic":
            for field in fields:
                values[field] = steps.transformed(values[field], None)[0]
            return reader_of(values), covariance, None
        noise = _whole(covariance, len(spin.covariance_rows(self.stokes)), steps.native)
        errors = np.zeros_like(values)
        for field in fields:
            typical = np.atleast_2d(noise[:count][field]).mean(axis=0)
            values[field], error = steps.transformed(values[field], typical)
            errors[field] = 0 if error is None else error

        def rotated(part: slice) -> Array:
            nearest, angle = spin.nearest_with_angle(steps.frame, steps.native, part)
            return spin.turned_covariance(noise[:, nearest].astype(float), angle)

        return reader_of(values), rotated, errors

    def _average(self, values: Array, covariance: Array, part: slice) -> tuple[Array, Array]:
        """Return the means over the working pixels that a range fills, and their covariance."""
        steps, count = self.steps, len(self.stokes)
        values = self._usable(values, covariance)
        if steps.children > 1:
            angle = spin.angle_to_parent(steps.native, part, steps.nside)
            values, covariance = (
                spin.turned(values, angle),
                spin.turned_covariance(covariance, angle),
            )
        planes = [steps.averaged(values[row], covariance[row], part) for row in range(count)]
        present = np.isfinite(values).reshape(count, -1, steps.children)
        if steps.unmasked is not None:
            present &= steps.unmasked[part].reshape(-1, steps.children)
        counts = np.maximum(present.sum(axis=2), 1)
        pairs = [
            row.reshape(-1, steps.children).sum(axis=1, where=present[a] & present[b])
            * (steps.noise_share / (counts[a] * counts[b]))
            for row, (a, b) in zip(covariance[count:], plane_pairs(self.stokes), strict=True)
        ]
        means, variances = zip(*planes, strict=True)
        return np.array(means), np.array([*variances, *pairs])

    def _spread(self, covariance: Array) -> Array:
        """Smooth the pattern of the noise, each part of it with its own spin."""
        steps = self.steps
        if not steps.spread_arcmin:
            return covariance
        parts = spin.spin_parts(covariance)
        parts[0] = np.array([steps.spread(row) for row in parts[0]])
        present = np.isfinite(parts[0][-1])
        smoother = harmonics.Smoother(present, steps.spread_arcmin, steps.threads)
        for order in (2, 4):
            if np.nan_to_num(parts[order]).any():
                parts[order] = np.nan_to_num(smoother(parts[order], order))
        # Where the depth changes sharply, a transform's ripples could leave no valid covariance.
        limit = spin.MAX_CORRELATION * parts[0][-1]
        with np.errstate(invalid="ignore"):
            parts[4] *= np.nan_to_num(limit / np.maximum(np.hypot(*parts[4]), limit))
        covariance = spin.from_spin_parts(parts)
        if len(parts[2]):
            share = spin.intensity_share(spin.correlation_of(covariance, self.stokes))
            covariance[3:5] /= np.sqrt(np.maximum(share / spin.MAX_CORRELATION**2, 1))
        return covariance.astype(np.float32)

    def __call__(self, read: Reader, covariance: Reader) -> tuple[Array, Array]:
        """Return the working planes and their covariance, as float32 with NaN where missing."""
        steps, count, errors = self.steps, len(self.stokes), None
        if steps.is_transformed:
            read, covariance, errors = self._transform(read, covariance)
        means, noise = (
            np.empty((rows, sphere.pixel_count(steps.nside)), np.float32)
            for rows in (count, len(spin.covariance_rows(self.stokes)))
        )
        for part in sphere.chunks(sphere.pixel_count(steps.native), max(_CHUNK, steps.children)):
            into = slice(part.start // steps.children, part.stop // steps.children)
            means[:, into], noise[:, into] = self._average(read(part), covariance(part), part)
        noise = self._spread(noise)
        if errors is not None:
            noise[:count] += sphere.degrade(errors, steps.nside) / steps.children
        return means, noise
