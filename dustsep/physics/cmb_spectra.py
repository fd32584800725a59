"""The CMB's angular power spectra in Planck 2018's ΛCDM, from a table that CAMB computed."""

from functools import cache
from pathlib import Path

import numpy as np

from dustsep.settings import Array

MODES = ("TT", "EE", "BB", "TE")


@cache
def _tabulated() -> Array:
    """Return ℓ(ℓ + 1) C_ℓ / 2π over (scalar or tensor, mode, ℓ), for every ℓ of the table's range."""
    from scipy.interpolate import CubicSpline

    table = np.loadtxt(Path(__file__).with_suffix(".txt"))
    rows = CubicSpline(table[:, 0], table[:, 1:])(np.arange(table[-1, 0] + 1))
    rows[:2] = 0
    both = rows.T.reshape(2, len(MODES), -1)
    both[:, :3] = np.maximum(both[:, :3], 0)  # the spline rings where the tensor spectra end
    return both


def cmb_spectra(lmax: int, r: float = 0.0, lensing: float = 1.0) -> dict[str, Array]:
    """Return `TT`, `EE`, `BB` and `TE` as C_ℓ in µK², for ℓ = 0 to `lmax`.

    Each is the lensed scalar spectrum plus `r` times the tensor one, where `r` is the ratio at
    k = 0.05/Mpc and the tensor tilt is 0. `lensing` multiplies the lensed BB and nothing else.
    The table ends at ℓ = 5000, and beyond it C_ℓ falls as ℓ⁻⁶.
    """
    scalar, tensor = _tabulated()
    ell, last = np.arange(lmax + 1.0), scalar.shape[1] - 1
    band_powers = scalar * [[1], [1], [lensing], [1]] + r * tensor
    tail = (last / np.maximum(ell, last)) ** 4
    spectra = band_powers[:, np.minimum(ell, last).astype(int)] * tail
    return dict(zip(MODES, spectra * 2 * np.pi / np.maximum(ell * (ell + 1), 1), strict=True))
