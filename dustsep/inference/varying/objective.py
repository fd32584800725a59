"""What a fit of fields minimises, and the sparse Gaussian that approximates its posterior.

The unknowns are the coordinates of every cell, and after those the global parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np
from scipy import sparse

from dustsep.inference.objective import with_priors
from dustsep.inference.varying.problem import FieldProblem
from dustsep.inference.varying.smoothness import ZONE_NSIDE, ZONES, Smoothness
from dustsep.inference.zero_levels import ZeroLevels
from dustsep.likelihood.protocol import Derivatives
from dustsep.likelihood.varying.likelihood import FieldLikelihood, Position, Sums
from dustsep.likelihood.varying.pixel import FLAT_PRECISION
from dustsep.likelihood.varying.sums import CURVATURE, GRADIENT, NOISE
from dustsep.model.parameters import Space
from dustsep.model.variation import SkyField
from dustsep.sampling.sparse_gaussian import Pattern, SparseGaussian
from dustsep.settings import Array
from dustsep.sky import sphere

_LEAST_TRUST = 0.02
_PRIOR_PATCHES = 192  # of nside 4
_FEWEST_LEAVES = 40  # that are worth eliminating apart from the other cells
_CELL_REACH = 0.5  # of one step, in a coordinate


@dataclass(frozen=True, eq=False)
class Point:
    """One evaluation. `value` is -2 ln(posterior), and the derivatives are of half of it.

    All leave out the cells' priors, which change as the smoothness is learned.
    """

    position: Position
    unknowns: Array
    sums: Sums
    value: float
    gradient: Array
    curvature: Array  # at the entries of the objective's pattern
    border: Array  # (cell, global parameter)
    corner: Array
    trust: Array  # by cell: the share of its curvature that is not just noise in the amplitudes


def _own_share(field: SkyField, strength: float, patches: int = _PRIOR_PATCHES) -> float:
    """The share of its Gaussian prior's precision that a smooth field's cell must have for itself.

    Its neighbours hold it too, and `sigma` is to be about its whole scatter. This joins the two limits
    of a square lattice. The prior counts at least once in each of some `patches`, or a fault of the
    model could carry the whole field off at the price of one cell.
    """
    if not (field.is_smooth and field.precision and field.cells):
        return 0.0
    ratio = strength / (field.precision * field.slopes(np.array(field.coordinate(field.mean))) ** 2)
    share = (1 + 9 * ratio + 32 * ratio**2) / (1 + ratio) * np.exp(-4 * np.pi * ratio)
    return float(np.clip(share, min(1, patches / field.cells.count), 1))


class FieldObjective:
    """The smoothness is an argument of its methods, as it is learned while the fit goes on."""

    def __init__(
        self, problem: FieldProblem, fields: Sequence[SkyField], space: Space, levels: ZeroLevels
    ) -> None:
        self.problem, self.space, self.levels = problem, space, levels
        self.likelihood = own = FieldLikelihood(problem.sky, problem.pixels, fields, problem.team)
        self.fields, self.cells = own.in_cells, int(own.edges[-1])
        self.parts: list[slice] = list(starmap(slice, pairwise(own.edges.tolist())))
        self.owners = np.repeat(np.arange(len(self.parts)), np.diff(own.edges))
        links = [
            layout.neighbours + part.start
            for field, layout, part in zip(self.fields, own.layouts, self.parts, strict=True)
            if field.is_smooth
        ]
        self.links = np.hstack([np.zeros((2, 0), int), *links])
        self._pairs = np.triu_indices(len(self.fields))
        shared = np.array([own.atom_cells[:, each].ravel() for each in self._pairs])
        listed = np.hstack([[np.arange(self.cells)] * 2, self.links, shared])
        codes, places = np.unique(listed[0] * self.cells + listed[1], return_inverse=True)
        self.diagonal, self._linked, self._shared = np.split(
            places, np.cumsum([self.cells, len(self.links.T)])
        )
        centres = np.vstack([np.zeros((0, 3)), *(each.centres for each in own.layouts)])
        entries = np.array(np.divmod(codes, max(self.cells, 1)))
        self.pattern = Pattern(entries, centres, len(space), self._families(entries))
        middles = centres[self.links].sum(axis=0) + 1e-9
        zones = sphere.grid(ZONE_NSIDE).vec2pix(middles) if len(middles) else 0
        self._zones = self.owners[self.links[0]] * ZONES + zones
        components = np.array([each.parameter.owner for each in self.fields], str)
        is_smooth = np.array([each.is_smooth for each in self.fields], bool)
        self.sharing = (components[:, None] == components) & np.outer(is_smooth, is_smooth)
        members = own.atom_cells.ravel()
        self._gather = sparse.csr_array(
            (np.full(len(members), 1 / problem.oversampling), (members, np.arange(len(members)))),
            (self.cells, len(members)),
        )
        self._pools = np.concatenate(
            [[], *(a.pools + p.start for a, p in zip(own.layouts, self.parts, strict=True))]
        ).astype(int)
        # Without a prior, trust moves no minimum, and the descent is surer without it.
        self.has_prior = np.array([f.is_smooth or f.precision > 0 for f in self.fields], bool)[
            self.owners
        ]
        self.low, self.high, self.reach = (
            np.append(np.full(self.cells, value), rest)
            for value, rest in ((-1.0, space.low), (1.0, space.high), (_CELL_REACH, space.reach))
        )

    def _families(self, entries: Array) -> Array | None:
        """The cells of the finest unsmoothed field that lie in one cell of each other field, and those."""
        counts = [
            0 if f.is_smooth else p.stop - p.start
            for f, p in zip(self.fields, self.parts, strict=True)
        ]
        if max(counts, default=0) < _FEWEST_LEAVES:
            return None
        members = np.roll(self.likelihood.atom_cells, -int(np.argmax(counts)), axis=1)
        degrees = np.bincount(entries.ravel(), minlength=self.cells) - 2  # less the diagonal
        members = members[degrees[members[:, 0]] == len(counts) - 1]
        return members[np.unique(members[:, 0], return_index=True)[1]]

    @cached_property
    def region_counts(self) -> Array:
        """The number of each cell's pixels that count in χ²."""
        region = self.problem.region
        cells = (
            self.likelihood.cells_of(part)[:, region[part]] for part in sphere.chunks(len(region))
        )
        return np.sum([np.bincount(each.ravel(), minlength=self.cells) for each in cells], axis=0)

    def evaluate(self, position: Position) -> Point:
        """Pass over the sky at a position. The point's own position has the local fields fitted."""
        sums, temperature = (
            self.likelihood.sums(position, self.space, self.levels.weights),
            self.problem.oversampling,
        )
        coordinates = self.space.position(position.vector[None])
        stacked = Derivatives(*(np.asarray(each)[None] for each in sums.derivatives))
        value, gradient, corner = (
            each[0] for each in with_priors(stacked, self.space, coordinates, temperature)
        )
        by_cell = self._gather @ sums.atoms.reshape(-1, sums.atoms.shape[2])
        shared = sums.atoms[:, self._pairs[0], CURVATURE + self._pairs[1]].ravel()
        curvature = np.bincount(self._shared, shared, len(self.pattern.entries.T)) / temperature
        noise, whole = (
            np.bincount(self._pools, each)[self._pools]
            for each in (by_cell[:, NOISE], curvature[self.diagonal])
        )
        return Point(
            position._replace(local=sums.local),
            np.append(position.cells, coordinates),
            sums._replace(atoms=np.zeros(0)),
            float(value),
            np.append(by_cell[:, GRADIENT], gradient),
            curvature,
            by_cell[:, CURVATURE + len(self.fields) :] * self.space.slopes(coordinates),
            corner,
            np.clip(np.nan_to_num(1 - noise / (np.abs(whole) + 1e-300)), _LEAST_TRUST, 1),
        )

    def moved(self, point: Point, step: Array) -> Point:
        """Evaluate a step away from a point, within the bounds."""
        cells, rest = np.split(np.clip(point.unknowns + step, self.low, self.high), [self.cells])
        return self.evaluate(
            Position(self.space.vectors(rest, point.position.vector), cells, point.position.local)
        )

    def _priors(self, cells: Array, smoothness: Smoothness, patches: int = _PRIOR_PATCHES) -> Array:
        """Each cell's Gaussian prior: its part of the value, its gradient and its precision."""
        terms = np.zeros((3, self.cells))
        for field, part, strength in zip(
            self.fields, self.parts, smoothness.strengths, strict=True
        ):
            if field.precision:
                gap, slope = field.values(cells[part]) - field.mean, field.slopes(cells[part])
                terms[:, part] = field.precision * np.array([gap * gap, gap * slope, slope * slope])
            else:
                terms[2, part] = FLAT_PRECISION
            if field.is_smooth:
                count = part.stop - part.start
                terms[:, part] *= max(_own_share(field, strength, patches), 1 / count)
        return terms

    def total(self, point: Point, smoothness: Smoothness) -> float:
        """A point's value with every prior."""
        own = self._priors(point.position.cells, smoothness)[0].sum()
        return float(
            point.value + own + (smoothness.precisions * self.roughness(point.unknowns)).sum()
        )

    def _springs(self, smoothness: Smoothness) -> Array:
        return smoothness.precisions.ravel()[self._zones]

    def _by_zone(self, by_link: Array | None) -> Array:
        return np.bincount(self._zones, by_link, len(self.fields) * ZONES).reshape(-1, ZONES)

    def roughness(self, unknowns: Array) -> Array:
        """For each field and zone, the sum of the squared differences between neighbours."""
        gaps = unknowns[self.links[0]] - unknowns[self.links[1]]
        return self._by_zone(gaps**2)

    def expected_roughness(self, covariances: Array) -> Array:
        """What a posterior's scatter adds to that."""
        gaps = covariances[self.diagonal][self.links].sum(axis=0) - 2 * covariances[self._linked]
        return self._by_zone(gaps)

    def gradient(self, point: Point, smoothness: Smoothness, trust: Array) -> Array:
        """The whole gradient, with the data's part in each cell multiplied by its `trust`."""
        cells, gradient = point.position.cells, point.gradient.copy()
        pulls = (cells[self.links[0]] - cells[self.links[1]]) * self._springs(smoothness)
        own = trust * gradient[: self.cells] + self._priors(cells, smoothness)[1]
        own += np.bincount(self.links[0], pulls, self.cells) - np.bincount(
            self.links[1], pulls, self.cells
        )
        gradient[: self.cells] = own
        return gradient

    def stiffness(self, point: Point, smoothness: Smoothness, trust: Array) -> Array:
        """The diagonal of the posterior's precision."""
        springs = np.tile(self._springs(smoothness), 2)
        cells = (
            point.curvature[self.diagonal] * trust**2
            + self._priors(point.position.cells, smoothness)[2]
        )
        flat = FLAT_PRECISION / (self.space.high - self.space.low) ** 2 + 1e-100
        return np.append(
            cells + np.bincount(self.links.ravel(), springs, self.cells),
            np.abs(point.corner.diagonal()) + flat,
        )

    def gaussian(
        self, point: Point, smoothness: Smoothness, trust: Array, springs: Array | float = 0.0
    ) -> SparseGaussian:
        """The posterior's Gaussian about a point, with any `springs` added to its precision's diagonal."""
        values = point.curvature * trust[self.pattern.entries].prod(axis=0)
        values[self._linked] -= self._springs(smoothness)
        diagonal = self.stiffness(point, smoothness, trust) + springs
        # Rounding can leave a direction that the data do not constrain a little below zero.
        for widening in 1 + np.geomspace(1e-13, 10, 8):
            corner = point.corner.copy()
            values[self.diagonal] = widening * diagonal[: self.cells]
            np.fill_diagonal(corner, widening * diagonal[self.cells :])
            try:
                return SparseGaussian(self.pattern, values, point.border * trust[:, None], corner)
            except np.linalg.LinAlgError as error:
                failure = error
        raise failure

    def for_errors(self, point: Point, smoothness: Smoothness) -> SparseGaussian:
        """The posterior's Gaussian, in which a prior knows a smooth field's mean no better than `sigma`."""
        loose, held = (
            self._priors(point.position.cells, smoothness, count)[2]
            for count in (1, _PRIOR_PATCHES)
        )
        return self.gaussian(
            point, smoothness, point.trust, np.pad(loose - held, (0, len(self.space)))
        )

    def prior(self, point: Point, smoothness: Smoothness) -> SparseGaussian:
        """The cells' prior, which is their posterior if the data are not trusted at all."""
        return self.gaussian(point, smoothness, np.zeros(self.cells))

    def prior_roughness(self, point: Point, smoothness: Smoothness) -> Array:
        """For each field and zone, the roughness that its prior expects."""
        counts = np.bincount(self.owners)
        shares = [
            _own_share(field, strength)
            for field, strength in zip(self.fields, smoothness.strengths, strict=True)
        ]
        if (counts * shares <= 1).all():
            links = self._by_zone(None)
            each = (counts - 1) / np.maximum(links.sum(axis=1), 1)
            return np.asarray(each[:, None] * links / smoothness.precisions)
        return self.expected_roughness(self.prior(point, smoothness).covariances())

    def used_dof(self, point: Point, smoothness: Smoothness, covariances: Array) -> Array:
        """For each field in cells, how many of its values the data determine."""
        by_prior = covariances[self.diagonal] * self._priors(point.position.cells, smoothness)[2]
        own = np.bincount(self.owners, 1 - by_prior, len(self.fields))
        return np.asarray(
            own - (smoothness.precisions * self.expected_roughness(covariances)).sum(axis=1)
        )
