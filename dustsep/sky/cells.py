"""Divide the sky into cells: HEALPix patches, compact clusters, or a user's regions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.settings import Source

_POOLED_PIXELS = 64
_POINTS_IN_A_CLUSTER, _CLUSTER_STEPS = 60, 12


@dataclass(frozen=True, eq=False)
class Cells:
    """`count` cells that cover a NESTED map. Without `labels`, they are equal runs of pixels."""

    count: int
    pixel_count: int
    labels: Array | None = None

    def of(self, part: slice) -> Array:
        """Return the cell of each pixel in a range. Padding past the map joins the last pixel's."""
        pixels = np.minimum(np.arange(part.start, part.stop), self.pixel_count - 1)
        return (
            pixels // (self.pixel_count // self.count)
            if self.labels is None
            else self.labels[pixels]
        )

    def means(self, values: Array, used: Array) -> Array:
        """Return each cell's mean of the `used` pixels of a map; or the whole mean, if it has none."""
        sums = np.zeros((2, self.count))
        for part in sphere.chunks(self.pixel_count):
            cells = self.of(part)[used[part]]
            sums += [
                np.bincount(cells, each, self.count) for each in (values[part][used[part]], None)
            ]
        return np.asarray(np.divide(*np.where(sums[1] > 0, sums, sums.sum(axis=1, keepdims=True))))

    @property
    def nside(self) -> int:
        """The nside of HEALPix patches, which is 0 for the whole sky as one."""
        return int(np.sqrt(self.count // 12))

    @cached_property
    def centres(self) -> Array:
        """The mean direction of each cell, over (cell, 3)."""
        if self.labels is None:
            return sphere.directions(self.nside) if self.count > 1 else np.zeros((1, 3))
        sums = np.zeros((3, self.count))
        for part in sphere.chunks(self.pixel_count):
            directions = sphere.directions(sphere.nside_of(self.labels), part)
            sums += [np.bincount(self.labels[part], each, self.count) for each in directions.T]
        return np.asarray((sums / np.bincount(self.labels)).T)

    @cached_property
    def neighbours(self) -> Array:
        """Each pair of cells that share an edge, once, over (2, pair)."""
        if self.count == 1:
            return np.zeros((2, 0), int)
        if self.labels is None:
            return sphere.neighbour_pairs(np.ones(self.count, bool))
        codes, grid = [], sphere.grid(sphere.nside_of(self.labels))
        for part in sphere.chunks(self.pixel_count):
            own = self.labels[part, None].astype(int)
            around = self.labels[grid.neighbors(np.arange(part.start, part.stop))[:, ::2]]
            codes.append(np.unique((own * self.count + around)[own < around]))
        return np.array(np.divmod(np.unique(np.concatenate(codes)), self.count))

    @property
    def pools(self) -> Array:
        """For each cell, a group of nearby cells that together have some dozens of pixels."""
        size = _POOLED_PIXELS * self.count // self.pixel_count if self.labels is None else 1
        return np.arange(self.count) // max(size, 1)


def patches(nside: int, pixel_count: int) -> Cells:
    """Return the HEALPix patches of an nside, or with 0 the whole sky as one."""
    return Cells(sphere.pixel_count(nside) or 1, pixel_count)


def _numbered(labels: Array) -> Cells:
    values, numbers = np.unique(labels, return_inverse=True)
    return Cells(len(values), len(labels), numbers.astype(np.int32))


def clusters(count: int, region: Array) -> Cells:
    """Return compact cells of a mask, by k-means. A pixel outside the mask joins the nearest."""
    from scipy.spatial import KDTree

    pixels, nside = np.flatnonzero(region), sphere.nside_of(region)
    if count > len(pixels):
        raise UserError(f"{count:,} clusters are more than the mask's {len(pixels):,} pixels.")
    points = sphere.grid(nside).pix2vec(
        pixels[:: (len(pixels) // (_POINTS_IN_A_CLUSTER * count)) | 1]
    )
    centres = points[((np.arange(count) + 0.5) * len(points) / count).astype(int)]
    for _ in range(_CLUSTER_STEPS):
        nearest = KDTree(centres).query(points)[1]
        centres = 1e-9 * centres + np.transpose(
            [np.bincount(nearest, each, count) for each in points.T]
        )
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    tree = KDTree(centres)
    parts = sphere.chunks(len(region))
    return _numbered(
        np.concatenate([tree.query(sphere.directions(nside, part))[1] for part in parts])
    )


def regions(source: Source, nside: int) -> Cells:
    """Read a map of whole numbers as cells. Its missing pixels form one more."""
    from dustsep.sky.map_files import open_map  # astropy is slow to import

    file = open_map(source)
    labels = file.read(slice(0, sphere.pixel_count(file.nside)))
    if (labels != np.round(labels))[np.isfinite(labels)].any():
        raise UserError(f"{file.path} is not a map of regions: its values are not whole numbers.")
    labels = sphere.nearest_from(file.frame, np.repeat(labels, max(1, nside // file.nside) ** 2))
    children = labels.reshape(sphere.pixel_count(nside), -1)
    return _numbered(np.sort(children, axis=1)[:, children.shape[1] // 2])
