"""Find the variance of each output map without draws, from the depth of the bands around a pixel.

Where the bands' depths change little across a beam, the sky near a pixel is solved as if every band
had that pixel's depth everywhere. The normal matrix is then one small block for each ℓ, with the
beams, band limits, priors and noise spectra in it. The variance is a sum over their inverses.
"""

import math
from itertools import pairwise

import numpy as np

from dustsep.likelihood.harmonic.bands import NativeBand
from dustsep.likelihood.harmonic.system import PATTERN_NSIDE, Sensitivity, System
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

_BINS = 6  # of ℓ, before they are split at the band limits
_LEAST_DEPTH = 1e-6  # of a missing band, as a share of its mean weight
_MOST_SMOOTHED = 20  # times the median variance. A hole's own would ring all over the sky.
_PIECE = 1 << 14


def _depth(band: NativeBand, plane: str, mean: float, nside: int) -> Array:
    """Return a band's NESTED weight at `nside`, over what it would be if `mean` were spread evenly."""
    weight = band.weight[band.stokes.index(plane)]
    depth = sphere.at_nside(sphere.to_nested(weight), nside) * (len(weight) / mean)
    return np.maximum(depth, _LEAST_DEPTH).astype(np.float32)


def _mode_variances(white: Array, depths: Array) -> Array:
    """Return the diagonal of the inverse of Σ depth × row rowᵀ, over (..., component).

    `white` has shape (..., row, component), and `depths` is 1 or has shape (pixel, row). A
    component whose column is zero gets no variance.
    """
    lengths = np.linalg.norm(white, axis=-2)
    is_seen = lengths > 0
    unit = white / np.where(is_seen, lengths, 1)[..., None, :]
    normal = np.tensordot(depths, unit[..., None] * unit[..., None, :], (-1, -3))
    normal += np.eye(white.shape[-1]) * np.where(is_seen, 1e-14, 1)[..., None]
    return np.einsum("...ii->...i", np.linalg.inv(normal)) / np.where(is_seen, lengths, np.inf) ** 2


def _field_variance(system: System, sensitivity: Sensitivity, gain: Array, widths: Array) -> Array:
    """Return a field's variance on coarse NESTED pixels, of shape (plane, component, pixel)."""
    field, ell = sensitivity.field, np.arange(system.lmax + 1)
    limits = field.part_of(system.limits)[0]
    # The noise of pixels that are finer than the band limit is averaged by its weights.
    nside = min(PATTERN_NSIDE, sensitivity.nside, 2 ** round(math.log2(max(limits.max() / 4, 1))))
    white = sensitivity.whitened(gain) * (ell[:, None, None] <= limits)
    windows = np.transpose([system.output_window(field, width) for width in widths])
    even = _mode_variances(white, np.ones(white.shape[-2]))
    power = even * windows**2 * (2 * ell[:, None] + 1) / (4 * math.pi)
    edges = np.union1d(np.linspace(field.spin, limits.max() + 1, _BINS + 1).astype(int), limits + 1)
    # Each bin's sum for even noise is scaled as its middle multipole is. E and B both add to Q and U.
    bins = [
        (
            white[mode, middle],
            power[mode, low:high].sum(axis=0) / np.maximum(even[mode, middle], 1e-300),
        )
        for mode in range(len(white))
        for low, high in pairwise(edges)
        for middle in [(low + high - 1) // 2]
    ]
    planes = []
    for plane in field.stokes:
        depths = np.ones((white.shape[-2], sphere.pixel_count(nside)), np.float32)
        for index in np.flatnonzero(totals := sensitivity.total_weights):
            depths[index] = _depth(system.patterns[index], plane, totals[index], nside)

        def add_bins(own: Array) -> Array:
            return np.sum([_mode_variances(rows, own.T) * scale for rows, scale in bins], axis=0)

        pieces = [depths[:, part] for part in sphere.chunks(depths.shape[1], _PIECE)]
        planes.append(np.concatenate(list(system.share(add_bins, pieces))).T / len(white))
    return np.array(planes)


def _on_output_pixels(variance: Array, fwhm_arcmin: float, nside: int, threads: int) -> Array:
    """Average a coarse variance map over the square of the output beam, and return it at `nside`."""
    coarse = sphere.nside_of(variance)
    pixel = sphere.pixel_arcmin(coarse)
    # Interpolation averages over about a pixel. A beam much narrower than two would ring.
    if (width := math.sqrt(max(fwhm_arcmin**2 / 2 - pixel**2, 0))) > 2 * pixel:
        usual = np.minimum(variance, _MOST_SMOOTHED * np.median(variance))
        variance = variance - usual + np.maximum(harmonics.smooth(usual, width, threads), usual / 2)
    finer = sphere.interpolate(variance, min(nside, 2 * coarse))
    return np.repeat(finer, sphere.pixel_count(nside) // len(finer))


def noise_variance(system: System, gain: Array, fwhm_arcmin: Array) -> Array:
    """Return the variance of `System.maps` at fixed gains and monopoles, in the same shape."""
    rows = [
        row
        for each in system.sensitivities
        for plane in _field_variance(system, each, gain, each.field.part_of(fwhm_arcmin)[0])
        for row in plane
    ]
    result = np.empty((len(rows), sphere.pixel_count(system.nside)), np.float32)
    finished = system.share(
        lambda row: _on_output_pixels(rows[row], fwhm_arcmin[row], system.nside, system.threads),
        range(len(rows)),
    )
    for row, values in enumerate(finished):
        result[row] = values
    return result
