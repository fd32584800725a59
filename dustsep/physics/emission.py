"""Compute the spectra of thermal emission, and the Doppler terms of the Sun's motion."""

import numpy as np

from dustsep.physics.constants import (
    CMB_TEMPERATURE,
    KELVIN_PER_GHZ,
    LIGHT_SPEED,
    SOLAR_APEX_DEG,
    SOLAR_SPEED,
)
from dustsep.settings import Array

MICRO = 1e-6


def cmb_to_rj(ghz: Array) -> Array:
    """Return the factor from K_CMB to K_RJ at single frequencies, given in GHz.

    The factor is x² eˣ / (eˣ - 1)², where x = hν / (k T_CMB).
    """
    x = KELVIN_PER_GHZ * ghz / CMB_TEMPERATURE
    return np.asarray(np.exp(-x) * (x / np.expm1(-x)) ** 2)


def modified_blackbody(
    ghz: Array | float, temperature: Array | float, beta: Array | float, reference_ghz: float
) -> Array:
    """Return a modified blackbody's Rayleigh-Jeans temperature, relative to that at a reference.

    The ratio is (ν / ν₀)^(β + 1) (exp(x₀) - 1) / (exp(x) - 1), where x = hν / (kT) and x₀ is its
    value at the reference frequency ν₀. Frequencies are in GHz and `temperature` is in K. The
    arguments broadcast against each other.
    """
    x, x0 = KELVIN_PER_GHZ * ghz / temperature, KELVIN_PER_GHZ * reference_ghz / temperature
    power = (beta + 1) * np.log(ghz / reference_ghz)
    return np.asarray(np.exp(power + x0 - x) * np.expm1(-x0) / np.expm1(-x))


def solar_cosine(directions: Array) -> Array:
    """Return cos θ, where θ is the angle from the direction of the Sun's motion through the CMB.

    `directions` are Galactic unit vectors of shape (..., 3), and the result has shape (...).
    """
    lon, lat = np.radians(SOLAR_APEX_DEG)
    apex = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    return np.asarray(directions @ apex)


def solar_dipole(directions: Array) -> Array:
    """Return the solar dipole T_CMB (v / c) cos θ in K_CMB, for Galactic unit vectors (..., 3)."""
    return CMB_TEMPERATURE * SOLAR_SPEED / LIGHT_SPEED * solar_cosine(directions)


def quadrupole_template(directions: Array) -> Array:
    """Return the kinematic quadrupole's pattern T_CMB (v / c)² (cos² θ - 1/3), in µK.

    `directions` are Galactic unit vectors of shape (..., 3), and θ is the angle from the Sun's
    motion. `KinematicQuadrupole` gives the pattern's spectrum.
    """
    size = CMB_TEMPERATURE * (SOLAR_SPEED / LIGHT_SPEED) ** 2 / MICRO
    return size * (solar_cosine(directions) ** 2 - 1 / 3)
