"""Preconditioned conjugate gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dustsep.settings import Array

Linear = Callable[[Array], Array]


class Iterate(NamedTuple):
    solution: Array
    residual: Array
    error: float  # rᵀ P r: about the χ² that is left to gain


def conjugate_gradients(apply: Linear, precondition: Linear, right: Array) -> Iterator[Iterate]:
    """Iterates from 0, for as long as the caller takes them. Each overwrites the last."""
    solution, residual = np.zeros_like(right), right.copy()
    direction = precondition(residual)
    error = float(residual @ direction)
    while True:
        yield Iterate(solution, residual, error)
        if not error > 0:
            return
        image = apply(direction)
        length = error / float(direction @ image)
        solution += length * direction
        residual -= length * image
        guess, last = precondition(residual), error
        error = float(residual @ guess)
        direction = guess + error / last * direction
