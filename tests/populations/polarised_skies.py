"""Polarised dust whose labels and spectra are known, made with healpy and astropy alone."""

from typing import NamedTuple

import numpy as np
from astropy import constants, units
from helpers import nested_map, random_alm

NSIDE, T_DUST, BETAS = 16, 19.6, (1.8, 1.3)


class Sky(NamedTuple):
    dust: np.ndarray  # (Q and U, pixel) at 353 GHz, with an rms of 1
    beta: np.ndarray
    label: np.ndarray  # 1 where β is the lower, and so the slope the steeper


def field(seed, slope, nside=NSIDE):
    values = nested_map(random_alm(2 * nside, seed, slope), nside)
    return (values - values.mean()) / values.std()


def sky_of(kind, seed=0, nside=NSIDE):
    """`two` has patches of two β, `one` has one β, and `smooth` has one that varies by 0.1."""
    first, second, size, pattern = (field(4 * seed + n, -2.5, nside) for n in range(4))
    dust = np.array([first + 0.5, second]) * np.exp(0.4 * size)
    label = (pattern > 0.5) & (kind == "two")
    beta = np.take(BETAS, 1 * label) + 0.1 * pattern * (kind == "smooth")
    return Sky(dust / np.sqrt(np.mean(dust**2)), beta, label)


def slope_of(ghz, beta):
    """The ratio to 353 GHz, in MJy/sr."""
    per_ghz = (constants.h * units.GHz / constants.k_B / units.K).decompose().value / T_DUST
    return (ghz / 353) ** (beta + 3) * np.expm1(per_ghz * 353) / np.expm1(per_ghz * ghz)


def cmb_of(ghz):
    """MJy/sr for each K_CMB."""
    return units.K.to("MJy/sr", 1, units.thermodynamic_temperature(ghz * units.GHz))


def noise_of(rms, count, random):
    """Uneven and correlated noise: a draw, the rms of Q and U, and their coefficient."""
    sigma, correlation = rms * random.uniform(0.7, 1.3, (2, count)), random.uniform(-0.5, 0.5, count)
    first, second = random.normal(size=(2, count))
    draw = sigma * [first, correlation * first + np.sqrt(1 - correlation**2) * second]
    return draw, sigma, correlation


def pair_of(sky, rms_x, rms_y, seed=0):
    """The arguments of `fit_mixture` for 353 × 217 GHz. Each rms is relative to its band's dust."""
    random, arguments = np.random.default_rng([seed, 1]), {"stokes": "QU"}
    for axis, ghz, rms in (("x", 353, rms_x), ("y", 217, rms_y)):
        draw, sigma, correlation = noise_of(rms * slope_of(ghz, BETAS[0]), len(sky.beta), random)
        arguments[axis] = slope_of(ghz, sky.beta) * sky.dust + draw
        arguments |= {f"sigma_{axis}": sigma, f"correlation_{axis}": correlation}
    return arguments


def rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def turn(vectors, angle):
    return np.einsum("ij...,j...->i...", rotation(angle), vectors)


def in_another_frame(arguments, angle):
    turned = dict(arguments)
    for axis in "xy":
        sigma, correlation = arguments[f"sigma_{axis}"], arguments[f"correlation_{axis}"]
        matrix = sigma[:, None] * sigma * np.where(np.eye(2)[..., None], 1, correlation)
        matrix = np.einsum("ijp,jkp,lkp->ilp", rotation(angle), matrix, rotation(angle))
        sigma = np.sqrt([matrix[0, 0], matrix[1, 1]])
        turned[axis] = turn(arguments[axis], angle)
        turned |= {f"sigma_{axis}": sigma, f"correlation_{axis}": matrix[0, 1] / sigma.prod(axis=0)}
    return turned
