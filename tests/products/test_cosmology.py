"""The likelihood of r, against the statistics of bandpowers, and through whole runs."""

import numpy as np
import pytest
from helpers import launch, needs_mpi
from scipy import optimize, stats

import dustsep
from dustsep import UserError
from dustsep.products.cosmology import BModes, TensorLikelihood
from dustsep.products.settings import Cosmology
from dustsep.settings import Prior

ELL = np.array([4.0, 10, 20, 40, 60, 90, 120])
COUNTS = np.array([8.0, 40, 150, 600, 900, 2000, 2500])
TENSOR = 1e-4 * (20 / ELL**1.5 + np.exp(-((ELL / 90) ** 2)))
LENSING, NOISE, RESIDUAL = np.full(7, 2e-6), np.full(7, 1e-6), 8e-6 / ELL


def modes_of(measured):
    return BModes(ELL, measured, COUNTS, TENSOR, LENSING, NOISE, RESIDUAL)


def power(r, lensing=1.0, residual=1.0):
    return r * TENSOR + lensing * LENSING + NOISE + residual * RESIDUAL


def test_the_best_point_is_that_of_scipys_gamma_distribution():
    measured = power(0.01) * np.random.default_rng(0).chisquare(COUNTS) / COUNTS
    likelihood = TensorLikelihood(modes_of(measured), Prior(), 0.3)

    def cost(x):
        scale = 2 * power(x[0] / 100, x[1], np.exp(x[2])) / COUNTS
        return -2 * stats.gamma.logpdf(measured, COUNTS / 2, scale=scale).sum() + (x[2] / 0.3) ** 2

    best = optimize.minimize(cost, [1, 1, 0], method="Nelder-Mead", tol=1e-9)
    np.testing.assert_allclose(likelihood.best * [100, 1, 1], best.x, atol=1e-4)
    at_zero = optimize.minimize(lambda x: cost([0, *x]), [1, 0], method="Nelder-Mead", tol=1e-9)
    assert likelihood.sigmas_from(0) ** 2 == pytest.approx(at_zero.fun - best.fun, abs=1e-3)
    r, excess = likelihood.r_profile
    np.testing.assert_allclose(
        likelihood.surface().min(axis=1)[excess < 9], excess[excess < 9], atol=0.1
    )
    weights = np.exp(-excess / 2) * np.gradient(r) * (r > 0)
    assert weights[r < likelihood.estimate.r_upper].sum() / weights.sum() == pytest.approx(
        0.95, abs=0.005
    )


@pytest.mark.parametrize("r", [0, 0.01])
def test_r_has_no_bias_and_its_intervals_cover(r):
    random, found = np.random.default_rng(1), []
    for _ in range(150):
        truth = power(r, random.normal(1, 0.05), random.lognormal(0, 0.3))
        likelihood = TensorLikelihood.of(
            modes_of(truth * random.chisquare(COUNTS) / COUNTS), Cosmology(), 1
        )
        found.append((likelihood.best[0], likelihood.sigmas_from(r)))
    best, sigmas = np.transpose(found)
    assert abs(best.mean() - r) < 0.25 * best.std()
    assert np.mean(sigmas < 1) == pytest.approx(0.68, abs=0.1)
    assert np.mean(sigmas < 1.96) > 0.9


def test_a_white_excess_is_not_taken_for_r():
    estimate = TensorLikelihood.of(modes_of(power(0, 2.0)), Cosmology(), 1).estimate
    assert abs(estimate.r_best) < 0.01 * estimate.r_error
    assert estimate.lensing_best == pytest.approx(2, abs=1e-3)


SKY = ["model=polarised", "dataset.nside=8", "mask=full", "model.products.spectra.draws=16"]
SKY += [f"dataset.foregrounds.{key}_rms=0" for key in ("dust.T", "dust.beta", "sync.beta")]
SKY += [
    f"model.components.{key}.nside=1" for key in ("dust.fit.beta", "dust.fit.T", "sync.fit.beta")
]
MANY = ["realisations.count=2", "realisations.r=[0,0.1]"]


def test_a_realisation_is_what_a_run_of_it_finds(run):
    many = run(*SKY, *MANY, "realisations.highest_ghz=[280,402]")
    alone = run(*SKY, "dataset.r=0.1", "dataset.realisation=1")["cosmology"]
    own = many["realisations"].sel(true_r=0.1).isel(realisation=1)
    assert float(own["r_best"]) == pytest.approx(
        float(alone["r_best"]), abs=0.15 * float(alone["r_error"])
    )
    assert abs(alone["r_best"] - 0.1) < 3 * alone["r_error"] < alone["r_best"]
    errors = many["realisations_by_frequency/r_error"].sel(model="own", true_r=0)
    np.testing.assert_array_equal(
        errors.sel(highest_ghz=402), many["realisations/r_error"].sel(true_r=0)
    )
    assert (errors.sel(highest_ghz=280) != errors.sel(highest_ghz=402)).all()


@needs_mpi
@pytest.mark.slow
def test_two_ranks_give_the_same_realisations(run, tmp_path, cache):
    done = launch(2, *SKY, *MANY, cache, "report=false", f"output={tmp_path}")
    assert done.returncode == 0, done.stderr
    ours, theirs = run(*SKY, *MANY), dustsep.open_result(tmp_path)
    np.testing.assert_array_equal(ours["realisations/r_best"], theirs["realisations/r_best"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=single", "dataset=sim"], "need the Q and U of dataset=sim_polarised"),
        (["~model.components.cmb"], "need a polarised CMB"),
        (["realisations.highest_ghz=[60]"], "3 bands cannot test"),
        (["realisations.r=[0,0]"], "twice"),
    ],
)
def test_realisations_that_cannot_give_r_are_refused(run, overrides, message):
    model = [] if "model=single" in overrides else ["model=polarised"]
    with pytest.raises(UserError, match=message):
        run(*model, "realisations.count=2", *overrides)


def test_an_excess_on_large_scales_does_not_drive_lensing_below_its_prior():
    likelihood = TensorLikelihood.of(modes_of(power(0.03, -0.2)), Cosmology(), 1)
    assert likelihood.lensing.sigma == 0.05
