"""Turn Q, U and their noise's covariance from one pair of axes on the sky to another.

Q and U refer to the directions south and east, which differ from place to place and from frame to
frame. An `angle` is that of the old axes seen from the new ones, in radians from south to east.

Values have shape (plane, pixel), and end with Q and U. A covariance has the rows that
`covariance_rows` names: each plane's variance, and then each pair's covariance.
"""

import ducc0
import numpy as np

from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.stokes import plane_pairs

MAX_CORRELATION = 0.9999  # beyond this, float32 cannot tell a covariance from a singular one


def covariance_rows(stokes: str) -> list[str]:
    """Return the names of a covariance's rows, such as QQ, UU and QU."""
    return [2 * plane for plane in stokes] + [stokes[a] + stokes[b] for a, b in plane_pairs(stokes)]


def transport_angle(start: Array, end: Array) -> Array:
    """Return the angle of axes carried along the great circle between places (..., (θ, φ))."""
    (theta, phi), (to_theta, to_phi) = np.moveaxis(start, -1, 0), np.moveaxis(end, -1, 0)
    half = (to_phi - phi) / 2
    return -2 * np.arctan2(
        np.cos((theta + to_theta) / 2) * np.sin(half), np.cos((theta - to_theta) / 2) * np.cos(half)
    )


def angle_to_parent(nside: int, part: slice, coarse: int) -> Array:
    """Return the angle that carries each of a range of pixels to the centre of its `coarse` one."""
    children = (nside // coarse) ** 2
    own = sphere.grid(nside).pix2ang(np.arange(part.start, part.stop))
    parents = sphere.grid(coarse).pix2ang(np.arange(part.start // children, part.stop // children))
    return transport_angle(own.reshape(-1, children, 2), parents[:, None]).ravel()


def nearest_with_angle(frame: str, nside: int, part: slice) -> tuple[Array, Array]:
    """Return the pixel in `frame` that is nearest to each Galactic one, and its axes' angle."""
    grid, matrix = sphere.grid(nside), sphere.FROM_GALACTIC[frame]
    theta, phi = grid.pix2ang(np.arange(part.start, part.stop)).T
    x, y, z = -matrix[2]  # the frame's south pole
    east = y * np.cos(phi) - x * np.sin(phi)
    south = np.cos(theta) * (x * np.cos(phi) + y * np.sin(phi)) - z * np.sin(theta)
    places = ducc0.healpix.vec2ang(sphere.directions(nside, part) @ matrix.T)
    nearest = grid.ang2pix(places)
    return nearest, np.arctan2(east, south) + transport_angle(grid.pix2ang(nearest), places)


def _rotate(first: Array, second: Array, angle: Array) -> tuple[Array, Array]:
    cos, sin = np.cos(angle), np.sin(angle)
    return first * cos - second * sin, first * sin + second * cos


def turned(values: Array, angle: Array) -> Array:
    """Return the planes with Q and U on the new axes."""
    return np.array([*values[:-2], *_rotate(values[-2], values[-1], 2 * angle)])


def spin_parts(covariance: Array) -> dict[int, Array]:
    """Split a covariance into the parts that turn alike, by their spin.

    Spin 0 is II, if there is one, and the mean of QQ and UU. Spin 2 is IQ and IU, if there are any.
    Spin 4 is half of QQ less UU, and QU.
    """
    count = 2 if len(covariance) == 3 else 3
    qq, uu = covariance[count - 2 : count]
    return {
        0: np.array([*covariance[: count - 2], (qq + uu) / 2]),
        2: covariance[count:-1],
        4: np.array([(qq - uu) / 2, covariance[-1]]),
    }


def from_spin_parts(parts: dict[int, Array]) -> Array:
    """Return the covariance that has these `spin_parts`."""
    (*intensity, mean), (difference, qu) = parts[0], parts[4]
    return np.array([*intensity, mean + difference, mean - difference, *parts[2], qu])


def turned_covariance(covariance: Array, angle: Array) -> Array:
    """Return the covariance of the planes that `turned` gives."""
    parts = spin_parts(covariance)
    for spin in (2, 4):
        if len(parts[spin]):
            parts[spin] = np.array(_rotate(parts[spin][0], parts[spin][1], spin * angle))
    return from_spin_parts(parts)


def correlation_of(covariance: Array, stokes: str) -> Array:
    """Return the coefficients of correlation over (pair, pixel), with 0 beside a missing plane."""
    with np.errstate(invalid="ignore", divide="ignore"):
        rms = np.sqrt(covariance[: len(stokes)])
        pairs = np.array([rms[a] * rms[b] for a, b in plane_pairs(stokes)])
        return np.nan_to_num(covariance[len(stokes) :] / pairs, posinf=0, neginf=0)


def intensity_share(correlation: Array) -> Array:
    """Return the share of the variance of I's noise that the noise of Q and U explains."""
    iq, iu, qu = correlation
    with np.errstate(invalid="ignore", divide="ignore"):
        return (iq**2 + iu**2 - 2 * iq * iu * qu) / (1 - qu**2)


def positive_definite(covariance: Array, stokes: str) -> Array:
    """Set to NaN, in place, the rows of each plane that a pixel's covariance leaves unusable.

    Q and U go together. I is kept without them, unless it is its own covariance with them that is
    impossible.
    """
    rows, correlation = covariance_rows(stokes), correlation_of(covariance, stokes)
    qq, uu, qu = (covariance[rows.index(row)] for row in ("QQ", "UU", "QU"))
    is_usable = (qq > 0) & (uu > 0) & np.isfinite(qq + uu + qu)
    is_usable &= np.abs(correlation[-1]) <= MAX_CORRELATION
    if stokes == "IQU":
        has_intensity = covariance[0] > 0
        is_possible = intensity_share(correlation) <= MAX_CORRELATION**2
        is_wrong = has_intensity & is_usable & ~(is_possible & np.isfinite(covariance).all(axis=0))
        is_usable &= ~is_wrong
        covariance[np.ix_([0, 3, 4], is_wrong | ~has_intensity)] = np.nan
    covariance[len(stokes) - 2 :, ~is_usable] = np.nan
    return covariance


def interpolated(values: Array, nside: int) -> Array:
    """Interpolate coarse planes (I, QU or IQU) bilinearly onto the finer pixels of `nside`.

    Q and U are first carried from each coarse pixel to the fine one.
    """
    planes = [sphere.interpolate(values[0], nside)] if len(values) != 2 else []
    if len(values) > 1:
        field = sphere.interpolate(
            values[-2] + 1j * values[-1],
            nside,
            lambda start, end: np.exp(2j * transport_angle(start, end)),
        )
        planes += [field.real, np.where(np.isnan(field), np.nan, field.imag)]
    return np.array(planes)
