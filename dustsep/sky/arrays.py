"""A caller's arrays, with NaN for every way of marking a missing value."""

from typing import Any

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import Array

UNSEEN = -1.6375e30  # HEALPix's mark
_LOWEST = -1.6e30  # anything below is that mark, however it was rounded


def numbers(values: Any, name: str) -> Array:
    try:
        array: Array = np.ma.filled(np.ma.asarray(values, float), np.nan)
    except (TypeError, ValueError):
        raise UserError(f"{name} must be an array of numbers.") from None
    return np.where(np.isfinite(array) & (array > _LOWEST), array, np.nan)
