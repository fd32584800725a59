"""The native solve's rms maps, noise spectra and streaming, against dense algebra and the truth."""

from dataclasses import replace

import healpy
import numpy as np
import pytest
from pydantic import ValidationError
from test_native import LMAX, Twin, harmonic_columns, held, solved

from dustsep.inference.native import NativeFit
from dustsep.likelihood.harmonic import groups, leftovers
from dustsep.likelihood.harmonic import system as system_module
from dustsep.likelihood.harmonic.bands import NativeBand
from dustsep.likelihood.harmonic.fields import fields_of
from dustsep.likelihood.harmonic.leftovers import Calibration
from dustsep.likelihood.harmonic.system import System
from dustsep.sky import harmonics, sphere
from dustsep.sky.settings import NoiseSpectrum

ELL = healpy.Alm.getlm(LMAX)[0]


def uneven_rms(nside, phase):
    """A RING map that varies about fourfold, differently for each phase."""
    x, y, z = healpy.pix2vec(nside, np.arange(12 * nside**2))
    return np.exp(0.5 * z + 0.25 * np.sin(2 * x + y + phase))


def dense_rms(twin, state, fwhm):
    """Each output map's rms, from the whole covariance of the coefficients and the calibration."""
    matrix = twin.newton(twin.flat(state.coefficients, state.calibration.theta))[1]
    root = np.zeros((len(twin.kept), len(matrix)))
    root[twin.kept] = np.linalg.cholesky(np.linalg.inv(matrix))[: twin.kept.sum()]
    root = root.reshape(len(twin.system.limits), -1, len(matrix))
    window = harmonics.gaussian_beam(fwhm, LMAX) * harmonics.pixel_window(8, LMAX)
    scalar, spin = (np.repeat(w[ELL], 2) for w in (window, harmonics.polarised_window(window)))
    columns = harmonic_columns(8)
    maps = [columns[0, 0] * scalar @ root[c] for c in range(3)] + [
        columns[1, plane] * spin @ root[3 + c] + columns[2, plane] * spin @ root[5 + c]
        for plane in (1, 2)
        for c in range(2)
    ]
    return sphere.to_nested(np.linalg.norm(maps, axis=-1))


def test_the_rms_maps_are_the_dense_ones():
    def noise(random, planes, count):
        rms = uneven_rms(healpy.npix2nside(count), random.uniform(0, 6))
        roots = np.eye(planes) + 0.1 * np.tril(np.ones((planes, planes)), -1)
        roots = roots * rms[:, None, None] * np.array([1, 1.3, 1.6])[:planes, None]
        return roots, random.random((count, planes)) > 0.02

    twin = Twin(5, "IQU", noise)
    fit, state = solved(twin.system, twin.start)
    exact = dense_rms(twin, state, 900)
    ratio = fit.rms(state, np.full(7, 900.0)) / exact
    assert (np.ptp(exact, axis=1) > 0.5 * exact.mean(axis=1)).all()
    assert ratio.mean(axis=1) == pytest.approx(1, abs=0.04)
    # It is highest where a coarse band lacks a pixel, which a wide component can bridge.
    assert 0.85 < ratio.min() < ratio.max() < 1.3
    assert ratio.std(axis=1).max() < 0.06


def drifting_sky(stokes, seed, spectrum):
    """Four bands of nothing but noise, of which two drift. Healpy draws the drifts."""
    random, nside, bands = np.random.default_rng(seed), 8, []
    ell, order = healpy.Alm.getlm(16)
    for index in range(4):
        colour = np.array([spectrum.colour(plane, 16) for plane in "IQU"]) ** (index % 2)
        alms = random.normal(size=(3, 2 * len(ell))).view(complex)
        alms = np.where(order, alms / np.sqrt(2), alms.real)
        alms *= np.sqrt((colour - 1) * 4 * np.pi / 768)[:, ell]
        noise = random.normal(size=(3, 768)) + healpy.alm2map(alms, nside)
        rms, own = np.tile(uneven_rms(nside, index), (3, 1)), ["IQU".index(s) for s in stokes]
        window = np.tile(harmonics.gaussian_beam(300, LMAX), (len(own), 1))
        data, weight = (rms * noise)[own], rms[own] ** -2
        region, colour = np.ones(768, bool), colour[own] if index % 2 else None
        bands.append(NativeBand(window, data, weight, 0 * data, region, stokes, None, colour))
    return bands


@pytest.mark.parametrize("stokes", ["I", "QU"])
def test_a_noise_spectrum_lowers_the_error_and_gives_the_draws_and_rms_of_that_error(stokes):
    spectrum, rows = NoiseSpectrum(knee=15, knee_qu=20, slope=2), 2 * len(stokes)
    response, widths = np.array([[1, 0.2], [1, 0.5], [0.5, 1], [0.1, 1]]), np.full(rows, 900.0)

    def fitted(bands):
        fields, limits = fields_of(stokes, [True] * 2), np.full(rows, LMAX)
        return solved(System(bands, response, fields, limits, np.zeros((rows, LMAX + 1))), held(4))

    errors, as_white, draws = [], [], []
    for seed in range(12):
        bands = drifting_sky(stokes, seed, spectrum)
        fit, state = fitted(bands)
        errors.append(fit.system.maps(state.coefficients, widths))
        drawn = fit.draw(state, np.random.default_rng(100 + seed))[0]
        draws.append(fit.system.maps(drawn - state.coefficients, widths))
        white = fitted([replace(band, colour=None) for band in bands])[1]
        as_white.append(fit.system.maps(white.coefficients, widths))
    rms = fit.rms(state, widths)
    assert np.sqrt(np.mean(np.square(errors / rms))) == pytest.approx(1, abs=0.06)
    assert np.sqrt(np.mean(np.square(draws / rms))) == pytest.approx(1, abs=0.06)
    assert np.std(as_white) > 1.5 * np.std(errors)


def test_a_table_is_interpolated_in_logarithms_and_keeps_its_ends():
    colour = NoiseSpectrum(table=[[2, 100], [8, 1]]).colour("Q", 10)
    assert colour[[0, 2, 4, 8, 10]] == pytest.approx([100, 100, 10, 1, 1])


@pytest.mark.parametrize(
    "keys", [{}, {"knee": 1, "table": [[1, 1]]}, {"table": [[5, 2], [3, 1]]}, {"table": [[1, 0]]}]
)
def test_a_spectrum_that_is_not_one_is_refused(keys):
    with pytest.raises(ValidationError):
        NoiseSpectrum(**keys)


def test_pieces_on_threads_give_the_dense_fit_on_any_number(monkeypatch):
    monkeypatch.setattr(groups, "_PIECE", 200)
    monkeypatch.setattr("dustsep.likelihood.harmonic.preconditioner.PATTERN_NSIDE", 4)
    monkeypatch.setattr(system_module, "PATTERN_NSIDE", 4)
    twin, results = Twin(3, "IQU"), []
    for threads in (1, 2):
        own = twin.system
        system = System(own.bands, own.response, own.fields, own.limits, own.precision, threads)
        fit, state = solved(system, twin.start, tolerance=1e-4)
        results.append(twin.flat(*fit.draw(state, np.random.default_rng(0))))
    step, matrix = twin.newton(twin.flat(state.coefficients, state.calibration.theta))
    assert step @ matrix @ step < 0.05
    # ducc0's adjoint transform can change a last bit from one call to the next.
    np.testing.assert_allclose(*results, rtol=0, atol=1e-9)


def test_coarse_pixels_give_the_monopoles_and_errors_of_the_fine_ones(monkeypatch):
    random, bands = np.random.default_rng(0), []
    region = healpy.pix2vec(16, np.arange(3072))[0] < 0.8
    for index in range(6):
        rms = (uneven_rms(16, index) * random.uniform(0.9, 1.1, 3072))[None]
        data = index * (index > 1) + rms * random.normal(size=3072)
        window = harmonics.gaussian_beam(200 + 30 * index, 32)[None]
        bands.append(NativeBand(window, data, rms**-2, 0 * rms, region))
    response, fields = random.uniform(0.2, 2, (6, 2)), fields_of("I", [False] * 2)
    system = System(bands, response, fields, np.full(2, 32), np.zeros((2, 33)))
    start = Calibration(np.zeros(6), np.ones(6), np.empty(0, int), np.eye(6)[:, 2:])
    fine = solved(system, start)[1]
    monkeypatch.setattr(leftovers, "_MONOPOLE_NSIDE", 4)
    coarse = solved(system, start)[1]
    rms = np.linalg.norm(fine.spread, axis=0)[2:]
    assert np.linalg.norm(coarse.spread, axis=0)[2:] == pytest.approx(rms, rel=0.02)
    assert (np.abs(coarse.calibration.theta - fine.calibration.theta)[2:] < 0.3 * rms).all()
    assert (np.abs(coarse.calibration.theta[2:] - np.arange(2, 6)) < 4 * rms).all()


@pytest.mark.parametrize("stokes", ["I", "QU"])
def test_holes_of_several_beams_take_few_iterations_to_the_true_sky(stokes):
    """The holes are 3 to 6 of the finest beams wide. One is at a pole, and one in only two bands."""
    random, nside, lmax, rows = np.random.default_rng(0), 16, 32, 3 * len(stokes)
    ell, order = healpy.Alm.getlm(lmax)
    directions = np.transpose(healpy.pix2vec(nside, np.arange(3072)))
    centres = np.array([[0, 0, 1], [1, 0, 0], [-0.6, 0, -0.8], [0, 0.8, 0.6]])
    discs = directions @ centres.T > np.cos(np.radians([12, 15, 8, 12]))
    alms = random.normal(size=(3, 3, 2 * len(ell))).view(complex) * 1e3 / (1 + ell)
    alms = np.where(order, alms, alms.real)
    response = np.array([30, 70, 100, 217, 353.0])[:, None] ** [0, 1.5, -3] / [1, 353**1.5, 30**-3]
    own, bands = ["IQU".index(s) for s in stokes], []
    for index, fwhm in enumerate((600, 500, 400, 300, 300)):
        window = harmonics.gaussian_beam(fwhm, lmax)
        sky = healpy.alm2map(np.tensordot(response[index], alms, 1) * window[ell], nside)[own]
        rms = np.tile(uneven_rms(nside, index), (len(own), 1))
        present = ~discs[:, : 4 if index > 2 else 3].any(axis=1)
        data, weight = (sky + rms * random.normal(size=rms.shape)) * present, present / rms**2
        windows = np.tile(window, (len(own), 1))
        bands.append(NativeBand(windows, data, weight, 0 * data, np.ones(3072, bool), stokes))
    fields, limits = fields_of(stokes, [True] * 3), np.full(rows, lmax)
    system = System(bands, response, fields, limits, np.zeros((rows, lmax + 1)))
    fit, state = solved(system, held(5))
    assert state.iterations <= 40
    beam = system.output_window(fields[0], 800)[ell]
    truth = np.array([healpy.alm2map(alm * beam, nside)[own] for alm in alms]).swapaxes(0, 1)
    widths, is_far = np.full(rows, 800.0), (directions @ centres.T < np.cos(0.55)).all(axis=1)
    errors = system.maps(state.coefficients, widths) - sphere.to_nested(truth.reshape(rows, -1))
    errors = (errors / fit.rms(state, widths))[:, sphere.to_nested(is_far)]
    assert errors.std() == pytest.approx(1, abs=0.1)
    # A hole's huge variance must not ring into the rest of a widely smoothed rms map.
    whole = [
        replace(band, weight=np.tile(uneven_rms(nside, n) ** -2, (len(own), 1)))
        for n, band in enumerate(bands)
    ]
    unholed = NativeFit(System(whole, response, fields, limits, system.precision), fit.settings)
    ratio = fit.rms(state, 2 * widths) / unholed.rms(state, 2 * widths)
    assert ratio.min() > 0.9
    assert np.median(ratio) == pytest.approx(1, abs=0.05)
