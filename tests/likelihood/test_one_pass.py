"""Points that end after one pass, against the same points converged far more tightly."""

import numpy as np
import pytest
from helpers import configured

from dustsep.inference.calibration import TOLERANCE
from dustsep.workflows.components.setup import set_up


@pytest.fixture(scope="module")
def setup(cache):
    return set_up(*configured(cache, "dataset.nside=64"))


def test_one_pass_keeps_the_tolerance_and_the_statistics(setup):
    problem, guide = setup.problem, setup.problem.scan_guide()
    vectors = problem.vectors(setup.plan.points[::3])
    quick = problem.fit_points(vectors, problem.gibbs(2, 50, 0), guide=guide)
    tight = problem.fit_points(vectors, tolerance=1e-7)
    assert set(quick.passes) == {1, 2}
    assert (abs(quick.chi2 - tight.chi2) < TOLERANCE * np.fmax(1, tight.chi2 / tight.dof)).all()
    assert (abs(quick.monopole - tight.monopole) <= 0.1 * quick.monopole_rms).all()
    assert (abs(quick.gain - tight.gain) <= 0.1 * quick.gain_rms).all()
    np.testing.assert_allclose(quick.correlation, tight.correlation, atol=1e-3)
    np.testing.assert_allclose(quick.negative_fraction, tight.negative_fraction, atol=2e-3)
    for index in (quick.passes.argmin(), quick.passes.argmax()):
        alone = problem.fit_points(vectors[[index]], guide=guide)[0]
        assert alone.chi2 == quick.chi2[index]
        assert alone.vector.tobytes() == quick.vector[index].tobytes()


def test_a_guide_whose_curvature_is_off_is_not_trusted_with_one_pass(setup):
    problem = setup.problem
    assert problem.calibrator.measure(problem.compressed, problem.exact, problem.start).doubt > 1
