"""Gaussian random fields on the sphere."""

import tempfile
from pathlib import Path

import numpy as np

from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.stokes import field_rows


def blank_map(nside: int, folder: Path | None) -> Array:
    """Backed by a nameless file, so that two dozen maps need not fit in memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # Written out, as a full disk under a sparse mapping ends the process with no message.
        np.zeros(sphere.pixel_count(nside), np.float32).tofile(file)
        return np.asarray(np.memmap(file, np.float32, "r+"))


def gaussian_alm(power: Array, random: np.random.Generator) -> Array:
    """Draw coefficients a_ℓm with the angular power spectrum `power`."""
    lmax = len(power) - 1
    ell = harmonics.multipoles(lmax)
    alm = random.standard_normal(2 * len(ell), np.float32).view(np.complex64)
    alm *= np.sqrt(power / 2).astype(np.float32)[ell]
    alm[: lmax + 1] = np.sqrt(2) * alm[: lmax + 1].real
    return alm


def gaussian_field(
    power: Array, nside: int, random: np.random.Generator, threads: int = 1
) -> Array:
    """A float32 map with the angular power spectrum `power`."""
    return harmonics.synthesise(gaussian_alm(power, random), len(power) - 1, nside, threads)


def striped_field(power: Array, nside: int, random: np.random.Generator, threads: int = 1) -> Array:
    """As `gaussian_field`, in stripes from pole to pole: each ℓ's power is shared out as m⁴."""
    orders = np.arange(len(power), dtype=np.float32)
    mean_weight = 2 * np.cumsum(orders.astype(float) ** 4) / (2 * orders + 1)
    alm = gaussian_alm(np.append(0, power[1:] / mean_weight[1:]), random)
    alm *= np.repeat(orders**2, np.arange(len(power), 0, -1))
    return harmonics.synthesise(alm, len(power) - 1, nside, threads)


def stokes_maps(
    alms: Array, fwhm_arcmin: float | None, window: Array, nside: int, threads: int = 1
) -> Array:
    """Return I, QU or IQU over (plane, pixel), from the coefficients of T, EB or TEB.

    They are multiplied by a Gaussian beam, and by a `window` that is the same for all of them.
    """
    lmax = len(window) - 1
    beam, ell = harmonics.gaussian_beam(fwhm_arcmin or 0, lmax), harmonics.multipoles(lmax)
    planes = []
    for field in field_rows(len(alms)):
        own = beam if field == 0 else harmonics.polarised_window(beam)
        planes.append(harmonics.synthesise(alms[field] * (own * window)[ell], lmax, nside, threads))
    return np.vstack(planes)


def windowed(maps: Array, fwhm_arcmin: float | None, window: Array, threads: int = 1) -> Array:
    """Return I, QU or IQU through a beam and a window, with nothing beyond the window's end."""
    fields = (maps[field].astype(float) for field in field_rows(len(maps)))
    alms = np.vstack([harmonics.analyse(each, len(window) - 1, threads) for each in fields])
    return stokes_maps(alms, fwhm_arcmin, window, sphere.nside_of(maps), threads)


def pixel_smoothing(nside: int) -> Array:
    """A Gaussian window that stands for averaging over a pixel."""
    return harmonics.gaussian_beam(sphere.PIXEL_FWHM * sphere.pixel_arcmin(nside), 3 * nside - 1)


def power_law(nside: int, slope: float, knee: float) -> Array:
    """C_ℓ ∝ (ℓ + knee)^slope from ℓ = 2, with unit variance on the scales above 1°."""
    ell = np.arange(max(3 * nside, 180))
    power = (ell + knee) ** slope * (ell > 1)
    return np.asarray(power[: 3 * nside] / ((2 * ell + 1) * power / (4 * np.pi))[:180].sum())


def cmb_power(nside: int) -> Array:
    """A sketch of the CMB's C_ℓ in µK²: a plateau, acoustic peaks and a damping tail."""
    ell = np.arange(3 * nside)
    peaks = ((220, 4700, 95), (537, 1750, 85), (810, 1900, 95), (1125, 850, 95), (1425, 600, 100))
    band_power = 1000 * np.exp(-((ell / 1300) ** 1.7))
    for centre, height, width in peaks:
        band_power += (
            height * np.exp(-0.5 * ((ell - centre) / width) ** 2) * (1 - np.exp(-ell / 40))
        )
    pixel = pixel_smoothing(nside)
    return np.asarray(
        2 * np.pi * band_power * pixel**2 * (ell > 1) / np.maximum(ell * (ell + 1), 1)
    )
