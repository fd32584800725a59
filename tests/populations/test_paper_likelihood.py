"""The paper's kernel and prior, against its formulas in plain NumPy."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from twin import line_densities, lines

from dustsep.cluster.team import Team
from dustsep.populations.paper.posterior import PaperPosterior
from dustsep.populations.points import Points
from dustsep.populations.settings import Lines

PaperLines = partial(Lines, likelihood="paper")
models = st.builds(
    PaperLines,
    populations=st.integers(1, 4),
    scatter=st.sampled_from(["constant", "proportional", "none"]),
    offset=st.booleans(),
    fit_fractions=st.booleans(),
    fraction_trend=st.booleans(),
    outliers=st.booleans(),
    noise_projection=st.sampled_from(["exact", "paper"]),
    priors=st.just(Lines().priors),
)


def posterior_and_position(model, seed, count=301, team=None):
    arrays = lines(seed, [count], [0.5], scatters=0.05, sigma=(0.1, 0.05), uneven=0.4)[:4]
    posterior = PaperPosterior(Points.of_arrays(*arrays), model, team or Team())
    random, size = np.random.default_rng(seed), model.populations
    ranges = [(0.4, 0.6), (-0.05, 0.05), (1e-3, 5e-3), (1e-3, 9e-3), (-0.5, 0.9), (0.2, 1)]
    z = posterior.priors.position(np.transpose([random.uniform(*r, size) for r in ranges]))
    if model.has_trend:
        posterior.by_line(z)[:, -2] = random.normal(size=size)
    return posterior, z


@settings(max_examples=60)
@given(models, st.integers(0, 1000))
def test_likelihood_and_shares_are_the_papers(model, seed):
    posterior, z = posterior_and_position(model, seed)
    values, points = posterior.values(z), posterior.plane
    variance = values["variance"][:, None]
    if model.scatter == "proportional":
        stretch = np.median(
            points.thinned(63).stretch(values["slope"][:, None]), axis=1, keepdims=True
        )
        variance = (
            variance
            + stretch * (values["spread"][:, None] * (points.x - values["pivot"][:, None])) ** 2
        )
    densities = line_densities(
        points, values["slope"], values["offset"], variance, paper=model.noise_projection == "paper"
    )
    fractions = values["fraction"][:, None]
    if model.has_trend:
        low, high = np.quantile(points.x, [0.1, 0.9])
        deviation = (points.x - (low + high) / 2) / (high - low) * 2.563
        tilt, log_odds = posterior.by_line(z)[:, -2:].T[..., None]
        odds = np.exp(log_odds + tilt * deviation / np.sqrt(1 + deviation**2 / 9))
        fractions = odds / odds.sum(axis=0) * fractions.sum()
        assert values["fraction"] == pytest.approx(fractions.mean(axis=1), abs=2e-3)
    densities *= fractions
    if model.outliers:
        slope, offset, scatter = posterior.priors.rough_line
        stretch = np.sqrt(points.stretch(slope))
        cauchy = stats.cauchy.pdf(
            stretch * (points.y - offset - slope * points.x), scale=10 * scatter * stretch
        )
        densities = np.vstack([densities, values["outlier_fraction"] * cauchy])
    assert posterior.likelihood(z)[0] == pytest.approx(
        np.log(densities.sum(axis=0)).sum(), abs=1e-7
    )
    assert posterior.shares(z[None])[0] == pytest.approx(
        densities / densities.sum(axis=0), abs=1e-9
    )


@settings(max_examples=60)
@given(models, st.integers(0, 1000))
def test_gradient_matches_differences(model, seed):
    posterior, z = posterior_and_position(model, seed)
    for density in (posterior, posterior.likelihood):
        differences = [
            (density(z + step)[0] - density(z - step)[0]) / 2e-5 for step in 1e-5 * np.eye(len(z))
        ]
        assert density(z)[1] == pytest.approx(differences, rel=1e-5, abs=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        PaperLines(),
        PaperLines(populations=3, scatter="none", offset=False, outliers=True),
        PaperLines(scatter="none", offset=False, fraction_trend=True),
    ],
)
def test_prior_is_normalised_and_is_what_the_cube_gives(model):
    posterior, _ = posterior_and_position(model, 0, count=20)
    random = np.random.default_rng(0)
    wide = stats.logistic(scale=1.1)
    z = wide.rvs((30_000, posterior.size), random_state=random)
    log_prior = [posterior(each)[0] - posterior.likelihood(each)[0] for each in z]
    weights = np.exp(log_prior - wide.logpdf(z).sum(axis=1))
    assert weights.mean() == pytest.approx(1, abs=0.04)
    cubes = random.random((4000, posterior.parameter_count))
    values = posterior.values(np.array([posterior.from_cube(cube) for cube in cubes]))
    shares = values["fraction"] / values["fraction"].sum(axis=1, keepdims=True)
    expected = [
        (np.arctan(values["slope"]), stats.uniform(0, np.pi / 2)),
        (shares, stats.beta(1, model.populations - 1)),
    ]
    if model.has_trend:
        expected[1] = (values["tilt"], stats.norm(0, 0.5**0.5))
    expected += [(values["offset"], stats.truncnorm(-2, 2))] * model.offset
    assert all(
        stats.kstest(column, law.cdf).pvalue > 1e-3 for drawn, law in expected for column in drawn.T
    )


def test_many_points_sum_in_pieces_that_threads_do_not_change():
    (one, z), (two, _) = (
        posterior_and_position(PaperLines(), 0, 300_001, Team(threads)) for threads in (1, 2)
    )
    values = one.values(z)
    densities = line_densities(
        one.plane, values["slope"], values["offset"], values["variance"][:, None]
    )
    assert one.likelihood(z)[0] == pytest.approx(
        np.log(values["fraction"] @ densities).sum(), abs=1e-4
    )
    assert one(z)[0] == two(z)[0]
    assert one(z)[1].tobytes() == two(z)[1].tobytes()
