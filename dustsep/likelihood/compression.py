"""Compressing a sky into a few dozen points that have nearly its χ², for any mixing matrix.

If each weight were a band's factor times a pixel's, χ² would depend on the data only through the
weighted mean and covariance of the bands and templates. Pixels are grouped by their masks and
missing bands, and each group is replaced by points with its mean and covariance.

A finer form also groups the pixels by the ratios of their bands' weights. It has more groups and
is far closer to the real sky.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dustsep.cluster.team import Team
from dustsep.likelihood.compressed import CompressedSky, Groups
from dustsep.likelihood.design import GAIN, MONOPOLE, REGION, SOLVABLE, Pixels, unblock
from dustsep.likelihood.noise_classes import noise_classes
from dustsep.model.planes import known_maps
from dustsep.sampling.density import covariance_root
from dustsep.settings import Array
from dustsep.sky.prepared import BLOCK

REGIONS = 48  # of the sky, each with its own sums, for the jackknife

_MASK_BITS = SOLVABLE | REGION | GAIN | MONOPOLE
_PIECE = 4096
_MAX_PATTERNS = 8
_MAX_CLASSES, _MAX_FINE_GROUPS = 32, 96


def _common_patterns(pixels: Pixels) -> Array:
    """The commonest sets of bands present, and for each band the commonest set that has it."""
    masked = pixels.flags.reshape(-1, BLOCK) & (_MASK_BITS - SOLVABLE) > 0
    used = np.flatnonzero(masked.any(axis=1))
    used = used[:: (len(used) // 512) | 1]
    present = np.ascontiguousarray(unblock(pixels.blocks[used], 1).T[masked[used].ravel()] > 0)
    _, firsts, counts = np.unique(
        present.view(f"V{present.shape[1]}").ravel(), return_index=True, return_counts=True
    )
    order = np.argsort(-counts, kind="stable")
    patterns, is_kept = present[firsts[order]], counts[order] >= counts.max() / 100
    is_kept[_MAX_PATTERNS:], is_kept[patterns.argmax(axis=0)] = False, True
    return patterns[is_kept]


def _points(gram: Array) -> Array:
    """Columns whose sums of products are the means in `gram`. Its last row is that of a constant."""
    mean = gram[-1] / gram[-1, -1]
    covariance = (gram / gram[-1, -1] - np.outer(mean, mean))[:-1, :-1]
    points = np.zeros_like(gram)
    # Rounding can leave a constant map with a covariance but no variance.
    varies = np.flatnonzero(np.diag(covariance) > 1e-13 * mean[:-1] ** 2)
    points[varies, : len(varies)] = covariance_root(covariance[np.ix_(varies, varies)]).T
    points[:, -1] = mean
    return points


@dataclass(frozen=True, eq=False)
class SkySums:
    """The sums over one sky from which its groups are made, for each region on its own."""

    # (region, kind, pattern of bands, row, column): a Gram matrix of the bands, the templates and a
    # constant. Under it are the bands' total weights in the whole kind, and then in this pattern.
    # The pattern's last value is its number of pixels.
    sums: Array
    by_class: Array  # the same, with the classes of `noise_classes` in place of the regions
    kinds: Array  # combinations of flag bits
    bands: int
    is_held: Array  # whether this plane holds each row of the mixing matrix
    is_low: bool = False  # whether this is the low-resolution sky

    @property
    def grouped_pixels(self) -> int:
        """How many pixels have one of the common patterns. The others lend only their weight."""
        return int(self.sums[..., -1, -1].sum())

    def groups(self, without: int | None) -> Iterator[tuple[Array, Array, int]]:
        """Each group's points, weights and flags, for the whole sky or for all but one region."""
        sums = (self.sums if without is None else np.delete(self.sums, without, axis=0)).sum(axis=0)
        size, weights = sums.shape[-1], sums[..., -2:, : self.bands]
        for kind, pattern in np.argwhere(sums[:, :, size - 1, -1] > 0):
            grouped = np.maximum(weights[kind, :, 1].sum(axis=0), np.finfo(float).tiny)
            weight = weights[kind, pattern, 1] / grouped * weights[kind, 0, 0]
            yield _points(sums[kind, pattern, :size]), weight, self.kinds[kind]


def compress(skies: Sequence[SkySums], without: int | None = None) -> CompressedSky:
    """The compressed form of a full-resolution sky's planes and any low-resolution one.

    The latter counts twice: with all its bands, and negatively with the former's alone. Correlations
    between the planes' noise are left out.
    """
    bands, size, main = skies[-1].bands, skies[-1].sums.shape[-1], skies[0].bands
    found = []
    for sky in skies:
        number, is_held = int(sky.is_low), sky.is_held.astype(float)
        for points, weight, flags in sky.groups(without):
            data, known, padded = (
                np.zeros((bands, size)),
                np.zeros((size - bands, size)),
                np.zeros(bands),
            )
            data[: sky.bands, : len(points)], known[:, : len(points)] = np.split(
                points, [sky.bands]
            )
            padded[: sky.bands] = weight
            known *= is_held[-len(known) :, None]
            found.append((data, known, padded, 1.0, flags, number, is_held))
            if number:
                found.append(
                    (data, known, padded * (np.arange(bands) < main), -1.0, flags, number, is_held)
                )
    return CompressedSky(Groups(*map(np.array, zip(*found, strict=True))))


def compress_finely(skies: Sequence[SkySums]) -> CompressedSky:
    """As `compress`, with groups of their own for each class of noise."""
    return compress([replace(sky, sums=own[None]) for sky in skies for own in sky.by_class])


def take_sums(
    pixels: Pixels, band_weights: Array, rows: Array, is_held: Array, team: Team
) -> SkySums:
    """Read a sky once, with the templates in `rows` of its maps.

    A band whose `band_weights` is 0 has no say in the pixels' factors.
    """
    bands, count = len(band_weights), len(pixels.flags)
    size, patterns = bands + len(rows) + 1, _common_patterns(pixels)
    variances = 1 / np.where(band_weights > 0, band_weights, np.inf)
    possible = range(SOLVABLE + 2, _MASK_BITS + 1, 2)
    kinds = np.array([kind for kind in possible if (pixels.flags & _MASK_BITS == kind).any()])

    # A group then costs about a tenth as much to solve as its pixels do.
    class_count = max(
        1, min(_MAX_CLASSES, count // _PIECE, _MAX_FINE_GROUPS // (len(kinds) * len(patterns)))
    )
    classes = noise_classes(pixels.blocks, class_count)
    shape = len(kinds), len(patterns), size + 2, size

    def add_blocks(chosen: Array, first: int, last: int, sums: Array) -> None:
        blocks, part = pixels.blocks[chosen], (BLOCK * chosen[:, None] + np.arange(BLOCK)).ravel()
        data, weight = unblock(blocks, 0), unblock(blocks, 1)
        flags = (pixels.flags[part] & _MASK_BITS) * ((first <= part) & (part < last))
        values = np.vstack([data, known_maps(pixels.maps, rows, part), np.ones(len(flags))])
        values[bands:, flags == 0] = 0
        root_factor = np.sqrt(variances @ weight)
        matches = [((weight > 0) == pattern[:, None]).all(axis=0) for pattern in patterns]
        for kind_sums, kind in zip(sums, kinds, strict=True):
            kind_sums[0, -2, :bands] += weight @ (flags == kind)
            for group_sums, match in zip(kind_sums, matches, strict=True):
                if (members := match & (flags == kind)).any():
                    scaled = values * (root_factor * members)
                    group_sums[:size] += scaled @ scaled.T
                    group_sums[-1, :bands] += weight @ members
                    group_sums[-1, -1] += members.sum()

    def region_sums(region: int) -> Array:
        sums = np.zeros((class_count, *shape))
        first, last = count * region // REGIONS, count * (region + 1) // REGIONS
        inside = np.arange(first // BLOCK, -(-last // BLOCK))
        for number, class_sums in enumerate(sums):
            members = inside[classes[inside] == number]
            for start in range(0, len(members), _PIECE // BLOCK):
                add_blocks(members[start : start + _PIECE // BLOCK], first, last, class_sums)
        return sums

    found = team.map(region_sums, range(REGIONS))
    by_region = np.array([each.sum(axis=0) for each in found])
    return SkySums(by_region, sum(found[1:], found[0]), kinds, bands, is_held)
