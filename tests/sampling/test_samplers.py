"""HMC, the climber and importance sampling, on densities whose answers are known."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln

from dustsep.sampling.density import Gaussian
from dustsep.sampling.diagnostics import diagnose
from dustsep.sampling.evidence import Proposal, importance_evidence
from dustsep.sampling.hmc import Hmc, run_chain
from dustsep.sampling.maxima import climb
from dustsep.sampling.warp import Warp

SHAPES = np.array([1.0, 3.0, 50.0])
MIXING = np.array([[1e3, 2.0, 0.0], [0.0, 1.0, 0.5], [1e3, 0.0, 1.0]])


def log_gammas(z):
    """Skewed and badly scaled: MIXING @ z holds the logs of three gamma variables."""
    logs = MIXING @ z
    return SHAPES @ logs - np.exp(logs).sum(), (SHAPES - np.exp(logs)) @ MIXING


def chains_of(density, shape):
    warp = Warp.about(density, shape, np.random.default_rng(9))
    return [
        run_chain(density, lambda z: density(z)[0], warp, Hmc(draws=3000), random)
        for random in np.random.default_rng(0).spawn(4)
    ]


def draws_of(density, shape):
    chains = chains_of(density, shape)
    for chain in chains:
        assert chain.log_densities[::100] == pytest.approx(
            [density(z)[0] for z in chain.positions[::100]]
        )
    return np.array([chain.positions for chain in chains])


def worst_p_value(draws):
    values = np.exp(draws[:, ::5].reshape(-1, 3) @ MIXING.T).T
    return min(
        stats.kstest(row, stats.gamma(shape).cdf).pvalue
        for row, shape in zip(values, SHAPES, strict=True)
    )


def test_climb_finds_the_mode_and_its_curvature():
    maximum = climb(log_gammas, np.array([1e-3, 1.0, -1.0]), np.array([1e-3, 1, 1]), tolerance=1e-9)
    assert MIXING @ maximum.position == pytest.approx(np.log(SHAPES), abs=1e-4)
    root = MIXING @ maximum.shape.root
    assert root @ root.T == pytest.approx(np.diag(1 / SHAPES), abs=0.03)


@pytest.mark.parametrize("misjudged", [1.0, 8.0])
def test_hmc_draws_from_a_skewed_density(misjudged):
    shape = climb(log_gammas, np.zeros(3), 1e-3).shape
    draws = draws_of(log_gammas, Gaussian(shape.centre, misjudged * shape.root))
    assert diagnose(draws).converged
    assert worst_p_value(draws) > 1e-3


def test_a_mildly_skewed_density_needs_no_gradient_and_is_still_exact():
    shapes, calls = np.array([3.0, 5.0, 20.0]), []

    def density(z):
        calls.append(z)
        return shapes @ z - np.exp(z).sum(), shapes - np.exp(z)

    warp = Warp.about(density, climb(density, np.zeros(3), 1.0).shape, np.random.default_rng(0))
    calls.clear()
    chain = run_chain(
        density,
        lambda z: shapes @ z - np.exp(z).sum(),
        warp,
        Hmc(draws=20_000),
        np.random.default_rng(0),
    )
    assert not calls
    for draws, shape in zip(np.exp(chain.positions[::2]).T, shapes, strict=True):
        assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 1e-3


def test_a_heavy_tail_is_drawn_with_its_full_weight():
    def student(z):
        return -2.5 * np.log1p(z**2 / 4).sum(), -5 * z / (4 + z**2)

    draws = draws_of(student, Gaussian(np.zeros(2), np.eye(2) * 0.9))
    assert np.mean(np.abs(draws) > 4) == pytest.approx(2 * stats.t(4).sf(4), rel=0.25)


def test_that_test_fails_a_sampler_of_the_gaussian_alone():
    shape = climb(log_gammas, np.zeros(3), 1e-3).shape
    assert (
        worst_p_value(
            shape.centre + np.random.default_rng(0).normal(size=(4, 3000, 3)) @ shape.root.T
        )
        < 1e-6
    )


def test_stuck_or_parted_chains_have_not_converged():
    draws = np.random.default_rng(0).normal(size=(4, 500, 2))
    assert diagnose(draws).converged
    assert not diagnose(draws, divergences=50).converged
    assert not diagnose(draws + np.arange(4)[:, None, None]).converged
    assert not diagnose(np.zeros((4, 500, 1))).converged


def test_importance_sampling_has_an_honest_error():
    proposal = Proposal(
        [climb(log_gammas, np.zeros(3), 1e-3).shape], np.ones(1), np.arange(3)[None]
    )
    exact = gammaln(SHAPES).sum() - np.linalg.slogdet(MIXING)[1]
    results = [
        importance_evidence(
            lambda points: [log_gammas(z)[0] for z in points], proposal, np.random.default_rng(seed)
        )
        for seed in range(60)
    ]
    pulls = [(result.log_value - exact) / result.error for result in results]
    assert abs(np.mean(pulls)) < 0.5
    assert 0.7 < np.std(pulls) < 1.3
