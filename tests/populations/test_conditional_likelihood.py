"""The default mixture's kernel and prior, against SciPy's Gaussians one pixel at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp
from twin import band_sky, lines

from dustsep.cluster.team import Team
from dustsep.populations.conditional.frame import DEEPEST
from dustsep.populations.conditional.posterior import ConditionalPosterior
from dustsep.populations.points import Points
from dustsep.populations.settings import Lines, Priors

models = st.builds(
    Lines,
    populations=st.integers(1, 3),
    scatter=st.sampled_from(["constant", "proportional", "none"]),
    offset=st.booleans(),
    fit_fractions=st.booleans(),
    fraction_trend=st.booleans(),
    outliers=st.booleans(),
    priors=st.just(Priors()),
)


def posterior_and_position(model, bands, seed):
    values, variance, _ = band_sky(seed, 203, x_noise=0.05, missing=0.1 * (bands > 1))
    random, response = np.random.default_rng(seed), np.array([0, 5e-4, 1e-3, 2e-3, 7e-3])
    shared = random.uniform(0.5, 1, 203)
    points = Points.of_axes(
        values[: bands + 1],
        (variance + np.outer(response**2, shared))[: bands + 1],
        None,
        shared_variance=shared,
        shared_response=response[: bands + 1],
    )
    posterior = ConditionalPosterior(points, model)
    return posterior, posterior.layout.prior[0] + 0.2 * random.normal(size=posterior.size)


def dense_terms(posterior, z):
    """ln(fraction × density) over (line, point), from the parameters that users are given."""
    points, frame, model, own = (
        posterior.points,
        posterior.frame,
        posterior.model,
        posterior.values(z),
    )
    mean, spread = points.brightness
    response, is_seen = points.shared_response[1:], np.isfinite(points.values[1:])
    shared = points.shared_variance * (len(response) > 1)
    noise = points.variance[1:] - np.outer(response**2, shared)
    if model.scatter != "none":  # the deepest pixels take the noise of the next
        floors = [np.quantile(row[seen], DEEPEST) for row, seen in zip(noise, is_seen, strict=True)]
        noise, spread = (
            np.maximum(noise.T, floors).T,
            np.maximum(spread, np.quantile(spread, DEEPEST)),
        )
    table, unit = posterior.tables(z), frame.unit[1:]
    growth = posterior._matrices(table[:-1])[1] * np.outer(unit, unit)
    odds = table[:, -2:] @ [np.ones(len(mean)), frame.level]
    terms = odds - logsumexp(odds, axis=0)
    for line, point in np.ndindex(model.populations, len(mean)):
        slope, seen = own["slope"][line], is_seen[:, point]
        covariance = own["covariance"][line] + growth[line] * (
            frame.growth[point] - frame.growth.mean()
        )
        covariance += np.diag(noise[:, point]) + spread[point] * np.outer(slope, slope)
        covariance += shared[point] * np.outer(response, response)
        centre = own["offset"][line] + slope * mean[point]
        law = stats.multivariate_normal(centre[seen], covariance[np.ix_(seen, seen)])
        terms[line, point] += law.logpdf(points.values[1:, point][seen])
    residuals, widths = frame.residuals * unit[:, None], 10 * frame.rough_rms * unit[:, None]
    terms[-1] += (stats.cauchy.logpdf(residuals, scale=widths) * is_seen).sum(axis=0)
    return terms[: model.populations + model.outliers]


@settings(max_examples=25)
@given(models, st.sampled_from([1, 2, 4]), st.integers(0, 1000))
def test_the_likelihood_and_the_shares_are_scipys(model, bands, seed):
    posterior, z = posterior_and_position(model, bands, seed)
    terms = dense_terms(posterior, z)
    expected = logsumexp(terms, axis=0)
    # The kernel reads the residuals in single precision.
    assert posterior.likelihood(z)[0] == pytest.approx(expected.sum(), rel=1e-6, abs=1e-3)
    assert posterior.shares(z[None])[0] == pytest.approx(np.exp(terms - expected), abs=1e-4)
    prior = stats.norm(*posterior.layout.prior).logpdf(z).sum()
    assert posterior(z)[0] - posterior.likelihood(z)[0] == pytest.approx(prior)


@settings(max_examples=40)
@given(models, st.sampled_from([1, 2, 4]), st.integers(0, 1000))
def test_the_gradient_matches_differences(model, bands, seed):
    posterior, z = posterior_and_position(model, bands, seed)
    given_labels, set_labels = posterior.given_labels()
    set_labels(np.arange(len(posterior.points)) % model.populations)
    for density in (posterior, posterior.likelihood, *[given_labels] * (not model.outliers)):
        steps = 1e-5 * np.eye(len(z))
        differences = [(density(z + step)[0] - density(z - step)[0]) / 2e-5 for step in steps]
        assert density(z)[1] == pytest.approx(differences, rel=1e-4, abs=1e-3)


def test_a_scatter_that_vanishes_at_one_pixel_gains_nothing():
    x, y, *_ = lines(0, [500], [0.1], scatters=0.01)
    posterior = ConditionalPosterior(Points.of_arrays(x, y, 0, 0.005), Lines())
    sound, odd = np.zeros((2, posterior.size))
    sound[4] = odd[4] = 8
    odd[8:10] = 8, -13  # the second line's variance at the brightest pixel rounds to 0
    assert posterior.likelihood(odd)[0] < posterior.likelihood(sound)[0] + 1


def test_many_points_sum_in_pieces_that_threads_do_not_change():
    x, y, *_ = lines(0, [300_001], [0.5], sigma=(0, 0.05))
    points, model = Points.of_arrays(x, y, 0, 0.05), Lines(populations=1, scatter="none")
    one, two = (ConditionalPosterior(points, model, Team(threads)) for threads in (1, 2))
    z = np.array([0.01, -0.02])
    line = one.values(z)
    expected = stats.norm(line["offset"] + line["slope"] * x, 0.05).logpdf(y).sum()
    assert one.likelihood(z)[0] == pytest.approx(expected, abs=1e-3)
    assert (one(z)[0], one(z)[1].tobytes()) == (two(z)[0], two(z)[1].tobytes())


@settings(max_examples=20, deadline=None, derandomize=True)
@given(models, st.sampled_from([1, 4]), st.integers(0, 99))
def test_the_density_is_the_same_without_its_gradient(model, bands, seed):
    posterior, z = posterior_and_position(model, bands, seed)
    assert posterior.log_density(z) == pytest.approx(posterior(z)[0], rel=1e-12)


def test_an_all_but_singular_line_cannot_gain_by_rounding():
    values, variance, _ = band_sky(0, 203, x_noise=0.05)
    even = np.broadcast_to(variance.mean(axis=1, keepdims=True), variance.shape)
    posterior = ConditionalPosterior(Points.of_axes(values, even, None), Lines())
    z, random = posterior.layout.prior[0], np.random.default_rng(0)
    positions = np.tile(z, (10_000, 1))
    triangles = posterior.by_line(positions)[:, 1, 8:-2]
    triangles += 30 * random.standard_normal(triangles.shape)
    highest = max(posterior.likelihood(each)[0] for each in positions)
    assert highest < posterior.likelihood(z)[0] + 10 * len(posterior.points)
