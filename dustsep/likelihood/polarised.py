"""The exact likelihood of several Stokes parameters, whose noise may be correlated.

The spectra are the same in every pixel here. The work is done by the pass for varying spectra, which
solves all planes of a pixel together; the intensity alone has faster kernels of its own.
"""

import numpy as np

from dustsep.cluster.team import Team
from dustsep.likelihood.design import SOLVABLE, Pixels
from dustsep.likelihood.protocol import Derivatives
from dustsep.likelihood.varying.likelihood import NOTHING, Solved, derivatives_in, solve_piece
from dustsep.likelihood.varying.pixel import Model
from dustsep.likelihood.varying.sums import NO_CURVATURE, TOTALS, Globals, Piece, field_pass
from dustsep.model.planes import Holdings
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import BLOCK
from dustsep.sky.stokes import plane_pairs

_PIECE, _MAX_PIECES = 1 << 11, 1 << 10


def _piece(model: Model, part: slice, mask: int) -> Piece:
    count = part.stop - part.start
    arrays = (np.zeros(shape) for shape in ((1, 0), (0, count), (model.free, count), count))
    return Piece(part.start, mask, 0.0, np.zeros(count, np.int32), *arrays)


def polarised_derivatives(
    pixels: Pixels,
    holdings: Holdings,
    matrix: Array,
    mask: int,
    directions: tuple[Array, Array],
    curvature: int,
    team: Team,
) -> Derivatives:
    """Return χ² on the pixels that have the bits of `mask`, and its derivatives.

    `directions` are the `by_component` and `by_band` of a `Mixing`. `curvature` is as in `Globals`.
    """
    model, size, count = Model.of(matrix, holdings), len(directions[0]), len(pixels.flags)
    own = Globals.of(model, *directions, curvature)
    parts = list(sphere.chunks(count, _PIECE * -(-count // (_PIECE * _MAX_PIECES))))
    length = TOTALS + size + size * (size + 1) // 2 * (curvature != NO_CURVATURE)

    def totals_of(index: int) -> Array:
        totals, piece = np.zeros(length), _piece(model, parts[index], mask)
        field_pass(pixels, model, own, piece, totals, NOTHING, NOTHING, NOTHING)
        return totals

    return derivatives_in(team.total_of(totals_of, len(parts), (length,)), size)


def solve_planes(pixels: Pixels, holdings: Holdings, matrix: Array, part: slice) -> Solved:
    """Solve some whole blocks of pixels. Their `details` are a root of the amplitudes' covariance."""
    model = Model.of(matrix, holdings)
    directions = Globals.of(model, np.zeros((0, len(matrix))), matrix[:0])
    return solve_piece(pixels, model, directions, _piece(model, part, SOLVABLE))


def _by_pixel(blocks: Array, part: slice) -> Array:
    """Turn an array over (block, ..., pixel in block) into one over (pixel of `part`, ...)."""
    own = np.moveaxis(blocks[part.start // BLOCK : -(-part.stop // BLOCK)], -1, 1)
    return own.reshape(-1, *own.shape[2:])[part.start % BLOCK :][: part.stop - part.start]


def noise_precisions(planes: Array, correlations: Array, part: slice) -> Array:
    """Return the inverse of the noise's covariance, over (pixel, band, plane, plane).

    The arrays are as in `ResolutionGroup`. The row of a missing value is 0.
    """
    roots = np.sqrt(_by_pixel(np.moveaxis(planes[:, :, :, 1], 0, 2), part).astype(float))
    unit: Array = np.eye(len(planes))
    if correlations.size:
        unit = np.tile(unit, (*roots.shape[:2], 1, 1))
        first, second = np.transpose(plane_pairs("IQU"[-len(planes) :]))
        unit[..., first, second] = unit[..., second, first] = _by_pixel(correlations, part)
        unit = np.linalg.inv(unit)
    return roots[..., :, None] * unit * roots[..., None, :]
