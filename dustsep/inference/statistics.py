"""Correlations and large-scale positivity of the dust maps, from sums that the pixel pass takes."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from dustsep.likelihood.design import REGION, SOLVABLE, Pixels
from dustsep.likelihood.pixel_pass import SLAB, PassSums, Requests
from dustsep.model.sky_model import SkyModel
from dustsep.results.store import pair_name
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.prepared import CMB_MAP, ResolutionGroup
from dustsep.sky.stokes import plane_name

POSITIVITY_NSIDE = 16  # 3.7° pixels
NEGATIVE_SIGMAS = 3.0
_MIN_BLUR_PIXELS = 1.5  # a narrower beam is not resolved by the pixels


def pearson(sums: Array) -> float:
    """The correlation coefficient from n, Σx, Σy, Σxx, Σxy, Σyy; NaN for a constant map."""
    n, x, y, xx, xy, yy = sums
    x_spread, y_spread = n * xx - x * x, n * yy - y * y
    if not (x_spread > 1e-12 * n * xx and y_spread > 1e-12 * n * yy):
        return float("nan")
    return float((n * xy - x * y) / np.sqrt(x_spread * y_spread))


def pearson_of(first: Array, second: Array) -> float:
    """The same for two maps, on the pixels where both have a value."""
    x, y = (each[np.isfinite(first + second)].astype(float) for each in (first, second))
    return pearson(np.array([len(x), x.sum(), y.sum(), x @ x, x @ y, y @ y]))


class _Cells(NamedTuple):
    """One row of the pass's table, summed over the pixels with `bits` in each coarse pixel."""

    row: int
    bits: int
    nside: int


class _BlurredMap:
    """A tracer coarser than the data, and the means to bring a dust map to its resolution."""

    def __init__(self, values: Array, flags: Array, blur_arcmin: float) -> None:
        self.nside = sphere.nside_of(values)
        while (
            self.nside > 1
            and sphere.pixel_arcmin(self.nside // 2) * _MIN_BLUR_PIXELS <= blur_arcmin
        ):
            self.nside //= 2
        self.solved = _count(flags, SOLVABLE, self.nside)
        self.smoother = harmonics.Smoother(self.solved > 0, blur_arcmin)
        coarse = sphere.degrade(values, self.nside)
        weights = _count(flags, REGION, self.nside)
        self.used = np.isfinite(coarse + self.smoother.coverage) & (weights > 0)
        self.values = coarse[self.used].astype(float)
        self.weights = weights[self.used]

    def correlation(self, cell_sums: Array) -> float:
        x = self.smoother(cell_sums / np.maximum(self.solved, 1))[self.used]
        y = self.values
        return pearson(np.array([np.ones_like(x), x, y, x * x, x * y, y * y]) @ self.weights)


def _count(flags: Array, bits: int, nside: int) -> Array:
    return np.asarray(
        np.count_nonzero((flags & bits).reshape(sphere.pixel_count(nside), -1), axis=1)
    )


class DustStatistics:
    """Each free dust map is compared with the others, the dust templates and every tracer."""

    def __init__(
        self,
        sky: SkyModel,
        group: ResolutionGroup,
        pixels: Pixels,
        leading: list[tuple[int, int, int]],
    ) -> None:
        """`leading` are other users' comparisons, which come first in `requests`."""
        self.group, free = group, len(sky.free)
        flags = pixels.flags[: group.pixel_count]
        is_judged = "I" in group.stokes  # Q and U are signed, and follow no tracer
        self.dust = {
            n: i for i, n in enumerate(sky.free) if is_judged and sky.components[n].is_dust
        }
        others = {law.template for law in sky.components.values() if not law.is_dust} | {CMB_MAP}
        others |= {plane_name(name, plane) for name in group.map_info for plane in "QU"}
        self._comparisons = list(leading)
        self._offsets: dict[_Cells, int] = {}
        self._cell_requests: list[tuple[int, int, int, int]] = []
        self._pairs: dict[str, int | tuple[_BlurredMap, _Cells]] = {}
        for (first, row), (second, other_row) in combinations(self.dust.items(), 2):
            self._compare(pair_name(first, second), row, other_row)
        self.tracers = [name for name in group.map_info if name not in others and self.dust]
        self.blurred: dict[str, _BlurredMap] = {}
        for map_row, (name, info) in enumerate(group.map_info.items()):
            if name not in self.tracers:
                continue
            is_blurred = info.blur_arcmin >= _MIN_BLUR_PIXELS * sphere.pixel_arcmin(group.nside)
            blurred = _BlurredMap(group.map(name), flags, info.blur_arcmin) if is_blurred else None
            for dust, row in self.dust.items():
                if blurred:
                    self.blurred[name] = blurred
                    cells = self._request(_Cells(row, SOLVABLE, blurred.nside))
                    self._pairs[pair_name(dust, name)] = blurred, cells
                else:
                    self._compare(pair_name(dust, name), row, 2 * free + map_row)
        nside = min(group.nside, POSITIVITY_NSIDE)
        self._region_counts = _count(flags, REGION, nside)
        self._positivity = {
            row: [self._request(_Cells(each, REGION, nside)) for each in (row, free + row)]
            for row in self.dust.values()
        }
        self.pairs = list(self._pairs)
        self.requests = Requests(
            np.array(self._comparisons, np.int64).reshape(-1, 3),
            np.array(self._cell_requests, np.int64).reshape(-1, 4),
        )

    def _compare(self, name: str, row: int, other_row: int) -> None:
        self._pairs[name] = len(self._comparisons)
        self._comparisons.append((row, other_row, REGION))

    def _cell_size(self, cells: _Cells) -> int:
        return min(SLAB, (self.group.nside // cells.nside) ** 2)

    def _request(self, cells: _Cells) -> _Cells:
        if cells not in self._offsets:
            padded = self.group.maps.shape[1]
            self._offsets[cells] = offset = sum(
                padded // size for *_, size, _ in self._cell_requests
            )
            self._cell_requests.append((cells.row, cells.bits, self._cell_size(cells), offset))
        return cells

    def _cell_sums(self, sums: PassSums, cells: _Cells) -> Array:
        values = sums.cells[self._offsets[cells] :][
            : self.group.pixel_count // self._cell_size(cells)
        ]
        return np.asarray(values.reshape(sphere.pixel_count(cells.nside), -1).sum(axis=1))

    def correlations(self, sums: PassSums) -> Array:
        """Pearson's coefficient on the region for each of `pairs`."""
        return np.array(
            [
                pearson(sums.comparisons[how])
                if isinstance(how, int)
                else how[0].correlation(self._cell_sums(sums, how[1]))
                for how in self._pairs.values()
            ]
        )

    def negative_fractions(self, sums: PassSums, shifts: Array, level_variances: Array) -> Array:
        """For each dust map less its shift, the part of the region that is clearly below zero."""
        counts, fractions = self._region_counts, []
        for row, requests in self._positivity.items():
            values, variances = (self._cell_sums(sums, cells) for cells in requests)
            variances = variances + level_variances[row] * counts**2.0
            limit = -NEGATIVE_SIGMAS * np.sqrt(self.group.noise_oversampling * variances)
            fractions.append(counts[values - shifts[row] * counts < limit].sum() / counts.sum())
        return np.array(fractions)
