"""Work with the geometry of HEALPix maps.

Maps are NESTED unless a function says RING, and NaN marks a missing pixel. A `part` is a slice of
NESTED pixel numbers. A `frame` is "galactic", "equatorial" or "ecliptic".
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import ducc0
import numpy as np

from dustsep.settings import Array

CHUNK = 1 << 20  # pixels handled at once, where a whole map would be too large
SIGMA_PER_FWHM = 1 / math.sqrt(8 * math.log(2))
# A Gaussian of this FWHM, in pixel widths, has the second moment of a square pixel.
PIXEL_FWHM = 1 / math.sqrt(12) / SIGMA_PER_FWHM

_TO_ICRS = np.array(
    [
        [-0.0548755604, 0.4941094279, -0.8676661490],
        [-0.8734370902, -0.4448296300, -0.1980763734],
        [-0.4838350155, 0.7469822445, 0.4559837762],
    ]
)
_COS_TILT = math.cos(math.radians(23.4392911))
_SIN_TILT = math.sin(math.radians(23.4392911))
FROM_GALACTIC = {  # matrices that act on unit vectors
    "galactic": np.eye(3),
    "equatorial": _TO_ICRS,
    "ecliptic": np.array([[1, 0, 0], [0, _COS_TILT, _SIN_TILT], [0, -_SIN_TILT, _COS_TILT]])
    @ _TO_ICRS,
}


def pixel_count(nside: int) -> int:
    """Return the number of pixels on the whole sky, 12 nside²."""
    return 12 * nside * nside


def nside_of(values: Array) -> int:
    """Return the nside of whole-sky maps whose last axis runs over the pixels."""
    return math.isqrt(values.shape[-1] // 12)


def pixel_arcmin(nside: int) -> float:
    """Return the side of a square with a pixel's area, in arcmin."""
    return math.degrees(math.sqrt(4 * math.pi / pixel_count(nside))) * 60


def chunks(count: int, size: int = CHUNK) -> Iterator[slice]:
    """Yield consecutive slices of at most `size` items that together cover `range(count)`."""
    for start in range(0, count, size):
        yield slice(start, min(start + size, count))


def grid(nside: int, ordering: str = "NEST") -> Any:
    """Return ducc0's description of a HEALPix grid, whose `ordering` is "NEST" or "RING"."""
    return ducc0.healpix.Healpix_Base(nside, ordering)


def directions(nside: int, part: slice = slice(None)) -> Array:
    """Return the unit vectors to the centres of a range of pixels, of shape (pixel, 3)."""
    return np.asarray(grid(nside).pix2vec(np.arange(*part.indices(pixel_count(nside)))))


def latitude_deg(nside: int) -> Array:
    """Return the latitude of every pixel's centre, in degrees."""
    latitude = np.empty(pixel_count(nside), np.float32)
    for part in chunks(len(latitude)):
        latitude[part] = np.degrees(np.arcsin(directions(nside, part)[:, 2]))
    return latitude


def equatorial_deg(nside: int, part: slice) -> tuple[Array, Array]:
    """Return the right ascension and declination of a range of Galactic pixels, in degrees."""
    x, y, z = FROM_GALACTIC["equatorial"] @ directions(nside, part).T
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arcsin(z))


def is_beyond(latitude: Array, degrees: float) -> Array:
    """Return where |latitude| > `degrees`, with both in degrees.

    A ring of pixels that lies on the limit, as one does at 30°, is left out.
    """
    return (latitude > degrees + 1e-4) | (latitude < -degrees - 1e-4)


def beyond_latitude(nside: int, degrees: float) -> Array:
    """Return a boolean map that is true where a pixel's centre has |b| > `degrees`."""
    return is_beyond(latitude_deg(nside), degrees)


def ring_numbers(nside: int, part: slice) -> Array:
    """Return the RING numbers of a range of NESTED pixels."""
    return np.asarray(grid(nside).nest2ring(np.arange(part.start, part.stop)))


_cached_ring_numbers = lru_cache(maxsize=8)(
    lambda nside: ring_numbers(nside, slice(0, 12 * nside**2))
)


def _ring_chunks(nside: int) -> Iterator[tuple[slice, Array]]:
    count = pixel_count(nside)
    for part in chunks(count):
        yield part, _cached_ring_numbers(nside) if count <= CHUNK else ring_numbers(nside, part)


def to_ring(nested: Array) -> Array:
    """Return a copy of a NESTED map, or of several over (map, pixel), in RING order."""
    ring = np.empty_like(nested)
    for part, numbers in _ring_chunks(nside_of(nested)):
        ring[..., numbers] = nested[..., part]
    return ring


def to_nested(ring: Array) -> Array:
    """Return a copy of a RING map, or of several over (map, pixel), in NESTED order."""
    nested = np.empty_like(ring)
    for part, numbers in _ring_chunks(nside_of(ring)):
        nested[..., part] = ring[..., numbers]
    return nested


def average_children(values: Array, children: int) -> Array:
    """Return the mean of each run of `children` pixels along the last axis.

    In NESTED order, a run of 4ⁿ pixels is one coarser pixel. Missing pixels are left out of the
    mean, and a run with none present gives NaN.
    """
    if children == 1:
        return values
    groups = values.reshape(*values.shape[:-1], -1, children)
    present = np.isfinite(groups)
    with np.errstate(invalid="ignore"):
        return np.asarray(groups.sum(-1, dtype=float, where=present) / present.sum(-1))


def degrade(values: Array, nside: int) -> Array:
    """Average maps of shape (..., pixel) down to `nside`, leaving out the missing pixels."""
    return average_children(values, values.shape[-1] // pixel_count(nside))


def degrade_in_pieces(values: Array, nside: int) -> Array:
    """Average one map down to `nside`, without holding a copy of all of it."""
    children = len(values) // pixel_count(nside)
    return np.concatenate(
        [average_children(values[p], children) for p in chunks(len(values), max(CHUNK, children))]
    )


def at_nside(values: Array, nside: int) -> Array:
    """Return one map at `nside`, by averaging finer pixels or by repeating coarser ones."""
    return degrade(np.repeat(values, max(1, pixel_count(nside) // len(values))), nside)


def sample_parts(nside: int) -> list[slice]:
    """Return ranges of pixels that form small patches all over the sky, for sampling a map."""
    count, size = pixel_count(nside), min(256, nside**2)
    return [
        slice(start, start + size) for start in range(0, count, size * ((count // size // 192) | 1))
    ]


def _nearest(values: Array, matrix: Array) -> Array:
    nside, result = nside_of(values), np.empty_like(values)
    for part in chunks(len(values)):
        result[part] = values[grid(nside).vec2pix(directions(nside, part) @ matrix.T)]
    return result


def nearest_from(frame: str, values: Array) -> Array:
    """Rotate a map from `frame` to Galactic coordinates, by taking the nearest pixels."""
    return values if frame == "galactic" else _nearest(values, FROM_GALACTIC[frame])


def nearest_in(frame: str, values: Array) -> Array:
    """Rotate a map from Galactic coordinates to `frame`, by taking the nearest pixels."""
    return values if frame == "galactic" else _nearest(values, FROM_GALACTIC[frame].T)


def neighbour_places(kept: Array) -> Array:
    """Return the four neighbours that share an edge with each pixel that the mask `kept` keeps.

    The result has shape (kept pixel, 4). Each entry is an index among the kept pixels, or -1 if
    that neighbour is not kept.
    """
    around = grid(nside_of(kept)).neighbors(np.flatnonzero(kept))[:, ::2]
    return np.where(kept[around], np.cumsum(kept, dtype=np.int32)[around] - 1, -1)


def neighbour_pairs(kept: Array) -> Array:
    """Return each pair of kept pixels that share an edge, once.

    The result has shape (2, pair), and holds indices among the kept pixels.
    """
    around = neighbour_places(kept)
    rows, columns = np.nonzero(around > np.arange(len(around))[:, None])
    return np.array([rows, around[rows, columns]])


def interpolate(
    values: Array, nside: int, carry: Callable[[Array, Array], Array] | None = None
) -> Array:
    """Interpolate a coarse map bilinearly onto the finer pixels of `nside`.

    The pixels inside a missing coarse pixel stay missing. For a complex map, `carry` gives the factor
    that a value gains on its way between two places (..., (θ, φ)).
    """
    import healpy

    coarse = nside_of(values)
    result = np.empty(pixel_count(nside), np.complex64 if carry else np.float32)
    for part in chunks(len(result)):
        pixels = np.arange(part.start, part.stop)
        theta, phi = grid(nside).pix2ang(pixels).T
        corners, weights = healpy.get_interp_weights(coarse, theta, phi, nest=True)
        around = values[corners]
        if carry:
            around = around * carry(grid(coarse).pix2ang(corners), np.stack([theta, phi], axis=1))
        weights *= np.isfinite(around)
        with np.errstate(invalid="ignore"):
            mean = np.nansum(weights * around, axis=0) / weights.sum(axis=0)
        result[part] = np.where(np.isfinite(values[pixels // (nside // coarse) ** 2]), mean, np.nan)
    return result
