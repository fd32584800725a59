"""Bring a file's pixels to the working ones: mask sources, smooth, rotate and average."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dustsep.settings import Array
from dustsep.sky import harmonics, rotation, sphere

Reader = Callable[[slice], Array]  # a range of NESTED pixels as float64, NaN where missing

_HOLE_WEIGHT = 0.01  # a smoothed pixel that owes more than this to a hole is left out
_ROTATION_REACH = 1.5  # in pixels


def reader_of(values: Array) -> Reader:
    """Return a `Reader` that gives any range of this array's pixels as float64."""
    return lambda part: values[..., part].astype(float)


def stacked(readers: Sequence[Reader]) -> Reader:
    """Return a `Reader` that gives a row for each of these."""
    return lambda part: np.array([read(part) for read in readers])


def _whole(read: Reader, nside: int) -> Array:
    values = np.empty(sphere.pixel_count(nside), np.float32)
    for part in sphere.chunks(len(values)):
        values[part] = read(part)
    return values


def filled(values: Array) -> Array:
    """Return a NESTED map with its holes filled.

    Each NaN takes the mean of the smallest coarser HEALPix pixel around it that has any values.
    Several maps, over (map, pixel), are filled one by one.
    """
    if values.ndim == 2:
        return np.array([filled(each) for each in values])
    holes = np.flatnonzero(np.isnan(values))
    if not len(holes):
        return values
    result = values.copy()
    if len(values) == 12:
        result[holes] = np.nanmean(values) if len(holes) < 12 else 0
    else:
        parts = [
            sphere.average_children(values[part], 4).astype(values.dtype)
            for part in sphere.chunks(len(values))
        ]
        result[holes] = filled(np.concatenate(parts))[holes // 4]
    return result


def _average(values: Array, variance: Array, wanted: Array) -> tuple[Array, Array]:
    """Return the mean of each row and the variance of that mean.

    The arrays have shape (coarse pixel, child). A row gives NaN unless at least half of it is
    present. `wanted` counts the values in each row that no source mask took.
    """
    children = values.shape[1]
    mean = values.mean(axis=1)
    mean_variance = variance.mean(axis=1) / children
    holed = np.flatnonzero(np.isnan(mean + mean_variance))
    mean[holed] = mean_variance[holed] = np.nan
    present = np.isfinite(values[holed] + variance[holed])
    usable = 2 * present.sum(axis=1) >= children
    holed, present = holed[usable], present[usable]
    count = present.sum(axis=1)
    mean[holed] = values[holed].mean(axis=1, where=present)
    noise = variance[holed].mean(axis=1, where=present)
    # The other bands average the sky in this band's hole too, and it may differ as the rest does.
    structure = np.maximum(values[holed].var(axis=1, where=present, ddof=1) - noise, 0)
    mean_variance[holed] = noise / count + structure * (1 - count / wanted[holed]) ** 2 * (
        1 + 1 / count
    )
    return mean, mean_variance


@dataclass(frozen=True, eq=False)
class Resampling:
    """A resampling holds the steps that bring one file's map, and its noise, to the working pixels.

    The map starts at the nside `native` in the coordinates `frame`. It is smoothed by the harmonic
    `window`, if there is one, rotated to Galactic coordinates, and averaged down to `nside`. Before
    a transform, the edges of its holes are tapered over `apodise_arcmin`.
    """

    native: int
    nside: int  # no more than `native`
    frame: str = "galactic"
    window: Array | None = None
    unmasked: Array | None = None  # true where source masks keep a Galactic, native pixel
    apodise_arcmin: float = 0.0
    threads: int = 1

    @property
    def children(self) -> int:
        """Return the number of the file's pixels in each working pixel."""
        return (self.native // self.nside) ** 2

    @property
    def is_transformed(self) -> bool:
        """Return whether the map needs a spherical harmonic transform, to smooth or rotate it."""
        return self.window is not None or self.frame != "galactic"

    @cached_property
    def _window(self) -> Array:
        return np.ones(3 * self.native) if self.window is None else self.window

    @cached_property
    def noise_share(self) -> float:
        """Return a working pixel's noise variance, divided by what averaging alone would leave."""
        if not self.is_transformed:
            return 1.0
        tail = self._window[-1] if self.frame == "galactic" else 0.0
        return harmonics.noise_share(self._window, tail, self.native, self.children)

    def _near(self, holes: Array, window: Array) -> Array:
        return np.abs(
            harmonics.convolve(holes.astype(np.float32), harmonics.trimmed(window), self.threads)
        )

    def _fill(self, values: Array) -> tuple[Array, Array]:
        """Fill the map's holes and masked sources, so that it has no step at any edge.

        This returns the filled map, and a mask of the pixels that the map's own holes spoil.
        """
        holes = spoiled = np.isnan(np.atleast_2d(values)[0])
        if self.unmasked is not None:
            # Every band is filled alike there, so what spreads from a masked source has the
            # sky's colour.
            masked = ~sphere.nearest_in(self.frame, self.unmasked)
            values[..., masked], holes = np.nan, holes & ~masked
        if not holes.any():
            return filled(values), holes
        reach = _ROTATION_REACH * sphere.pixel_arcmin(self.native) * (self.frame != "galactic")
        window = self._window * harmonics.gaussian_beam(reach, len(self._window) - 1)
        spoiled = holes | (self._near(holes, window) > _HOLE_WEIGHT)
        if not self.apodise_arcmin:
            return filled(values), spoiled
        taper = 2 * self._near(
            holes, harmonics.gaussian_beam(self.apodise_arcmin, 3 * self.native - 1)
        )
        taper = np.where(taper > _HOLE_WEIGHT, np.minimum(taper, 1), 0)
        values, calm = filled(values), filled(np.where(taper > 0, np.nan, values))
        return values + taper * (calm - values), spoiled | (taper > 0)

    def transformed(self, values: Array, noise: Array | None) -> tuple[Array, Array | None]:
        """Return a map, or Q and U, smoothed and Galactic, and the variance that rotation adds.

        `noise` is the variance of the map's pixels, which only a rotation needs.
        """
        values, spoiled = self._fill(values)
        if noise is None:
            values, error = harmonics.convolve(values, self._window, self.threads), None
        else:
            values, error = rotation.to_galactic(
                values, filled(noise), self.frame, self._window, self.threads
            )
        values[..., sphere.nearest_from(self.frame, spoiled)] = np.nan
        return values, error

    def _transform(self, read: Reader, variance: Reader) -> tuple[Reader, Reader, Array | None]:
        """Return the Galactic map, its noise before smoothing, and the variance that rotation adds."""
        noise = None if self.frame == "galactic" else _whole(variance, self.native)
        values, error = self.transformed(
            _whole(lambda part: read(part) + 0 * variance(part), self.native), noise
        )
        if noise is not None:
            variance = reader_of(sphere.nearest_from(self.frame, noise))
        return reader_of(values), variance, error

    @cached_property
    def spread_arcmin(self) -> float:
        """Return the FWHM over which smoothing averages the noise's pattern, or 0 if under a pixel.

        The variance's kernel is narrower than the map's by √2.
        """
        halved = np.argmax(self._window < 0.5)
        width = (
            np.degrees(np.sqrt(2 * np.log(2)) / max(halved, 1) / sphere.SIGMA_PER_FWHM)
            * 60
            / np.sqrt(2)
        )
        return float(width) if halved and width >= sphere.pixel_arcmin(self.nside) else 0.0

    def spread(self, variance: Array) -> Array:
        """Smooth a working variance map, as smoothing a map also averages its noise's pattern."""
        if not self.spread_arcmin or not np.nanmax(variance, initial=0) > 0:
            return variance
        smoothed = harmonics.smooth(variance, self.spread_arcmin, self.threads)
        return np.maximum(smoothed, np.nanmin(variance)) + 0 * variance

    def averaged(self, values: Array, variance: Array, part: slice) -> tuple[Array, Array]:
        """Return the means over the working pixels that a range of pixels fills, and their noise."""
        values, noise = values.reshape(-1, self.children), variance.reshape(-1, self.children)
        wanted = np.full(len(values), self.children)
        if self.unmasked is not None:
            kept = self.unmasked[part].reshape(-1, self.children)
            values[~kept], wanted = np.nan, kept.sum(axis=1)
        return _average(values, noise * self.noise_share, wanted)

    def __call__(self, read: Reader, variance: Reader) -> tuple[Array, Array]:
        """Return the working map and its variance, as NESTED float32 with NaN where missing."""
        error = None
        if self.is_transformed:
            read, variance, error = self._transform(read, variance)
        children = self.children
        means, variances = np.empty((2, sphere.pixel_count(self.nside)), np.float32)
        for part in sphere.chunks(sphere.pixel_count(self.native), max(sphere.CHUNK, children)):
            into = slice(part.start // children, part.stop // children)
            means[into], variances[into] = self.averaged(read(part), variance(part), part)
        variances = self.spread(variances)
        if error is not None:
            variances += sphere.degrade(error, self.nside) / children
        return means, variances
