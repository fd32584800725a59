"""Hold the bands' maps, and take the components' coefficients to their pixels and back.

Maps are in RING order. Those of a beam group have shape (plane, member, pixel).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dustsep.likelihood.harmonic.fields import Field, scales
from dustsep.likelihood.harmonic.noise import PixelNoise
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.stokes import plane_pairs

UNSEEN = 1e-7  # a window is followed down to this


@dataclass(frozen=True, eq=False)
class NativeBand:
    """This holds one band at its own beam and nside, as RING maps in the band's unit.

    The first four arrays have a row for each letter of `stokes`, the planes that this band has.
    """

    window: Array  # beam times pixel window, to the highest band limit
    data: Array  # 0 where the pixel is missing
    weight: Array  # the inverse variance, and 0 where the pixel is missing
    template: Array  # the templates' emission, at unit gain
    region: Array  # (pixel,): true where gains and monopoles are fitted
    stokes: str = "I"
    correlation: Array | None = None  # of the noise, over (`plane_pairs`, pixel). None means 0.

    @property
    def nside(self) -> int:
        """Return the nside of the band's maps."""
        return sphere.nside_of(self.region)

    def window_of(self, field: Field) -> Array:
        """Return the window of a field over ℓ, which is 0 if the band lacks that field.

        Below the field's lowest multipole, the window has its value at that multipole.
        """
        ell = np.maximum(np.arange(self.window.shape[1]), field.spin)
        if field.stokes not in self.stokes:
            return np.zeros(len(ell))
        return self.window[field.planes_in(self.stokes).start, ell]

    def total_weight(self, field: Field) -> float:
        """Return the inverse variance summed over the pixels, as a mean over a field's planes."""
        if field.stokes not in self.stokes:
            return 0.0
        return float(self.weight[field.planes_in(self.stokes)].sum(dtype=float)) / len(field.stokes)


class _Projection:
    """This takes one field's coefficients to the maps of bands that share a window and an nside.

    It needs one spherical harmonic transform for each band or for each component that the bands
    see, whichever are fewer. `response` is their mixing matrix, of shape (band, component).
    """

    def __init__(self, field: Field, band: NativeBand, response: Array, threads: int) -> None:
        self.field, self.planes = field, field.planes_in(band.stokes)
        self.nside, self.threads = band.nside, threads
        window = band.window_of(field)
        ell = harmonics.multipoles(len(window) - 1)
        self.lmax = int(np.flatnonzero(np.abs(window) > UNSEEN)[-1])
        self._modes = (
            slice(None) if self.lmax == len(window) - 1 else np.flatnonzero(ell <= self.lmax)
        )
        self._window, self._scales = window[ell[self._modes]], scales(self.lmax)
        response = response[:, field.components]
        seen = response.any(axis=0)
        self._spread, self._combine = np.eye(len(response)), response
        if 0 < seen.sum() < len(response):
            self._spread, self._combine = response[:, seen], np.eye(seen.size)[seen]

    def observe(self, coefficients: Array, maps: Array) -> None:
        """Write the field's planes of `maps`."""
        own = np.ascontiguousarray(self.field.part_of(coefficients)[..., self._modes])
        alm = (self._combine @ own.view(float)).view(complex)
        alm *= self._window / self._scales
        rings = self.field.to_rings(alm, self.lmax, self.nside, self.threads)
        np.matmul(self._spread, rings, out=maps[self.planes])

    def add_transpose(self, maps: Array, coefficients: Array) -> None:
        """Apply the transpose of `observe` to `maps`, and add the result to `coefficients`."""
        alm = self.field.from_rings(self._spread.T @ maps[self.planes], self.lmax, self.threads)
        alm *= self._window * self._scales
        own = (self._combine.T @ alm.view(float)).view(complex)
        self.field.part_of(coefficients)[..., self._modes] += own


class BeamGroup:
    """A beam group holds the bands that share their beam, nside and planes, and so transforms.

    `members` are its bands' indices. `data` and `template` have shape (plane, member, pixel), and
    `region` has shape (member, pixel).
    """

    def __init__(
        self,
        bands: Sequence[NativeBand],
        members: list[int],
        response: Array,
        fields: Sequence[Field],
        threads: int,
    ) -> None:
        own = [bands[index] for index in members]
        self.members, self.nside, self.stokes = members, own[0].nside, own[0].stokes
        self.data, weight, self.template, self.region = (
            np.stack([getattr(band, name) for band in own], axis=-2)
            for name in ("data", "weight", "template", "region")
        )
        pairs = plane_pairs(self.stokes) * any(band.correlation is not None for band in own)
        correlation = np.zeros((len(pairs), *self.region.shape), weight.dtype)
        for member, band in enumerate(own):
            correlation[:, member] = 0 if band.correlation is None else band.correlation
        self.noise = PixelNoise(weight, dict(zip(pairs, correlation, strict=True)))
        self._projections = [
            _Projection(field, own[0], response[members], threads)
            for field in fields
            if field.stokes in self.stokes
        ]
        # The map of a unit monopole: only an intensity has one.
        self.monopole = np.array([plane == "I" for plane in self.stokes], float)[:, None, None]

    def observe(self, coefficients: Array) -> Array:
        """Return the bands' maps of these coefficients, at unit gain."""
        maps = np.zeros(self.data.shape)
        for projection in self._projections:
            projection.observe(coefficients, maps)
        return maps

    def add_transpose(self, maps: Array, coefficients: Array) -> None:
        """Apply the transpose of `observe` to `maps`, and add the result to `coefficients`."""
        for projection in self._projections:
            projection.add_transpose(maps, coefficients)
