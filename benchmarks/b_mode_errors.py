"""The B-mode power of the error in the CMB: the default fit against every layout of patches."""

from itertools import product

import healpy
import numpy as np
from harness import configured
from pysm_sky import cmb_with_true_indices, fitted_cmb, patches, sky

from dustsep.simulate.polarised import PolarisedObservation
from dustsep.sky.masks import read_mask

SEEDS, RANGES = range(10), (slice(2, 13), slice(13, 65))
# The nside of the dust's β, of its T, and of the synchrotron's β. 0 is one value.
LAYOUTS = list(product((8, 16, 32), (0, 1, 4), (0, 1, 2, 4)))


def error_power(error, mask):
    """The mean C_ℓ of B in each range of ℓ, by healpy."""
    q, u = healpy.reorder(np.where(mask, error, 0), n2r=True)
    power = healpy.anafast([0 * q, q, u], lmax=64, iter=0)[2]
    return np.array([power[each].mean() for each in RANGES])


def b_mode_error(nside):
    config, context = configured(*sky(nside))
    observation, mask = PolarisedObservation(config.dataset), read_mask(config.mask, nside)
    skies = list(map(observation.realisation, SEEDS))

    def power(find, count=None):
        return np.mean(
            [error_power(find(group) - cmb, mask) for group, cmb in skies[:count]], axis=0
        )

    def of_layout(layout, count=None):
        own = configured(*sky(nside), *patches(layout))[0]
        return power(lambda group: fitted_cmb(own, context, group), count)

    def row(label, values):
        return (f"nside {nside}", label, *(f"{each:.2f}" for each in values))

    floor = power(lambda group: cmb_with_true_indices(observation, group))
    # Three seeds choose the few layouts that get all ten.
    first = np.array([of_layout(layout, 3) for layout in LAYOUTS])
    tried = {LAYOUTS[i]: of_layout(LAYOUTS[i]) for i in np.unique(first.argsort(axis=0)[:4])}
    winners = [min(tried, key=lambda layout: tried[layout][i]) for i in range(len(RANGES))]
    best, default = (
        np.min(list(tried.values()), axis=0),
        power(lambda g: fitted_cmb(config, context, g)),
    )
    yield row("One value of each index", of_layout((0, 0, 0)) / floor)
    yield row(
        f"The best of {len(LAYOUTS)} layouts in each range: {winners[0]} and {winners[1]}",
        best / floor,
    )
    yield row("The default", default / floor)
    yield row("**The best layout over the default**", best / default)


def b_mode_errors():
    for nside in (32, 64):
        yield from b_mode_error(nside)


BENCHMARKS = [b_mode_errors]
