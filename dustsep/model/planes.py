"""Which of a model's components each Stokes parameter holds.

One mixing matrix serves every plane. What differs is what it multiplies: each plane has amplitudes
and templates of its own, and only the intensity has the monopoles.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dustsep.model.laws import Law
from dustsep.settings import Array
from dustsep.sky.stokes import plane_name

ZERO, ONE = -1, -2  # in place of a map's row, these stand for a constant map


class Template(NamedTuple):
    """Where a component's template is among the dataset's maps, and what brings it to its unit."""

    rows: Mapping[str, int]  # by the planes that have it
    factor: float


class Holdings(NamedTuple):
    """What the rows of the mixing matrix multiply in each plane. The first holds every free one."""

    stokes: str
    amplitudes: Array  # (amplitude, 2): its plane, and its component's row; plane by plane
    known: Array  # (plane, template and then the monopoles): a map's row, `ZERO` or `ONE`
    names: list[str]  # of the amplitudes

    @classmethod
    def of(
        cls, stokes: str, free: Mapping[str, Law], templates: Mapping[str, Template]
    ) -> "Holdings":
        """Return the holdings of some free and templated components, in the matrix's order."""
        amplitudes = {
            plane_name(name, plane): (index, row)
            for index, plane in enumerate(stokes)
            for row, (name, law) in enumerate(free.items())
            if plane == "I" or law.polarised
        }
        known = [
            [
                *(each.rows.get(plane, ZERO) for each in templates.values()),
                ONE if plane == "I" else ZERO,
            ]
            for plane in stokes
        ]
        places = np.array(list(amplitudes.values()), int).reshape(-1, 2)
        return cls(stokes, places, np.array(known), list(amplitudes))

    @property
    def is_held(self) -> Array:
        """Whether each plane holds each row of the mixing matrix."""
        is_free = np.zeros((len(self.stokes), self.amplitudes[:, 1].max(initial=-1) + 1), bool)
        is_free[*self.amplitudes.T] = True
        return np.hstack([is_free, self.known != ZERO])

    def sources(self, amplitudes: Array, maps: Array, pixels: slice | Array) -> Array:
        """Return what the mixing matrix multiplies in some pixels, over (plane, row, pixel)."""
        sources = np.zeros((*self.is_held.shape, amplitudes.shape[1]))
        sources[*self.amplitudes.T] = amplitudes
        for own, rows in zip(sources, self.known, strict=True):
            own[-len(rows) :] = known_maps(maps, rows, pixels)
        return sources


def known_maps(maps: Array, rows: Array | tuple[int, ...], pixels: slice | Array) -> Array:
    """Return some rows of a dataset's maps, over (row, pixel), with `ZERO` and `ONE` filled in."""
    chosen = maps[:, pixels]
    values = np.empty((len(rows), chosen.shape[1]))
    for own, row in zip(values, rows, strict=True):
        own[:] = row == ONE if row < 0 else chosen[row]
    return values
