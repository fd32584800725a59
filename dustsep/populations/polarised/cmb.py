"""Measure the variance of the CMB that is left in the bands' Q and U."""

import numpy as np

from dustsep.settings import Array

_FAINT_SHARE, _LEAST_PIXELS = 0.25, 200
_APART = 1e-3  # the sine of the least angle between the CMB's spectrum and the dust's


def cmb_variance(values: Array, noise: Array, response: Array, reference: int) -> float:
    """Return the CMB's variance in each of Q and U, from their sum of squares in faint sky.

    `values` is over (Q and U, band, pixel), and `noise` is its mean variance over (band, pixel).
    The bands are summed so as to keep the CMB, cancel the dust, and have the least variance.
    """
    size = np.sqrt(noise.mean(axis=1))
    values, noise, response = values / size[:, None], noise / size[:, None] ** 2, response / size

    def signal(chosen: Array) -> tuple[Array, Array]:
        own = np.hstack(values[..., chosen])
        whole = own @ own.T / own.shape[1]
        return whole, whole - np.diag(noise[:, chosen].mean(axis=1))

    # A pixel is chosen by its neighbour's brightness, as its own would select on its noise.
    order = np.argsort(np.roll(np.hypot(*values[:, reference]), 1))
    spectra = np.column_stack([response, signal(order)[1][reference]])
    lengths = np.linalg.norm(spectra, axis=0)
    if not lengths.all() or np.linalg.svd(spectra / lengths, compute_uv=False)[-1] < _APART:
        return 0.0
    whole, sky = signal(order[: max(int(_FAINT_SHARE * len(order)), _LEAST_PIXELS)])
    weighted = np.linalg.solve(whole + 1e-3 * np.eye(len(whole)), spectra / lengths)
    weights = weighted @ np.linalg.solve((spectra / lengths).T @ weighted, [1 / lengths[0], 0])
    return max(float(weights @ sky @ weights), 0.0)
