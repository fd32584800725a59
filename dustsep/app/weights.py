"""A finished fit's linear weights, applied to arrays."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dustsep.app.signals import interruptible
from dustsep.cluster.team import Team
from dustsep.cluster.world import World
from dustsep.errors import UserError
from dustsep.results.store import STORE_NAME, Group, Variable
from dustsep.settings import Array
from dustsep.sky.arrays import numbers
from dustsep.workflows.context import Context, user_console
from dustsep.workflows.stored_fit import StoredFit
from dustsep.workflows.stored_weights import StoredWeights, fitted_group, stored_config

if TYPE_CHECKING:
    import xarray


def _columns(values: Array, part: slice) -> Array:
    return values[..., part]


@interruptible()
def apply_weights(
    run: str | Path, maps: Any, *, subtract: bool = False, root: str | None = None
) -> "xarray.DataTree":
    """Apply the weights of the fit in the folder `run` to other maps, and return their components.

    `maps` is over (band, pixel) for a fit of intensity, and otherwise over (band, Stokes parameter,
    pixel). Several sets go along a further first axis. They must be as the fit saw its own: NESTED,
    Galactic, at its nside and beam, with Q and U in HEALPix's convention, and with the bands in the
    order and units of `/best/band` and `/best/band_unit`, less any at a low resolution.

    With `subtract`, the fit's monopoles and templates are taken off first. `root` is the folder of
    the fit's own files, if they have moved. The result's maps are named as in `/maps`.
    """
    folder = Path(run).expanduser()
    fit = StoredFit(folder.parent if folder.name == STORE_NAME else folder, "take weights from")
    context = Context(World(), Team(), user_console(quiet=True))
    group = fitted_group(fit, stored_config(fit, root), context)
    planes = () if group.stokes == "I" else (len(group.stokes),)
    shape, values = (len(group.bands), *planes, group.pixel_count), numbers(maps, "maps")
    if shape not in (values.shape, values.shape[1:]) or not values.size:
        raise UserError(
            f"for this fit of {group.stokes}, maps must have the shape {shape}, after any axis of "
            f"sets. They have {values.shape}."
        )
    weights, lead = StoredWeights(fit, group), values.shape[: -len(shape)]
    sets = values.reshape(-1, len(group.bands), len(group.stokes), group.pixel_count).swapaxes(1, 2)
    found = [weights.apply(partial(_columns, each), subtract=subtract) for each in sets]
    variables = {
        name: Variable(
            ("set", "pixel")[-1 - len(lead) :],
            np.reshape([each[name] for each in found], (*lead, -1)),
            fit.maps[name].units,
        )
        for name in weights.names
    }
    return Group(variables, fit.maps.attrs).as_tree()
