"""A stand-in sky of a few dozen pixels that has nearly the real sky's χ², for any model.

If each weight were a band's factor times a pixel's, χ² would depend on the data only through the
weighted mean and covariance of the bands and templates. Pixels are grouped by their masks and
missing bands, and each group is replaced by a simplex of points with its mean and covariance.
"""

from collections.abc import Sequence

import numpy as np

from dustsep.cluster.team import Team
from dustsep.components.design import GAIN, MONOPOLE, REGION, SOLVABLE, Pixels, read_only
from dustsep.settings import Array
from dustsep.sky.prepared import BLOCK

_MASK_BITS = SOLVABLE | REGION | GAIN | MONOPOLE
_PIECE_BLOCKS = 64
_MAX_PIECES = 512
_MAX_PATTERNS = 8


def unblock(blocks: Array, row: int) -> Array:
    """The data (row 0) or weights (row 1) of some blocks, as float64 over (band, pixel)."""
    return (
        blocks[:, :, row].transpose(1, 0, 2).astype(float, order="C").reshape(blocks.shape[1], -1)
    )


def _common_patterns(pixels: Pixels) -> Array:
    """The commonest sets of bands present, from a sample of the masked sky."""
    used = np.flatnonzero((pixels.flags.reshape(-1, BLOCK) & (_MASK_BITS - SOLVABLE)).any(axis=1))
    used = used[:: (len(used) // 512) | 1]
    counted = pixels.flags.reshape(-1, BLOCK)[used].ravel() & (_MASK_BITS - SOLVABLE) > 0
    present = np.ascontiguousarray(unblock(pixels.blocks[used], 1).T[counted] > 0)
    _, firsts, counts = np.unique(
        present.view(f"V{present.shape[1]}").ravel(), return_index=True, return_counts=True
    )
    order = np.argsort(-counts, kind="stable")[:_MAX_PATTERNS]
    return np.asarray(present[firsts[order[counts[order] >= counts.max() / 100]]])


def _simplex(gram: Array) -> Array:
    """Equally weighted points with the moments in `gram`, whose last row is that of a constant."""
    size = len(gram) - 1
    mean = gram[-1, :-1] / gram[-1, -1]
    covariance = gram[:-1, :-1] / gram[-1, -1] - np.outer(mean, mean)
    scale = np.sqrt(np.maximum(np.diag(covariance), 1e-200))
    values, vectors = np.linalg.eigh(np.clip(covariance / np.outer(scale, scale), -1, 1))
    root = scale[:, None] * vectors * np.sqrt(np.maximum(values, 0))
    contrasts = np.linalg.qr(np.ones((size + 1, 1)), mode="complete")[0][:, 1:]
    return np.asarray(mean[:, None] + np.sqrt(size + 1) * root @ contrasts.T)


def stand_in_sky(pixels: Pixels, band_weights: Array, rows: Sequence[int], team: Team) -> Pixels:
    """The stand-in for `pixels`, for models whose templates are among `rows` of the maps."""
    bands, rows = len(band_weights), sorted(set(rows))
    size = bands + len(rows) + 1
    patterns = _common_patterns(pixels)
    kinds = np.flatnonzero(np.bincount(pixels.flags & _MASK_BITS))
    kinds = kinds[kinds > SOLVABLE]
    step = _PIECE_BLOCKS * -(-len(pixels.blocks) // (_PIECE_BLOCKS * _MAX_PIECES))

    def add_blocks(first: int, sums: Array) -> None:
        blocks = pixels.blocks[first : first + _PIECE_BLOCKS]
        part = slice(first * BLOCK, (first + len(blocks)) * BLOCK)
        weight, flags = unblock(blocks, 1), pixels.flags[part] & _MASK_BITS
        values = np.vstack([unblock(blocks, 0), pixels.maps[rows, part], np.ones(len(flags))])
        values[bands:, flags == 0] = 0
        root_factor = np.sqrt((1 / band_weights) @ weight)
        matches = [((weight > 0) == pattern[:, None]).all(axis=0) for pattern in patterns]
        for kind_sums, kind in zip(sums, kinds, strict=True):
            kind_sums[0, -2, :bands] += weight @ (flags == kind)
            for group_sums, match in zip(kind_sums, matches, strict=True):
                if (members := match & (flags == kind)).any():
                    scaled = values * (root_factor * members)
                    group_sums[:size] += scaled @ scaled.T
                    group_sums[-1, :bands] += weight @ members

    def piece(index: int) -> Array:
        sums = np.zeros(shape)
        for first in range(
            index * step, min((index + 1) * step, len(pixels.blocks)), _PIECE_BLOCKS
        ):
            add_blocks(first, sums)
        return sums

    # Under each Gram matrix: the bands' total weights in the whole kind, then in the group.
    shape = (len(kinds), len(patterns), size + 2, size)
    sums = team.total_of(piece, -(-len(pixels.blocks) // step), shape)
    groups = np.argwhere(sums[:, :, size - 1, -1] > 0)
    count = -(-len(groups) * size // BLOCK) * BLOCK
    both, maps = np.zeros((bands, 2, count)), np.zeros((len(pixels.maps), count))
    flags = np.zeros(count, np.uint8)
    for index, (kind, pattern) in enumerate(groups):
        part, points = slice(index * size, (index + 1) * size), _simplex(sums[kind, pattern, :size])
        grouped = np.maximum(sums[kind, :, -1, :bands].sum(axis=0), np.finfo(float).tiny)
        share = sums[kind, pattern, -1, :bands] / grouped  # pixels with rare patterns join these
        both[:, 0, part], maps[rows, part] = points[:bands], points[bands:]
        both[:, 1, part] = (share * sums[kind, 0, -2, :bands] / size)[:, None]
        flags[part] = kinds[kind]
    blocks = np.ascontiguousarray(both.reshape(bands, 2, -1, BLOCK).transpose(2, 0, 1, 3))
    return read_only(Pixels(blocks, maps, flags))
