"""Multiply many short columns by small matrices, which the columns share."""

import numpy as np

from dustsep.kernels.jit import kernel
from dustsep.settings import Array


@kernel
def by_blocks(blocks: Array, index: Array, columns: Array) -> Array:
    """Multiply each column k of `columns` by the matrix `blocks[index[k]]`.

    `blocks` has shape (matrix, i, j), `columns` has shape (j, k), and the result has shape (i, k).
    """
    result = np.zeros((blocks.shape[1], len(index)), columns.dtype)
    for column in range(len(index)):
        block = blocks[index[column]]
        for i in range(blocks.shape[1]):
            for j in range(blocks.shape[2]):
                result[i, column] += block[i, j] * columns[j, column]
    return result
