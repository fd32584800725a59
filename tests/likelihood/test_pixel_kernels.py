"""The pixel kernels and the compressed sky against the dense twin, on random problems with missing bands."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from twin import pixel_fits

from dustsep.cluster.team import SERIAL, Team
from dustsep.kernels.lanes import WIDTH
from dustsep.likelihood.amplitudes import amplitudes
from dustsep.likelihood.compression import compress, compress_finely, take_sums
from dustsep.likelihood.design import (
    GAIN,
    MONOPOLE,
    REGION,
    SOLVABLE,
    Layout,
    Pixels,
    read_only,
    unblock,
)
from dustsep.likelihood.gain_skew import beyond_parabola
from dustsep.likelihood.pixel_pass import Requests, pixel_pass
from dustsep.likelihood.pixels import PixelLikelihood
from dustsep.model.sky_model import Mixing
from dustsep.sky.prepared import to_blocks

# Which components are lines, and how many templates there are. Each shape compiles anew.
HOTCOLD, SINGLE = ((False, True, False, False, True, True), 4), ((False,), 1)
seeds, shapes = st.integers(0, 10**6), st.sampled_from([HOTCOLD, SINGLE])


def random_problem(seed, shape, count=192, holes=0.15, bands=12, uneven=0.5, depths=1):
    random, is_line = np.random.default_rng(seed), np.array(shape[0])
    response = random.uniform(0.2, 2, (bands, len(is_line)))
    response[:, is_line] *= random.random((bands, is_line.sum())) < 0.5
    response[: is_line.sum(), is_line] += np.eye(is_line.sum())
    template_response = random.normal(size=(bands, shape[1]))
    maps = random.normal(size=(shape[1] + 1, count)).astype(np.float32)
    rows = tuple(range(shape[1], 0, -1))
    variance = random.lognormal(size=(bands, 1)) * random.lognormal(size=count)
    variance = depths * variance * random.lognormal(0, uneven, (bands, count))
    data = (
        response @ random.normal(0, 100, (len(is_line), count))
        + template_response @ maps[list(rows)]
    )
    data += np.sqrt(variance) * random.normal(size=data.shape)
    data[random.random(data.shape) < holes] = np.nan
    data[:, : 2 * (holes > 0)] = np.nan
    blocks = to_blocks(data, variance)
    layout = Layout(response.T != 0, is_line, rows, np.array([3, bands - 1]))
    problem = SimpleNamespace(data=unblock(blocks, 0), weight=unblock(blocks, 1), rows=rows)
    problem.theta = np.concatenate([random.normal(size=bands), random.uniform(0.9, 1.1, 2)])

    def gains(theta):
        gain = np.ones(bands)
        gain[[3, -1]] = theta[bands:]
        return gain

    def twin(theta):
        known = gains(theta)[:, None] * (template_response @ maps[list(rows)]) + theta[:bands, None]
        return pixel_fits(problem.data, problem.weight, gains(theta)[:, None] * response, known)

    def matrix(theta):
        rows = [np.hstack([response, template_response]).T * gains(theta), theta[:bands]]
        return np.ascontiguousarray(np.vstack(rows))

    def mixing(theta):
        """With the gains' derivatives first, as the compressed sky wants them."""
        by_component = np.zeros((bands + 2, len(is_line) + shape[1] + 1))
        by_component[:2, :-1], by_component[2:, -1] = (
            np.hstack([response, template_response])[[3, -1]],
            1,
        )
        by_band = np.eye(bands)[[3, -1, *range(bands)]]
        return Mixing(matrix(theta)[None], by_component[None], by_band[None], True)

    problem.twin, problem.matrix, problem.mixing = twin, matrix, mixing
    problem.design = lambda theta: layout.design(matrix(theta))
    solvable = np.isfinite(twin(problem.theta)[0]).all(axis=0) & problem.weight.any(axis=0)
    problem.flags = ((random.integers(0, 8, count) << 1 | SOLVABLE) * solvable).astype(np.uint8)
    problem.pixels = read_only(Pixels(blocks[None], maps, problem.flags))
    problem.exact = PixelLikelihood([problem.pixels], [layout], SERIAL, None)
    return problem


def compressed(problem, form=compress):
    weights, is_held = (
        np.median(problem.weight, axis=1),
        np.ones(len(problem.matrix(problem.theta))),
    )
    return form([take_sums(problem.pixels, weights, problem.rows, is_held, SERIAL)])


def twin_chi2(problem, theta, bits):
    return (problem.weight * problem.twin(theta)[2] ** 2)[:, problem.flags & bits > 0].sum()


def slopes(function, theta, step=1e-5):
    steps = np.eye(len(theta)) * step
    return np.array(
        [(function(theta + each) - function(theta - each)) / (2 * step) for each in steps]
    )


@given(seeds, shapes)
def test_pass_matches_the_twin(seed, shape):
    problem = random_problem(seed, shape)
    theta, free = problem.theta, len(shape[0])
    requests = Requests(
        np.array([[0, 2 * free, REGION]]), np.array([[0, GAIN, 4, 0], [free, GAIN, 64, 48]])
    )
    sums = pixel_pass(problem.pixels, problem.design(theta), SERIAL, requests=requests)
    amplitude, covariance, _ = problem.twin(theta)
    assert sums.chi2 == pytest.approx(twin_chi2(problem, theta, REGION), rel=1e-9)
    x, y = (values[problem.flags & REGION > 0] for values in (amplitude[0], problem.pixels.maps[0]))
    y = y.astype(float)
    assert sums.comparisons[0] == pytest.approx(
        [len(x), x.sum(), y.sum(), x @ x, x @ y, y @ y], rel=1e-6
    )
    for values, size, cells in (
        (amplitude[0], 4, sums.cells[:48]),
        (covariance[:, 0, 0], 64, sums.cells[48:]),
    ):
        kept = np.where(problem.flags & GAIN, values, 0)
        assert cells == pytest.approx(kept.reshape(-1, size).sum(axis=1), rel=1e-6)


@pytest.mark.parametrize("shape", [HOTCOLD, SINGLE])
def test_derivatives_match_differences_of_the_twin(shape):
    problem = random_problem(1, shape)
    pixels, theta = problem.pixels, problem.theta
    gradient = pixel_pass(pixels, problem.design(theta), SERIAL).gradient
    gradient[-2:] /= theta[-2:]  # the pass gives it in the logs of the gains
    for bits, part in ((MONOPOLE, slice(0, -2)), (GAIN, slice(-2, None))):
        expected = slopes(lambda at, bits=bits: twin_chi2(problem, at, bits) / 2, theta)
        assert gradient[part] == pytest.approx(expected[part], rel=1e-5, abs=1e-4)

    def gradient_on_gain_mask(at):
        return np.roll(problem.exact.on(GAIN).derivatives(problem.mixing(at)).gradient[0], -2)

    found = problem.exact.on(GAIN).derivatives(problem.mixing(theta))
    assert found.value[0] == pytest.approx(twin_chi2(problem, theta, GAIN), rel=1e-9)
    expected = slopes(lambda at: twin_chi2(problem, at, GAIN) / 2, theta)
    assert gradient_on_gain_mask(theta) == pytest.approx(expected, rel=1e-5, abs=1e-4)
    hessian = slopes(gradient_on_gain_mask, theta)
    assert np.roll(found.curvature[0], -2, (0, 1)) == pytest.approx(hessian, rel=1e-5, abs=1e-3)


@pytest.mark.parametrize("shape", [HOTCOLD, SINGLE])
def test_maps_and_variances_match_the_twin(shape):
    problem = random_problem(2, shape, holes=0.3)
    design = problem.design(problem.theta)
    found, variance = amplitudes(problem.pixels, design, slice(64, 192), max_inflation=1e10)
    amplitude, covariance, _ = problem.twin(problem.theta)
    expected = np.einsum("pkk->kp", covariance)
    assert shape == SINGLE or np.isnan(amplitude[:, 64:]).any()
    np.testing.assert_allclose(found, amplitude[:, 64:], rtol=1e-6)
    np.testing.assert_allclose(variance, expected[:, 64:], rtol=1e-5)


def test_drawn_amplitudes_pass_the_quadratic_form_test():
    problem = random_problem(3, HOTCOLD, count=4096, holes=0)
    design, random = problem.design(problem.theta), np.random.default_rng(0)
    best, covariance, _ = problem.twin(problem.theta)
    errors = (amplitudes(problem.pixels, design, slice(0, 4096), random=random)[0] - best).T
    form = np.einsum("pi,pij,pj", errors, np.linalg.inv(covariance), errors)
    assert form / errors.size == pytest.approx(1, abs=4 * np.sqrt(2 / errors.size))


def test_a_normal_matrix_too_large_for_the_registers_is_filled_in_turns():
    problem = random_problem(6, ((False,) * 7, 1), holes=0)
    found = amplitudes(problem.pixels, problem.design(problem.theta), slice(0, 192))[0]
    np.testing.assert_allclose(found, problem.twin(problem.theta)[0], rtol=1e-6)


def test_threads_change_no_bit():
    problem = random_problem(4, SINGLE, count=64 * 1001, bands=5)
    design = problem.design(problem.theta)
    one, three = (pixel_pass(problem.pixels, design, Team(threads)) for threads in (1, 3))
    assert one.chi2 == three.chi2
    assert one.gradient.tobytes() == three.gradient.tobytes()


@given(seeds)
def test_the_compressed_sky_is_exact_for_separable_weights(seed):
    problem = random_problem(seed, HOTCOLD, count=640, holes=0, uneven=0)
    exact, ours = (
        each.derivatives(problem.mixing(problem.theta))
        for each in (problem.exact, compressed(problem))
    )
    for found, expected in zip(ours, exact, strict=True):
        assert found == pytest.approx(expected, abs=1e-5 * np.abs(expected).max())


def test_the_finer_sky_is_exact_where_the_weights_have_two_patterns():
    count, random = 64 * 200, np.random.default_rng(7)
    pattern = np.repeat(np.arange(200) % 3 > 0, 64).astype(int)
    depths = random.lognormal(size=(12, 2))[:, pattern]
    problem = random_problem(7, SINGLE, count=count, holes=0, uneven=0, depths=depths)
    matrices = problem.matrix(problem.theta)[None]
    exact = problem.exact.chi2(matrices)
    assert compressed(problem, compress_finely).chi2(matrices) == pytest.approx(exact, rel=1e-6)
    assert compressed(problem).chi2(matrices) != pytest.approx(exact, rel=1e-4)


@given(seeds)
def test_an_anchored_sky_has_the_real_chi2_and_gradient(seed):
    problem = random_problem(seed, HOTCOLD, count=640, holes=0)
    matrix, mixing, plain = (
        problem.matrix(problem.theta),
        problem.mixing(problem.theta),
        compressed(problem),
    )
    exact, before = (each.derivatives(mixing) for each in (problem.exact, plain))
    after = plain.anchored(matrix, *problem.exact.pulls(matrix)).derivatives(mixing)
    assert after.value == pytest.approx(exact.value, rel=1e-10)
    assert (
        np.abs(after.gradient - exact.gradient).max()
        < 1e-4 * np.abs(before.gradient - exact.gradient).max()
    )


@given(seeds)
def test_the_skew_is_what_chi2_has_beyond_its_parabola(seed):
    problem = random_problem(seed, HOTCOLD, count=640, holes=0)
    sky, theta = compressed(problem), problem.theta
    steps = np.random.default_rng(seed).normal(0, 0.1, (WIDTH, len(theta)))  # the gains come first
    centre = sky.derivatives(problem.mixing(theta))
    parabola = (
        centre.value
        + 2 * steps @ centre.gradient[0]
        + (steps @ centre.curvature[0] * steps).sum(axis=1)
    )
    expected = (
        sky.chi2(np.array([problem.matrix(theta + np.roll(step, -2)) for step in steps])) - parabola
    )
    steps[:, :2] /= theta[-2:]
    basis = np.linalg.qr(steps.T)[0]
    found = beyond_parabola(
        sky, problem.matrix(theta)[None], np.array([3, 11]), basis[None], basis.T @ steps.T
    )
    assert found[0] == pytest.approx(expected, abs=1e-7 * np.abs(expected).max())
