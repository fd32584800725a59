"""Join the bands and the fields into one linear model, from coefficients to every band's pixels."""

import math
from collections.abc import Sequence

import numpy as np

from dustsep.likelihood.harmonic.bands import UNSEEN, BeamGroup, NativeBand
from dustsep.likelihood.harmonic.fields import Field, scales
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere


class Sensitivity:
    """This says how well the bands would see one field if their noise were even across the sky.

    `response` is the mixing matrix at unit gain, of shape (band, component), and `precision` is the
    prior's 1 / C_ℓ, of shape (row, ℓ). `nside` is that of the finest band that has the field.
    """

    def __init__(
        self, field: Field, bands: Sequence[NativeBand], response: Array, precision: Array
    ) -> None:
        self.field, self.response = field, response[:, field.components]
        self.nside = max(band.nside for band in bands if field.stokes in band.stokes)
        self.precision = field.part_of(precision)
        self.windows = np.array([band.window_of(field)[: precision.shape[1]] for band in bands])
        self.total_weights = np.array([band.total_weight(field) for band in bands])

    def whitened(self, gain: Array | float = 1.0) -> Array:
        """Return each band's response to each component at each ℓ, in units of its mean noise.

        The result has shape (plane, ℓ, row, component). Its rows are the bands, followed by one row
        for each component's prior.
        """
        depths = gain * np.sqrt(self.total_weights / (4 * math.pi))
        bands = (self.windows.T * depths)[:, :, None] * self.response
        priors = np.sqrt(self.precision.swapaxes(1, 2))[..., None] * np.eye(bands.shape[-1])
        return np.concatenate([np.broadcast_to(bands, (len(priors), *bands.shape)), priors], axis=2)


class System:
    """A system is the linear model from the components' coefficients to all bands' maps.

    `response` is the mixing matrix at unit gain, of shape (band, component), which serves every
    plane. `limits` holds the band limit of each row of the coefficients, and `precision` is its
    prior's 1 / C_ℓ, of shape (row, ℓ). A band that has no planes is in no beam group.
    """

    def __init__(
        self,
        bands: Sequence[NativeBand],
        response: Array,
        fields: Sequence[Field],
        limits: Array,
        precision: Array,
        threads: int = 1,
    ) -> None:
        self.response, self.fields, self.limits, self.threads = response, fields, limits, threads
        self.sensitivities = [Sensitivity(field, bands, response, precision) for field in fields]
        self.lmax = precision.shape[1] - 1
        self.ell = harmonics.multipoles(self.lmax)
        self._lowest = np.empty_like(limits)
        for field in fields:
            self._lowest[field.rows] = field.spin
        self.is_free = (self._lowest[:, None] <= self.ell) & (self.ell <= limits[:, None])
        self.prior = precision[:, self.ell]
        sharing: dict[tuple[int, str, bytes], list[int]] = {}
        for index, band in enumerate(bands):
            if band.stokes:
                key = band.nside, band.stokes, band.window.tobytes()
                sharing.setdefault(key, []).append(index)
        self.groups = [
            BeamGroup(bands, members, response, fields, threads) for members in sharing.values()
        ]

    @property
    def nside(self) -> int:
        """Return the nside of the band with the finest pixels."""
        return max(group.nside for group in self.groups)

    @property
    def mode_count(self) -> int:
        """Return the number of real unknowns, 2ℓ + 1 for each multipole of each row."""
        return int(((self.limits + 1) ** 2 - self._lowest**2).sum())

    def groups_with(self, field: Field) -> list[BeamGroup]:
        """Return the beam groups whose bands have a field's planes."""
        return [group for group in self.groups if field.stokes in group.stokes]

    def zeros(self) -> Array:
        """Return complex coefficients that are all zero, of shape (row, ℓm)."""
        return np.zeros(self.is_free.shape, complex)

    def signals(self, coefficients: Array) -> list[Array]:
        """Return each beam group's maps of the templates plus the components, at unit gain."""
        return [group.template + group.observe(coefficients) for group in self.groups]

    def white_noise(self, random: np.random.Generator) -> Array:
        """Draw coefficients with a standard normal value for each real unknown, and 0 elsewhere."""
        noise = random.standard_normal((len(self.limits), 2 * len(self.ell))).view(complex)
        noise.imag[:, : self.lmax + 1] = 0
        return noise * self.is_free

    def maps(self, coefficients: Array, fwhm_arcmin: Array) -> Array:
        """Return the components' NESTED maps at `nside`, as float32 of shape (row, pixel).

        The rows of E and B become Q and U. Each is smoothed by the pixel window and by its own
        Gaussian beam from `fwhm_arcmin`.
        """
        maps = np.empty((len(coefficients), sphere.pixel_count(self.nside)), np.float32)
        for field in self.fields:
            for index, width in enumerate(field.part_of(fwhm_arcmin)[0]):
                window = harmonics.gaussian_beam(width, self.lmax) * harmonics.pixel_window(
                    self.nside, self.lmax
                )
                window = harmonics.polarised_window(window) if field.spin else window
                alm = field.part_of(coefficients)[:, [index]] * window[self.ell] / scales(self.lmax)
                rings = field.to_rings(alm, self.lmax, self.nside, self.threads)
                field.part_of(maps)[:, index] = sphere.to_nested(rings[:, 0])
        return maps

    def holes(self, sensitivity: Sensitivity) -> Array:
        """Return a NESTED mask at `nside`, true where a field's components cannot be told apart.

        Only the field's finest bands count, and in each pixel only those that have all its planes.
        """
        field = sensitivity.field
        groups = [group for group in self.groups_with(field) if group.nside == sensitivity.nside]
        present = np.vstack(
            [group.noise.is_present[field.planes_in(group.stokes)].all(axis=0) for group in groups]
        )
        members = [index for group in groups for index in group.members]
        rows = (sensitivity.response * np.sqrt(sensitivity.total_weights)[:, None])[members]
        frame, values, _ = np.linalg.svd(
            rows / np.maximum(np.linalg.norm(rows, axis=0), 1e-300), full_matrices=False
        )
        frame = frame[:, values > 1e-9]
        partial = np.flatnonzero(~present.all(axis=0))
        holes = np.zeros(present.shape[1], bool)
        for part in sphere.chunks(len(partial), 1 << 16):
            kept = np.einsum(
                "bp,bi,bj->pij", present[:, partial[part]], frame, frame, optimize=True
            )
            holes[partial[part]] = np.linalg.eigvalsh(kept)[:, 0] < UNSEEN
        return np.repeat(sphere.to_nested(holes), (self.nside // sensitivity.nside) ** 2)
