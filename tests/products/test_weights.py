"""The linear weights, against a dense twin that solves one pixel at a time."""

import numpy as np
import pytest

from dustsep.model.laws import Cmb, Dust, FreeFree
from dustsep.model.planes import Holdings
from dustsep.products.weights import linear_weights
from dustsep.sky.prepared import ResolutionGroup, to_blocks
from dustsep.sky.stokes import plane_pairs

LAWS = {"cmb": Cmb(), "freefree": FreeFree(), "dust": Dust(T=20, beta=1.5)}
BANDS, PIXELS, BLIND = 6, 192, 70


def noisy_group(stokes, is_correlated, random):
    """Return a group with holes, and its noise's covariance over (pixel, band, plane, plane)."""
    shape, pairs = (len(stokes), BANDS, PIXELS), plane_pairs(stokes) * is_correlated
    rms = 2.0 ** random.integers(-3, 4, shape)
    rms[:, 0, ::3] = rms[1:, 1] = rms[-1, 2, ::5] = rms[:, 1:, BLIND] = np.nan
    covariance = np.einsum("sbp,st->pbst", np.nan_to_num(rms) ** 2, np.eye(len(stokes)))
    correlations = np.zeros((PIXELS // 64, BANDS, len(pairs), 64), np.float32)
    for index, (i, j) in enumerate(pairs):
        rho = random.uniform(-0.45, 0.45, shape[1:]).astype(np.float32) * (rms[i] * rms[j] > 0)
        covariance[..., i, j] = covariance[..., j, i] = np.nan_to_num(rho * rms[i] * rms[j]).T
        correlations[:, :, index] = rho.reshape(BANDS, -1, 64).swapaxes(0, 1)
    planes = np.array([to_blocks(np.ones(shape[1:]), each**2) for each in rms])
    group = ResolutionGroup(4, (), planes, None, {}, stokes=stokes, correlations=correlations)
    return group, covariance


def dense_weights(stokes, responses, covariance):
    held = {"I": [0, 1, 2], "Q": [0, 2], "U": [0, 2]}
    design = np.hstack(
        [np.kron(np.eye(len(stokes))[:, [i]], responses[held[s]].T) for i, s in enumerate(stokes)]
    )
    noise = np.einsum("bst,bc->sbtc", covariance, np.eye(BANDS)).reshape(len(design), -1)
    seen = noise.diagonal() > 0
    whitener = np.linalg.inv(np.linalg.cholesky(noise[seen][:, seen]))
    weights = np.zeros(design.shape[::-1])
    weights[:, seen] = np.linalg.pinv(whitener @ design[seen]) @ whitener
    return weights.reshape(-1, len(stokes), BANDS)


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize(
    ("stokes", "is_correlated"), [("I", False), ("QU", False), ("QU", True), ("IQU", True)]
)
def test_weights_are_those_of_a_dense_solution(stokes, is_correlated, varies):
    random, part = np.random.default_rng(0), slice(50, 150)
    group, covariance = noisy_group(stokes, is_correlated, random)
    responses = random.normal(size=(len(LAWS), BANDS, 100 if varies else 1))
    weights = linear_weights(group, responses, LAWS, part)
    assert weights.shape == (len(Holdings.of(stokes, LAWS, {}).names), len(stokes), BANDS, 100)
    for place, pixel in enumerate(range(part.start, part.stop)):
        if pixel == BLIND:
            assert np.isnan(weights[..., place]).all()
        else:
            twin = dense_weights(stokes, responses[..., place * varies], covariance[pixel])
            np.testing.assert_allclose(weights[..., place], twin, atol=1e-7 * np.abs(twin).max())


def test_rows_go_plane_by_plane_without_the_unpolarised():
    names = ["cmb", "freefree", "dust", "cmb_q", "dust_q", "cmb_u", "dust_u"]
    assert Holdings.of("IQU", LAWS, {}).names == names
    assert Holdings.of("QU", LAWS, {}).names == names[3:]
