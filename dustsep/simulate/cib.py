"""Anisotropies of the cosmic infrared background (CIB), from shells of dusty galaxies.

Each shell has a pattern and a redshifted spectrum of its own, so no single spectrum fits their sum.
"""

from pathlib import Path

import numpy as np

from dustsep.model.laws import Dust, Law
from dustsep.physics.bands import Band
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.simulate.fields import blank_map, gaussian_field, pixel_smoothing

_REFERENCE_GHZ = 857.0
_PIVOT_MULTIPOLE, _PIVOT_POWER = 187, 2.9e5  # Jy²/sr at the reference, about what Planck measured
_FLAT_BELOW_MULTIPOLE = 20
# A sketch of each redshift's share of the power at the reference.
_SHARES = {0.5: 0.17, 1.0: 0.32, 2.0: 0.36, 3.0: 0.12, 4.0: 0.03}


def _shell_law(redshift: float) -> Law:
    """A redshifted modified blackbody is another one, colder by 1 + z."""
    rest_temperature = 24.4 * (1 + redshift) ** 0.36
    return Dust(T=rest_temperature / (1 + redshift), beta=1.75, reference_ghz=_REFERENCE_GHZ)


def cib_laws() -> dict[str, Law]:
    """The observed spectrum of each shell."""
    return {f"cib at z = {redshift}": _shell_law(redshift) for redshift in _SHARES}


def cib_maps(
    level: float, nside: int, seed: int, threads: int = 1, folder: Path | None = None
) -> dict[str, Array]:
    """The amplitude of each of `cib_laws` in µK_RJ, with `level` times the real sky's rms."""
    ell = np.arange(3 * nside)
    clustering = np.hypot(_PIVOT_MULTIPOLE, _FLAT_BELOW_MULTIPOLE) / np.hypot(
        ell, _FLAT_BELOW_MULTIPOLE
    )
    scale = level * Band("reference", _REFERENCE_GHZ).conversion("Jy/sr", "uK_RJ")
    power = _PIVOT_POWER * clustering * (scale * pixel_smoothing(nside)) ** 2 * (ell > 0)
    maps = {}
    for name, share in zip(cib_laws(), _SHARES.values(), strict=True):
        maps[name] = blank_map(nside, folder)
        maps[name][:] = gaussian_field(share * power, nside, stream(seed, "sky", name), threads)
    return maps
