"""A bounded sample of the sky, and robust regressions on its small-scale structure.

The regressions use differences between neighbouring cells. Those have no monopole, and are too many
for the CMB and the Galaxy to line up by chance, as they do on large scales.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import BLOCK, CMB_MAP, ResolutionGroup

_FINE_NSIDE, _COARSE_NSIDE = 64, 16
_PIXELS_IN_CELL = 16  # at most this many are read
_FEWEST_QUARTETS = 48
_PATCHES = 24  # parts of the sky whose errors are taken to be independent
_HUBER_SIGMAS, _REWEIGHTINGS = 2.0, 8
_SIGMA_PER_MEDIAN = 1.4826
# Three orthonormal differences among the four cells that share a parent.
_DIFFERENCES = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]).T / 2


class SkySample:
    """The bands and the CMB map in cells of about 1°, or in their pixels if those are larger.

    A cell's value is the mean of a few of its pixels, and NaN if any of those is missing.
    """

    def __init__(self, group: ResolutionGroup) -> None:
        self.group = group
        self.fine_nside = min(group.nside, _FINE_NSIDE)
        # On this scale a difference between two maps' beams hardly shows.
        self.coarse_nside = min(max(group.nside // 2, 1), _COARSE_NSIDE)
        children = (group.nside // self.fine_nside) ** 2
        firsts = children * np.arange(sphere.pixel_count(self.fine_nside))
        self._pixels = firsts[:, None] + np.arange(min(children, _PIXELS_IN_CELL))
        self._bands: dict[int, Array] = {}

    def band(self, index: int) -> Array:
        """Return a band's cells, in its own unit and with its gain still in."""
        if index not in self._bands:
            block, place = np.divmod(self._pixels, BLOCK)
            data, weight = (self.group.blocks[:, index, row][block, place] for row in (0, 1))
            self._bands[index] = np.where(weight > 0, data, np.nan).mean(axis=1, dtype=float)
        return self._bands[index]

    @cached_property
    def cmb(self) -> Array:
        return np.asarray(self.group.map(CMB_MAP)[self._pixels].mean(axis=1, dtype=float))

    def cmb_noise(self, nside: int) -> float:
        """Return the typical variance of the CMB map's noise in a cell of this nside."""
        if (variances := self.group.map_variances.get(CMB_MAP)) is None:
            return 0.0
        sampled = variances[self._pixels[:, 0]]
        if not (known := sampled[np.isfinite(sampled)]).size:
            return 0.0
        independent = max(self._pixels.shape[1] / self.group.noise_oversampling, 1)
        return float(np.median(known)) / independent / (self.fine_nside // nside) ** 2


def differences(cells: Array, brightness: Array, nside: int, share: float) -> Array | None:
    """Return the differences within quartets of cells at `nside`, over (map, quartet, 3).

    `cells` is over (map, cell). Only the `share` of the quartets with the lowest `brightness` is
    kept. The result is None if too few are left to regress on.
    """
    rows = np.vstack([cells, brightness]).reshape(len(cells) + 1, 3 * nside**2, 4, -1)
    is_seen = np.isfinite(rows).all(axis=0)
    counts = is_seen.sum(axis=-1)
    is_whole = (counts > 0).all(axis=-1)
    means = np.where(is_seen, rows, 0).sum(axis=-1)[:, is_whole] / counts[is_whole]
    faintest = np.argsort(means[-1].sum(axis=-1), kind="stable")[: int(share * is_whole.sum())]
    if len(faintest) < _FEWEST_QUARTETS:
        return None
    return np.asarray(means[:-1, np.sort(faintest)] @ _DIFFERENCES)


class Regression(NamedTuple):
    coefficients: Array
    errors: Array
    scatter: float  # the robust rms of what is left


def robust_rms(values: Array) -> float:
    """Return the rms about zero that the bulk of the values has."""
    return _SIGMA_PER_MEDIAN * float(np.median(np.abs(values)))


def regress(target: Array, regressors: Array) -> Regression | None:
    """Fit one map's `differences` with those of others, giving outliers little weight.

    The errors come from leaving out one patch of sky at a time, so they need no noise model. The
    result is None if the regressors are blank or cannot be told apart.
    """
    values, design = target.ravel(), regressors.reshape(len(regressors), -1).T
    scales = np.linalg.norm(design, axis=0)
    if not scales.all():
        return None
    design, weights = design / scales, np.ones(len(values))
    for _ in range(_REWEIGHTINGS):
        root = np.sqrt(weights)
        solution, _, rank, _ = np.linalg.lstsq(design * root[:, None], values * root, rcond=1e-6)
        if rank < len(scales):
            return None
        residuals = values - design @ solution
        if not (scatter := robust_rms(residuals)):
            break
        weights = 1 / np.maximum(np.abs(residuals) / (_HUBER_SIGMAS * scatter), 1)
    # NESTED order keeps a run of quartets together on the sky.
    starts = np.arange(_PATCHES) * len(values) // _PATCHES
    weighted = design * weights[:, None]
    normal = np.add.reduceat(weighted[:, :, None] * design[:, None, :], starts)
    pulls = np.add.reduceat(weighted * residuals[:, None], starts)
    moves = (np.linalg.pinv(normal.sum(axis=0) - normal) @ pulls[..., None])[..., 0]
    return Regression(solution / scales, np.linalg.norm(moves, axis=0) / scales, scatter)
