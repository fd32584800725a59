"""Tell from a map's values whether its pixels are in the order that it claims.

Neighbouring pixels of a sky are alike. So a sample of the stored values is compared with the
neighbours that each ordering would give them, and the ordering with the smaller steps is right.
"""

from functools import lru_cache

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.map_files import FileMap

# Real and simulated maps are at least 1.3 times as rough in the wrong order, and masks 4 times.
_MAP_RATIO, _MASK_RATIO = 1.15, 3.0
_SIGMAS = 8.0  # so that a map of noise, which has no order, passes
_FEWEST_TURNS = 20  # a made-up ramp or block in the pixel number has fewer, and is no sky
_MOST_SPREAD = sphere.pixel_count(512)
_RUNS, _RUN_LENGTH = 256, 16


@lru_cache(maxsize=4)
def _sample(nside: int) -> tuple[Array, dict[str, Array]]:
    """Return some places in a file, and their four edge neighbours under each ordering."""
    starts = np.linspace(0, sphere.pixel_count(nside) - _RUN_LENGTH, _RUNS).astype(int)
    places = np.unique(starts[:, None] + np.arange(_RUN_LENGTH))
    grids = {"RING": sphere.grid(nside, "RING"), "NESTED": sphere.grid(nside, "NEST")}
    return places, {name: grid.neighbors(places)[:, ::2] for name, grid in grids.items()}


def judge_ordering(file: FileMap, *, is_mask: bool = False) -> None:
    """Raise `UserError` if a map is clearly smoother in the other ordering than in its own."""
    if file.nside < 4 or file.nside & (file.nside - 1):  # only a power of two can be NESTED
        return
    places, neighbours = _sample(file.nside)
    stored, count = file.stored, sphere.pixel_count(file.nside)
    if stored.size < count:  # a list of some pixels, which is spread over the sky if that is cheap
        if count > _MOST_SPREAD:
            return
        stored = file.read(slice(0, count))
        stored = (sphere.to_ring(stored) if file.ordering == "RING" else stored)[:, None]
    ranked = np.sort(stored[np.divmod(places, stored.shape[1])])

    def ranks(where: Array) -> Array:  # which no bright source or marker of a hole can dominate
        return np.searchsorted(ranked, stored[np.divmod(where, stored.shape[1])])

    own, other = ranks(places), "RING" if file.ordering == "NESTED" else "NESTED"
    steps = np.diff(own)
    if np.count_nonzero(np.diff(steps[steps != 0] > 0)) < _FEWEST_TURNS:
        return
    claimed, rival = (
        np.abs(ranks(neighbours[name]) - own[:, None]).mean(axis=1)
        for name in (file.ordering, other)
    )
    excess = claimed - rival
    is_sure = excess.mean() * np.sqrt(len(excess)) > _SIGMAS * excess.std()
    if is_sure and claimed.mean() > (_MASK_RATIO if is_mask else _MAP_RATIO) * rival.mean():
        raise UserError(
            f"{file.path} is said to be in {file.ordering} order, but its pixels join up into a sky "
            f"only in {other} order. Give `ordering: {other}`."
        )
