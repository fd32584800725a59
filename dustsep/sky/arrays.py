"""Convert a caller's arrays to floats, with NaN for every way of marking a missing value."""

from typing import Any

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import Array

UNSEEN = -1.6375e30  # HEALPix's mark
_LOWEST = -1.6e30  # anything below is that mark, however it was rounded


def numbers(values: Any, name: str) -> Array:
    """Return `values` as float64, with NaN where they are masked, infinite or HEALPix's UNSEEN.

    If they are not numbers, this raises a `UserError` that calls them `name`.
    """
    try:
        array: Array = np.ma.filled(np.ma.asarray(values, float), np.nan)
    except (TypeError, ValueError):
        raise UserError(f"{name} must be an array of numbers.") from None
    return np.where(np.isfinite(array) & (array > _LOWEST), array, np.nan)
