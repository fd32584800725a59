"""Skies whose spectra vary, made from the laws' formulas and not by dustsep's own code."""

import healpy
import numpy as np
from astropy.io import fits
from helpers import random_alm

from dustsep import Band, fit_components

GHZ = np.array([30, 44, 70, 100, 143, 217, 353, 545, 857, 2998.0])
_X = 0.04799243 * GHZ / 2.7255
CMB = _X**2 * np.exp(_X) / np.expm1(_X) ** 2
# Planck's and IRAS's rms in µK_RJ over a square degree.
DEPTHS = np.append([2.5, 2.7, 3.5, 1.29, 0.55, 0.78, 2.56] * CMB[:7], [0.0855, 0.0319, 0.173])


def dust(temperature, beta, ghz=GHZ[:, None], reference=545):
    x = 0.04799243 / np.asarray(temperature)
    return (ghz / reference) ** (beta + 1) * np.expm1(reference * x) / np.expm1(ghz * x)


def bands(**keys):
    return [Band(f"b{ghz:.0f}", ghz, "uK_RJ", **keys) for ghz in GHZ]


def smooth_field(nside, seed, slope=-2.6):
    values = healpy.reorder(healpy.alm2map(random_alm(3 * nside - 1, seed, slope), nside), r2n=True)
    return (values - values.mean()) / values.std()


def pysm_sky(folder, nside, has_sync, seed=0):
    """Planck's nine bands and 100 µm on PySM's d1 dust, a CMB, and perhaps its s1 synchrotron."""
    path = folder / "pysm/d1s1_64.fits"
    truth = {
        name: healpy.ud_grade(healpy.read_map(path, index, float), nside, order_out="NESTED")
        for index, name in enumerate(fits.getdata(path, 1).names)
    }
    truth["CMB"] = 70 * smooth_field(nside, seed, -2)
    data = truth["DUST_I"] * dust(truth["DUST_T"], truth["DUST_BETA"], reference=353)
    data += (
        np.outer(CMB, truth["CMB"])
        + has_sync * truth["SYNC_I"] * (GHZ[:, None] / 30) ** truth["SYNC_BETA"]
    )
    rms = DEPTHS / np.degrees(healpy.nside2resol(nside))
    return np.random.default_rng(seed).normal(data, rms[:, None]), rms, truth


def drawn_from_smoothness(nside, step, random):
    """A field whose prior is exp(-Σ (difference between neighbours / step)² / 2), with a mean of 0."""
    count = 12 * nside**2
    laplacian = 4 * np.eye(count)
    for around in healpy.get_all_neighbours(nside, np.arange(count), nest=True)[::2]:
        np.subtract.at(laplacian, (np.arange(count), around), 1)
    root = np.linalg.cholesky(laplacian + 1 / count)
    values = step * np.linalg.solve(root.T, random.normal(size=count))
    return values - values.mean()


def sync_sky(beta, random):
    """Six bands of a CMB, and of synchrotron that runs from far below the noise to far above it."""
    count, ghz = len(beta), GHZ[:6, None]
    height = healpy.pix2vec(healpy.npix2nside(count), np.arange(count), nest=True)[2]
    amplitude = 4 * np.exp(-4 * height + 0.3 * random.normal(size=count))
    signal = amplitude * (ghz / 30) ** beta + np.outer(CMB[:6], random.normal(0, 70, count))
    return random.normal(signal, 1.0), amplitude


def sync_pulls(layout, seeds):
    """The errors of β_s over its rms, in faint and in bright pixels, on skies drawn from a layout's prior."""
    sync = {"sed": "powerlaw", "beta": -3, "reference_ghz": 30, "fit": {"beta": layout}}
    model, pulls, is_faint = {"cmb": {"sed": "cmb"}, "sync": sync}, [], []
    for random in map(np.random.default_rng, seeds):
        if "smooth" in layout:
            change = drawn_from_smoothness(8, 0.08, random)
        else:
            change = random.normal(0, 0.15, 48).repeat(16)
        data, amplitude = sync_sky(beta := change.repeat(4) - 3, random)
        maps = fit_components(data, 1.0, bands(monopole=0)[:6], components=model, threads=1)["maps"]
        pulls.extend(np.abs(maps["sync_beta"].values - beta) / maps["sync_beta_rms"].values)
        is_faint.extend(amplitude < 2)
    return np.array(pulls)[is_faint], np.array(pulls)[np.logical_not(is_faint)]
