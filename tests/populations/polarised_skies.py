"""Polarised dust whose labels and spectra are known, made with healpy and astropy alone."""

from typing import NamedTuple

import numpy as np
import yaml
from astropy import constants, units
from helpers import nested_map, random_alm, write_table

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
    sigma, correlation = (
        rms * random.uniform(0.7, 1.3, (2, count)),
        random.uniform(-0.5, 0.5, count),
    )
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


def write_dataset(folder, sky, rms, *, cmb_rms=0.0, cmb_map=None, seed=0, ghz=(143, 217, 353)):
    """Write `dataset=mine` with I, Q and U, and return the keywords that `dustsep.run` needs.

    Each band's noise is `rms` times its dust, and `cmb_rms` is relative to the dust at 217 GHz.
    `cmb_map` multiplies the CMB's own map. The intensity has one β, and a band at 857 GHz.
    """
    random, count = np.random.default_rng([seed, 2]), len(sky.beta)
    cmb = cmb_rms * slope_of(217, BETAS[0]) / cmb_of(217) * random.normal(size=(3, count))
    intensity, bands = 20 * random.lognormal(0, 0.5, count), {}
    for own in (*ghz, 857):
        usual = slope_of(own, BETAS[0])
        draw, sigma, correlation = noise_of(rms * usual, count, random)
        polarised = slope_of(own, sky.beta) * sky.dust + cmb_of(own) * cmb[1:] + draw
        maps = {
            "I_STOKES": usual * (intensity + random.normal(0, 0.1, count)) + cmb_of(own) * cmb[0]
        }
        noise = {"II_COV": np.full(count, (0.1 * usual) ** 2)}
        if own in ghz:
            maps |= {"Q_STOKES": polarised[0], "U_STOKES": polarised[1]}
            noise |= {"QQ_COV": sigma[0] ** 2, "UU_COV": sigma[1] ** 2}
            noise |= {"QU_COV": correlation * sigma.prod(axis=0)}
        columns = {key: (values, "MJy/sr") for key, values in maps.items()}
        columns |= {key: (values, "(MJy/sr)^2") for key, values in noise.items()}
        file = write_table(folder / f"{own}.fits", columns, POLCCONV="COSMO")
        bands[f"band{own}"] = {
            "frequency_ghz": own,
            "map": {"file": file, "column": "I_STOKES"},
            "noise": {"file": file, "column": "II_COV", "kind": "variance"},
        }
    dataset = {"root": str(folder), "nside": int(np.sqrt(count / 12)), "stokes": "IQU"}
    dataset |= {"kinematic_quadrupole": False, "bands": bands}
    if cmb_map is not None:
        columns = {
            f"{key}_STOKES": (cmb_map * row, "K_CMB") for key, row in zip("IQU", cmb, strict=True)
        }
        file = write_table(folder / "cmb.fits", columns, POLCCONV="COSMO")
        dataset["maps"] = {"cmb": {"file": file, "column": "I_STOKES"}}
    (folder / "conf/dataset").mkdir(parents=True, exist_ok=True)
    (folder / "conf/dataset/mine.yaml").write_text(yaml.safe_dump(dataset))
    return {"config_dir": folder / "conf"}
