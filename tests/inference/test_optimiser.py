"""The optimiser, on functions whose minima are known or that SciPy can find."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

from dustsep.inference.optimiser import minimise
from dustsep.likelihood.protocol import Derivatives


def box(low, high, reach):
    return SimpleNamespace(
        low=np.array(low, float), high=np.array(high, float), reach=np.array(reach, float)
    )


def squares(residuals):
    """The function whose value is a sum of squares, given their values and Jacobian at one point."""

    def function(positions, _):
        found = [residuals(each) for each in positions]
        return Derivatives(
            *map(np.array, zip(*((r @ r, j.T @ r, j.T @ j) for r, j in found), strict=True))
        )

    return function


def valley(position):
    """Rosenbrock's, a thousand times narrower."""
    x, y = position
    return np.array([1e4 * (y - x * x), 1 - x]), np.array([[-2e4 * x, 1e4], [-1, 0]])


@given(st.integers(0, 10**6))
def test_a_bounded_quadratic_ends_where_scipy_does(seed):
    random = np.random.default_rng(seed)
    matrix, data = random.normal(size=(30, 6)), random.normal(size=30) * 10
    limits = box([-1] * 3 + [-np.inf] * 3, [1] * 3 + [np.inf] * 3, [0.5] * 3 + [np.inf] * 3)
    found = minimise(
        squares(lambda x: (matrix @ x - data, matrix)), np.zeros((1, 6)), limits, tolerance=1e-10
    )
    assert found.converged[0]
    assert found.position[0] == pytest.approx(
        lsq_linear(matrix, data, (limits.low, limits.high), "bvls").x, abs=1e-5
    )


def test_it_follows_a_thin_curved_valley_and_no_start_affects_another():
    starts, limits = np.array([[-1.2, 1], [0, 0], [1.9, -1]]), box([-2, -2], [2, 5], [0.5, 0.5])
    found = minimise(squares(valley), starts, limits, tolerance=1e-10, max_steps=400)
    assert found.position == pytest.approx(np.ones((3, 2)), abs=1e-4)
    alone = minimise(squares(valley), starts[2:], limits, tolerance=1e-10, max_steps=400)
    assert alone.position.tobytes() == found.position[2:].tobytes()


def test_it_steps_back_from_where_there_is_no_value_and_says_when_it_has_none():
    def walled(position):
        x = position[0]
        return np.array([np.nan if x < 0.5 else 1 / x - 1]), np.array([[-(x**-2)]])

    found = minimise(
        squares(walled), np.array([[3.0], [0.2]]), box([-9], [9], [9]), tolerance=1e-12
    )
    assert found.position[0] == pytest.approx(1, abs=1e-5)
    assert (found.converged.tolist(), np.isnan(found.value).tolist()) == (
        [True, False],
        [False, True],
    )
