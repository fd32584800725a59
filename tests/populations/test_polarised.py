"""The mixture in Q and U, on arrays and on maps."""

import numpy as np
import pytest
from polarised_skies import (
    BETAS,
    in_another_frame,
    noise_of,
    pair_of,
    sky_of,
    slope_of,
    turn,
    write_dataset,
)

import dustsep
from dustsep.errors import UserError
from dustsep.populations.polarised.projection import covariance_of
from dustsep.populations.polarised.vectors import true_vectors
from dustsep.report.findings import findings_of

TRUE_SLOPES = slope_of(217, np.array(BETAS))
BRIEF = {"chains": 2, "draws": 400}
IN_QU = ("dataset=mine", "mask=full", "model.stokes=QU", "sampler.draws=300")
PAIR = (*IN_QU, "model=mixture", "model.offset=false", "model.pairs=[[ghz353,ghz217]]")
ONE_LINE = (*PAIR, "model.populations=1", "model.compare=[]")


def pulls(node, truth):
    slope = node["posterior/slope"].values
    return (slope.mean(axis=(0, 1)) - truth) / slope.std(axis=(0, 1))


def test_true_vectors_are_those_of_a_wiener_filter_on_a_gaussian_sky():
    random, count = np.random.default_rng(0), 6000
    draw, sigma, correlation = noise_of(0.8, count, random)
    seen, noise = random.normal(size=(2, count)) + draw, covariance_of(sigma**2, correlation)
    gain = np.linalg.inv(np.eye(2) + noise.T)
    true = true_vectors(seen, noise)
    assert np.std(true.mean - np.einsum("pij,jp->ip", gain, seen)) < 0.04
    assert np.std(true.covariance.T - gain @ noise.T) < 0.04


def test_two_populations_are_found_in_any_frame():
    sky = sky_of("two")
    arguments = pair_of(sky, 0.05, 0.05)
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, len(sky.beta))
    fit, turned = (
        dustsep.fit_mixture(**each, ordering="nested", spatial=False, **BRIEF)
        for each in (arguments, in_another_frame(arguments, angles))
    )
    assert fit.attrs["verdict"] == turned.attrs["verdict"] == "2 populations"
    assert np.abs(pulls(fit, TRUE_SLOPES)).max() < 3
    assert not fit["posterior/offset"].values.any()
    assert fit["across_chi2"] == pytest.approx(1, abs=0.08)
    for name in ("ml_slope", "ln_likelihood", "across_chi2"):
        assert turned[name].values == pytest.approx(fit[name].values, rel=1e-6)
    assert turned["probability"].values == pytest.approx(fit["probability"].values, abs=0.02)


@pytest.mark.parametrize(("kind", "rms"), [("one", 0.05), ("smooth", 0.05), ("one", 1.0)])
def test_one_population_gives_no_claim(kind, rms):
    fit = dustsep.fit_mixture(**pair_of(sky_of(kind), rms, rms), ordering="nested", **BRIEF)
    assert fit.attrs["verdict"] == "one population"
    assert abs(pulls(fit, TRUE_SLOPES[0])) < 3


def test_noise_in_x_biases_no_slope_and_is_in_its_error():
    """Least squares gives half of this slope."""
    fits = [
        dustsep.fit_mixture(
            **pair_of(sky_of("one"), 1, 0.3, seed), populations=1, chains=2, draws=100
        )
        for seed in range(10)
    ]
    slopes = [fit["posterior/slope"].mean() for fit in fits]
    assert np.mean(slopes) == pytest.approx(TRUE_SLOPES[0], rel=0.02)
    assert np.mean(np.square([pulls(fit, TRUE_SLOPES[0]) for fit in fits])) < 1.5


def test_lengths_that_are_narrower_than_any_ring_keep_their_scale():
    random, true = np.random.default_rng(0), np.ones((2, 10_000))
    for rms in (0.3, 0.35, 0.4):
        draw, sigma, correlation = noise_of(rms, true.shape[1], random)
        mean = true_vectors(true + draw, covariance_of(sigma**2, correlation)).mean
        assert np.sum(true * mean) / np.sum(mean**2) == pytest.approx(1, abs=0.006)


def test_the_spatial_prior_is_the_default_and_labels_faint_pixels_better():
    sky = sky_of("two")
    is_faint = np.hypot(*sky.dust) < np.median(np.hypot(*sky.dust))
    arguments = pair_of(sky, 0.1, 0.1) | BRIEF | {"ordering": "nested", "fit_rival": False}
    plain, spatial = (dustsep.fit_mixture(**arguments, **own) for own in ({"spatial": False}, {}))
    before, after = (
        ((fit["probability"].values[1] > 0.5) != sky.label)[is_faint].mean()
        for fit in (plain, spatial)
    )
    assert after < 0.7 * before
    assert np.abs(pulls(spatial, TRUE_SLOPES)).max() < 3


def test_patches_in_which_one_band_is_turned_are_no_population():
    sky = sky_of("one")
    arguments = pair_of(sky, 0.03, 0.03)
    arguments["y"] = turn(arguments["y"], 0.7 * sky_of("two").label)
    fit = dustsep.fit_mixture(**arguments, ordering="nested", spatial=False, **BRIEF)
    assert fit["populations_found"] == 0
    assert "angle differs between the bands" in fit.attrs["verdict_reason"]
    assert fit["across_chi2"] > 10


def test_missing_points_are_left_out_and_a_reference_may_have_no_noise():
    sky = sky_of("one")
    arguments = pair_of(sky, 0, 0.2)
    arguments["x"][0, :5] = arguments["y"][1, 5:12] = np.nan
    fit = dustsep.fit_mixture(**arguments, populations=1, **BRIEF)
    assert fit["missing_points"] == 12
    assert np.isnan(fit["probability"].values[0, :12]).all()
    assert abs(pulls(fit, TRUE_SLOPES[0])) < 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stokes": "I"}, "needs stokes"),
        ({"stokes": "IQU"}, "stokes is I or QU"),
        ({"x": np.ones(3072)}, "with Q first"),
        ({"sigma_y": [1, 2, 3]}, "sigma_y has shape"),
        ({"sigma_x": -1}, "negative"),
        ({"correlation_y": 1.5}, "between -1 and 1"),
        ({"sigma_x": 5}, "hardly above their noise"),
        ({"offset": True}, "pass through zero"),
        ({"likelihood": "paper"}, "for intensity"),
        ({"spatial": True}, "needs whole maps"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(UserError, match=message):
        dustsep.fit_mixture(**pair_of(sky_of("one"), 0.1, 0.1) | change)


@pytest.fixture(scope="module")
def two_in_maps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    return write_dataset(folder, sky_of("two"), 0.06, cmb_rms=0.3, cmb_map=1)


def test_all_bands_find_two_populations_under_the_cmb(run, two_in_maps):
    tree = run(
        *IN_QU, "model=multiband", "model.subtract_cmb=false", "sampler.draws=600", **two_in_maps
    )
    node, posterior = tree["multiband"], tree["multiband/posterior"]
    assert (node.attrs["verdict"], node.attrs["reference"]) == ("2 populations", "ghz353")
    truth = slope_of(np.array([143, 217]), np.array(BETAS)[:, None])
    assert np.abs(pulls(node, truth)).max() < 3.5
    beta = posterior["beta"].values
    assert (np.abs(beta.mean(axis=(0, 1)) - BETAS) < 3 * beta.std(axis=(0, 1))).all()
    assert node["across_chi2"].values == pytest.approx(1, abs=0.1)
    assert node["coupling"] > 0.5
    assert np.mean((node["probability"].values[1] > 0.5) == sky_of("two").label) > 0.9


def test_a_dataset_with_both_fits_the_one_that_is_chosen(run, two_in_maps):
    both = run(*PAIR, "model.spatial=false", **two_in_maps)["mixture/ghz353_x_ghz217"]
    alone = run(
        *ONE_LINE,
        "model.populations=2",
        "model.fit_rival=false",
        "model.spatial=false",
        "dataset.stokes=QU",
        **two_in_maps,
    )
    assert both.attrs["verdict"] == "2 populations"
    assert np.abs(pulls(both, TRUE_SLOPES)).max() < 3
    assert alone["mixture/ghz353_x_ghz217/ml_slope"].values == pytest.approx(
        both["ml_slope"].values, rel=1e-4
    )
    tree = run(*ONE_LINE, "model.stokes=I", "model.use_reference=false", **two_in_maps)
    assert abs(pulls(tree["mixture/ghz353_x_ghz217"], TRUE_SLOPES[0])) < 3
    assert "For Q and U, set model.stokes=QU" in " ".join(findings_of(tree).statements)


@pytest.mark.parametrize(
    ("cmb_map", "note"),
    [(None, "has no `cmb`"), (1, "was taken off"), (-1, "would raise its rms")],
)
def test_the_cmb_biases_no_slope(run, tmp_path, cmb_map, note):
    """Taken for dust, this CMB would steepen the line by 4σ or more."""
    dataset = write_dataset(tmp_path, sky_of("one"), 0.1, cmb_rms=0.6, cmb_map=cmb_map)
    tree = run(*ONE_LINE, **dataset)
    node = tree["mixture/ghz353_x_ghz217"]
    assert abs(pulls(node, TRUE_SLOPES[0])) < 3
    assert (node["posterior/slope"].std() < 0.005 * TRUE_SLOPES[0]) == (cmb_map == 1)
    assert node["across_chi2"] == pytest.approx(1, abs=0.1)
    assert note in " ".join(findings_of(tree).statements)


def test_a_known_offset_is_taken_off_and_an_unknown_one_fails_the_null_test(run, two_in_maps):
    tree = run(*ONE_LINE, "dataset.bands.band217.monopole_u=0.05", **two_in_maps)
    assert "across the polarisation" in " ".join(findings_of(tree).cautions)
    assert not any("across" in each for each in findings_of(run(*ONE_LINE, **two_in_maps)).cautions)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["dataset.stokes=I"], "model.stokes is QU, but dataset.stokes is I"),
        (["dataset.stokes=QU", "model.stokes=I"], "Set model.stokes=QU"),
        (["model.pairs=[[ghz857,ghz353]]"], "ghz857 is no band or frequency with Q and U"),
        (["model.pairs=[[cmb,ghz353]]"], "cmb is no band"),
        (["model.stokes=I", "model.pairs=[[cmb_q,ghz353]]"], "has no cmb_q"),
        (["model.high_pass={sky_fraction:0.5}"], "filters intensity alone"),
        (["dataset.bands.band217.monopole_q=fit"], "cannot fit the offsets"),
    ],
)
def test_what_needs_an_intensity_is_refused(run, two_in_maps, change, message):
    with pytest.raises(UserError, match=message):
        run(*PAIR, *change, **two_in_maps)
