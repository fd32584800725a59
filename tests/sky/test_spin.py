"""Q and U are smoothed, rotated and averaged as a spin-2 field: against healpy and simulated noise."""

import healpy
import numpy as np
import pytest
from helpers import random_alm

from dustsep.sky import harmonics, spin
from dustsep.sky.polarised_resampling import PolarisedResampling
from dustsep.sky.resampling import Resampling, reader_of

LMAX = 24
ALMS = np.array([random_alm(LMAX, seed) for seed in range(3)])
FRAMES = {"equatorial": "C", "ecliptic": "E"}


def sky(nside, fwhm_arcmin=0.0, alms=ALMS):
    alms = healpy.smoothalm(alms, np.radians(fwhm_arcmin / 60), inplace=False)
    return healpy.reorder(healpy.alm2map(alms, nside), r2n=True)


def white(count):
    return np.outer([1, 1, 1, 0, 0, 0], np.ones(count))


def resampled(values, covariance=None, nside=None, fwhm_arcmin=None, **keys):
    native = healpy.npix2nside(values.shape[1])
    window = fwhm_arcmin and harmonics.trimmed(harmonics.gaussian_beam(fwhm_arcmin, 3 * native - 1))
    steps = PolarisedResampling(Resampling(native, nside or native, window=window, **keys), "IQU")
    covariance = white(values.shape[1]) if covariance is None else covariance
    return steps(reader_of(values), reader_of(covariance))


@pytest.mark.parametrize("fwhm_arcmin", [60, 200, 900])
def test_smoothing_is_healpys(fwhm_arcmin):
    errors = resampled(sky(32), fwhm_arcmin=fwhm_arcmin)[0] - sky(32, fwhm_arcmin)
    assert errors[1:].std() < 3e-4
    assert np.abs(errors[1:]).max() < 3 * np.abs(errors[0]).max()  # both are worst at the poles


def test_holes_in_q_spoil_u_too_and_bias_no_pixel_that_is_kept():
    values = sky(32)
    hole = healpy.query_disc(32, healpy.ang2vec(40, 70, lonlat=True), 0.2, nest=True)
    values[1, hole] = np.nan
    result, covariance = resampled(values, fwhm_arcmin=200)
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[1:, hole]).all()
    assert np.array_equal(np.isnan(result), np.isnan(covariance[:3]))
    assert len(hole) < np.isnan(result[2]).sum() < 3 * len(hole)
    assert np.nanmax(np.abs(result - sky(32, 200))) < 0.03


@pytest.mark.parametrize("frame", FRAMES)
def test_another_frame_gives_the_galactic_sky_and_covariance(frame):
    """The covariance is the outer product of a second sky, which healpy can rotate, plus a floor."""
    rotator = healpy.Rotator(coord=["G", FRAMES[frame]])
    pattern = ALMS[::-1] * (healpy.Alm.getlm(LMAX)[0] < 4)

    def covariance_of(planes):
        return planes[[0, 1, 2, 0, 0, 1]] * planes[[0, 1, 2, 1, 2, 2]] + white(planes.shape[1])

    values, noise = (sky(32, alms=np.array(rotator.rotate_alm(a))) for a in (ALMS, pattern))
    result, covariance = resampled(values, covariance_of(noise), frame=frame)
    assert np.abs(result - sky(32)).max() < 3e-3  # at the poles
    expected = covariance_of(sky(32, alms=pattern))
    errors = covariance / Resampling(32, 32, frame).noise_share - expected
    assert (errors.std(axis=1) < 0.04 * expected.std(axis=1)).all()  # it takes the nearest pixel


def test_averaging_and_interpolating_keep_a_field_that_is_uniform_at_the_poles():
    alms = np.zeros_like(ALMS)
    alms[1, healpy.Alm.getidx(LMAX, 2, 2)] = 1
    fine, coarse = sky(32, alms=alms), sky(8, alms=alms)
    peak = np.abs(coarse).max()
    assert np.abs(fine.reshape(3, -1, 16).mean(axis=2) - coarse).max() > 0.1 * peak
    assert np.abs(resampled(fine, nside=8)[0] - coarse).max() < 0.01 * peak
    assert np.abs(spin.interpolated(coarse, 32) - fine).max() < 0.02 * peak


@pytest.mark.parametrize(
    "steps",
    [
        {"nside": 2},
        {"nside": 8, "fwhm_arcmin": 300},
        {"nside": 16, "fwhm_arcmin": 900},
        {"nside": 8, "fwhm_arcmin": 400, "frame": "equatorial"},
    ],
)
def test_noise_has_the_predicted_covariance(steps):
    count, random = 12 * 16**2, np.random.default_rng(0)
    depth = 1 + 0.5 * healpy.pix2vec(16, np.arange(count), nest=True)[0]
    root = np.array([[1, 0, 0], [0.5, 1.6, 0], [-0.4, 0.7, 0.7]])
    rows = [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]
    given = np.outer((root @ root.T)[rows], depth**2)
    draws = [
        resampled(root @ random.normal(size=(3, count)) * depth, given, **steps) for _ in range(40)
    ]
    predicted = np.empty((draws[0][1].shape[1], 3, 3))
    predicted[:, rows[0], rows[1]] = predicted[:, rows[1], rows[0]] = draws[0][1].T
    pulls = np.linalg.solve(np.linalg.cholesky(predicted), np.transpose([d[0] for d in draws]))
    products = pulls @ pulls.swapaxes(1, 2) / len(draws)
    polar = np.abs(healpy.pix2vec(steps["nside"], np.arange(len(products)), nest=True)[2]) > 0.9
    assert products.mean(axis=0) == pytest.approx(np.eye(3), abs=0.07)
    assert products[polar].mean(axis=0) == pytest.approx(np.eye(3), abs=0.2)


def test_a_bright_polarised_source_does_not_ring_when_rotated():
    values = np.random.default_rng(1).normal(size=(3, 12 * 16**2))
    values[1, 1000] = 1e4
    result, covariance = resampled(values, frame="equatorial")
    source = healpy.Rotator(coord=["C", "G"])(healpy.pix2vec(16, 1000, nest=True))
    far = np.dot(source, healpy.pix2vec(16, np.arange(12 * 16**2), nest=True)) < 0
    assert (result / np.sqrt(covariance[:3]))[1:, far].std() == pytest.approx(1, abs=0.15)
