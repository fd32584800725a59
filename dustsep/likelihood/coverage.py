"""What is learnt of the sky once, before any grid point: its usable pixels, and their sums."""

from dataclasses import dataclass, replace

import numpy as np

from dustsep.cluster.team import Team
from dustsep.errors import UserError
from dustsep.likelihood.amplitudes import amplitudes
from dustsep.likelihood.compression import SkySums, take_sums
from dustsep.likelihood.design import (
    DIFFUSE,
    GAIN,
    MONOPOLE,
    POLAR,
    REGION,
    SOLVABLE,
    Pixels,
    read_only,
    unblock,
)
from dustsep.likelihood.low_resolution import low_pixels
from dustsep.likelihood.pixels import layout_of
from dustsep.model.planes import known_maps
from dustsep.model.sky_model import SkyModel
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.masks import Masks
from dustsep.sky.prepared import BLOCK, ResolutionGroup

HI = "hi"
DIFFUSE_LIMIT = 4.0  # N(H I) in 1e20 cm⁻², below which there is little molecular gas
POLAR_LATITUDE = 30.0

_PIECE = 1 << 15
# Stricter than the pixel pass, so that the same pixels count at every point of a grid.
_MAX_INFLATION = 1e10


@dataclass(frozen=True, eq=False)
class Coverage:
    """Which pixels a model can use, and their sums, from which the compressed sky is made."""

    flags: Array
    low: Pixels | None  # the low-resolution group, if any of it can be used
    sums: tuple[
        SkySums, ...
    ]  # of each plane at full resolution, and then of any low-resolution one
    is_split: bool  # whether the three masks differ
    region_pixels: int
    unsolved_pixels: int  # on the whole sky
    pixel_dof: int  # values in the region, less its amplitudes


def _flags(group: ResolutionGroup, masks: Masks) -> Array:
    flags = np.zeros(len(group.blocks) * BLOCK, np.uint8)
    sky = flags[: group.pixel_count]
    sky[:] = SOLVABLE
    sets = {REGION: masks.region, GAIN: masks.gain, MONOPOLE: masks.monopole}
    if "I" in group.stokes:  # Q and U have no zero levels
        sets[POLAR] = masks.monopole & sphere.beyond_latitude(group.nside, POLAR_LATITUDE)
    if "I" in group.stokes and HI in group.map_info:
        sets[DIFFUSE] = masks.monopole & (group.map(HI) < DIFFUSE_LIMIT)
    for bit, members in sets.items():
        sky |= np.uint8(bit) * members
    return flags


def pixels_of(group: ResolutionGroup, flags: Array) -> Pixels:
    """A group's maps as the kernels take them."""
    return read_only(Pixels(group.planes, group.maps, flags, group.correlations))


def find_coverage(
    group: ResolutionGroup,
    model: SkyModel,
    masks: Masks,
    team: Team,
    low: ResolutionGroup | None = None,
) -> Coverage:
    """Find the pixels whose bands determine their amplitudes, and take the sky's sums."""
    flags = _flags(group, masks)
    pixels = pixels_of(group, flags)
    design = layout_of(model, model.main_count).design(model.matrix(model.parameters.start))
    parts = list(sphere.chunks(len(flags), _PIECE))

    def strike_out(index: int) -> Array:
        part = parts[index]
        weights = group.planes[:, part.start // BLOCK : part.stop // BLOCK, :, 1]
        present = np.count_nonzero(weights, axis=(0, 2)).ravel()
        needed = known_maps(group.maps, model.holdings.known.ravel(), part)
        if len(weights) == 1:
            values, _ = amplitudes(pixels, design, part, max_inflation=_MAX_INFLATION)
            flags[part] *= np.isfinite(values).all(axis=0)
        for plane, own in enumerate(weights if len(weights) > 1 else ()):
            flags[part] *= model.is_solvable(
                own.swapaxes(0, 1).reshape(-1, len(present)) > 0, plane
            )
        flags[part] *= np.isfinite(needed).all(axis=0) & (present > 0)
        in_region = flags[part] & REGION > 0
        return np.array([np.count_nonzero(flags[part]), in_region.sum(), present[in_region].sum()])

    solved, region, values = (int(n) for n in team.total_of(strike_out, len(parts), (3,)))
    for name, bit in (("region", REGION), ("gain", GAIN), ("monopole", MONOPOLE)):
        if not (flags & bit).any():
            raise UserError(
                f"the {name} mask keeps no pixel where the bands and templates are all present "
                "that the model needs. Check the mask, and the maps' coverage."
            )
    coarse = low_pixels(low, model, flags[: group.pixel_count], masks.low_monopole) if low else None
    count, is_split = model.main_count, False
    sums = [
        take_sums(pixels.plane(plane), weights[:count], known[:-1], is_held, team)
        for plane, (weights, known, is_held) in enumerate(
            zip(model.plane_weights, model.holdings.known, model.holdings.is_held, strict=True)
        )
    ]
    if coarse:
        if not (coarse.flags & REGION).any():
            raise UserError(
                "no low-resolution pixel lies in the mask. Set dataset.use_low_resolution=false."
            )
        values += int(
            np.count_nonzero(unblock(coarse.blocks, 1)[count:, coarse.flags & REGION > 0])
        )
        is_split = not np.array_equal(coarse.flags & REGION > 0, coarse.flags & MONOPOLE > 0)
        # Only their noise matters to the difference of the two terms.
        own_weights = np.append(np.zeros(count), model.band_weights[count:])
        own = take_sums(coarse, own_weights, model.holdings.known[0, :-1], sums[0].is_held, team)
        sums.append(replace(own, is_low=True))
    return Coverage(
        flags=flags,
        low=coarse,
        sums=tuple(sums),
        is_split=is_split or not all(np.array_equal(masks.region, other) for other in masks[1:3]),
        region_pixels=region,
        unsolved_pixels=group.pixel_count - solved,
        pixel_dof=values - region * len(model.holdings.names),
    )
