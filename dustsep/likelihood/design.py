"""What the pixel kernels are given: the pixels, and the linear model at one calibration."""

from typing import NamedTuple

import numpy as np

from dustsep.settings import Array

MAX_FREE = 12
MAX_TEMPLATES = 16

# The bits of a pixel's flag. A pixel that is not SOLVABLE has none of them.
SOLVABLE, REGION, GAIN, MONOPOLE, DIFFUSE, POLAR = (1 << bit for bit in range(6))


class Pixels(NamedTuple):
    """A sky, padded to whole blocks."""

    planes: Array  # this and `correlations` are as in `ResolutionGroup`
    maps: Array  # (map, pixel): templates and tracers, NaN where missing
    flags: Array  # (pixel,) uint8
    correlations: Array = np.zeros((0, 0, 0, 0), np.float32)

    @property
    def blocks(self) -> Array:
        """The first plane, which is all that the intensity's kernels read."""
        return self.planes[0]

    def plane(self, index: int) -> "Pixels":
        """One plane as a sky of its own."""
        return read_only(Pixels(self.planes[index : index + 1], self.maps, self.flags))


def read_only(pixels: Pixels) -> Pixels:
    """Views that are locked, as a mapped file is. Numba compiles anew for each mixture."""
    views = [array.view() for array in pixels]
    for view in views:
        view.flags.writeable = False
    return Pixels(*views)


class Design(NamedTuple):
    """d = A a + F t + m, with the gains inside A and F.

    The tuples' lengths are part of the Numba type, so each shape of model gets a kernel with its
    small loops unrolled.
    """

    free: tuple[int, ...]  # each column's component
    dense: tuple[int, ...]  # the start of `free`: those that most bands see. Lines follow.
    templates: tuple[int, ...]  # rows of `Pixels.maps`
    response: Array  # A: (band, free component)
    products: Array  # (band, pair of columns): the lower triangle of a_b a_bᵀ
    template_response: Array  # F: (band, template)
    monopole: Array
    line_bands: Array  # (line, band): the bands that see it come first
    line_counts: Array
    shared_counts: Array  # how many of those, at the very start, see another line too
    gain_bands: Array  # the bands whose gain is fitted


class Layout:
    """What no parameter changes in a design: which bands see each line, and which gains are free."""

    def __init__(
        self, is_seen: Array, is_line: Array, template_rows: tuple[int, ...], gain_bands: Array
    ) -> None:
        """`is_seen` is over (free component, band), and `is_line` over the free components."""
        dense, lines = np.flatnonzero(~is_line), np.flatnonzero(is_line)
        self._bands, self._order = is_seen.shape[1], np.append(dense, lines)
        mapped = [index for index, row in enumerate(template_rows) if row >= 0]
        self._templates = len(self._order) + np.array(mapped, int)
        rows = tuple(template_rows[index] for index in mapped)
        self._indices = tuple(self._order.tolist()), tuple(dense.tolist()), rows
        self._pairs = np.tril_indices(len(self._order))
        sees = is_seen[lines]
        shares = sees & (sees.sum(axis=0) > 1)
        line_bands = np.ascontiguousarray(np.lexsort((~shares, ~sees)), np.uintp)
        self._lists = line_bands, sees.sum(axis=1), shares.sum(axis=1), gain_bands

    def design(self, matrix: Array) -> Design:
        """The kernels' view of a mixing matrix, which is over (component, band)."""
        columns = matrix[:, : self._bands].T
        response = np.ascontiguousarray(columns[:, self._order])
        return Design(
            *self._indices,
            response,
            np.ascontiguousarray(response[:, self._pairs[0]] * response[:, self._pairs[1]]),
            np.ascontiguousarray(columns[:, self._templates]),
            columns[:, -1].copy(),
            *self._lists,
        )


def band_spans(by_band: Array) -> Array:
    """For each row, its first band that is not 0, and one past its last; over (row, 2)."""
    is_moved = by_band != 0
    ends = [is_moved.argmax(axis=1), by_band.shape[1] - is_moved[:, ::-1].argmax(axis=1)]
    return np.asarray(np.column_stack(ends) * is_moved.any(axis=1, keepdims=True))


def unblock(blocks: Array, row: int) -> Array:
    """The data (row 0) or weights (row 1) of some blocks, as float64 over (band, pixel)."""
    return (
        blocks[:, :, row].transpose(1, 0, 2).astype(float, order="C").reshape(blocks.shape[1], -1)
    )


def band_rows(pixels: Pixels, part: slice) -> tuple[Array, Array]:
    """The data and weights of any range of pixels, each over (band, pixel)."""
    size = pixels.blocks.shape[-1]
    blocks = pixels.blocks[part.start // size : -(-part.stop // size)]
    within = slice(part.start % size, part.start % size + part.stop - part.start)
    return unblock(blocks, 0)[:, within], unblock(blocks, 1)[:, within]
