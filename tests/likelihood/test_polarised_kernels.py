"""The likelihood of I, Q and U against a dense twin, with correlated noise and missing values."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.linalg import block_diag
from varying_skies import CMB, GHZ, dust

from dustsep import Band
from dustsep.cluster.team import SERIAL
from dustsep.inference.problem import Problem
from dustsep.inference.search import anchored
from dustsep.inference.settings import Physicality
from dustsep.likelihood.assembly import sky_model_of
from dustsep.likelihood.coverage import find_coverage
from dustsep.likelihood.polarised import noise_precisions
from dustsep.likelihood.varying.likelihood import FieldLikelihood, Position
from dustsep.likelihood.varying.sums import GRADIENT
from dustsep.model.laws import Cmb, Dust, FreeFree, PowerLaw
from dustsep.model.parameters import Space
from dustsep.model.variation import SkyField
from dustsep.sky.cells import patches
from dustsep.sky.layers import MapInfo
from dustsep.sky.masks import Masks
from dustsep.sky.prepared import ResolutionGroup, to_blocks
from dustsep.sky.stokes import plane_name, plane_pairs

BANDS, COUNT = 8, 192
NU = GHZ[:BANDS]


def columns(beta):
    """The CMB, dust and free-free; and then synchrotron, which is a template."""
    freefree = 1e6 * FreeFree().spectrum(NU)
    return np.array([CMB[:BANDS], dust(19, beta, NU, 353), freefree, (NU / 30) ** -3])


@pytest.fixture(scope="module", params=[("QU", True), ("IQU", True), ("IQU", False)])
def sky(request):
    (stokes, is_correlated), random = request.param, np.random.default_rng(1)
    planes, pairs = len(stokes), plane_pairs(stokes)
    roots = np.eye(planes) + 0.3 * is_correlated * random.normal(
        size=(BANDS, COUNT, planes, planes)
    )
    roots *= random.lognormal(0, 0.2, (BANDS, COUNT, planes, 1))
    covariance = roots @ roots.swapaxes(2, 3) + 0.1 * np.eye(planes)
    template = random.normal(0, 9, (planes, COUNT)).astype(np.float32)
    amplitudes = random.normal(0, 6, (planes, 3, COUNT))
    amplitudes[-2:, 2] = 0
    data = columns(1.6).T @ np.hstack([amplitudes, template[:, None]])
    data += np.einsum("bpst,bpt->sbp", roots, random.normal(size=roots.shape[:3]))
    data[random.random(data.shape) < 0.02] = np.nan
    if "I" in stokes:
        data[1:, -1] = np.nan
    data, variance = data.astype(np.float32), np.einsum("bpss->sbp", covariance)
    blocks = np.array(list(map(to_blocks, data, variance)))
    correlations = np.zeros((*blocks.shape[1:3], len(pairs) * is_correlated, 64), np.float32)
    for index, (i, j) in enumerate(pairs * is_correlated):
        own = covariance[..., i, j] / np.sqrt(variance[i] * variance[j]) + 0 * data[i] * data[j]
        correlations[:, :, index] = to_blocks(own, np.ones(1))[:, :, 0]
    bands = [Band(f"b{ghz:.0f}", ghz, "uK_RJ", gain=None if ghz in (44, 217) else 1) for ghz in NU]
    info = {plane_name("radio", plane): MapInfo() for plane in stokes}
    group = ResolutionGroup(
        4, tuple(bands), blocks, template, info, stokes=stokes, correlations=correlations
    )
    laws = {"cmb": Cmb(), "dust": Dust(T=19, beta=1.6, reference_ghz=353)}
    laws |= {"freefree": FreeFree()} if "I" in stokes else {}
    laws["sync"] = PowerLaw(beta=-3, reference_ghz=30, template="radio", polarised=True)
    model = sky_model_of(group, laws)
    coverage = find_coverage(group, model, Masks(*[np.ones(COUNT, bool)] * 3), SERIAL)
    problem = Problem(group, model, coverage, Physicality())

    def twin(vector, betas=None):
        """Each pixel's χ², amplitudes and their covariance, by whitening with a dense Cholesky factor."""
        layout, found = model.parameters, []
        for pixel in range(COUNT):
            beta = layout.named(vector)["dust_beta"] if betas is None else betas[pixel]
            own = columns(beta) * vector[layout.gain]
            design = block_diag(*(own[: 3 if plane == "I" else 2].T for plane in stokes))
            values = data[..., pixel] - np.outer(template[:, pixel], own[3])
            values[0] -= vector[layout.monopole] * ("I" in stokes)
            noise = np.einsum("bst,bc->sbtc", covariance[:, pixel], np.eye(BANDS))
            seen = np.isfinite(values.ravel())
            root = np.linalg.cholesky(noise.reshape(len(seen), -1)[np.ix_(seen, seen)])
            white = np.linalg.solve(root, np.column_stack([design, values.ravel()])[seen])
            best, chi2 = np.linalg.lstsq(white[:, :-1], white[:, -1])[:2]
            found.append((chi2[0], best, np.linalg.inv(white[:, :-1].T @ white[:, :-1])))
        return list(map(np.array, zip(*found, strict=True)))

    vector = model.parameters.start.copy()
    vector[problem.space.places] += 0.05 * random.normal(size=len(problem.space))
    return SimpleNamespace(problem=problem, twin=twin, vector=vector, covariance=covariance)


def test_chi2_amplitudes_and_variances_are_those_of_the_twin(sky):
    exact, matrix = sky.problem.exact, sky.problem.sky.matrix(sky.vector)
    chi2, best, covariance = sky.twin(sky.vector)
    amplitudes, variances = exact.amplitudes(matrix, slice(0, COUNT))
    assert exact.chi2(matrix[None])[0] == pytest.approx(chi2.sum(), rel=1e-5)
    np.testing.assert_allclose(amplitudes.T, best, atol=1e-3)
    np.testing.assert_allclose(variances.T, np.einsum("pii->pi", covariance), rtol=1e-4)
    is_whole = sky.problem.pixels.planes[:, 0, 0, 1].all(axis=0)
    precisions = noise_precisions(
        sky.problem.group.planes, sky.problem.group.correlations, slice(0, 64)
    )[is_whole, 0]
    np.testing.assert_allclose(
        np.linalg.inv(precisions), sky.covariance[0, :64][is_whole], atol=1e-5
    )


def test_the_gradient_and_curvature_in_gains_and_monopoles_are_exact(sky):
    problem, space = sky.problem, sky.problem.space
    found = problem.exact.derivatives(problem.sky.mixing(sky.vector[None], space))
    direction, step = np.random.default_rng(2).normal(size=len(space)), np.zeros(len(sky.vector))
    step[space.places] = 1e-3 * direction
    behind, here, ahead = (sky.twin(sky.vector + sign * step)[0].sum() / 2 for sign in (-1, 0, 1))
    assert found.gradient[0] @ direction == pytest.approx((ahead - behind) / 2e-3, rel=1e-3)
    curvature = (ahead - 2 * here + behind) / 1e-6
    assert direction @ found.curvature[0] @ direction == pytest.approx(curvature, rel=1e-4)
    swept, gains = problem.exact.sweep(problem.sky.matrix(sky.vector)).gradient, space.places[:2]
    np.testing.assert_allclose(swept[BANDS:] / sky.vector[gains], found.gradient[0, :2], rtol=1e-8)


def test_the_compressed_sky_is_close_and_can_be_anchored(sky):
    problem, layout = sky.problem, sky.problem.sky.parameters
    space = Space(layout, [layout.names.index("dust_beta"), *problem.space.places])
    mixing = problem.sky.mixing(sky.vector[None], space)
    exact, guide = (
        each.derivatives(mixing) for each in (problem.exact, anchored(problem, sky.vector))
    )
    errors = np.sqrt(np.diag(exact.curvature[0]))
    assert np.abs((guide.gradient - exact.gradient) / errors).max() < 0.02
    np.testing.assert_allclose(np.sqrt(np.diag(guide.curvature[0])), errors, rtol=0.35)


def test_a_field_has_the_twins_chi2_and_gradient(sky):
    problem, layout = sky.problem, sky.problem.sky.parameters
    place = layout.names.index("dust_beta")
    field = SkyField(place, layout.entries[place], patches(1, COUNT))
    likelihood = FieldLikelihood(problem.sky, problem.pixels, [field], SERIAL)
    cells = field.coordinate(1.6) + 0.1 * np.random.default_rng(3).normal(size=12)
    position = Position(sky.vector, cells, np.zeros((0, COUNT), np.float32))
    sums = likelihood.sums(position, problem.space, problem.levels.weights)
    behind, here, ahead = (
        sky.twin(sky.vector, np.repeat(field.values(cells + step), 16))[0]
        .reshape(12, 16)
        .sum(axis=1)
        for step in (-1e-4, 0, 1e-4)
    )
    assert sums.chi2 == pytest.approx(here.sum(), rel=1e-5)
    np.testing.assert_allclose(sums.atoms[:, 0, GRADIENT], (ahead - behind) / 4e-4, rtol=1e-3)
