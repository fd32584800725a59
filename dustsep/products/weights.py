"""The linear weights by which a fit turns each pixel's data into its free components.

They are the generalised least-squares weights (AᵀN⁻¹A)⁻¹AᵀN⁻¹. The responses A are the same in
every plane, and the noise N is correlated between the planes of a band, but not between bands.
"""

from collections.abc import Mapping

import numpy as np

from dustsep.model.laws import Law
from dustsep.settings import Array
from dustsep.sky.prepared import BLOCK, ResolutionGroup
from dustsep.sky.stokes import plane_name, plane_pairs

# Of a variance, by fitting the other components. A fit solves no pixel that comes near this.
_MAX_INFLATION = 1e12


def _rows(stokes: str, laws: Mapping[str, Law]) -> dict[str, tuple[int, int]]:
    """Return the plane and the component of each row, by the row's name."""
    return {
        plane_name(name, letter): (plane, component)
        for plane, letter in enumerate(stokes)
        for component, (name, law) in enumerate(laws.items())
        if letter == "I" or law.polarised
    }


def row_names(stokes: str, laws: Mapping[str, Law]) -> list[str]:
    """Return the names of the weights' rows: plane by plane, the components that each one holds."""
    return list(_rows(stokes, laws))


def _by_pixel(blocks: Array, part: slice) -> Array:
    """Turn an array over (block, ..., pixel in block) into one over (pixel of `part`, ...)."""
    own = np.moveaxis(blocks[part.start // BLOCK : -(-part.stop // BLOCK)], -1, 1)
    return own.reshape(-1, *own.shape[2:])[part.start % BLOCK :][: part.stop - part.start]


def _inverse_noise(group: ResolutionGroup, part: slice) -> Array:
    """Return N⁻¹ over (pixel, band, plane, plane). It is 0 in the row of a missing value."""
    roots = np.sqrt(_by_pixel(np.moveaxis(group.planes[:, :, :, 1], 0, 2), part).astype(float))
    unit: Array = np.eye(len(group.stokes))
    if group.correlations.size:
        unit = np.tile(unit, (*roots.shape[:2], 1, 1))
        first, second = np.transpose(plane_pairs(group.stokes))
        unit[..., first, second] = unit[..., second, first] = _by_pixel(group.correlations, part)
        unit = np.linalg.inv(unit)
    return roots[..., :, None] * unit * roots[..., None, :]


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
    constant. `laws` has those components' laws, in order. The rows are those of `row_names`.

    A row's map is the sum, over planes and bands, of its weights times the data less any templates
    and monopoles. A missing value has the weight 0, and a pixel that cannot be solved has NaN.
    """
    part = slice(*part.indices(group.planes.shape[1] * BLOCK if part.stop else group.pixel_count))
    planes, components = np.array(list(_rows(group.stokes, laws).values()), int).reshape(-1, 2).T
    by_pixel, noise = np.moveaxis(responses, -1, 0), _inverse_noise(group, part)
    count, bands = noise.shape[:2]
    # AᵀN⁻¹, over (pixel, row, plane, band)
    projection = by_pixel[:, components, None] * np.moveaxis(noise, 1, -1)[:, planes]
    products = projection.reshape(count, -1, bands) @ by_pixel.swapaxes(1, 2)
    normal = products.reshape(*projection.shape[:3], len(laws))[:, :, planes, components]
    weights = _inverse(normal) @ projection.reshape(count, len(planes), len(group.stokes) * bands)
    return np.moveaxis(weights.reshape(projection.shape), 0, -1)
