"""Hold the bands' RING maps, which may be mapped from files, and read them a piece at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from dustsep.likelihood.harmonic.fields import Field
from dustsep.likelihood.harmonic.noise import ColouredNoise, PixelNoise
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.stokes import plane_pairs


@lru_cache(maxsize=4)
def parents(nside: int, coarse: int) -> Array:
    """Return the RING number at the nside `coarse` of the pixel that holds each RING pixel."""
    numbers = sphere.to_nested(np.arange(sphere.pixel_count(coarse), dtype=np.int32))
    return sphere.to_ring(np.repeat(numbers, (nside // coarse) ** 2))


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
    colour: Array | None = None  # the noise's power over white noise's, (plane, ℓ). None means 1.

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

    def colour_of(self, field: Field, count: int) -> Array:
        """Return a field's `colour` at the first `count` multipoles."""
        if self.colour is None or field.stokes not in self.stokes:
            return np.ones(count)
        return self.colour[field.planes_in(self.stokes).start].take(np.arange(count), mode="clip")

    def total_weight(self, field: Field) -> float:
        """Return the inverse variance summed over the pixels, as a mean over a field's planes."""
        if field.stokes not in self.stokes:
            return 0.0
        return float(self.weight[field.planes_in(self.stokes)].sum(dtype=float)) / len(field.stokes)

    def coarsened(self, nside: int) -> "NativeBand":
        """Return this band's noise and region at no more than `nside`, with no data or template.

        The weights add up, and `region` becomes the share of the weight that lies in the region.
        """
        if self.nside <= nside:
            return self
        owners = parents(self.nside, nside)
        weight = np.reshape(
            [np.bincount(owners, row) for row in self.weight], (-1, sphere.pixel_count(nside))
        )
        total, coarse_total = self.weight.sum(axis=0), np.maximum(weight.sum(axis=0), 1e-300)

        def mean(values: Array) -> Array:
            return (np.bincount(owners, total * values) / coarse_total).astype(np.float32)

        correlation = self.correlation
        return replace(
            self,
            data=(nothing := np.zeros((len(weight), 0))),
            template=nothing,
            weight=weight.astype(np.float32),
            region=mean(self.region),
            correlation=None if correlation is None else np.array([*map(mean, correlation)]),
        )


class Piece:
    """A piece is some pixels of bands that have the same nside and planes.

    Its maps have shape (plane, member, pixel), and each is read only if it is used. `members` are
    the bands' indices. Noise that has a colour needs the whole of one band.
    """

    def __init__(
        self, bands: Sequence[NativeBand], members: list[int], part: slice, threads: int = 1
    ) -> None:
        self.members, self.part, self._threads = members, part, threads
        self._bands = [bands[index] for index in members]
        self._stokes = self._bands[0].stokes
        # The map of a unit monopole: only an intensity has one.
        self.monopole = np.array([plane == "I" for plane in self._stokes], float)[:, None, None]

    def read(self, name: str) -> Array:
        """Return one of the maps of `NativeBand`, with an axis for the members before the last."""
        return np.stack([getattr(band, name)[..., self.part] for band in self._bands], axis=-2)

    def _covariance(self) -> tuple[Array, dict[tuple[int, int], Array]]:
        weight = self.read("weight")
        is_correlated = any(band.correlation is not None for band in self._bands)
        pairs = plane_pairs(self._stokes) * is_correlated
        correlation = np.zeros((len(pairs), *weight.shape[1:]), weight.dtype)
        for member, band in enumerate(self._bands):
            if band.correlation is not None:
                correlation[:, member] = band.correlation[:, self.part]
        return weight, dict(zip(pairs, correlation, strict=True))

    @cached_property
    def white_noise(self) -> PixelNoise:
        """Return the noise of these pixels without its colour."""
        return PixelNoise(*self._covariance())

    @cached_property
    def noise(self) -> PixelNoise:
        """Return the noise of these pixels."""
        if (colour := self._bands[0].colour) is None:
            return self.white_noise
        return ColouredNoise(*self._covariance(), colour, self._threads)
