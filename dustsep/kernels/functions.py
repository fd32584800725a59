"""Compute functions of SIMD lanes for which the processor has no instruction."""

import math

from dustsep.kernels.jit import inline
from dustsep.kernels.lanes import WIDTH, Lanes, load, shift_exponent, store, where
from dustsep.settings import Array

# The product of two values above this is still a normal number; smaller ones are slow.
_LOWEST = -300.0
_ROUNDER = 1.5 * 2.0**52
_LN2 = math.log(2)


@inline
def exp(x: Lanes) -> Lanes:
    """Return eˣ in each lane, to a relative error of 1e-11, for x below 700.

    Any x below -300 counts as -300.
    """
    x = where(x < _LOWEST, _LOWEST, x)
    rounded = x * (1 / _LN2) + _ROUNDER
    r = x - (rounded - _ROUNDER) * _LN2
    square = r * r
    # Taylor's series, as two chains that run side by side.
    even = (((square * (1 / 40320) + 1 / 720) * square + 1 / 24) * square + 0.5) * square + 1.0
    odd = (((square * (1 / 362880) + 1 / 5040) * square + 1 / 120) * square + 1 / 6) * square + 1.0
    return shift_exponent(even + r * odd, rounded)


@inline
def add_to(sums: Array, index: int, value: Lanes) -> None:
    """Add to one of the sets of lanes that a flat array holds."""
    store(sums, index * WIDTH, load(sums, index * WIDTH) + value)
