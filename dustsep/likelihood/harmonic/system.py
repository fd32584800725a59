"""Join the bands and the fields into one linear model, from coefficients to every band's pixels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from dustsep.cluster.turns import in_turns
from dustsep.cluster.world import World
from dustsep.likelihood.harmonic.bands import NativeBand
from dustsep.likelihood.harmonic.fields import Field, scales
from dustsep.likelihood.harmonic.groups import UNSEEN, beam_groups
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

PATTERN_NSIDE = 256  # the preconditioner and the rms maps follow the noise to this resolution

Item = TypeVar("Item")
Value = TypeVar("Value")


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
        count = precision.shape[1]
        self.colours = np.array([band.colour_of(field, count) for band in bands])
        windows = np.array([band.window_of(field)[:count] for band in bands])
        self.windows = windows / np.sqrt(self.colours)  # in units of the white noise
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

    All of `ranks` must make the same calls, and they share the work of each.
    """

    def __init__(
        self,
        bands: Sequence[NativeBand],
        response: Array,
        fields: Sequence[Field],
        limits: Array,
        precision: Array,
        threads: int = 1,
        ranks: World | None = None,
    ) -> None:
        self.bands, self.precision, self.ranks = bands, precision, ranks or World()
        self.response, self.fields, self.limits, self.threads = response, fields, limits, threads
        self.sensitivities = [Sensitivity(field, bands, response, precision) for field in fields]
        self.lmax = precision.shape[1] - 1
        self.ell = harmonics.multipoles(self.lmax)
        self._lowest = np.empty_like(limits)
        for field in fields:
            self._lowest[field.rows] = field.spin
        self.is_free = (self._lowest[:, None] <= self.ell) & (self.ell <= limits[:, None])
        self.groups = beam_groups(bands, response, fields, threads)

    def share(self, work: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        """Yield `work(item)` for each item, which the ranks take in turns."""
        return in_turns(self.ranks, work, items)

    @cached_property
    def patterns(self) -> list[NativeBand]:
        """Return each band with its noise at no more than `PATTERN_NSIDE`."""
        fine = [index for index, band in enumerate(self.bands) if band.nside > PATTERN_NSIDE]
        coarse = self.share(lambda index: self.bands[index].coarsened(PATTERN_NSIDE), fine)
        by_index = dict(zip(fine, coarse, strict=True))
        return [by_index.get(index, band) for index, band in enumerate(self.bands)]

    def coarsened(self, nside: int) -> "System":
        """Return the system of these bands' noise at `nside`, with the multipoles that it holds.

        It is so small that each rank works on it alone.
        """
        end = min(self.lmax, 2 * nside) + 1
        coarse = self.share(lambda band: band.coarsened(nside), self.patterns)
        bands = [replace(band, window=band.window[:, :end]) for band in coarse]
        limits, precision = np.minimum(self.limits, end - 1), self.precision[:, :end]
        return System(bands, self.response, self.fields, limits, precision, self.threads)

    @property
    def nside(self) -> int:
        """Return the nside of the band with the finest pixels."""
        return max(group.nside for group in self.groups)

    @property
    def mode_count(self) -> int:
        """Return the number of real unknowns, 2ℓ + 1 for each multipole of each row."""
        return int(((self.limits + 1) ** 2 - self._lowest**2).sum())

    def zeros(self) -> Array:
        """Return complex coefficients that are all zero, of shape (row, ℓm)."""
        return np.zeros(self.is_free.shape, complex)

    def add_prior(self, total: Array, coefficients: Array, power: float = 1.0) -> None:
        """Add the coefficients, times a power of the prior's precision, to `total`."""
        for row in np.flatnonzero(self.precision.any(axis=1)):
            total[row] += (self.precision[row] ** power)[self.ell] * coefficients[row]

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

        def synthesise(item: tuple[Field, int]) -> Array:
            field, index = item
            window = self.output_window(field, field.part_of(fwhm_arcmin)[0, index])
            alm = field.part_of(coefficients)[:, [index]] * window[self.ell] / scales(self.lmax)
            rings = field.to_rings(alm, self.lmax, self.nside, self.threads)
            return sphere.to_nested(rings[:, 0].astype(np.float32))

        items = [(field, index) for field in self.fields for index in range(len(field.components))]
        for (field, index), planes in zip(items, self.share(synthesise, items), strict=True):
            field.part_of(maps)[:, index] = planes
        return maps

    def output_window(self, field: Field, fwhm_arcmin: float) -> Array:
        """Return the window over ℓ of a field's map that has this Gaussian beam."""
        pixel = harmonics.pixel_window(self.nside, self.lmax)
        window = harmonics.gaussian_beam(fwhm_arcmin, self.lmax) * pixel
        return harmonics.polarised_window(window) if field.spin else window

    def holes(self, sensitivity: Sensitivity, least: float = UNSEEN) -> Array:
        """Return a NESTED mask at `nside`, true where a field's components cannot be told apart.

        That is where some blend of them keeps less than the share `least` of its usual weight.
        Only the field's finest bands count, and in each pixel only those that have all its planes.
        """
        field = sensitivity.field
        members = [
            index
            for index, band in enumerate(self.bands)
            if field.stokes in band.stokes and band.nside == sensitivity.nside
        ]
        bands = [self.bands[index] for index in members]
        rows = (sensitivity.response * np.sqrt(sensitivity.total_weights)[:, None])[members]
        frame, values, _ = np.linalg.svd(
            rows / np.maximum(np.linalg.norm(rows, axis=0), 1e-300), full_matrices=False
        )
        frame = frame[:, values > 1e-9]
        holes = np.zeros(sphere.pixel_count(sensitivity.nside), bool)
        for part in sphere.chunks(len(holes), 1 << 16):
            present = np.array(
                [band.weight[field.planes_in(band.stokes), part].all(axis=0) for band in bands]
            )
            partial = np.flatnonzero(~present.all(axis=0))
            kept = np.tensordot(present[:, partial].T, frame[:, :, None] * frame[:, None], 1)
            holes[part][partial] = np.linalg.eigvalsh(kept)[:, 0] < least
        return np.repeat(sphere.to_nested(holes), (self.nside // sensitivity.nside) ** 2)
