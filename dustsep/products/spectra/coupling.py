"""How weights on the sky mix multipoles, and E with B (MASTER; Hivon et al. 2002)."""

import ducc0
import numpy as np

from dustsep.products.spectra.transforms import spin_factor
from dustsep.settings import Array

MODES = {"I": ("TT",), "QU": ("EE", "BB", "EB"), "IQU": ("TT", "EE", "BB", "TE", "TB", "EB")}


def coupling(
    weight_power: Array, rows: Array, stokes: str, is_pure: bool, threads: int = 1
) -> Array:
    """Return the weighted map's binned spectra for unit power, over (mode, bin, true mode, ℓ).

    `rows` is each bin's weight over ℓ. Pure B modes are the harmonics of a scalar, the map's
    second derivative, so they couple as a scalar does, but for that derivative's factor.
    """
    modes, lmax = MODES[stokes], rows.shape[1] - 1
    kinds = (0,) if stokes == "I" else (0, 1, 4)
    matrices = np.zeros((1 if stokes == "I" else 4, lmax + 1, lmax + 1))
    ducc0.misc.experimental.coupling_matrix_rect(
        np.tile(weight_power, (len(kinds), 1)), kinds, matrices, nthreads=threads
    )
    matrices *= 2 * np.arange(lmax + 1) + 1
    scalar = matrices[0]
    blocks = {("TT", "TT"): scalar}
    if stokes != "I":
        mixed, same, swapped = matrices[1:]
        blocks |= {("EE", "EE"): same, ("EE", "BB"): swapped, ("TE", "TE"): mixed}
        if is_pure:
            factor = spin_factor(2, lmax)
            ratio = factor / np.where(factor > 0, factor, np.inf)[:, None]
            blocks |= {("BB", "BB"): scalar * ratio**2}
            blocks |= {("TB", "TB"): scalar * ratio, ("EB", "EB"): mixed * ratio}
        else:
            blocks |= {("BB", "BB"): same, ("BB", "EE"): swapped}
            blocks |= {("TB", "TB"): mixed, ("EB", "EB"): same - swapped}
    result = np.zeros((len(modes), len(rows), len(modes), lmax + 1))
    for (seen, true), block in blocks.items():
        if seen in modes:
            result[modes.index(seen), :, modes.index(true)] = rows @ block
    return result
