"""The formulas of thermal emission, and the Doppler terms of the Sun's motion."""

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
    """K_RJ per K_CMB at single frequencies."""
    x = KELVIN_PER_GHZ * ghz / CMB_TEMPERATURE
    return np.asarray(np.exp(-x) * (x / np.expm1(-x)) ** 2)


def modified_blackbody(
    ghz: Array | float, temperature: Array | float, beta: Array | float, reference_ghz: float
) -> Array:
    """Rayleigh-Jeans temperature relative to that at the reference frequency."""
    x, x0 = KELVIN_PER_GHZ * ghz / temperature, KELVIN_PER_GHZ * reference_ghz / temperature
    power = (beta + 1) * np.log(ghz / reference_ghz)
    return np.asarray(np.exp(power + x0 - x) * np.expm1(-x0) / np.expm1(-x))


def solar_cosine(directions: Array) -> Array:
    """The cosine of the angle from the Sun's motion, for Galactic unit vectors."""
    lon, lat = np.radians(SOLAR_APEX_DEG)
    apex = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    return np.asarray(directions @ apex)


def solar_dipole(directions: Array) -> Array:
    """In K_CMB."""
    return CMB_TEMPERATURE * SOLAR_SPEED / LIGHT_SPEED * solar_cosine(directions)


def quadrupole_template(directions: Array) -> Array:
    """The kinematic quadrupole's pattern in µK; `KinematicQuadrupole` gives its spectrum."""
    size = CMB_TEMPERATURE * (SOLAR_SPEED / LIGHT_SPEED) ** 2 / MICRO
    return size * (solar_cosine(directions) ** 2 - 1 / 3)
