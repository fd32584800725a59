"""The Stokes parameters that a dataset holds, and how maps of them are named.

Q and U always follow HEALPix's convention (`POLCCONV = COSMO`), in Galactic coordinates. The map of
one Stokes parameter is called a plane.
"""

from itertools import combinations
from typing import Literal

Stokes = Literal["I", "QU", "IQU"]


def plane_name(name: str, plane: str) -> str:
    """Return the name of one plane of a component or map: `dust`, `dust_q` or `dust_u`."""
    return name if plane == "I" else f"{name}_{plane.lower()}"


def plane_pairs(stokes: str) -> list[tuple[int, int]]:
    """Return the pairs of planes in the order in which their noise's correlations are kept."""
    return list(combinations(range(len(stokes)), 2))


def field_rows(plane_count: int) -> list[int | slice]:
    """Return the index of each field among I, QU or IQU: the intensity's row, and Q's and U's."""
    intensity: list[int | slice] = [0] * (plane_count != 2)
    return intensity + [slice(-2, None)] * (plane_count > 1)
