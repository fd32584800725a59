"""Harmonic transforms of stacks of RING maps, of any spin.

Maps have shape (map, 1, pixel) for spin 0, and (map, 2, pixel) otherwise. Coefficients have the
same shape, with ℓm in healpy's order in place of the pixel.
"""

import math
from functools import lru_cache

import ducc0
import numpy as np

from dustsep.settings import Array
from dustsep.sky import harmonics, sphere


def analysed(maps: Array, spin: int, lmax: int, threads: int = 1) -> Array:
    """Return the coefficients by one equal-area quadrature, which leaves white noise white."""
    geometry = harmonics.rings(sphere.nside_of(maps))
    alm = ducc0.sht.adjoint_synthesis(map=maps, lmax=lmax, spin=spin, nthreads=threads, **geometry)
    alm *= 4 * math.pi / maps.shape[-1]
    return alm


def synthesised(alm: Array, spin: int, nside: int, threads: int = 1) -> Array:
    """Return the maps that have these coefficients."""
    return ducc0.sht.synthesis(
        alm=alm, lmax=lmax_of(alm), spin=spin, nthreads=threads, **harmonics.rings(nside)
    )


def lmax_of(alm: Array) -> int:
    """Return the highest ℓ of coefficients whose last axis runs over ℓm."""
    return (math.isqrt(8 * alm.shape[-1] + 1) - 3) // 2


def filtered(alm: Array, window: Array) -> Array:
    """Return the coefficients times a factor for each ℓ."""
    return alm * window[..., harmonics.multipoles(lmax_of(alm))]


def cross_power(first: Array, second: Array) -> Array:
    """Return the mean over m of Re(a b*), with ℓ in place of ℓm."""
    lmax = lmax_of(first)
    products = first.real * second.real + first.imag * second.imag
    products[..., lmax + 1 :] *= 2  # each m > 0 stands for -m too
    ell = np.arange(lmax + 1)
    sums = np.add.reduceat(products[..., _by_multipole(lmax)], ell * (ell + 1) // 2, axis=-1)
    return sums / (2 * ell + 1)


@lru_cache(maxsize=4)
def _by_multipole(lmax: int) -> Array:
    return np.argsort(harmonics.multipoles(lmax), kind="stable")


def spin_factor(spin: int, lmax: int) -> Array:
    """Return √((ℓ + s)! / (ℓ - s)!), by which s derivatives scale a harmonic; 0 below ℓ = s."""
    ell = np.arange(lmax + 1.0)
    return np.sqrt(np.abs(np.prod(ell[:, None] + np.arange(1 - spin, spin + 1), axis=1)))


def to_real(alm: Array, lmax: int) -> Array:
    """Return the (lmax + 1)² real, orthonormal coefficients up to `lmax`, in order of ℓ."""
    place, phase = _real_places(lmax, lmax_of(alm))
    return (alm[..., place] * phase.conj()).real * np.where(place > lmax_of(alm), math.sqrt(2), 1)


def from_real(real: Array, lmax: int) -> Array:
    """Undo `to_real`, and pad the coefficients with zeros up to `lmax`."""
    place, phase = _real_places(math.isqrt(real.shape[-1]) - 1, lmax)
    scaled = real * np.where(place > lmax, math.sqrt(0.5), 1)
    alm = np.zeros((*real.shape[:-1], (lmax + 1) * (lmax + 2) // 2), complex)
    alm.real[..., place[phase == 1]] = scaled[..., phase == 1]
    alm.imag[..., place[phase != 1]] = scaled[..., phase != 1]
    return alm


@lru_cache(maxsize=8)
def _real_places(lmax: int, stored_lmax: int) -> tuple[Array, Array]:
    """Return each real coefficient's place among the complex ones, and 1 or i for its part."""
    ell = np.repeat(np.arange(lmax + 1), 2 * np.arange(lmax + 1) + 1)
    m = np.arange(len(ell)) - ell * (ell + 1)
    return abs(m) * (2 * stored_lmax + 1 - abs(m)) // 2 + ell, np.where(m < 0, 1j, 1)
