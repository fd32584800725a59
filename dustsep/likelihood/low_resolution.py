"""Low-resolution bands, such as FIRAS's, beside the others smoothed to match.

They add χ²(all bands) - χ²(full-resolution bands alone), which counts the latter once. The second
term is a copy of each pixel with negative weights, so one pass over both gives the difference.
"""

import numpy as np

from dustsep.likelihood.design import GAIN, MONOPOLE, REGION, SOLVABLE, Pixels, read_only, unblock
from dustsep.model.sky_model import SkyModel
from dustsep.settings import Array
from dustsep.sky.prepared import ResolutionGroup


def low_pixels(
    low: ResolutionGroup, sky: SkyModel, flags: Array, monopole_mask: Array | None
) -> Pixels:
    """The low-resolution sky. A pixel is in a mask if most of its full-resolution pixels are."""
    weight, count = unblock(low.blocks, 1), low.pixel_count
    usable = (weight[: sky.main_count] > 0).all(axis=0) & (weight[sky.main_count :] > 0).any(axis=0)
    usable &= np.isfinite(low.maps[list(sky.template_rows)]).all(axis=0)
    own = np.zeros(weight.shape[1], np.uint8)
    for bit in (SOLVABLE, REGION, GAIN, MONOPOLE):
        members = (flags & bit > 0).reshape(count, -1).mean(axis=1) > 0.5
        own[:count] |= np.uint8(bit) * (
            members if bit != MONOPOLE or monopole_mask is None else monopole_mask
        )
    return read_only(Pixels(low.planes, low.maps, own * (usable & (own & SOLVABLE > 0))))


def with_negative_copy(pixels: Pixels, main_count: int) -> Pixels:
    """The pixels, and after them their first `main_count` bands again with negative weights."""
    copy = pixels.blocks.copy()
    copy[:, :main_count, 1] *= -1
    copy[:, main_count:, 1] = 0
    blocks = np.concatenate([pixels.blocks, copy])
    return read_only(Pixels(blocks[None], np.tile(pixels.maps, 2), np.tile(pixels.flags, 2)))
