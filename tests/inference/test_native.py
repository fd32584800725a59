"""The harmonic solver against dense algebra, the pixel solver, and the truth."""

import functools

import healpy
import numpy as np
import pytest
from helpers import (
    assert_same_bits,
    coarser,
    configured,
    launch,
    needs_mpi,
    nested_map,
    random_alm,
    write_table,
)

import dustsep
from dustsep import Band
from dustsep.inference.native import NativeFit, State
from dustsep.likelihood.harmonic.bands import NativeBand
from dustsep.likelihood.harmonic.fields import fields_of, scales
from dustsep.likelihood.harmonic.leftovers import Calibration
from dustsep.likelihood.harmonic.settings import Native
from dustsep.likelihood.harmonic.system import System
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb, Dust
from dustsep.simulate.observation import Observation
from dustsep.simulate.skies import observation_of
from dustsep.sky import harmonics, sphere
from dustsep.sky.stokes import plane_pairs

LMAX = 12
ELL, ORDER = healpy.Alm.getlm(LMAX)
JOB = (
    "sampler=cg",
    "grid=single",
    "model.products.systematics=null",
    "model.products.jackknife=false",
)


@functools.cache
def harmonic_columns(nside):
    """Each real coefficient's maps by healpy, over (T, E or B; I, Q or U; pixel; coefficient)."""
    units = np.eye(6 * len(ELL)).view(complex).reshape(3, -1, 3, len(ELL))
    units = units / np.where(ORDER > 0, np.sqrt(2), 1)
    maps = [[healpy.alm2map(unit, nside, lmax=LMAX) for unit in own] for own in units]
    return np.moveaxis(maps, 1, -1)


def random_noise(random, planes, count):
    """Uneven, strongly correlated covariances, and which values are present."""
    roots = np.eye(planes) + 0.4 * np.tril(random.normal(size=(count, planes, planes)), -1)
    roots /= np.sqrt(random.uniform(0.1, 10, (count, planes, 1)))
    return roots, random.random((count, planes)) > 0.1


def solved(system, start, **settings):
    fit, state = NativeFit(system, Native(**settings)), State(system.zeros(), start)
    while state.spread is None:
        state = fit.advance(state)
    return fit, state


class Twin:
    """Seven bands with three beams, two nsides, uneven noise and holes; a fitted gain and monopole.

    Bands 2 and 6 have no Q and U, and the last of three components is unpolarised. E and B have
    different priors, and a window of their own.
    """

    def __init__(self, seed, stokes="I", noise=random_noise):
        random = np.random.default_rng(seed)
        self.stokes, response = stokes, random.uniform(0.2, 2, (7, 3))
        # The plane and component of each row of the coefficients.
        unknowns = [("IQU".index(s), c) for s in stokes for c in range(3 if s == "I" else 2)]
        limits = np.array([[[LMAX, 8, 5], [7, 10], [7, 10]][s][c] for s, c in unknowns])
        precision = np.outer([0.02 * (c == 1) * 10**s for s, c in unknowns], np.arange(LMAX + 1))
        precision[:, :2] = 0
        is_free = [
            (2 * (s > 0) <= ELL) & (n >= ELL) for (s, _), n in zip(unknowns, limits, strict=True)
        ]
        self.kept = (np.array(is_free)[..., None] & np.transpose([ELL >= 0, ORDER > 0])).ravel()
        self.prior = np.repeat(precision[:, ELL], 2)[self.kept]
        truth = random.normal(size=len(self.prior)) / np.sqrt(np.maximum(self.prior, 0.01))
        bands, self.dense = [], []
        for index, (nside, fwhm) in enumerate([(8, 300)] * 4 + [(8, 600), (4, 900), (4, 900)]):
            own = stokes.replace("QU", "") if index in (2, 6) else stokes
            planes, count = ["IQU".index(s) for s in own], 12 * nside**2
            windows = np.array([harmonics.gaussian_beam(fwhm * k, LMAX) for k in (1, 1.2, 1.2)])
            columns = [
                response[index, c]
                * harmonic_columns(nside)[s, planes]
                * np.repeat(windows[s, ELL], 2)
                for s, c in unknowns
            ]
            rows = np.concatenate(columns, axis=-1)[..., self.kept]
            template = random.normal(size=(len(own), count))
            monopole = np.outer([s == "I" and index == 4 for s in own], np.ones(count))
            roots, present = noise(random, len(own), count)
            data = (1 + 0.1 * (index == 1)) * (rows @ truth + template) + 3 * monopole
            data += np.einsum("pij,pj->ip", roots, random.normal(size=present.shape))
            covariance, both = roots @ roots.swapaxes(1, 2), present[:, None] & present[..., None]
            inverse = np.linalg.inv(np.where(both, covariance, np.eye(len(own)))) * both
            self.dense.append((rows, template, monopole, data, inverse))
            rms = np.sqrt(np.einsum("pii->ip", covariance))
            correlation = [covariance[:, i, j] / rms[i] / rms[j] for i, j in plane_pairs(own)]
            bands.append(
                NativeBand(
                    windows[planes],
                    data * present.T,
                    present.T / rms**2,
                    template,
                    np.ones(count, bool),
                    own,
                    np.array(correlation) if correlation else None,
                )
            )
        fields = fields_of(stokes, [True, True, False])
        self.system = System(bands, response, fields, limits, precision)
        self.fitted = [4, 7] if "I" in stokes else [7]
        self.start = Calibration(
            np.append(np.zeros(7), 1.0), np.ones(7), np.array([1]), np.eye(8)[:, self.fitted]
        )

    def flat(self, coefficients, theta):
        return np.append(coefficients.view(float).ravel()[self.kept], theta[self.fitted])

    def newton(self, x):
        """The dense Gauss-Newton step from x, and the normal matrix."""
        prior = np.append(self.prior, np.zeros(len(self.fitted)))
        matrix, right = np.diag(prior), -prior * x
        for index, (rows, template, monopole, data, inverse) in enumerate(self.dense):
            gain, signal = x[-1] if index == 1 else 1, rows @ x[: len(self.prior)] + template
            calibration = [monopole, signal * (index == 1)][-len(self.fitted) :]
            jacobian = np.dstack([gain * rows, *calibration])
            weighted = (inverse @ jacobian.swapaxes(0, 1)).swapaxes(0, 1)
            matrix += np.tensordot(weighted, jacobian, [(0, 1), (0, 1)])
            right += np.tensordot(data - gain * signal - x[-2] * monopole, weighted)
        return np.linalg.solve(matrix, right), matrix


@pytest.mark.parametrize(("seed", "stokes"), [(0, "I"), (1, "I"), (2, "QU"), (3, "IQU")])
def test_the_best_fit_and_gain_error_are_the_dense_ones(seed, stokes):
    twin = Twin(seed, stokes)
    state = solved(twin.system, twin.start, tolerance=1e-5)[1]
    step, matrix = twin.newton(twin.flat(state.coefficients, state.calibration.theta))
    assert step @ matrix @ step < 0.05
    assert twin.system.mode_count == len(twin.prior)
    assert (state.spread[:, 7] ** 2).sum() == pytest.approx(np.linalg.inv(matrix)[-1, -1], rel=0.02)
    assert state.calibration.gain[1] == pytest.approx(1.1, abs=0.01)


def test_draws_have_the_dense_covariance():
    twin = Twin(4, "IQU")
    fit, state = solved(twin.system, twin.start)
    best = twin.flat(state.coefficients, state.calibration.theta)
    matrix = twin.newton(best)[1]
    offsets = np.array(
        [twin.flat(*fit.draw(state, np.random.default_rng(n))) - best for n in range(150)]
    )
    forms = ((offsets @ matrix) * offsets).sum(axis=1)
    assert forms.mean() == pytest.approx(len(best), abs=4 * np.sqrt(2 * len(best) / 150))
    assert forms.std() == pytest.approx(np.sqrt(2 * len(best)), rel=0.2)
    assert offsets[:, -2:].std(axis=0) == pytest.approx(
        np.sqrt(np.diag(np.linalg.inv(matrix)))[-2:], rel=0.2
    )


def held(bands):
    return Calibration(np.zeros(bands), np.ones(bands), np.empty(0, int), np.zeros((bands, 0)))


@pytest.mark.parametrize(("ellipticity", "most"), [(0, 6), (0.3, 7), (0.7, 12)])
def test_a_full_sky_of_uneven_polarised_noise_takes_few_iterations(ellipticity, most):
    """Intensity takes 6 here. Blocks that took the noise as round would take 6, 9 and 15."""
    random, (x, _, z) = np.random.default_rng(0), sphere.directions(16).T
    ones, bands = np.ones((2, len(x))), []
    for fwhm in (600, 450, 300, 200, 150):
        # The rms varies tenfold, and the noise's ellipse turns over the sky.
        rms = 0.1 + 0.9 * np.sqrt(1 - (0.87 * x + 0.49 * z) ** 2)
        angle = 3 * x + 2 * z + random.uniform(0, 1)
        variance = rms**2 * (1 + ellipticity * np.outer([1, -1], np.cos(angle)))
        correlation = ellipticity * np.sin(angle) * rms**2 / np.sqrt(variance.prod(axis=0))
        weight = healpy.reorder(1 / variance, n2r=True)
        window = np.tile(harmonics.gaussian_beam(fwhm, 32), (2, 1))
        data = 100 * random.normal(size=ones.shape)
        correlation = sphere.to_ring(correlation)[None]
        bands.append(NativeBand(window, data, weight, 0 * ones, ones[0] > 0, "QU", correlation))
    response = np.array([30, 70, 100, 217, 353.0])[:, None] ** [0, 1.5, -3] / [1, 353**1.5, 30**-3]
    fields = fields_of("QU", [True] * 3)
    system = System(bands, response, fields, np.full(6, 32), np.zeros((6, 33)))
    assert solved(system, held(5))[1].iterations <= most


def test_equal_beams_give_the_pixel_solvers_maps():
    bands = [Band(f"b{ghz}", ghz, "uK_RJ", monopole=0.0) for ghz in (100, 217, 353, 857)]
    response = Instrument(bands).mixing_matrix({"cmb": Cmb(), "dust": Dust(T=19.6, beta=1.53)})
    random = np.random.default_rng(0)
    # Band-limited values that the model cannot fit, so that the weights matter.
    data = np.array([100 * nested_map(random_alm(LMAX, seed), 8) for seed in range(4)])
    rms, window = random.uniform(1, 3, 4), harmonics.gaussian_beam(400, LMAX)
    maps = dustsep.fit_components(
        data, rms, bands, ["model=single", "model.products.systematics=null"]
    )["maps"]
    ones = np.ones((1, 768))
    native = [
        NativeBand(
            window[None], healpy.reorder(d, n2r=True)[None], ones / s**2, 0 * ones, ones[0] > 0
        )
        for d, s in zip(data, rms, strict=True)
    ]
    fields = fields_of("I", [True, True])
    system = System(native, response, fields, np.full(2, LMAX), np.zeros((2, LMAX + 1)))
    state = solved(system, held(4), tolerance=1e-6)[1]
    for name, row in zip(("cmb", "dust"), state.coefficients / scales(LMAX), strict=True):
        assert nested_map(row, 8, 400) == pytest.approx(maps[name].values, abs=1e-3)


def test_the_pixel_window_is_what_averaging_does():
    alm = random_alm(32, slope=0)
    averaged = harmonics.analyse_exactly(coarser(nested_map(alm, 256), 16), 32)
    ratio = healpy.alm2cl(averaged, alm) / healpy.alm2cl(alm)
    assert harmonics.pixel_window(16, 32)[2:] == pytest.approx(ratio[2:], abs=0.012)
    assert (harmonics.pixel_window(16, 32) - ratio).mean() == pytest.approx(0, abs=0.002)


@pytest.fixture(scope="module")
def native_run(run):
    return run(*JOB, "dataset.nside=32")


def test_dust_follows_the_truth_to_smaller_scales_than_at_the_common_beam(native_run, cache):
    config = configured(cache, *JOB, "dataset.nside=32")[0]
    sky, native = observation_of(config.dataset).sky, native_run["native"]
    for name in ("cold", "hot"):
        truth = harmonics.analyse(sky[name].astype(float), 64)
        found = [
            harmonics.analyse_exactly(native_run[node][name].values.astype(float), 64)
            for node in ("maps", "native")
        ]
        common, own = (healpy.alm2cl(alm, truth) / healpy.alm2cl(truth) for alm in found)
        beam = harmonics.gaussian_beam(native["fwhm"].sel(component=name).item(), 64)
        assert own[2:] == pytest.approx((beam * harmonics.pixel_window(32, 64))[2:], rel=0.01)
        assert np.argmax(own < 0.1) > 1.4 * np.argmax(common < 0.1)
    for name in native["component"].values:
        scatter = (native[f"draws/{name}"] - native[name]) / native[f"{name}_rms"]
        assert np.sqrt(np.mean(scatter**2)) == pytest.approx(1, abs=0.1)
    fitted = native["gain_rms"].values > 0
    true_gain = np.array([band.true_gain for band in config.dataset.bands.values()])
    assert (np.abs(native["gain"] - true_gain)[fitted] < 4 * native["gain_rms"][fitted]).all()
    assert fitted.sum() == 4
    assert 0.9 < native["chi2"].sum() / native["band_pixels"].sum() < 1


def test_files_with_beams_give_the_simulations_result(cli, run, tmp_path):
    assert cli("task=simulate", "dataset.nside=32", "dataset.real_beams=true", "output=sky")[0] == 0
    job = (*JOB, "sampler.map_draws=0", "sampler.calibrate=false")
    ours = run(*job, "dataset=simulated", config_dir=tmp_path / "sky/conf")["native"]
    theirs = run(*job, "dataset.nside=32")["native"]
    assert np.abs(ours["cold"] - theirs["cold"]).max() < 1e-4 * theirs["cold"].max()


@needs_mpi
@pytest.mark.slow
def test_an_unconverged_solve_is_an_error_that_keeps_its_result_and_resumes(
    cli, cache, tmp_path, native_run
):
    job = (*JOB, "dataset.nside=32", "report=false", f"output={tmp_path}/run")
    status, _, errors = cli(*job, "sampler.max_iterations=2")
    assert (status, "has not converged in 2 iterations" in errors) == (2, True)
    partial = dustsep.open_result(tmp_path / "run")
    assert (partial.attrs["status"], partial["native/converged"].item()) == ("failed", False)
    assert "do not use /native" in cli("task=report", job[-1])[1]
    assert cli(*job)[0] == 0
    native = native_run["native"]
    moved = dustsep.open_result(tmp_path / "run")["native/gain"] - native["gain"]
    assert (np.abs(moved) <= 0.2 * native["gain_rms"]).all()
    assert launch(2, *job[:-1], cache, f"output={tmp_path}/ranks").returncode == 0
    assert_same_bits(dustsep.open_result(tmp_path / "ranks"), native_run)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mask=cosmoglobe", "on one mask"),
        ("sampler.components.near.lmax=5", "free components"),
        ("dataset.real_beams=false", "needs dataset.real_beams"),
    ],
)
def test_what_cannot_work_says_why(cli, override, message):
    assert message in cli(*JOB, override)[2]


@pytest.mark.slow
def test_holes_converge_and_leave_no_wild_pixel(run, native_run, monkeypatch):
    centres = sphere.directions(32)[np.random.default_rng(0).choice(12288, 20)]
    hole = (sphere.directions(32) @ centres.T > np.cos(np.radians(np.linspace(1, 7, 20)))).any(
        axis=1
    )
    native = Observation.native

    def with_holes(self, key, *arguments):
        layer, window = native(self, key, *arguments)
        if key.startswith("bands.hfi"):
            layer.values[hole] = np.nan
        return layer, window

    monkeypatch.setattr(Observation, "native", with_holes)
    holed, whole = run(*JOB, "dataset.nside=32")["native"], native_run["native"]
    offsets = np.abs(holed["cold"] - whole["cold"]) / (whole["draws/cold"][0] - whole["cold"]).std()
    assert offsets[hole].isnull().all()
    assert offsets.notnull().mean() > 0.7
    assert offsets.max() < 3
    assert offsets.median() < 0.2
    assert holed["iterations"] <= 40
    assert (holed["cold_rms"].isnull() == holed["cold"].isnull()).all()


def test_a_subtracted_maps_noise_is_counted(cli, run, tmp_path):
    assert cli("task=simulate", "dataset.nside=16", "dataset.real_beams=true", "output=sky")[0] == 0
    # Nothing but noise, in pixels of a quarter of the band's, and far above the band's own.
    noise = np.random.default_rng(0).normal(0, 0.2, 12 * 32**2)
    write_table(tmp_path / "sky/cib.fits", {"I": (noise, "MJy/sr")})
    cib = "dataset.maps.cib={file:cib.fits,fwhm_arcmin:600,noise:{rms:0.2}}"
    job = (*JOB, "dataset=simulated", cib, "dataset.bands.hfi545_1.subtract=[cib]")
    native = run(*job, "sampler.map_draws=0", config_dir=tmp_path / "sky/conf")["native"]
    reduced = (native["chi2"] / native["band_pixels"]).sel(band="hfi545_1")
    assert 0.5 < reduced < 1.1  # smoothing to the band's beam leaves a little less than white noise


@pytest.mark.slow
def test_the_simulated_drifts_are_weighted_by_their_spectrum(run, cache):
    job = (*JOB, "dataset.nside=16", "dataset.use_low_resolution=false", "grid.polish=false")
    horns = [name for name in configured(cache, *job)[0].dataset.bands if name.startswith("hfi")]
    # Only every other horn's spectrum is stated.
    spectra = [f"dataset.bands.{name}.noise_spectrum={{knee:10,slope:1.5}}" for name in horns[::2]]
    native = run(*job, "dataset.faults.noise_knee=10", "sampler.map_draws=0", *spectra)["native"]
    reduced = (native["chi2"] / native["band_pixels"]).sel(band=horns).values
    assert np.median(reduced[::2]) == pytest.approx(1, abs=0.06)
    assert np.median(reduced[1::2]) > 1.1
