"""Factorise a precision that is sparse among cells on the sphere, with a few dense rows beside them.

The cells are ordered by nested dissection, which halves the sky again and again, and the precision is
factorised in dense blocks called fronts. Unlike a general sparse solver, this also gives draws, and the
covariance wherever the precision has an entry (Takahashi's equations).
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from dustsep.kernels.jit import kernel
from dustsep.settings import Array

_LEAF = 64  # cells


class _Front(NamedTuple):
    """Places are in the order of elimination, in which the dense rows come last."""

    own: slice  # the unknowns that are eliminated here
    rest: Array  # the later ones that they touch
    entries: Array  # the precision's entries in the columns of `own`
    spots: Array  # where those lie in the flattened block of `own` and `rest`
    children: list[tuple[int, Array]]  # each with the rows of the block that are its `rest`


@kernel
def _add_lower(block: Array, rows: Array, update: Array) -> None:
    for i in range(len(rows)):
        for j in range(i + 1):
            block[rows[i], rows[j]] += update[i, j]


def _dissect(
    cells: Array, links: Array, centres: Array, degrees: Array, out: list[tuple[Array, list[int]]]
) -> list[int]:
    """Append each front's cells and children, and return the fronts that have no parent yet.

    `links` are pairs of places in `cells`.
    """
    children, is_own = [], np.ones(len(cells), bool)
    if len(cells) > _LEAF:
        offsets = centres[cells] - centres[cells].mean(axis=0)
        along = offsets @ np.linalg.eigh(offsets.T @ offsets)[1][:, -1]
        side = np.argsort(along, kind="stable").argsort() >= len(cells) // 2
        cut = links[:, side[links[0]] != side[links[1]]]
        near, far = np.where(side[cut[0]], cut[::-1], cut)
        is_own[:] = False  # a large cell parts the halves better than all its small neighbours
        is_own[np.where(degrees[cells[far]] > 2 * degrees[cells[near]], far, near)] = True
        for half in (~side & ~is_own, side & ~is_own):
            inside = (np.cumsum(half) - 1)[links[:, half[links[0]] & half[links[1]]]]
            children += _dissect(cells[half], inside, centres, degrees, out)
    if not is_own.any():
        return children
    out.append((cells[is_own], children))
    return [len(out) - 1]


class Dissection:
    """The fronts of a precision that has these entries among its cells, over (2, entry)."""

    def __init__(self, entries: Array, centres: Array, dense: int) -> None:
        """`centres` is over (cell, 3). `dense` more unknowns follow the cells."""
        self.entries, self.cells, self.dense = entries, len(centres), dense
        links, groups = entries[:, entries[0] != entries[1]], list[tuple[Array, list[int]]]()
        degrees = np.bincount(links.ravel(), minlength=self.cells)
        tops = _dissect(np.arange(self.cells), links, centres, degrees, groups)
        groups.append((self.cells + np.arange(dense), tops))
        self.order = np.concatenate([cells for cells, _ in groups])
        column, row = np.sort(np.argsort(self.order)[entries], axis=0)
        edges, by_column = np.cumsum([0, *(len(cells) for cells, _ in groups)]), column.argsort()
        shares = np.split(by_column, np.searchsorted(column[by_column], edges[1:-1]))
        self.fronts: list[_Front] = []
        for first, last, own, (_, children) in zip(edges, edges[1:], shares, groups, strict=False):
            below = [self.fronts[child].rest for child in children]
            rows = np.unique(
                np.concatenate([np.arange(first, last), row[own], groups[-1][0], *below])
            )
            spots = np.searchsorted(rows, row[own]) * len(rows) + column[own] - first
            places = [(child, np.searchsorted(rows, self.fronts[child].rest)) for child in children]
            self.fronts.append(_Front(slice(first, last), rows[last - first :], own, spots, places))


class Factors:
    """This raises `LinAlgError` unless the precision is positive definite."""

    def __init__(self, pattern: Dissection, values: Array, border: Array, corner: Array) -> None:
        """`values` go with the pattern's entries, `border` is over (cell, dense) and `corner` the rest."""
        self.pattern, self._factors, updates = (
            pattern,
            list[tuple[Array, Array]](),
            dict[int, Array](),
        )
        self.log_determinant = 0.0  # among the cells, with the dense unknowns held
        for index, front in enumerate(pattern.fronts):
            size, is_last = front.own.stop - front.own.start, index == len(pattern.fronts) - 1
            block = np.zeros((size + len(front.rest),) * 2)
            block.ravel()[front.spots] = values[front.entries]
            dense_rows = corner if is_last else border[pattern.order[front.own]].T
            block[len(block) - pattern.dense :, :size] = dense_rows
            for child, rows in front.children:
                _add_lower(block, rows, updates.pop(child))
            root = np.linalg.cholesky(block[:size, :size])
            self.log_determinant += 0 if is_last else 2 * float(np.log(root.diagonal()).sum())
            inverse = lapack.dtrtri(root, lower=True)[0] if size else root
            below = block[size:, :size] @ inverse.T
            updates[index] = block[size:, size:] - below @ below.T
            self._factors.append((inverse, below))

    def _back(self, values: Array) -> Array:
        for front, (inverse, below) in zip(
            self.pattern.fronts[::-1], self._factors[::-1], strict=True
        ):
            values[front.own] = inverse.T @ (values[front.own] - below.T @ values[front.rest])
        result = np.empty_like(values)
        result[self.pattern.order] = values
        return result

    def solve(self, right: Array) -> Array:
        """Return the covariance times a vector, or times the columns of a matrix."""
        values = right[self.pattern.order]
        for front, (inverse, below) in zip(self.pattern.fronts, self._factors, strict=True):
            values[front.own] = own = inverse @ values[front.own]
            values[front.rest] -= below @ own
        return self._back(values)

    def draw(self, count: int, random: np.random.Generator) -> Array:
        """Return draws about zero, over (unknown, draw)."""
        return self._back(random.standard_normal((len(self.pattern.order), count)))

    def covariances(self) -> Array:
        """Return the covariance at each of the pattern's entries."""
        fronts, found = self.pattern.fronts, np.empty(self.pattern.entries.shape[1])
        outer = {len(fronts) - 1: np.zeros((0, 0))}
        for index in reversed(range(len(fronts))):
            (inverse, below), front = self._factors[index], fronts[index]
            size, lever = len(inverse), below @ inverse
            block = np.empty((size + len(below),) * 2)
            block[size:, size:] = rest = outer.pop(index)
            block[size:, :size] = mixed = -rest @ lever
            block[:size, size:], block[:size, :size] = (
                mixed.T,
                inverse.T @ inverse - lever.T @ mixed,
            )
            found[front.entries] = block.ravel()[front.spots]
            outer |= {child: block.take(rows, 0).take(rows, 1) for child, rows in front.children}
        return found
