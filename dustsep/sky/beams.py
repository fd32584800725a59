"""Describe beams, and find the harmonic window that takes a map from one beam to another."""

import math
from dataclasses import dataclass

import numpy as np

from dustsep.errors import concerning
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.beam_files import beam_window
from dustsep.sky.file_settings import TableFile, resolve_path
from dustsep.sky.table_files import read_table

_SAME_WIDTH = 1e-3
_MAX_SHARPENING = 2.0


@dataclass(frozen=True, eq=False)
class Beam:
    """A beam is a Gaussian of `fwhm_arcmin`, or else a `table` of B_ℓ from ℓ = 0.

    For a table, `fwhm_arcmin` is that of the Gaussian that falls to one half at the same ℓ.
    """

    fwhm_arcmin: float
    table: Array | None = None

    def window(self, lmax: int) -> Array:
        """Return B_ℓ for ℓ = 0 to `lmax`. A table is padded with zeros beyond its end."""
        if self.table is None:
            return harmonics.gaussian_beam(self.fwhm_arcmin, lmax)
        return np.pad(self.table[: lmax + 1], (0, max(0, lmax + 1 - len(self.table))))

    def is_wider_than(self, fwhm_arcmin: float) -> bool:
        """Return whether this beam's FWHM exceeds `fwhm_arcmin` by more than 0.1%."""
        return self.fwhm_arcmin > fwhm_arcmin * (1 + _SAME_WIDTH)

    def widening_to(self, fwhm_arcmin: float, nside: int) -> Array | None:
        """Return the window over ℓ that turns this beam into a Gaussian of `fwhm_arcmin`.

        The window is the ratio of the two beams, capped at 2, and ends by ℓ = 3 nside - 1. The
        result is None if this beam is already that Gaussian, or is wider.
        """
        lmax = 3 * nside - 1
        if self.table is None:
            if not Beam(fwhm_arcmin).is_wider_than(self.fwhm_arcmin):
                return None
            return harmonics.trimmed(
                harmonics.gaussian_beam(math.sqrt(fwhm_arcmin**2 - self.fwhm_arcmin**2), lmax)
            )
        if self.is_wider_than(fwhm_arcmin):
            return None
        known = self.table[: lmax + 1]
        known = known[: np.argmax(np.append(known, 0) < 10 * harmonics.NEGLIGIBLE)]
        ratio = harmonics.gaussian_beam(fwhm_arcmin, len(known) - 1) / known
        return harmonics.trimmed(np.minimum(ratio, _MAX_SHARPENING))


def read_beam(source: TableFile, root: str | None) -> Beam:
    """Read a beam from a table of B_ℓ in any known format, and normalise it to 1 at ℓ = 0."""
    path = resolve_path(source.file, root)
    table = read_table(path, source.hdu, min_columns=1)
    # A column that is not a beam may overflow on its way to being refused.
    with concerning(path), np.errstate(all="ignore"):
        values = beam_window(table, source.column)
    ell = int(np.argmax(values <= max(0.5, values.min())))
    sigma = math.sqrt(-2 * math.log(max(values[ell], 1e-3)) / (ell * (ell + 1)))
    return Beam(math.degrees(sigma / sphere.SIGMA_PER_FWHM) * 60, values)


def describe_beam(source: TableFile, root: str | None) -> str:
    """Say how wide the beam in a file is, and how far its table goes."""
    beam = read_beam(source, root)
    assert beam.table is not None
    return f"B_ℓ up to ℓ = {len(beam.table) - 1}, with a FWHM of {beam.fwhm_arcmin:.4g}′"
