"""Take spherical harmonic transforms of HEALPix maps, and smooth and rotate maps with them.

Maps are NESTED unless a function says RING, and a "hole" is a missing pixel. Coefficients a_ℓm are
complex and in healpy's order. A "window" is an array of factors for each ℓ from 0.

A map of shape (2, pixel) is Q and U in HEALPix's convention, and is transformed as a spin-2 field.
Its coefficients, of shape (2, ℓm), are E and B as healpy has them.
"""

import math
from functools import lru_cache

import ducc0
import numpy as np

from dustsep.settings import Array
from dustsep.sky import sphere

NEGLIGIBLE = 1e-4  # a window is followed down to this
_WINDOW_PIXELS = 61
_POLAR_ORDERS = 48


def gaussian_beam(fwhm_arcmin: float, lmax: int) -> Array:
    """Return B_ℓ = exp(-ℓ(ℓ + 1) σ² / 2) for ℓ = 0 to `lmax`, where σ = FWHM / √(8 ln 2)."""
    ell = np.arange(lmax + 1)
    sigma = math.radians(fwhm_arcmin / 60) * sphere.SIGMA_PER_FWHM
    return np.exp(-0.5 * ell * (ell + 1) * sigma**2)


def polarised_window(window: Array, spin: int = 2) -> Array:
    """Return the window that a beam has for E and B, from the one that it has for intensity.

    For a Gaussian, ℓ(ℓ + 1) becomes ℓ(ℓ + 1) - spin². Any other beam takes the factor of the
    Gaussian that falls to one half at the same ℓ.
    """
    ell = max(int(np.argmax(window <= max(0.5, window.min()))), 1)
    return window * min(max(window[ell], NEGLIGIBLE), 1) ** (-(spin**2) / (ell * (ell + 1)))


def trimmed(window: Array) -> Array:
    """Return the window without its tail, ending one ℓ after its last value above `NEGLIGIBLE`."""
    return window[: np.flatnonzero(window > NEGLIGIBLE)[-1] + 2]


@lru_cache(maxsize=16)
def rings(nside: int) -> dict[str, Array]:
    """Return the geometry of the HEALPix rings, as keyword arguments for ducc0's transforms."""
    return dict(sphere.grid(nside, "RING").sht_info())


@lru_cache(maxsize=4)
def multipoles(lmax: int) -> Array:
    """Return the ℓ of each coefficient a_ℓm up to `lmax`, in healpy's order."""
    return np.concatenate([np.arange(m, lmax + 1, dtype=np.int16) for m in range(lmax + 1)])


def _from_ring(ring: Array, lmax: int, threads: int, mmax: int | None = None) -> Array:
    if ring.ndim == 2:
        return from_polarised_rings(ring[None], lmax, threads)[0] * (4 * math.pi / ring.shape[1])
    geometry = rings(sphere.nside_of(ring))
    alm = ducc0.sht.adjoint_synthesis(
        map=ring[None], lmax=lmax, mmax=mmax, spin=0, nthreads=threads, **geometry
    )
    alm *= 4 * math.pi / len(ring)
    return alm[0]


def _to_ring(alm: Array, lmax: int, nside: int, threads: int, mmax: int | None = None) -> Array:
    if alm.ndim == 2:
        return to_polarised_rings(alm[None], lmax, nside, threads)[0]
    return ducc0.sht.synthesis(
        alm=alm[None], lmax=lmax, mmax=mmax, spin=0, nthreads=threads, **rings(nside)
    )[0]


def to_rings(alms: Array, lmax: int, nside: int, threads: int = 1) -> Array:
    """Synthesise RING maps of shape (map, pixel) from coefficients of shape (map, ℓm)."""
    return ducc0.sht.synthesis(
        alm=alms[:, None], lmax=lmax, spin=0, nthreads=threads, **rings(nside)
    )[:, 0]


def from_rings(maps: Array, lmax: int, threads: int = 1) -> Array:
    """Apply the adjoint of `to_rings` to RING maps (map, pixel), and return shape (map, ℓm).

    This is not the inverse: it is a plain sum over the pixels, with no factor of their area.
    """
    geometry = rings(sphere.nside_of(maps))
    return ducc0.sht.adjoint_synthesis(
        map=maps[:, None], lmax=lmax, spin=0, nthreads=threads, **geometry
    )[:, 0]


def to_polarised_rings(alms: Array, lmax: int, nside: int, threads: int = 1) -> Array:
    """Synthesise RING maps of Q and U, (map, 2, pixel), from E and B of shape (map, 2, ℓm)."""
    return ducc0.sht.synthesis(alm=alms, lmax=lmax, spin=2, nthreads=threads, **rings(nside))


def from_polarised_rings(maps: Array, lmax: int, threads: int = 1) -> Array:
    """Apply the adjoint of `to_polarised_rings`, which is a plain sum as in `from_rings`."""
    geometry = rings(sphere.nside_of(maps))
    return ducc0.sht.adjoint_synthesis(map=maps, lmax=lmax, spin=2, nthreads=threads, **geometry)


def analyse_exactly(values: Array, lmax: int, threads: int = 1, iterations: int = 8) -> Array:
    """Return the coefficients a_ℓm of a map with no holes, by iterated least squares."""
    alm = ducc0.sht.pseudo_analysis(
        map=np.atleast_2d(sphere.to_ring(values)),
        lmax=lmax,
        spin=0 if values.ndim == 1 else 2,
        maxiter=iterations,
        epsilon=max(1e-8, 10 * np.finfo(values.dtype).eps),
        nthreads=threads,
        **rings(sphere.nside_of(values)),
    )[0]
    return alm[0] if values.ndim == 1 else alm


@lru_cache(maxsize=16)
def pixel_window(nside: int, lmax: int) -> Array:
    """Return the HEALPix pixel window for ℓ = 0 to `lmax`.

    It is the factor by which averaging over pixels scales each a_ℓm. It is computed from the
    distances between points within a sample of the pixels, so it needs no data file.
    """
    from scipy.special import j0

    side, count = 16, sphere.pixel_count(nside)
    sample = sphere.grid(nside).ring2nest(
        (np.arange(_WINDOW_PIXELS) * 2 + 1) * count // (2 * _WINDOW_PIXELS)
    )
    points = sphere.grid(nside * side).pix2vec(sample[:, None] * side**2 + np.arange(side**2))
    counts, edges = np.histogram(np.arccos(np.minimum(points @ np.swapaxes(points, 1, 2), 1)), 256)
    ell = np.arange(lmax + 1)
    power = (
        j0(np.outer(np.sqrt(ell * (ell + 1)), (edges[1:] + edges[:-1]) / 2)) @ counts / counts.sum()
    )
    return np.sqrt(np.maximum(power, 0))


def synthesise(alm: Array, lmax: int, nside: int, threads: int = 1) -> Array:
    """Return the NESTED map at `nside` that has the coefficients `alm`."""
    return sphere.to_nested(_to_ring(alm, lmax, nside, threads))


def analyse(values: Array, lmax: int, threads: int = 1) -> Array:
    """Return the coefficients a_ℓm of a map with no holes, by one equal-area quadrature.

    This is faster than `analyse_exactly`, and less accurate.
    """
    return _from_ring(sphere.to_ring(values), lmax, threads)


def _convolve_with_spin(ring: Array, window: Array, threads: int, spin: int) -> None:
    """Apply a window to a pair of RING maps in place, by one quadrature."""
    window = np.pad(window, (0, max(0, spin + 1 - len(window))), "edge").astype(ring.dtype)
    lmax, geometry = len(window) - 1, rings(sphere.nside_of(ring))
    transform = {"lmax": lmax, "spin": spin, "nthreads": threads, **geometry}
    alm = ducc0.sht.adjoint_synthesis(map=ring, **transform)
    alm *= ((window - window[-1]) * (4 * math.pi / ring.shape[1]))[multipoles(lmax)]
    ring *= window[-1]
    ring += ducc0.sht.synthesis(alm=alm, **transform)


def convolve(values: Array, window: Array, threads: int = 1, spin: int = 2) -> Array:
    """Return a map with its a_ℓm multiplied by a window that starts at 1.

    The map must have no holes, and goes through two transforms. Beyond its end, the window keeps
    its last value. That constant part is applied to the pixels themselves, so a bright pixel does
    not ring, and a window near 1 changes a map little however rough the map is.

    A pair of maps is a field of that `spin`. The window is always the one for intensity, and the
    pair is given its `polarised_window`.
    """
    nside, lmax = sphere.nside_of(values), len(window) - 1
    edge = values.dtype.type(window[-1])
    rest = (window - window[-1]).astype(values.dtype)
    ring = sphere.to_ring(values)
    if values.ndim == 1:
        alm = _from_ring(ring, lmax, threads)
        alm *= rest[multipoles(lmax)]
        ring *= edge
        ring += _to_ring(alm, lmax, nside, threads)
    else:
        _convolve_with_spin(ring, polarised_window(window, spin), threads, spin)
    # What the same steps do to a constant is the quadrature's error, which has only low m.
    mmax = min(lmax, _POLAR_ORDERS)
    alm = _from_ring(np.ones(ring.shape[-1], ring.dtype), lmax, threads, mmax)
    flat = _to_ring(alm * rest[multipoles(lmax)[: len(alm)]], lmax, nside, threads, mmax)
    flat += edge
    ring /= flat
    del flat
    return sphere.to_nested(ring)


def rotated_to_galactic(alm: Array, lmax: int, frame: str, threads: int = 1) -> Array:
    """Return the Galactic coefficients a_ℓm of a map whose coefficients in `frame` are `alm`."""
    from scipy.spatial.transform import Rotation

    if alm.ndim == 2:
        return np.array([rotated_to_galactic(each, lmax, frame, threads) for each in alm])
    angles = Rotation.from_matrix(sphere.FROM_GALACTIC[frame].T).as_euler("zyz")
    return ducc0.sht.rotate_alm(alm, lmax, *angles, nthreads=threads)


class Smoother:
    """A smoother applies one Gaussian beam to maps that all have the same holes.

    Each smoothed pixel is a weighted mean over the pixels where `present` is true. `coverage` is
    the share of the beam that falls on those pixels, and is NaN where that is 0.1 or less.
    """

    def __init__(self, present: Array, fwhm_arcmin: float, threads: int = 1) -> None:
        self.present, self.threads = present, threads
        self.window = trimmed(gaussian_beam(fwhm_arcmin, 3 * sphere.nside_of(present) - 1))
        coverage = (
            np.ones(1) if present.all() else convolve(present.astype(float), self.window, threads)
        )
        self.coverage = np.where(coverage > 0.1, coverage, np.nan)

    def __call__(self, values: Array, spin: int = 2) -> Array:
        """Return the smoothed map, which is NaN wherever `coverage` is. A pair has that `spin`."""
        filled = np.where(self.present, values, np.float64(0))
        return convolve(filled, self.window, self.threads, spin) / self.coverage


def smooth(values: Array, fwhm_arcmin: float, threads: int = 1) -> Array:
    """Smooth a map with a Gaussian beam, as a weighted mean over the pixels that are not NaN.

    The result may reach a little way into holes. A beam narrower than a tenth of a pixel leaves the
    map as it is.
    """
    if fwhm_arcmin < sphere.pixel_arcmin(sphere.nside_of(values)) / 10:
        return values
    present = np.isfinite(np.atleast_2d(values)).all(axis=0)
    return Smoother(present, fwhm_arcmin, threads)(values)


def noise_share(window: Array, tail: float, nside: int, children: int) -> float:
    """Return the factor by which a window scales the variance of averaged white noise.

    The noise is white on pixels at `nside`, and is averaged over `children` of them after the
    window, whose value beyond its end is `tail`. The factor's inverse is the number of such
    averages that make one independent value.

    The pixels are taken as a square lattice, on which the average's own window is a product of
    Fejér kernels.
    """
    side, steps = math.isqrt(children), 1024
    # Where the window is narrow, the wavenumbers that it passes are sampled closely.
    reach = (
        math.pi
        if tail > NEGLIGIBLE
        else min(math.pi, len(window) * math.radians(sphere.pixel_arcmin(nside) / 60))
    )
    steps = max(steps, 2 * side)
    wavenumbers = (np.arange(steps) + 0.5) / steps * reach
    fejer = (
        np.sin(side * wavenumbers / 2) ** 2
        / (side * np.sin(wavenumbers / 2) ** 2)
        * reach
        / math.pi
    )
    ell = (
        np.hypot(wavenumbers, wavenumbers[:, None]) / math.radians(sphere.pixel_arcmin(nside) / 60)
        - 0.5
    )
    return float(
        fejer @ np.interp(ell, np.arange(len(window)), window, right=tail) ** 2 @ fejer / steps**2
    )
