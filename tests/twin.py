"""The component fit written in the obvious way: one pixel, or one dense matrix, at a time."""

import numpy as np
from scipy.optimize import least_squares


def pixel_fits(data, weight, response, known):
    """Amplitudes, their covariances and the residuals; NaN where a pixel cannot be solved."""
    count, free = data.shape[1], response.shape[1]
    amplitude, covariance = np.full((free, count), np.nan), np.full((count, free, free), np.nan)
    for pixel in range(count):
        root = np.sqrt(weight[:, pixel])
        matrix = response * root[:, None]
        if free == 0 or np.linalg.matrix_rank(matrix) == free:
            inverse = np.linalg.pinv(matrix)
            amplitude[:, pixel] = inverse @ (root * (data - known)[:, pixel])
            covariance[pixel] = inverse @ inverse.T
    return amplitude, covariance, data - known - response @ amplitude


def best_calibration(data, weight, response, templates, gain_bands):
    """χ² and gains by a general optimiser, with every monopole fitted."""
    bands, root = len(data), np.sqrt(weight)
    sigma = 1 / root.max(axis=1)

    def whitened(theta):
        gain = np.ones(bands)
        gain[gain_bands] = theta[bands:]
        cleaned = root * (data - gain[:, None] * templates - (theta[:bands] * sigma)[:, None])
        basis = np.linalg.qr(root.T[:, :, None] * (gain[:, None] * response))[0]
        return (
            cleaned.T - np.einsum("pbk,pck,cp->pb", basis, basis, cleaned, optimize=True)
        ).ravel()

    start = np.concatenate([np.zeros(bands), np.ones(len(gain_bands))])
    result = least_squares(whitened, start, jac="3-point", method="lm", x_scale="jac", ftol=1e-14)
    return 2 * result.cost, result.x[bands:]
