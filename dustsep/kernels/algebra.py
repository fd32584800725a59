"""Products and Cholesky factors of small matrices, for use inside kernels and on stacks of them.

At a few dozen rows, a call to BLAS costs more than its arithmetic. The products here allocate
nothing, and work on matrices that are padded: their rows are whole sets of lanes.
"""

import numpy as np

from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import WIDTH, Scratch, load, repeat, scratch, store
from dustsep.settings import Array

_ROWS = 4  # of a product, whose sums stay in registers together
_CACHE_LINE = 8  # values


def pad(values: Array) -> Array:
    """A copy with zeros after its last axis, up to a multiple of `WIDTH`."""
    padded = np.zeros((*values.shape[:-1], values.shape[-1] + -values.shape[-1] % WIDTH))
    padded[..., : values.shape[-1]] = values
    return padded


@kernel
def padded_zeros(rows: int, columns: int) -> Array:
    """A padded matrix whose rows each start a cache line."""
    width = columns + -columns % WIDTH
    room = np.zeros(rows * width + _CACHE_LINE)
    start = -(np.intp(room.ctypes.data) // room.itemsize) % _CACHE_LINE
    return room[start : start + rows * width].reshape(rows, width)


@inline
def transpose(matrix: Array, out: Array) -> None:
    """Give `out` a column for each row of `matrix`, whose padding is left out."""
    for i in range(len(out)):
        for j in range(len(matrix)):
            out[i, j] = matrix[j, i]


@inline
def _tile(left: Array, right: Array, first: int, last: int, start: int, sums: Scratch) -> None:
    """One set of lanes from each of `_ROWS` rows of a product. Rows past `last` repeat that one."""
    for i in range(_ROWS):
        sums[i] = repeat(0.0)
    for k in range(len(right)):
        values = load(right, k * right.shape[1] + start)
        for i in range(_ROWS):
            sums[i] += values * left[min(first + i, last), k]


@inline
def multiply(left: Array, right: Array, out: Array) -> None:
    """Fill `out` with as much of `left @ right` as it holds. It and `right` must be padded."""
    sums, (rows, width) = scratch(_ROWS), out.shape
    for first in range(0, rows, _ROWS):
        for start in range(0, width, WIDTH):
            _tile(left, right, first, rows - 1, start, sums)
            for i in range(_ROWS):
                if first + i < rows:
                    store(out, (first + i) * width + start, sums[i])


@inline
def take_product(whole: Array, left: Array, right: Array, out: Array) -> None:
    """Fill `out` with `whole - left @ right`. All but `left` must be padded to one width."""
    sums, (rows, width) = scratch(_ROWS), out.shape
    for first in range(0, rows, _ROWS):
        for start in range(0, width, WIDTH):
            _tile(left, right, first, rows - 1, start, sums)
            for i in range(_ROWS):
                if first + i < rows:
                    place = (first + i) * width + start
                    store(out, place, load(whole, place) - sums[i])


@inline
def add_to_triangle(out: Array, factor: float, a: Array, b: Array, c: Array, d: Array) -> None:
    """Add `factor * (a @ b) * (c @ d)` to the lower triangle of `out`, and spoil what is above it.

    `out`, `b` and `d` must be padded. Columns that `b` lacks count as zero.
    """
    ab, cd, (rows, width) = scratch(_ROWS), scratch(_ROWS), out.shape
    for first in range(0, rows, _ROWS):
        for start in range(0, min(first + _ROWS, b.shape[1]), WIDTH):
            _tile(a, b, first, rows - 1, start, ab)
            _tile(c, d, first, rows - 1, start, cd)
            for i in range(_ROWS):
                if first + i < rows:
                    place = (first + i) * width + start
                    store(out, place, load(out, place) + ab[i] * cd[i] * factor)


@inline
def scale_rows(matrix: Array, factors: Array, out: Array) -> None:
    """Fill `out` with each row of a padded matrix times its factor."""
    for i in range(len(factors)):
        for start in range(i * out.shape[1], (i + 1) * out.shape[1], WIDTH):
            store(out, start, load(matrix, start) * factors[i])


@inline
def factorise(matrix: Array) -> bool:
    """Replace the lower triangle by L, where L Lᵀ is the matrix. False if it is not positive."""
    for j in range(len(matrix)):  # by columns, whose entries need not wait for each other
        for i in range(j, len(matrix)):
            value = matrix[i, j]
            for k in range(j):
                value -= matrix[i, k] * matrix[j, k]
            if j < i:
                matrix[i, j] = value / matrix[j, j]
            elif value > 0:
                matrix[i, i] = np.sqrt(value)
            else:
                return False
    return True


@inline
def invert_root(matrix: Array, inverse: Array) -> None:
    """Fill `inverse` with L⁻¹, or with NaN if there is no L. This overwrites `matrix`."""
    size, is_positive = len(matrix), factorise(matrix)
    for i in range(size):
        for j in range(size):
            inverse[i, j] = (i == j) if is_positive else np.nan
        for k in range(i):
            factor = matrix[i, k]
            for j in range(k + 1):
                inverse[i, j] -= factor * inverse[k, j]
        for j in range(i + 1):
            inverse[i, j] /= matrix[i, i]


@kernel
def _invert_roots(matrices: Array, inverses: Array) -> None:
    for index in range(len(matrices)):
        invert_root(matrices[index], inverses[index])


def inverse_roots(curvatures: Array) -> Array:
    """L⁻¹ of each matrix in a stack, or NaN where it is not positive.

    For a curvature, the rows of L⁻¹ are independent 1σ steps.
    """
    inverses = np.empty(curvatures.shape)
    _invert_roots(np.array(curvatures, float, order="C"), inverses)
    return inverses
