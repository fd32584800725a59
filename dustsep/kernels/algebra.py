"""Cholesky factors of small matrices, for use inside kernels and on stacks of matrices."""

import numpy as np

from dustsep.kernels.jit import inline, kernel
from dustsep.settings import Array


@inline
def factorise(matrix: Array) -> bool:
    """Replace the lower triangle by L, where L Lᵀ is the matrix. False if it is not positive."""
    for i in range(len(matrix)):
        for j in range(i + 1):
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
