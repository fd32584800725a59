"""All bands at once, and the spatial prior, on skies whose labels are known."""

import numpy as np
import pytest
from helpers import assert_same_bits, configured, launch, needs_mpi, nested_map, random_alm
from twin import SLOPES, band_sky

import dustsep
from dustsep.populations.analysis import MixtureAnalysis
from dustsep.populations.points import Points
from dustsep.populations.settings import Lines
from dustsep.populations.spatial import with_spatial_prior
from dustsep.sampling.hmc import Hmc
from dustsep.simulate.skies import observation_of


def best_of(values, variance):
    analysis = MixtureAnalysis(Points.of_axes(values, variance, None), Lines(), Hmc(), 0, "")
    posterior, best = analysis.posterior(Lines()), analysis.search(Lines()).maxima[0].position
    order = np.argsort(posterior.values(best)["slope"][:, 0])
    return posterior.values(best)["slope"][order], posterior.shares(best[None])[0][order[1]]


def test_all_bands_mislabel_fewer_than_the_best_pair_with_calibrated_chances():
    values, variance, label = band_sky(0, 12_000)
    pairs = [
        dustsep.fit_mixture(
            values[0], y, variance[0] ** 0.5, noise**0.5, draws=50, fit_rival=False
        )["probability"].values[1]
        > 0.5
        for y, noise in zip(values[1:], variance[1:], strict=True)
    ]
    best_pair = min(min((each != label).mean(), (each == label).mean()) for each in pairs)
    chance = best_of(values, variance)[1]
    assert best_pair > 0.05
    assert ((chance > 0.5) != label).mean() < best_pair / 2
    for bin_number in range(5):
        members = np.minimum(chance * 5, 4).astype(int) == bin_number
        error = np.sqrt((chance * (1 - chance))[members].sum())
        assert label[members].sum() == pytest.approx(chance[members].sum(), abs=3.5 * error)


@pytest.mark.slow
def test_noise_in_the_reference_and_missing_bands_leave_no_bias():
    slopes = [best_of(*band_sky(seed, 150_000, 0.1, 0.05)[:2])[0] for seed in range(3)]
    assert np.mean(slopes, axis=0) == pytest.approx(SLOPES, rel=0.002)


def test_a_run_finds_the_labels_and_spectra(run, cache):
    job = ("model=multiband", "dataset.nside=32")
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
    assert node.attrs["verdict"] == "2 populations"


@pytest.mark.slow
def test_one_population_whose_spectrum_varies_is_not_taken_for_two(run):
    one = ("~dataset.truth.populations.clouds", "dataset.truth.beta_variation=0.1")
    tree = run("model=multiband", "dataset.nside=32", "sampler.draws=200", *one)
    assert tree["multiband/populations_found"] < 2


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


def spatial_fits(label, likelihood, seed=0):
    random = np.random.default_rng(seed)
    x = random.lognormal(0.2, 0.3, len(label))
    y = random.normal(np.take([0.10, 0.11], label) * x, 0.005)
    model, settings = Lines(likelihood=likelihood, fraction_trend=False), Hmc(draws=150, chains=2)
    job = MixtureAnalysis(Points.of_arrays(x, y, 0, 0.003), model, settings, 0, "").job(model)
    plain = job.run()
    return plain, with_spatial_prior(plain, job.posterior, settings, random)


@pytest.mark.parametrize("likelihood", ["conditional", "paper"])
def test_the_spatial_prior_halves_the_mislabels_and_finds_no_coupling_in_a_shuffle(likelihood):
    label = (nested_map(random_alm(8, slope=0), 32) > 0.5).astype(int)
    plain, spatial = spatial_fits(label, likelihood)
    before, after = (((fit.probability[1] > 0.5) != label).mean() for fit in (plain, spatial))
    shuffled = (
        spatial_fits(np.random.default_rng(1).permutation(label), likelihood)[1]
        .draws["coupling"]
        .mean()
    )
    assert after < before / 2
    assert before > 0.05
    assert spatial.draws["slope"].mean(axis=(0, 1)) == pytest.approx([0.10, 0.11], abs=1e-3)
    assert abs(shuffled) < 0.05


def test_a_spatial_run_keeps_the_plain_fit_beside_it(run):
    tree = run("+experiment=spatial", "dataset.nside=32", "sampler.draws=100")
    own, plain = tree["mixture/ghz857_x_ghz353"], tree["mixture_models/ghz857_x_ghz353/k2_notrend"]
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
