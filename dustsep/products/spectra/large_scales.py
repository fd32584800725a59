"""Filter the B modes of the largest scales, where pure pseudo-harmonics lose nearly everything.

There the weights' derivatives swamp a pure mode with small-scale power. Instead, the lowest plain
pseudo-harmonics of E and B are combined with the inverse of their covariance, as in a quadratic
maximum-likelihood estimate (Tegmark & de Oliveira-Costa 2001), on a sky whose E far exceeds its B.
That sky sets only the variance: the coupling is found from the filter as it is.
"""

import numpy as np

from dustsep.products.spectra.transforms import analysed, from_real, synthesised, to_real
from dustsep.products.spectra.weighting import Weighting
from dustsep.settings import Array
from dustsep.sky import sphere

FILTERED_LMAX = 12
_INPUT_LMAX = 22
_DESIGN_NSIDE, _DESIGN_LMAX = 32, 47
_FLOOR = 1e-5  # of the covariance, for what the design leaves out


def _assumed_rms(lmax: int) -> Array:
    """Return the rms of each real E and B: like the CMB's, over lensing and a little noise."""
    ell = np.repeat(np.arange(lmax + 1), 2 * np.arange(lmax + 1) + 1)
    return np.sqrt([100 + 1e4 / (1 + (ell / 7) ** 4), 1 + 2 / (1 + (ell / 7) ** 4)])


def _design_weights(weighting: Weighting) -> Array:
    """Return RING weights on few pixels that couple the lowest multipoles as the true ones do."""
    if weighting.nside <= _DESIGN_NSIDE:
        return weighting.weights
    alm = analysed(weighting.weights[None, None], 0, _INPUT_LMAX + _DESIGN_LMAX, weighting.threads)
    return synthesised(alm, 0, _DESIGN_NSIDE)[0, 0]


def b_filter(weighting: Weighting, lmax: int) -> Array:
    """Return the matrix from the plain real E and B to B up to `lmax`, over (B, field, input)."""
    weights, threads = _design_weights(weighting), weighting.threads
    given, true = (min(each, weighting.lmax) for each in (_INPUT_LMAX, _DESIGN_LMAX))
    count, rms = (given + 1) ** 2, _assumed_rms(true)
    response = np.empty((2, count, 2, (true + 1) ** 2))
    for part in sphere.chunks(count, 32):
        unit = from_real(np.eye(count)[part, None] * [[1], [0]], given)
        maps = synthesised(unit, 2, sphere.nside_of(weights), threads) * weights
        response[0, part] = to_real(analysed(maps, 2, true, threads), true)
    response[1] = response[0, :, ::-1] * [[-1], [1]]  # B is E turned by 45°
    roots = (response * rms).reshape(2 * count, -1)
    covariance = roots @ roots.T + _FLOOR * weights.max() ** 2 * np.eye(2 * count)
    wanted = response[:, :, 1, : (lmax + 1) ** 2].reshape(2 * count, -1)
    return np.linalg.solve(covariance, wanted).T.reshape(-1, 2, count)
