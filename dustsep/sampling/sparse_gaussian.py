"""A Gaussian whose precision is sparse among cells on the sphere, with a few dense rows beside them.

A leaf is a cell that touches no other leaf, and whose few neighbours all touch each other, as a small
patch does inside larger ones. All leaves are eliminated at once, which adds no entry to the precision.
`fronts` factorises what is left.
"""

import numpy as np
from scipy import sparse

from dustsep.sampling.fronts import Dissection, Factors
from dustsep.settings import Array


class Pattern:
    """Where a precision has entries among its cells, over (2, entry).

    Each pair is listed once, with its lower cell first, and the pairs are sorted.
    """

    def __init__(
        self, entries: Array, centres: Array, dense: int, families: Array | None = None
    ) -> None:
        """`centres` is over (cell, 3), and `dense` more unknowns follow the cells.

        Each row of `families` has a leaf, and then all of its neighbours.
        """
        self.entries, self.cells, self.dense = entries, len(centres), dense
        families = np.zeros((0, 1), int) if families is None else families
        codes = entries[0] * self.cells + entries[1]
        first, second = families[:, :, None], families[:, None]
        # Over (leaf, member, member): the entry of each pair in a family.
        self.among = np.searchsorted(
            codes, np.minimum(first, second) * self.cells + np.maximum(first, second)
        )
        self.leaves, is_inner = families[:, 0], np.ones(self.cells + dense, bool)
        is_inner[self.leaves] = False
        self.inner, numbers = np.flatnonzero(is_inner), np.cumsum(is_inner) - 1
        self.neighbours = numbers[families[:, 1:]]  # among the inner unknowns
        self.inner_entries = np.flatnonzero(is_inner[entries].all(axis=0))
        self.dissection = Dissection(
            numbers[entries[:, self.inner_entries]], centres[is_inner[: self.cells]], dense
        )


class SparseGaussian:
    """This raises `LinAlgError` unless the precision is positive definite."""

    def __init__(self, pattern: Pattern, values: Array, border: Array, corner: Array) -> None:
        """`values` go with the pattern's entries, `border` is over (cell, dense) and `corner` the rest."""
        self.pattern, (count, size) = pattern, pattern.neighbours.shape
        self._pivots, couplings = np.split(values[pattern.among[:, 0]], [1], axis=1)
        if not (self._pivots > 0).all():
            raise np.linalg.LinAlgError("The precision is not positive definite.")
        inner_cells, of_leaves = (
            pattern.inner[: len(pattern.inner) - pattern.dense],
            border[pattern.leaves],
        )
        # How each leaf follows its neighbours and the dense unknowns.
        self._levers, self._dense_levers = -couplings / self._pivots, -of_leaves / self._pivots
        self._follows = sparse.csr_array(
            (self._levers.ravel(), pattern.neighbours.ravel(), size * np.arange(count + 1)),
            (count, len(inner_cells)),
        )
        i, j = np.triu_indices(size)
        updates = np.bincount(
            pattern.among[:, 1 + i, 1 + j].ravel(),
            (couplings[:, i] * self._levers[:, j]).ravel(),
            len(values),
        )
        self._factors = Factors(
            pattern.dissection,
            (values + updates)[pattern.inner_entries],
            border[inner_cells] + self._follows.T @ of_leaves,
            corner + of_leaves.T @ self._dense_levers,
        )
        # Among the cells, with the dense unknowns held.
        self.log_determinant = self._factors.log_determinant + float(np.log(self._pivots).sum())

    def _whole(self, inner: Array, own: Array) -> Array:
        """Join the inner unknowns' columns to the leaves', which follow them and add their `own`."""
        pattern, (cells, dense) = self.pattern, np.split(inner, [self._follows.shape[1]])
        result = np.empty((pattern.cells + pattern.dense, inner.shape[1]))
        result[pattern.inner] = inner
        result[pattern.leaves] = own + self._follows @ cells + self._dense_levers @ dense
        return result

    def solve(self, right: Array) -> Array:
        """Return the covariance times a vector, or times the columns of a matrix."""
        columns = right[:, None] if right.ndim == 1 else right
        own = columns[self.pattern.leaves]
        inner = columns[self.pattern.inner] + np.vstack(
            [self._follows.T @ own, self._dense_levers.T @ own]
        )
        return self._whole(self._factors.solve(inner), own / self._pivots).reshape(right.shape)

    def draw(self, count: int, random: np.random.Generator) -> Array:
        """Return draws about zero, over (unknown, draw)."""
        inner = self._factors.draw(count, random)
        return self._whole(
            inner, random.standard_normal((len(self._pivots), count)) / np.sqrt(self._pivots)
        )

    def covariances(self) -> Array:
        """Return the covariance at each of the pattern's entries."""
        pattern, found = self.pattern, np.empty(self.pattern.entries.shape[1])
        found[pattern.inner_entries] = self._factors.covariances()
        if not len(pattern.leaves):
            return found
        units = np.eye(pattern.cells + pattern.dense, pattern.dense, -pattern.cells)
        with_dense = self.solve(units)
        with_neighbours = np.einsum("lij,lj->li", found[pattern.among[:, 1:, 1:]], self._levers)
        with_neighbours += np.einsum(
            "lid,ld->li", with_dense[pattern.inner[pattern.neighbours]], self._dense_levers
        )
        found[pattern.among[:, 0, 1:]] = with_neighbours
        found[pattern.among[:, 0, 0]] = (
            1 / self._pivots[:, 0]
            + (with_neighbours * self._levers).sum(axis=1)
            + (with_dense[pattern.leaves] * self._dense_levers).sum(axis=1)
        )
        return found
