"""χ² on the sky as a function of some fields and the global parameters, with its derivatives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dustsep.cluster.team import Team, stop_if_abandoned
from dustsep.likelihood.design import REGION, SOLVABLE, Pixels
from dustsep.likelihood.protocol import Derivatives
from dustsep.likelihood.varying import sums as terms
from dustsep.likelihood.varying.pixel import Model
from dustsep.likelihood.varying.series import Series, response_series
from dustsep.likelihood.varying.sums import Globals, Piece, field_pass
from dustsep.model.parameters import Space
from dustsep.model.sky_model import SkyModel
from dustsep.model.variation import SkyField
from dustsep.settings import Array
from dustsep.sky import sphere

_PIECE, _MAX_PIECES = 1 << 11, 1 << 11
_DAMPING = 1e3
NOTHING = np.zeros((0, 0, 0))


class Position(NamedTuple):
    """The values of everything that is fitted, but for the amplitudes."""

    vector: Array  # of the global parameters; a field's own place is not used
    cells: Array  # the coordinates of the fields in cells, one field after another
    local: Array  # (local field, pixel): likewise, as float32


class Sums(NamedTuple):
    """One pass over the region, in which the amplitudes and local fields were fitted."""

    derivatives: Derivatives  # of χ² with the local priors, in the global parameters
    chi2: float
    used_dof: float  # by the local fields
    log_determinant: float  # of their posterior's precision, over their prior's
    atoms: Array  # as `field_pass` gives them
    levels: Array  # each amplitude map's sum with the weights that were given
    local: Array


class Solved(NamedTuple):
    """Some pixels' amplitudes and local coordinates, and the rest that `field_pass` describes."""

    amplitudes: Array
    chi2: Array
    local: Array
    details: Array
    responses: dict[int, Array]  # by row of the mixing matrix: over (band, pixel), with the gains


def derivatives_in(totals: Array, size: int) -> Derivatives:
    """Unpack the totals of `field_pass` for `size` global parameters. A missing curvature is 0."""
    gradient, triangle = np.split(totals[terms.TOTALS :], [size])
    curvature = np.zeros((size, size))
    if len(triangle):
        curvature[np.tril_indices(size)] = triangle
        curvature += np.tril(curvature, -1).T
    return Derivatives(totals[terms.VALUE], gradient, curvature)


def solve_piece(pixels: Pixels, model: Model, directions: Globals, piece: Piece) -> Solved:
    """Solve the pixels of a piece that have its flags. The others' details are NaN."""
    rows, count = model.free + len(piece.local), len(piece.atoms)
    causes = rows + piece.atom_coordinates.shape[1] + len(directions.spans)
    details = np.full((rows, causes, count), np.nan)
    responses = np.zeros((len(model.series.rows), len(model.gain), count))
    field_pass(pixels, model, directions, piece, np.zeros(0), NOTHING, details, responses)
    by_row = dict(zip(model.series.rows.tolist(), responses, strict=True))
    return Solved(piece.amplitudes, piece.chi2, piece.local, details, by_row)


class FieldLikelihood:
    """`fields` has the local ones first. Only the bands at full resolution are used."""

    def __init__(
        self, sky: SkyModel, pixels: Pixels, fields: Sequence[SkyField], team: Team
    ) -> None:
        self.sky, self.pixels, self.fields, self.team = sky, pixels, list(fields), team
        self.local = [each for each in fields if each.cells is None]
        self.in_cells = list(fields[len(self.local) :])
        self.layouts = [each.cells for each in fields if each.cells]
        self.edges = np.cumsum([0, *(each.count for each in self.layouts)])
        count = len(pixels.flags)
        parts = sphere.chunks(count, _PIECE * -(-count // (_PIECE * _MAX_PIECES)))
        self._parts = [part for part in parts if (pixels.flags[part] & REGION).any()]
        self._atoms, cells = zip(*map(self._atoms_of, self._parts), strict=True)
        self._atom_edges = np.cumsum([0, *map(len, cells)])
        self.atom_cells = np.vstack(cells)  # (atom, field in cells): places in `Position.cells`
        self._series: tuple[bytes, Series] | None = None
        self._design: tuple[tuple[bytes, Space], tuple[Model, Globals]] | None = None

    def cells_of(self, part: slice) -> Array:
        """Return each pixel's places in `Position.cells`, over (field in cells, pixel)."""
        places = [
            each.of(part) + first for each, first in zip(self.layouts, self.edges, strict=False)
        ]
        return np.array(places, int).reshape(len(places), part.stop - part.start)

    def _atoms_of(self, part: slice) -> tuple[Array, Array]:
        cells, atoms = self.cells_of(part), np.zeros(part.stop - part.start, int)
        first = np.zeros(1, int)
        if len(cells) and all(
            each.labels is None for each in self.layouts
        ):  # patches are runs of pixels
            is_first = np.append(True, np.diff(cells).any(axis=0))
            return np.cumsum(is_first, dtype=np.int32) - 1, cells[:, is_first].T
        for row in cells:
            _, first, atoms = np.unique(
                atoms * self.edges[-1] + row, return_index=True, return_inverse=True
            )
        return atoms.astype(np.int32), cells[:, first].T

    def _series_at(self, vector: Array) -> Series:
        layout, owners = self.sky.parameters, {each.parameter.owner for each in self.fields}
        own = [
            place
            for place, each in enumerate(layout.entries[layout.spectral])
            if each.owner in owners
        ]
        key = np.append(vector[own], vector[layout.shift]).tobytes()
        if not self._series or self._series[0] != key:
            self._series = key, response_series(self.sky, vector, self.fields)
        return self._series[1]

    def design(self, vector: Array, space: Space) -> tuple[Model, Globals]:
        """Return the kernel's view of the model, and of its derivatives in a space."""
        key = vector.tobytes(), space
        if not self._design or self._design[0] != key:
            self._design = key, self._new_design(vector, space)
        return self._design[1]

    def _new_design(self, vector: Array, space: Space) -> tuple[Model, Globals]:
        sky, series, count = self.sky, self._series_at(vector), self.sky.main_count
        matrix, by_component, by_band = (each[0] for each in sky.mixing(vector[None], space)[:3])
        matrix, by_band = matrix[:, :count].copy(), by_band[:, :count].copy()
        priors = [(*f.line, f.parameter.is_reciprocal, f.mean, f.precision) for f in self.local]
        model = Model.of(matrix, sky.holdings, series, vector[sky.parameters.gain][:count], priors)
        return model, Globals.of(model, by_component, by_band)

    def _piece(
        self, position: Position, part: slice, mask: int, atoms: Array, cells: Array
    ) -> Piece:
        amplitudes = np.zeros((len(self.sky.holdings.names), len(atoms)))
        local = position.local[:, part].astype(float, order="C")
        # Pixels outside the region are first fitted for the maps.
        damping = _DAMPING * (mask != REGION or not np.ptp(local, axis=1).any())
        return Piece(
            part.start,
            mask,
            damping,
            atoms,
            position.cells[cells].copy(),
            local,
            amplitudes,
            np.zeros(len(atoms)),
        )

    def sums(
        self, position: Position, space: Space, level_weights: Callable[[slice], Array]
    ) -> Sums:
        """Pass over the region. `level_weights` gives weights over (free component, pixel)."""
        design, size, fields = self.design(position.vector, space), len(space), len(self.in_cells)
        atoms = np.zeros((len(self.atom_cells), fields, terms.CURVATURE + fields + size))
        free = len(self.sky.free)
        moves, length = np.zeros_like(position.local), terms.TOTALS + size * (size + 3) // 2

        def work(first: int, last: int, partials: Array) -> None:
            for index in range(first, last):
                stop_if_abandoned()
                part, own = self._parts[index], slice(*self._atom_edges[index : index + 2])
                piece = self._piece(
                    position, part, REGION, self._atoms[index], self.atom_cells[own]
                )
                field_pass(
                    self.pixels,
                    *design,
                    piece,
                    partials[index, :length],
                    atoms[own],
                    NOTHING,
                    NOTHING,
                )
                partials[index, length:] = (level_weights(part) * piece.amplitudes[:free]).sum(
                    axis=1
                )
                moves[:, part] = piece.local - position.local[:, part]

        shape = (length + free,)
        totals = self.team.total(work, len(self._parts), shape, (atoms, moves), least_share=1)
        return Sums(
            derivatives_in(totals[:length], size),
            chi2=float(totals[terms.CHI2]),
            used_dof=float(totals[terms.USED_DOF]),
            log_determinant=float(totals[terms.LOG_DETERMINANT]),
            atoms=atoms,
            levels=totals[length:],
            local=np.clip(position.local + moves, -1, 1, out=moves),
        )

    def solve(self, position: Position, design: tuple[Model, Globals], part: slice) -> Solved:
        """Solve every pixel of some whole blocks that can be solved."""
        piece = self._piece(position, part, SOLVABLE, *self._atoms_of(part))
        return solve_piece(self.pixels, *design, piece)
