"""Draw a Gaussian CMB in T, E and B."""

from collections.abc import Callable

import numpy as np

from dustsep.physics.cmb_spectra import cmb_spectra
from dustsep.settings import Array
from dustsep.simulate.fields import gaussian_alm
from dustsep.sky import harmonics

Streams = Callable[[str], np.random.Generator]


def _draw(spectra: dict[str, Array], streams: Streams, source: str) -> Array:
    lmax = len(spectra["TT"]) - 1
    ell = harmonics.multipoles(lmax)
    t, e, b = (gaussian_alm(np.ones(lmax + 1), streams(f"{source} {mode}")) for mode in "TEB")
    t_rms = np.sqrt(spectra["TT"])
    shared = spectra["TE"] / np.where(t_rms > 0, t_rms, np.inf)
    own = np.sqrt(np.maximum(spectra["EE"] - shared**2, 0))
    return np.array(
        [t_rms[ell] * t, shared[ell] * t + own[ell] * e, np.sqrt(spectra["BB"])[ell] * b]
    )


def cmb_alms(nside: int, lmax: int, r: float, lensing: float, streams: Streams) -> Array:
    """Return the coefficients of T, E and B in µK. `streams` gives a generator for each label.

    The tensor field is drawn apart from the scalar one, so `r` changes nothing but its size.
    The draw reaches ℓ = 3 nside - 1 and is then cut, so `lmax` changes no coefficient.
    """
    drawn = 3 * nside - 1
    alms = _draw(cmb_spectra(drawn, 0, lensing), streams, "scalar")
    if r:
        scalar, both = cmb_spectra(drawn), cmb_spectra(drawn, r=1)
        tensor = {mode: both[mode] - scalar[mode] for mode in both}
        alms += np.sqrt(r) * _draw(tensor, streams, "tensor")
    return alms[:, harmonics.multipoles(drawn) <= lmax]
