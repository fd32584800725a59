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

    blocks: Array  # (block, band, 2, pixel in block): data, then weight; both 0 where missing
    maps: Array  # (map, pixel): templates and tracers, NaN where missing
    flags: Array  # (pixel,) uint8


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
    products: Array  # (band, pair of dense columns): the lower triangle of a_b a_bᵀ
    template_response: Array  # F: (band, template)
    monopole: Array
    gain: Array
    line_bands: Array  # (line, band): the bands that see it come first
    line_counts: Array
    gain_bands: Array  # the bands whose gain is fitted


class LinearModel:
    """The model at one set of spectral parameters, at unit gain."""

    def __init__(
        self,
        response: Array,
        template_response: Array,
        template_rows: tuple[int, ...],
        gain_bands: Array,
        is_line: Array,
    ) -> None:
        self.response, self.template_response = response, template_response
        dense, lines = np.flatnonzero(~is_line), np.flatnonzero(is_line)
        order = np.concatenate([dense, lines])
        rows, columns = np.tril_indices(len(dense))
        unseen = response[:, lines].T == 0
        self._unit = Design(
            free=tuple(order.tolist()),
            dense=tuple(dense.tolist()),
            templates=template_rows,
            response=np.ascontiguousarray(response[:, order]),
            products=np.ascontiguousarray(response[:, dense[rows]] * response[:, dense[columns]]),
            template_response=np.ascontiguousarray(template_response),
            monopole=np.zeros(len(response)),
            gain=np.ones(len(response)),
            line_bands=np.ascontiguousarray(np.argsort(unseen, axis=1, kind="stable")),
            line_counts=(~unseen).sum(axis=1),
            gain_bands=gain_bands,
        )

    def design(self, gain: Array, monopole: Array) -> Design:
        """The kernels' view of the model at these gains and monopoles."""
        unit, column = self._unit, gain[:, None]
        return unit._replace(
            response=unit.response * column,
            products=unit.products * column**2,
            template_response=unit.template_response * column,
            monopole=monopole,
            gain=gain,
        )
