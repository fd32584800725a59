"""A stand-in sky of a few dozen pixels that has nearly the real sky's χ², for any model.

If each weight were a band's factor times a pixel's, χ² would depend on the data only through the
weighted mean and covariance of the bands and templates. Pixels are grouped by their masks and
missing bands, and each group is replaced by a simplex of points with its mean and covariance.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dustsep.cluster.team import Team
from dustsep.kernels.lanes import WIDTH
from dustsep.likelihood.design import GAIN, MONOPOLE, REGION, SOLVABLE, Pixels, read_only
from dustsep.settings import Array
from dustsep.sky.prepared import BLOCK

REGIONS = 48  # of the sky, each with its own sums, for the jackknife

_MASK_BITS = SOLVABLE | REGION | GAIN | MONOPOLE
_PIECE = 4096
_MAX_PATTERNS = 8


def unblock(blocks: Array, row: int) -> Array:
    """The data (row 0) or weights (row 1) of some blocks, as float64 over (band, pixel)."""
    return (
        blocks[:, :, row].transpose(1, 0, 2).astype(float, order="C").reshape(blocks.shape[1], -1)
    )


def band_rows(pixels: Pixels, part: slice) -> tuple[Array, Array]:
    """The data and weights of any range of pixels."""
    size = pixels.blocks.shape[-1]
    blocks = pixels.blocks[part.start // size : -(-part.stop // size)]
    within = slice(part.start % size, part.start % size + part.stop - part.start)
    return unblock(blocks, 0)[:, within], unblock(blocks, 1)[:, within]


def _common_patterns(pixels: Pixels) -> Array:
    """The commonest sets of bands present, from a sample of the masked sky."""
    masked = pixels.flags.reshape(-1, BLOCK) & (_MASK_BITS - SOLVABLE) > 0
    used = np.flatnonzero(masked.any(axis=1))
    used = used[:: (len(used) // 512) | 1]
    present = np.ascontiguousarray(unblock(pixels.blocks[used], 1).T[masked[used].ravel()] > 0)
    _, firsts, counts = np.unique(
        present.view(f"V{present.shape[1]}").ravel(), return_index=True, return_counts=True
    )
    order = np.argsort(-counts, kind="stable")[:_MAX_PATTERNS]
    return present[firsts[order[counts[order] >= counts.max() / 100]]]


def _simplex(gram: Array) -> Array:
    """Equally weighted points with the moments in `gram`, whose last row is that of a constant."""
    size = len(gram) - 1
    mean = gram[-1, :-1] / gram[-1, -1]
    covariance = gram[:-1, :-1] / gram[-1, -1] - np.outer(mean, mean)
    scale = np.sqrt(np.maximum(np.diag(covariance), 1e-200))
    values, vectors = np.linalg.eigh(np.clip(covariance / np.outer(scale, scale), -1, 1))
    root = scale[:, None] * vectors * np.sqrt(np.maximum(values, 0))
    contrasts = np.linalg.qr(np.ones((size + 1, 1)), mode="complete")[0][:, 1:]
    return mean[:, None] + np.sqrt(size + 1) * root @ contrasts.T


@dataclass(frozen=True, eq=False)
class Moments:
    # (region, kind, pattern of bands, row, column): a Gram matrix of the bands, the templates and a
    # constant; under it the bands' total weights in the whole kind, and then in this pattern.
    sums: Array
    kinds: Array  # combinations of flag bits
    rows: list[int]  # of the templates, among the maps
    map_count: int

    def stand_in(self, without: int | None = None) -> Pixels:
        """For the whole sky, or for all of it but one region."""
        sums = (self.sums if without is None else np.delete(self.sums, without, axis=0)).sum(axis=0)
        size = sums.shape[-1]
        bands = size - len(self.rows) - 1
        groups = np.argwhere(sums[:, :, size - 1, -1] > 0)
        count = -(-max(1, len(groups)) * size // WIDTH) * WIDTH
        both = np.zeros((bands, 2, count))
        maps = np.zeros((self.map_count, count))
        flags = np.zeros(count, np.uint8)
        for index, (kind, pattern) in enumerate(groups):
            part = slice(index * size, (index + 1) * size)
            points = _simplex(sums[kind, pattern, :size])
            grouped = np.maximum(sums[kind, :, -1, :bands].sum(axis=0), np.finfo(float).tiny)
            # Pixels with rare patterns join these.
            share = sums[kind, pattern, -1, :bands] / grouped
            both[:, 0, part], maps[self.rows, part] = points[:bands], points[bands:]
            both[:, 1, part] = (share * sums[kind, 0, -2, :bands] / size)[:, None]
            flags[part] = self.kinds[kind]
        blocks = np.ascontiguousarray(both.reshape(bands, 2, -1, WIDTH).transpose(2, 0, 1, 3))
        return read_only(Pixels(blocks, maps, flags))


def take_moments(pixels: Pixels, band_weights: Array, rows: Sequence[int], team: Team) -> Moments:
    """For models whose templates are among `rows` of the maps. A band of infinite `band_weights`
    has no say in the pixels' factors."""
    bands = len(band_weights)
    rows = sorted(set(rows))
    count = len(pixels.flags)
    size, patterns = bands + len(rows) + 1, _common_patterns(pixels)
    kinds = np.array(
        [
            kind
            for kind in range(SOLVABLE + 2, _MASK_BITS + 1, 2)
            if (pixels.flags & _MASK_BITS == kind).any()
        ]
    )

    def add_pixels(part: slice, sums: Array) -> None:
        data, weight = band_rows(pixels, part)
        flags = pixels.flags[part] & _MASK_BITS
        values = np.vstack([data, pixels.maps[rows, part], np.ones(len(flags))])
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

    def region_sums(region: int) -> Array:
        sums = np.zeros((len(kinds), len(patterns), size + 2, size))
        last = count * (region + 1) // REGIONS
        for first in range(count * region // REGIONS, last, _PIECE):
            add_pixels(slice(first, min(first + _PIECE, last)), sums)
        return sums

    return Moments(np.array(team.map(region_sums, range(REGIONS))), kinds, rows, len(pixels.maps))
