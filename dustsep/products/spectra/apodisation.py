"""Turn a mask into weights that rise smoothly from its edge."""

import math

import numpy as np

from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

_WIDEST_DEG = 8.0
_SMOOTHING_PIXELS = 2.5  # FWHM


def edge_distance(kept: Array) -> Array:
    """Return each kept pixel's angle from the nearest pixel that is not, in radians; else 0."""
    from scipy.spatial import KDTree

    grid, inside = sphere.grid(sphere.nside_of(kept)), np.flatnonzero(kept)
    around = grid.neighbors(inside)
    edge = np.unique(around[(around >= 0) & ~kept[around]])
    chord = KDTree(grid.pix2vec(edge), compact_nodes=False).query(grid.pix2vec(inside))[0]
    distance = np.zeros(len(kept))
    distance[inside] = 2 * np.arcsin(np.minimum(chord / 2, 1))
    return distance


def apodised(kept: Array, degrees: float | None = None, threads: int = 1) -> Array:
    """Return NESTED weights that are 0 outside a mask, and 1 from about `degrees` inside it.

    By default the width is 8°, or less where the mask is too narrow or has too many holes for
    that. The taper is (1 - cos πx) / 2, which NaMaster calls C2. It is then smoothed over a few
    pixels, as pure B modes take its second derivative, which the pixels' corners would roughen.
    """
    if kept.all() or not kept.any() or degrees == 0:
        return kept.astype(float)
    nside, distance = sphere.nside_of(kept), edge_distance(kept)
    pixel = math.radians(sphere.pixel_arcmin(nside) / 60)
    typical = float(np.median(distance[kept]))
    margin = min(2 * pixel, typical / 2)  # which the smoothing fills
    width = min(math.radians(_WIDEST_DEG), 1.5 * typical)
    width = width if degrees is None else math.radians(degrees)
    taper = (1 - np.cos(np.pi * np.clip((distance - margin) / width, 0, 1))) / 2
    fwhm_arcmin = 60 * math.degrees(_SMOOTHING_PIXELS * margin / 2)
    window = harmonics.gaussian_beam(fwhm_arcmin, 3 * nside - 1)
    return np.where(kept, np.maximum(harmonics.convolve(taper, window, threads), 0), 0)
