"""Solve a symmetric, positive-definite linear system by preconditioned conjugate gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dustsep.settings import Array

Linear = Callable[[Array], Array]


class Iterate(NamedTuple):
    """An iterate is one estimate x of the solution of A x = b, with its residual r = b - A x.

    `error` is rᵀ P r, where P is the preconditioner. For normal equations, that is about the χ²
    that is left to gain.
    """

    solution: Array
    residual: Array
    error: float


def conjugate_gradients(apply: Linear, precondition: Linear, right: Array) -> Iterator[Iterate]:
    """Yield ever better solutions of A x = b from x = 0, for as long as the caller takes them.

    `apply` multiplies a vector by A, `precondition` multiplies it by an approximation to A⁻¹, and
    `right` is b. Both functions must return new arrays. Each iterate overwrites the arrays of the
    last. The iterates end by themselves only when `error` is no longer positive.
    """
    solution, residual = np.zeros_like(right), right.copy()
    direction = precondition(residual)
    error = float(residual @ direction)
    while True:
        yield Iterate(solution, residual, error)
        if not error > 0:
            return
        image = apply(direction)
        length = error / float(direction @ image)
        image *= length
        residual -= image
        solution += np.multiply(direction, length, out=image)
        del image  # the vectors can be large
        guess, last = precondition(residual), error
        error = float(residual @ guess)
        direction = error / last * direction
        direction += guess
        del guess
