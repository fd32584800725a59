"""All bands at once, and the spatial prior, on skies whose labels are known."""

import numpy as np
import pytest
from helpers import assert_same_bits, configured, launch, needs_mpi, nested_map, random_alm
from scipy.special import softmax
from scipy.stats import multivariate_normal

import dustsep
from dustsep.populations.fit import MixtureJob
from dustsep.populations.multiband.fit import find_maxima
from dustsep.populations.multiband.points import DEEPEST, MISSING, BandPoints
from dustsep.populations.multiband.posterior import BandPosterior
from dustsep.populations.points import Points
from dustsep.populations.posterior import LinePosterior
from dustsep.populations.settings import Lines
from dustsep.populations.spatial import with_spatial_prior
from dustsep.report.findings import findings_of
from dustsep.sampling.hmc import Hmc
from dustsep.simulate.skies import observation_of

SLOPES = np.array([[0.020, 0.10, 0.40, 1.00], [0.024, 0.11, 0.42, 0.94]])
SCATTER = np.array([0.0024, 0.006, 0.012, 0.036])


def band_sky(seed, count, x_noise=0.002, missing=0.0):
    """Values and variances with the reference first, and the labels."""
    random = np.random.default_rng(seed)
    x, label = random.lognormal(0.2, 0.4, count), (random.random(count) < 0.3).astype(int)
    scatter = SCATTER * (
        0.8 * random.normal(size=(count, 4)) + 0.4 * random.normal(size=(count, 1))
    )
    rms = np.append(x_noise * x.std(), SCATTER / 3)[:, None] * random.uniform(0.7, 1.3, (5, count))
    values = random.normal(np.vstack([x, (SLOPES[label] * x[:, None] + 0.01 + scatter).T]), rms)
    values[random.random(values.shape) < missing] = np.nan
    return values, rms**2, label


def best_of(points):
    posterior = BandPosterior(points, 2)
    best = find_maxima(posterior, np.random.default_rng(0))[0]
    order = np.argsort(posterior.values(best.position)["slope"][:, 0])
    return posterior.values(best.position)["slope"][order], posterior.shares(best.position[None])[
        order[1]
    ]


@pytest.mark.parametrize(("populations", "has_spread"), [(1, True), (2, False), (3, False)])
def test_the_likelihood_is_scipys_and_the_gradient_is_its_slope(populations, has_spread):
    values, variance, _ = band_sky(populations, 203, x_noise=0.05, missing=0.1)
    random, response = np.random.default_rng(0), np.append(0, SCATTER / 5)
    shared = random.uniform(0.5, 1, 203)
    points = BandPoints.checked(values, variance + np.outer(response**2, shared), shared, response)
    posterior = BandPosterior(points, populations, has_spread=has_spread)
    z = posterior.prior_mean + 0.2 * random.normal(size=len(posterior.prior_mean))
    differences = [
        (posterior(z + step)[0] - posterior(z - step)[0]) / 2e-5 for step in 1e-5 * np.eye(len(z))
    ]
    assert posterior(z)[1] == pytest.approx(differences, rel=1e-4, abs=1e-3)
    if has_spread:
        return
    lines = posterior.values(z)
    expected = multivariate_normal(posterior.prior_mean, posterior.prior_width**2).logpdf(z)
    means = points.origin[0] + points.unit[0] * points.x
    spreads = points.unit[0] ** 2 * points.x_variance
    for band in range(1, 5):
        counted = np.isfinite(values[band]) & points.used
        variance[band] = np.maximum(variance[band], np.quantile(variance[band, counted], DEEPEST))
    logits = z.reshape(populations, -1)[:, -2:]
    for pixel, mean, spread, level in zip(
        np.flatnonzero(points.used), means, spreads, points.level, strict=True
    ):
        lines["fraction"] = softmax(logits @ [1, level])
        seen, terms = np.isfinite(values[1:, pixel]), []
        for slope, offset, scatter, fraction in zip(*lines.values(), strict=True):
            covariance = scatter + np.diag(variance[1:, pixel]) + spread * np.outer(slope, slope)
            covariance += shared[pixel] * np.outer(response[1:], response[1:])
            law = multivariate_normal((offset + slope * mean)[seen], covariance[np.ix_(seen, seen)])
            terms.append(np.log(fraction) + law.logpdf(values[1:, pixel][seen]))
        expected += np.logaddexp.reduce(terms)
    assert (points.noise == MISSING).any()
    assert posterior(z)[0] == pytest.approx(expected, abs=1e-5)


def test_all_bands_mislabel_fewer_than_the_best_pair_with_calibrated_chances():
    values, variance, label = band_sky(0, 12_000)
    pairs = [
        dustsep.fit_mixture(values[0], y, variance[0] ** 0.5, noise**0.5, draws=50)[
            "probability"
        ].values[1]
        > 0.5
        for y, noise in zip(values[1:], variance[1:], strict=True)
    ]
    best_pair = min(min((each != label).mean(), (each == label).mean()) for each in pairs)
    chance = best_of(BandPoints.checked(values, variance))[1]
    assert best_pair > 0.05
    assert ((chance > 0.5) != label).mean() < best_pair / 2
    for bin_number in range(5):
        members = np.minimum(chance * 5, 4).astype(int) == bin_number
        error = np.sqrt((chance * (1 - chance))[members].sum())
        assert label[members].sum() == pytest.approx(chance[members].sum(), abs=3.5 * error)


@pytest.mark.slow
def test_noise_in_the_reference_and_missing_bands_leave_no_bias():
    slopes = [
        best_of(BandPoints.checked(*band_sky(seed, 150_000, 0.1, 0.05)[:2]))[0] for seed in range(3)
    ]
    assert np.mean(slopes, axis=0) == pytest.approx(SLOPES, rel=0.002)


def test_a_run_finds_the_labels_and_spectra(run, cache):
    job = ("model=multiband", "dataset.nside=32", "sampler.draws=300")
    tree, config = run(*job), configured(cache, *job)[0]
    node, truth = tree["multiband"], observation_of(config.dataset).true_maps()["label"][0]
    used = node["probability"][0].notnull().values
    assert ((node["probability"][1] > 0.5) != truth)[used].mean() < 0.2
    for index, population in enumerate(config.dataset.truth.populations.values()):
        for name in ("T", "beta"):
            draws = node["posterior"][name].sel(population=index)
            assert (
                abs(draws.mean() - getattr(population, name)) < 4 * draws.std() < 0.1 * draws.mean()
            )
    assert "2 populations: Δln Z" in findings_of(tree).statements[0]


@pytest.mark.slow
def test_one_population_whose_spectrum_varies_is_not_taken_for_two(run):
    one = ("~dataset.truth.populations.clouds", "dataset.truth.beta_variation=0.1")
    tree = run("model=multiband", "dataset.nside=32", "sampler.draws=200", *one)
    assert "no evidence for 2 populations" in findings_of(tree).statements[0]


@needs_mpi
@pytest.mark.slow
def test_ranks_change_no_bit(run, cache, tmp_path):
    job = (
        "+experiment=multiband",
        "dataset.nside=16",
        "sampler.draws=50",
        "model.bands=[ghz217,ghz353,ghz857]",
    )
    done = launch(2, *job, cache, f"output={tmp_path}")
    assert (done.returncode, done.stderr) == (0, "")
    assert_same_bits(dustsep.open_result(tmp_path), run(*job))


def spatial_fits(label, seed=0):
    random = np.random.default_rng(seed)
    x = random.lognormal(0.2, 0.3, len(label))
    y = random.normal(np.take([0.10, 0.11], label) * x, 0.005)
    posterior = LinePosterior(Points.checked(x, y, 0, 0.003), Lines())
    settings = Hmc(draws=150, chains=2)
    plain = MixtureJob(posterior, settings, 0, "").run()
    return plain, with_spatial_prior(plain, posterior, settings, random)


def test_the_spatial_prior_halves_the_mislabels_and_finds_no_coupling_in_a_shuffle():
    label = (nested_map(random_alm(8, slope=0), 32) > 0.5).astype(int)
    plain, spatial = spatial_fits(label)
    before, after = (((fit.probability[1] > 0.5) != label).mean() for fit in (plain, spatial))
    shuffled = spatial_fits(np.random.default_rng(1).permutation(label))[1].draws["coupling"].mean()
    assert after < before / 2
    assert before > 0.05
    assert spatial.draws["slope"].mean(axis=(0, 1)) == pytest.approx([0.10, 0.11], abs=1e-3)
    assert abs(shuffled) < 0.05


def test_a_spatial_run_keeps_the_plain_fit_beside_it(run):
    tree = run("+experiment=spatial", "dataset.nside=32", "sampler.draws=100")
    own, plain = tree["mixture/ghz857_x_ghz353"], tree["mixture_models/ghz857_x_ghz353/k2"]
    assert own["coupling"] > 0.5
    assert own["ln_evidence"] == plain["ln_evidence"]
    assert (
        own["probability"].max("population").mean() > plain["probability"].max("population").mean()
    )


@pytest.mark.slow
def test_a_population_too_many_is_found_empty_and_the_rest_converge(run):
    job = (
        "model=multiband",
        "dataset.nside=32",
        "model.fit_rival=false",
        "threads=2",
    )
    two, three = (run(*job, f"model.populations={count}")["multiband"] for count in (2, 3))
    filled = three["probability"].sum("pixel").values > 5
    assert (filled.sum(), bool(three["converged"])) == (2, True)
    ours, theirs = three["posterior/slope"][:, :, filled], two["posterior/slope"]
    assert (
        abs(ours.values.mean((0, 1)) - theirs.values.mean((0, 1))) < 0.3 * theirs.values.std((0, 1))
    ).all()
    assert 5 < two["ln_evidence"] - three["ln_evidence"] < 20
