"""Lay out the unknowns of the solve as fields: intensity, of spin 0, and polarisation, of spin 2.

Coefficients are complex, of shape (row, ℓm) in healpy's order. There is a row for each component's
intensity, then one for each polarised component's E modes, and then one for its B modes. They are
scaled by √2 where m > 0, so that their plain dot product is that of the maps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dustsep.settings import Array
from dustsep.sky import harmonics

SPINS = {"I": 0, "QU": 2}


@lru_cache(maxsize=4)
def scales(lmax: int) -> Array:
    """Return the scale of each coefficient in healpy's order: 1 where m = 0, and √2 where m > 0."""
    return np.where(np.arange(len(harmonics.multipoles(lmax))) > lmax, math.sqrt(2), 1.0)


@dataclass(frozen=True, eq=False)
class Field:
    """A field is the intensity or the polarisation of the components that have it.

    Its planes are I, or Q and U. Their places in the coefficients hold T, or E and B.
    """

    stokes: str  # a key of SPINS
    components: Array  # columns of the mixing matrix
    first_row: int = 0

    @property
    def spin(self) -> int:
        """Return the field's spin, which is also its lowest multipole."""
        return SPINS[self.stokes]

    @property
    def rows(self) -> slice:
        """Return the rows of the coefficients that belong to this field."""
        return slice(self.first_row, self.first_row + len(self.stokes) * len(self.components))

    def part_of(self, by_row: Array) -> Array:
        """Return a view of this field's rows of an array, of shape (plane, component, ...)."""
        return by_row[self.rows].reshape(len(self.stokes), len(self.components), *by_row.shape[1:])

    def planes_in(self, stokes: str) -> slice:
        """Return where this field's planes lie among those of `stokes`."""
        return slice(start := stokes.index(self.stokes), start + len(self.stokes))

    def to_rings(self, alms: Array, lmax: int, nside: int, threads: int) -> Array:
        """Synthesise RING maps of shape (plane, map, pixel) from a_ℓm of shape (plane, map, ℓm)."""
        if not self.spin:
            return harmonics.to_rings(alms[0], lmax, nside, threads)[None]
        return harmonics.to_polarised_rings(alms.swapaxes(0, 1), lmax, nside, threads).swapaxes(
            0, 1
        )

    def from_rings(self, maps: Array, lmax: int, threads: int) -> Array:
        """Apply the adjoint of `to_rings`, which is a plain sum over the pixels."""
        if not self.spin:
            return harmonics.from_rings(maps[0], lmax, threads)[None]
        return harmonics.from_polarised_rings(maps.swapaxes(0, 1), lmax, threads).swapaxes(0, 1)


def fields_of(stokes: str, is_polarised: Sequence[bool]) -> list[Field]:
    """Return the fields that a dataset's `stokes` holds of these components, in the rows' order."""
    members = {"I": np.arange(len(is_polarised)), "QU": np.flatnonzero(is_polarised)}
    fields: list[Field] = []
    for own, components in members.items():
        if own in stokes and len(components):
            fields.append(Field(own, components, fields[-1].rows.stop if fields else 0))
    return fields
