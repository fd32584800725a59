"""`dustsep.fit_mixture` on simulated points: recovery, coverage, evidence and refusals."""

from functools import partial

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp
from twin import line_densities, lines

import dustsep
from dustsep.populations.analysis import MixtureAnalysis
from dustsep.populations.paper.points import Plane
from dustsep.populations.points import Points
from dustsep.populations.settings import Lines
from dustsep.sampling.hmc import Hmc
from dustsep.sampling.nested import Dynesty

fit_mixture = partial(dustsep.fit_mixture, fit_rival=False)
paper_fit = partial(fit_mixture, likelihood="paper")
either_likelihood = pytest.mark.parametrize("likelihood", ["conditional", "paper"])

TWO = {
    "counts": [700, 300],
    "slopes": [0.1, 0.16],
    "offsets": [0.02, 0.0],
    "scatters": [0.004, 0.008],
}
THREE = {"counts": [500, 300, 200], "slopes": [0.1, 0.16, 0.25], "offsets": 0.02, "scatters": 0.005}


def mean(fit, name):
    return fit["posterior"][name].mean(["chain", "draw"]).values


def test_the_papers_section_3():
    found = {True: [], False: []}
    for seed in range(10):
        arrays = lines(seed, [2000, 200], [0.10, 0.12])[:4]
        for is_fitted, slopes in found.items():
            fit = paper_fit(
                *arrays, scatter="none", offset=False, fit_fractions=is_fitted, draws=200
            )
            slopes.append(mean(fit, "slope"))
    print({key: np.mean(slopes, axis=0) for key, slopes in found.items()})
    assert np.mean(found[True], axis=0) == pytest.approx([0.10, 0.12], abs=0.001)
    assert np.mean(found[False], axis=0) == pytest.approx([0.097, 0.107], abs=0.001)


@either_likelihood
def test_layout_labels_and_missing_points(likelihood):
    x, y, sigma_x, sigma_y, labels = lines(0, **TWO)
    x[:3], sigma_y[3] = np.nan, np.inf
    fit = fit_mixture(
        x,
        np.ma.masked_array(y, np.arange(1000) == 4),
        sigma_x,
        sigma_y,
        chains=2,
        draws=300,
        likelihood=likelihood,
    )
    assert fit["posterior"]["slope"].sizes == {"chain": 2, "draw": 300, "population": 2}
    assert (fit["points"], fit["missing_points"], fit["converged"]) == (995, 5, True)
    probability, significance = (fit[name].values for name in ("probability", "significance"))
    assert np.isnan(probability[:, :5]).all()
    assert probability[:, 5:].sum(axis=0) == pytest.approx(1)
    assert np.mean(probability[:, 5:].argmax(axis=0) == labels[5:]) > 0.8
    assert np.isfinite(significance[:, 5:]).all()
    assert significance[0, 5:] == pytest.approx(np.sqrt(probability[0, 5:] / probability[1, 5:]))
    assert fit["log10_evidence"] == pytest.approx(float(fit["ln_evidence"]) / np.log(10))


def test_evidence_of_one_line_matches_quadrature():
    arrays = lines(1, [300], [0.3], offsets=0.1, scatters=0.02, uneven=0.3)[:4]
    fit, points = paper_fit(*arrays, populations=1), Plane.of(Points.of_arrays(*arrays))
    draws = fit["posterior"]
    draws = np.arctan(draws["slope"].values), draws["offset"].values, draws["variance"].values
    axes = [
        np.linspace(each.mean() - 7 * each.std(), each.mean() + 7 * each.std(), 31)
        for each in draws
    ]
    angle, offset, variance = (mesh.ravel() for mesh in np.meshgrid(*axes))
    values = np.log(line_densities(points, np.tan(angle), offset, variance[:, None])).sum(axis=1)
    values += stats.truncnorm(-2, 2).logpdf(offset) - np.log(
        np.pi / 2 * 2 * (points.x.var() + points.y.var())
    )
    exact = logsumexp(values) + np.log([axis[1] - axis[0] for axis in axes]).sum()
    assert fit["ln_evidence_error"] < 0.03
    assert float(fit["ln_evidence"]) == pytest.approx(
        exact, abs=3 * float(fit["ln_evidence_error"])
    )


def test_evidence_of_two_overlapping_lines_matches_quadrature():
    """The two labellings run into each other here, so neither 1 nor 2! is the right factor."""
    arrays = lines(2, [30, 30], [0.10, 0.108])[:4]
    fit = paper_fit(*arrays, scatter="none", offset=False, fit_fractions=False)
    points = Plane.of(Points.of_arrays(*arrays))
    angles = np.linspace(0.07, 0.14, 200)
    each = line_densities(points, np.tan(angles), np.zeros(200), 0.0)
    exact = logsumexp(np.log((each[:, None] + each) / 2).sum(axis=2)) + 2 * np.log(
        (angles[1] - angles[0]) / (np.pi / 2)
    )
    assert float(fit["ln_evidence"]) == pytest.approx(
        exact, abs=3 * float(fit["ln_evidence_error"])
    )


@pytest.mark.parametrize(
    "truth", [{"counts": [1000], "slopes": [0.1], "scatters": 0.005}, TWO, THREE]
)
def test_evidence_prefers_the_true_number(truth):
    arrays, true = lines(3, **truth)[:4], len(truth["counts"])
    fits = {
        count: paper_fit(*arrays, populations=count, draws=400)
        for count in (1, 2, 3, 4)
        if count <= true + 1
    }
    assert max(fits, key=lambda count: float(fits[count]["ln_evidence"])) == true
    assert fits[true + 1]["empty"].sum() == 1
    assert not fits[true]["empty"].any()


@pytest.mark.slow
@pytest.mark.parametrize(("truth", "count"), [(TWO, 2), (THREE, 3), (TWO, 3)])
@either_likelihood
def test_the_two_methods_agree(truth, count, likelihood):
    arrays = lines(4, **truth)[:4]
    hmc, nested = (
        fit_mixture(*arrays, populations=count, sampler=name, likelihood=likelihood)
        for name in ("hmc", "dynesty")
    )
    error = np.hypot(hmc["ln_evidence_error"], nested["ln_evidence_error"])
    print(count, float(hmc["ln_evidence"]), float(nested["ln_evidence"]), float(error))
    assert abs(hmc["ln_evidence"] - nested["ln_evidence"]) < 3 * error
    width = hmc["posterior"]["slope"].std(["chain", "draw"]).values
    assert (np.abs(mean(hmc, "slope") - mean(nested, "slope")) < 0.3 * width)[
        ~hmc["empty"].values
    ].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truth", "is_found"),
    [({"counts": [300], "slopes": [0.1], "scatters": 0.005}, True), (THREE, False)],
)
def test_dynesty_from_the_prior_is_right_or_says_that_it_is_not(truth, is_found):
    points = Points.of_arrays(*lines(4, **truth)[:4])
    model = Lines(populations=len(truth["counts"]), likelihood="paper")
    job = MixtureAnalysis(points, model, Dynesty(guided=False, live_points=100), 0, "test").job(
        model
    )
    assert job.run().converged == is_found


@pytest.mark.slow
@either_likelihood
def test_intervals_cover_as_often_as_they_claim(likelihood):
    truth = {
        "slope": [0.1, 0.16],
        "offset": [0.02, 0.0],
        "variance": [0.004**2, 0.008**2],
        "fraction": [0.7, 0.3],
    }
    ranks = []
    for seed in range(200):
        counts = np.random.default_rng(seed).multinomial(2000, truth["fraction"])
        # x is far less noisy than its spread: the paper's likelihood is biased otherwise.
        arrays = lines(seed, **TWO | {"counts": counts}, sigma=(0.002, 0.004), uneven=0.2)[:4]
        arrays = np.random.default_rng(seed).permutation(
            np.broadcast_arrays(*arrays), axis=1
        )  # no patches
        posterior = fit_mixture(*arrays, chains=2, draws=200, seed=seed, likelihood=likelihood)[
            "posterior"
        ]
        ranks.append(
            [(posterior[name].values < true).mean(axis=(0, 1)) for name, true in truth.items()]
        )
    distance = 2 * np.abs(np.array(ranks) - 0.5)
    print((distance < 0.68).mean(axis=0), (distance < 0.95).mean(axis=0))
    assert (distance < 0.68).mean(axis=0) == pytest.approx(0.68, abs=0.1)
    assert (distance < 0.95).mean(axis=0) == pytest.approx(0.95, abs=0.05)
    assert (distance < 0.68).mean() == pytest.approx(0.68, abs=0.05)


@either_likelihood
def test_outliers_do_not_capture_a_population(likelihood):
    x, y, sigma_x, sigma_y, _ = lines(5, [1500, 500], [0.1, 0.125], scatters=0.003)
    y[::25] += np.random.default_rng(0).exponential(0.5, 80)
    captured, guarded = (
        fit_mixture(x, y, sigma_x, sigma_y, outliers=on, draws=300, likelihood=likelihood)
        for on in (False, True)
    )
    assert mean(captured, "variance").max() > 0.01
    assert mean(guarded, "slope") == pytest.approx([0.1, 0.125], abs=0.004)
    assert np.median(guarded["outlier_probability"][::25]) > 0.99


def test_scatter_along_x_and_y_gives_the_two_regressions():
    x, y, sigma_x, sigma_y, _ = lines(6, [3000], [0.5], scatters=0.1)
    fit, covariance = paper_fit(x, y, sigma_x, sigma_y, populations=1, draws=100), np.cov(x, y)
    assert fit["slope_along_y"].item() == pytest.approx(
        covariance[0, 1] / covariance[0, 0], rel=2e-3
    )
    assert fit["slope_along_x"].item() == pytest.approx(
        covariance[1, 1] / covariance[0, 1], rel=2e-3
    )


def test_a_posterior_against_its_bound_is_named():
    x, y, sigma_x, sigma_y, _ = lines(7, [500], [0.3], offsets=2.05, scatters=0.02)
    assert paper_fit(x, y, sigma_x, sigma_y, populations=1).attrs["at_bounds"] == [
        "offset of population 0 is at its upper prior bound"
    ]
    freed = paper_fit(x, y, sigma_x, sigma_y, populations=1, priors={"offset_limit": 5})
    assert freed.attrs["at_bounds"] == []
    assert mean(freed, "offset") == pytest.approx(2.05, abs=0.01)


@pytest.mark.parametrize("seed", range(3))
@either_likelihood
def test_a_rival_maximum_is_kept_in_view(seed, likelihood):
    """Three parallel lines, mirrored about the middle one, which two can share in either way."""
    x, y, *_ = lines(8, [60, 60], [0.1, 0.1], offsets=[0.0, 0.1], sigma=(1e-4, 0.005))
    mirrored = np.concatenate([x, x]), np.concatenate([y, 0.2 * x - y])
    fit = fit_mixture(
        *mirrored, 1e-4, 0.005, draws=200, seed=seed, likelihood=likelihood, fit_rival=False
    )
    masses = fit["maximum_log_mass"].values
    if likelihood == "paper":
        assert fit["rival_maxima"] >= 1
        assert masses[1] > -10
    else:  # a narrow line inside a wide one beats both
        assert fit["ml_offset"].values == pytest.approx([0, 0], abs=0.01)
        assert masses[1] == pytest.approx(masses[2], abs=0.01)


def test_the_conditional_evidence_matches_quadrature():
    x, y, *_ = lines(1, [200], [0.3], offsets=0.1, sigma=(0, 0.02))
    model = Lines(populations=1, scatter="none")
    points = Points.of_arrays(x, y, 0, 0.02)
    jobs = [MixtureAnalysis(points, model, Hmc(), seed, "").job(model) for seed in range(64)]
    steps = np.linspace(-0.6, 0.6, 121)
    grid = np.dstack(np.meshgrid(steps, steps)).reshape(-1, 2)
    line = jobs[0].posterior.values(grid)
    values = stats.norm(line["offset"] + line["slope"] * x, 0.02).logpdf(y).sum(axis=1)
    exact = logsumexp(values + stats.norm(0, 3).logpdf(grid).sum(axis=1)) + 2 * np.log(0.01)
    for estimate in (lambda job: job.run().evidence, lambda job: job.rough_evidence()):
        pulls = [(each.log_value - exact) / each.error for each in map(estimate, jobs)]
        assert abs(np.mean(pulls)) < 3 / np.sqrt(len(jobs))
        assert 0.5 < np.std(pulls) < 1.6


def test_errors_allow_for_slopes_that_vary_in_patches():
    pulls = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        x, slopes = random.lognormal(0, 0.4, 6000), np.repeat(random.normal(0.1, 0.002, 60), 100)
        fit = fit_mixture(x, random.normal(slopes * x, 0.002), 0, 0.002, populations=1, draws=100)
        pulls.append(float((fit["posterior/slope"].mean() - 0.1) / fit["posterior/slope"].std()))
    assert 0.5 < np.sqrt(np.mean(np.square(pulls))) < 1.5


X = np.linspace(0, 1, 50)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X[:7], X[:7], 0.1, 0.1), {}, "7 usable points cannot constrain 12 parameters"),
        ((X, X, 0.1, 0.1), {"priors": {"offset_limit": 5}}, "belong to likelihood=paper"),
        ((X * np.nan, X, 0.1, 0.1), {}, "0 usable points"),
        ((X, X[1:], 0.1, 0.1), {}, "one length"),
        ((X, X, X[1:], 0.1), {}, "one length"),
        ((X, X * 0 + 1, 0.1, 0.1), {}, "y is constant"),
        ((X, X, 0.1, -X), {}, "noise is negative"),
        ((X, X, 0, 0), {}, "no noise"),
        ((X, "abc", 0.1, 0.1), {}, "y must be an array of numbers"),
        ((X, X, 0.1, 0.1), {"populations": 0}, "populations = 0"),
        ((X, X, 0.1, 0.1), {"scater": "none"}, "Did you mean scatter"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(dustsep.UserError, match=message):
        fit_mixture(*arguments, **options)
