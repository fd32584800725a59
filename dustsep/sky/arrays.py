"""Convert a caller's arrays to floats, with NaN for every way of marking a missing value."""

from typing import Any

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import Array
from dustsep.sky.missing import ceiling_of

UNSEEN = -1.6375e30  # HEALPix's mark


def numbers(values: Any, name: str) -> Array:
    """Return `values` as float64, with NaN where they are masked, infinite or absurdly large.

    The last covers HEALPix's UNSEEN, even after a change of unit.
    If they are not numbers, this raises a `UserError` that calls them `name`.
    """
    try:
        array: Array = np.ma.filled(np.ma.asarray(values, float), np.nan)
    except (TypeError, ValueError):
        raise UserError(f"{name} must be an array of numbers.") from None
    return np.where(np.abs(array) < ceiling_of(array), array, np.nan)
