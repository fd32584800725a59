"""The linear weights by which a fit turns each pixel's data into its free components.

They are the generalised least-squares weights (AᵀN⁻¹A)⁻¹AᵀN⁻¹. The responses A are the same in
every plane, and the noise N is correlated between the planes of a band, but not between bands.
"""

from collections.abc import Mapping

import numpy as np

from dustsep.likelihood.polarised import noise_precisions
from dustsep.model.laws import Law
from dustsep.model.planes import Holdings
from dustsep.settings import Array
from dustsep.sky.prepared import BLOCK, ResolutionGroup

# Of a variance, by fitting the other components. A fit solves no pixel that comes near this.
_MAX_INFLATION = 1e12


def _inverse(normal: Array) -> Array:
    """Invert each pixel's normal matrix, or give NaN where its rows cannot be told apart."""
    with np.errstate(divide="ignore", invalid="ignore"):
        scales = np.einsum("pii->pi", normal) ** -0.5
        scales = scales[:, :, None] * scales[:, None]
        scaled = normal * scales
        is_good = np.isfinite(scaled).all(axis=(1, 2)) & (np.linalg.slogdet(scaled).sign > 0)
    scaled[~is_good] = np.eye(normal.shape[1])
    inverse = np.linalg.inv(scaled)
    is_good &= np.abs(np.einsum("pii->pi", inverse)).sum(axis=1) < _MAX_INFLATION
    return inverse * np.where(is_good[:, None, None], scales, np.nan)


def linear_weights(
    group: ResolutionGroup, responses: Array, laws: Mapping[str, Law], part: slice
) -> Array:
    """Return the weights of the pixels in `part`, over (row, plane, band, pixel).

    `responses` is what each band reads of one unit of each free component, gain included. It is
    over (component, band, pixel of `part`), and the last axis may have length 1 if the spectra are
    constant. `laws` has those components' laws, in order. The rows are those of `Holdings.names`.

    A row's map is the sum, over planes and bands, of its weights times the data less any templates
    and monopoles. A missing value has the weight 0, and a pixel that cannot be solved has NaN.
    """
    part = slice(*part.indices(group.planes.shape[1] * BLOCK if part.stop else group.pixel_count))
    planes, components = Holdings.of(group.stokes, laws, {}).amplitudes.T
    by_pixel = np.moveaxis(responses, -1, 0)
    noise = noise_precisions(group.planes, group.correlations, part)
    count, bands = noise.shape[:2]
    # AᵀN⁻¹, over (pixel, row, plane, band)
    projection = by_pixel[:, components, None] * np.moveaxis(noise, 1, -1)[:, planes]
    products = projection.reshape(count, -1, bands) @ by_pixel.swapaxes(1, 2)
    normal = products.reshape(*projection.shape[:3], len(laws))[:, :, planes, components]
    weights = _inverse(normal) @ projection.reshape(count, len(planes), len(group.stokes) * bands)
    return np.moveaxis(weights.reshape(projection.shape), 0, -1)
