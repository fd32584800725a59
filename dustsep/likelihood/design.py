"""What the pixel kernels are given: the pixels, and the linear model at one calibration."""

from typing import NamedTuple

import numpy as np

from dustsep.kernels.jit import kernel
from dustsep.kernels.lanes import element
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


def design_shape(
    response: Array, is_line: Array, template_rows: tuple[int, ...], gain: Array, gain_bands: Array
) -> Design:
    """A design that holds only what no spectral parameter changes, and the held gains."""
    dense, lines = np.flatnonzero(~is_line), np.flatnonzero(is_line)
    unseen, nothing = response[:, lines].T == 0, np.zeros((0, 0))
    return Design(
        free=(*dense.tolist(), *lines.tolist()),
        dense=tuple(dense.tolist()),
        templates=template_rows,
        response=nothing,
        products=nothing,
        template_response=nothing,
        monopole=np.zeros(0),
        gain=gain,
        line_bands=np.ascontiguousarray(np.argsort(unseen, axis=1, kind="stable")),
        line_counts=(~unseen).sum(axis=1),
        gain_bands=gain_bands,
    )


@kernel
def scaled_design(
    shape: Design, response: Array, templates: Array, gain: Array, monopole: Array
) -> Design:
    """The design for the first `len(gain)` bands, from responses at unit gain."""
    bands, dense = len(gain), len(shape.dense)
    scaled = np.empty((bands, len(shape.free)))
    products = np.empty((bands, dense * (dense + 1) // 2))
    scaled_templates = np.empty((bands, len(shape.templates)))
    for band in range(bands):
        for i in range(len(shape.free)):
            scaled[band, i] = gain[band] * response[band, element(shape.free, i)]
        for i in range(len(shape.templates)):
            scaled_templates[band, i] = gain[band] * templates[band, i]
        for i in range(dense):
            for j in range(i + 1):
                products[band, i * (i + 1) // 2 + j] = scaled[band, i] * scaled[band, j]
    return Design(
        shape.free,
        shape.dense,
        shape.templates,
        scaled,
        products,
        scaled_templates,
        monopole,
        gain,
        shape.line_bands,
        shape.line_counts,
        shape.gain_bands,
    )


class LinearModel(NamedTuple):
    """The model at one set of spectral parameters, at unit gain."""

    response: Array  # (band, free component)
    template_response: Array
    # By number of bands: the full-resolution ones, which come first, and all.
    shapes: dict[int, Design]

    def design(self, gain: Array, monopole: Array, bands: int | None = None) -> Design:
        """The kernels' view, by default of the full-resolution bands."""
        bands = bands or min(self.shapes)
        arrays = self.response, self.template_response, gain[:bands].copy(), monopole[:bands].copy()
        return scaled_design(self.shapes[bands], *arrays)
