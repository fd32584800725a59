"""The fits written in the obvious way: one pixel, or one dense matrix, at a time."""

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import norm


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


def best_monopoles(data, weight, response):
    """The lowest χ² with every monopole fitted, by one dense solve."""
    root = np.sqrt(weight).T
    basis = np.linalg.qr(root[:, :, None] * response)[0]
    left = (np.eye(len(data)) - basis @ basis.transpose(0, 2, 1)) * root[:, None]
    matrix, white = left.reshape(-1, len(data)), (left @ data.T[..., None]).ravel()
    matrix = matrix / np.linalg.norm(matrix, axis=0)
    return ((white - matrix @ np.linalg.lstsq(matrix, white, rcond=1e-9)[0]) ** 2).sum()


def line_densities(points, slope, offset, variance, *, paper=False):
    """(line, point) densities of t, by the mixture paper's own trigonometry."""
    angle = np.arctan(slope)[:, None]
    phi = np.arctan(-points.variance_y / points.variance_x / np.tan(angle))
    distance = -np.sin(angle) * points.x + np.cos(angle) * (points.y - offset[:, None])
    along = np.cos(np.abs(phi) + angle - np.pi / 2)
    noise = (
        np.sin(angle) ** 2 * points.variance_x + np.cos(angle) ** 2 * points.variance_y
    ) / along**2
    if paper:
        noise = np.cos(phi) ** 2 * points.variance_x + np.sin(phi) ** 2 * points.variance_y
    return norm.pdf(distance / along, scale=np.sqrt(noise + variance))


def lines(seed, counts, slopes, *, offsets=0.0, scatters=0.0, sigma=(0.01, 0.005), uneven=0.0):
    """x, y, their noise and the true labels, with x flat on [0, 1] and scatter along y."""
    random, labels = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    slope, offset, scatter = (
        np.broadcast_to(each, len(counts))[labels] for each in (slopes, offsets, scatters)
    )
    x = random.random(len(labels))
    sigma_x, sigma_y = (each * random.lognormal(0, uneven, len(x)) for each in sigma)
    y = random.normal(slope * x + offset, scatter)
    return random.normal(x, sigma_x), random.normal(y, sigma_y), sigma_x, sigma_y, labels


SLOPES = np.array([[0.020, 0.10, 0.40, 1.00], [0.024, 0.11, 0.42, 0.94]])
SCATTER = np.array([0.0024, 0.006, 0.012, 0.036])


def band_sky(seed, count, x_noise=0.002, missing=0.0):
    """Values and variances with the reference first, and the labels."""
    random = np.random.default_rng(seed)
    x, label = random.lognormal(0.2, 0.4, count), (random.random(count) < 0.3).astype(int)
    scatter = SCATTER * (
        0.8 * random.normal(size=(count, 4)) + 0.4 * random.normal(size=(count, 1))
    )
    rms = np.append(x_noise * x.std(), SCATTER / 3)[:, None] * random.uniform(0.7, 1.3, (5, count))
    values = random.normal(np.vstack([x, (SLOPES[label] * x[:, None] + 0.01 + scatter).T]), rms)
    values[random.random(values.shape) < missing] = np.nan
    return values, rms**2, label
