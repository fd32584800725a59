"""Sort a sky's blocks of pixels into classes whose bands' weights are in nearly the same ratios."""

import numpy as np

from dustsep.settings import Array

_SAMPLED_BLOCKS = 1024
_SAMPLED_PIXELS = slice(3, None, 18)  # one in each quarter of a block
_ROUNDS = 8
_PIECE = 4096  # blocks


def _log_weights(blocks: Array) -> Array:
    """Over (block, band), and NaN where a band is missing."""
    weights = blocks[:, :, 1, _SAMPLED_PIXELS].max(axis=-1).astype(float)
    return np.log(np.where(weights > 0, weights, np.nan))


def _mean_where_present(values: Array, axis: int) -> Array:
    present = np.maximum(np.isfinite(values).sum(axis, keepdims=True), 1)
    return np.asarray(np.nansum(values, axis, keepdims=True) / present)


def _nearest(points: Array, centres: Array) -> Array:
    return np.asarray(((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1))


def noise_classes(blocks: Array, count: int) -> Array:
    """A class below `count` for each block, by k-means. A poor choice costs time, not accuracy."""
    if count == 1:
        return np.zeros(len(blocks), int)
    sample = blocks[:: (len(blocks) // _SAMPLED_BLOCKS) | 1]
    typical = _mean_where_present(_log_weights(sample), 0)

    def log_ratios(some: Array) -> Array:
        logs = _log_weights(some) - typical
        return np.nan_to_num(logs - _mean_where_present(logs, 1))

    points = log_ratios(sample)
    centres = points[np.arange(count) * len(points) // count]
    for _ in range(_ROUNDS):
        members = _nearest(points, centres) == np.arange(count)[:, None]
        centres = members @ points / np.maximum(members.sum(axis=1, keepdims=True), 1)
    pieces = (blocks[start : start + _PIECE] for start in range(0, len(blocks), _PIECE))
    return np.concatenate([_nearest(log_ratios(each), centres) for each in pieces])
