"""A whole fit of fields: their resolution, the zero levels, and what else the data ask to be freed."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dustsep.inference.varying.descent import Reached, descend, newton_step
from dustsep.inference.varying.objective import FieldObjective, Point
from dustsep.inference.varying.problem import FieldProblem
from dustsep.likelihood.varying.likelihood import Position
from dustsep.model.parameters import Space
from dustsep.model.variation import FINEST_NSIDE, MAX_CELLS, SkyField
from dustsep.sampling.sparse_gaussian import SparseGaussian
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.cells import patches

_FIRST_STRENGTH = 1e3
_RESOLVED, _WELL_RESOLVED = (
    0.04,
    0.5,
)  # the shares of determined cells that halve or quarter the patches
_TOLERABLE_MISFIT = 2.0
_LEVEL_ROUNDS = 5
_ABSURD = 16.0  # what each freed parameter may add to the priors' penalty
_DECISIVE, _FOR_EACH = 25.0, 3.0  # the fall in χ² that frees some parameters

Remember = Callable[
    [Callable[[], Reached]], Reached
]  # runs a stage, or gives what an earlier run saved


@dataclass(frozen=True, eq=False)
class FieldFit:
    """The best fit of some fields, and the Gaussian that approximates the posterior about it."""

    objective: FieldObjective
    point: Point
    strengths: Array
    converged: bool

    @cached_property
    def gaussian(self) -> SparseGaussian:
        """Of the cells' coordinates and the global parameters, with the local fields integrated out."""
        return self.objective.gaussian(self.point, self.strengths, self.point.trust)

    @cached_property
    def covariances(self) -> Array:
        """At the entries of the objective's pattern."""
        return self.gaussian.covariances()

    @property
    def chi2(self) -> float:
        """On the region, without the priors."""
        return self.point.sums.chi2

    @cached_property
    def used_dof(self) -> Array:
        """For each field in cells, how many values the data determine."""
        return self.objective.used_dof(self.point, self.strengths, self.covariances)

    @property
    def dof(self) -> float:
        """The values in the region, less all that they determine. It need not be a whole number."""
        problem, used = self.objective.problem, self.used_dof.sum() + len(self.objective.space)
        return float(problem.pixel_dof - self.point.sums.used_dof - used * problem.oversampling)

    @property
    def misfit(self) -> float:
        """The reduced χ², or 1 if that is more or too few values are left to tell."""
        return (
            max(1.0, self.chi2 / self.dof)
            if self.dof > 0.02 * self.objective.problem.pixel_dof
            else 1.0
        )

    @cached_property
    def ln_evidence(self) -> float:
        """By Laplace's approximation in the fields, at the best amplitudes and global parameters."""
        objective, point = self.objective, self.point
        volume = (
            self.gaussian.log_determinant - objective.prior(point, self.strengths).log_determinant
        )
        volume += point.sums.log_determinant / objective.problem.oversampling
        return float(-(objective.total(point, self.strengths) + volume) / 2)

    @property
    def vector(self) -> Array:
        """The vector of all parameters, with each field's mean over the region in its place."""
        return mean_vector(self.objective, self.point.position)


def mean_vector(objective: FieldObjective, position: Position) -> Array:
    """Return a position's vector, with each field's mean over the region in its place."""
    vector, region = position.vector.copy(), objective.problem.region
    for field, part in zip(objective.fields, objective.parts, strict=True):
        vector[field.place] = np.average(
            field.values(position.cells[part]), weights=objective.region_counts[part]
        )
    for field, own in zip(objective.likelihood.local, position.local, strict=True):
        vector[field.place] = field.values(own[region]).mean(dtype=float)
    return vector


def _finer(fields: Sequence[SkyField], factors: Mapping[int, int]) -> list[SkyField] | None:
    """The fields, with the nside of those at some places multiplied; or None if none can be finer."""
    finer, room = list(fields), MAX_CELLS - sum(each.cells.count for each in fields if each.cells)
    for index, field in enumerate(fields):
        if old := field.cells if factors.get(field.place, 1) > 1 else None:
            nside = min(
                old.nside * factors[field.place], FINEST_NSIDE, math.isqrt(old.pixel_count // 12)
            )
            if 0 < (added := sphere.pixel_count(nside) - old.count) <= room:
                finer[index], room = (
                    replace(field, cells=patches(nside, old.pixel_count)),
                    room - added,
                )
    return None if finer == list(fields) else finer


class FieldFitter:
    """This fits some fields together with the global parameters at `places` in the vector.

    It adds the monopoles itself, if `fits_monopoles`.
    """

    def __init__(
        self,
        problem: FieldProblem,
        places: Collection[int],
        remember: Remember = lambda stage: stage(),
        *,
        fits_monopoles: bool = True,
        tolerance: float = 0.01,
    ) -> None:
        """`tolerance` is the χ² that may be left to gain, where the fit is good."""
        self.problem, self.places, self.remember = problem, list(places), remember
        self.fits_monopoles, self.tolerance = fits_monopoles, tolerance

    def objective(
        self,
        fields: Sequence[SkyField],
        vector: Array,
        more: Collection[int] = (),
        *,
        fits_levels: bool = False,
    ) -> FieldObjective:
        """With `fits_levels`, the data set the zero levels of the components that vary."""
        sky, fields = self.problem.sky, sorted(fields, key=lambda each: each.cells is not None)
        levels = self.problem.levels(
            {f.parameter.owner for f in fields if f.varies}, fits_varying=fits_levels
        )
        monopoles = sky.parameters.monopole.start + levels.constrained_monopoles(sky.matrix(vector))
        space = Space(
            sky.parameters, [*self.places, *more, *(monopoles if self.fits_monopoles else ())]
        )
        return FieldObjective(self.problem, fields, space, levels)

    def start(self, objective: FieldObjective, vector: Array) -> Reached:
        """Return the position at which every field has the vector's value."""
        cells = np.array([each.coordinate(vector[each.place]) for each in objective.fields])
        local = [each.coordinate(vector[each.place]) for each in objective.likelihood.local]
        everywhere = np.repeat(
            np.array(local, np.float32)[:, None], len(self.problem.region), axis=1
        )
        return Reached(
            Position(vector, cells[objective.owners], everywhere),
            np.full(len(cells), _FIRST_STRENGTH),
            False,
        )

    def nearest(self, fields: Sequence[SkyField], vectors: Sequence[Array]) -> Array:
        """Return the vector from which the fields start with the lowest χ²."""
        objective = self.objective(fields, vectors[0])
        values = [
            objective.evaluate(self.start(objective, each).position).value for each in vectors
        ]
        return vectors[int(np.argmin(np.nan_to_num(values, nan=np.inf)))]

    def _descend(
        self, objective: FieldObjective, point: Point, strengths: Array
    ) -> tuple[Point, Array, bool]:
        """If the fit is poor, local fields start again, as the first misfit may have led them astray."""
        reached = descend(objective, point, strengths, self.tolerance)
        position = reached[0].position
        if not len(position.local) or reached[0].sums.chi2 < self.problem.pixel_dof:
            return reached
        middle = np.median(position.local[:, self.problem.region], axis=1, keepdims=True)
        again = objective.evaluate(
            position._replace(local=np.broadcast_to(middle, position.local.shape).copy())
        )
        return (
            descend(objective, again, reached[1], self.tolerance)
            if again.value < 0.99 * reached[0].value
            else reached
        )

    def converge(self, objective: FieldObjective, start: Reached) -> FieldFit:
        """Descend, and apply the zero levels, until those no longer move the fit."""

        def stage() -> Reached:
            point, strengths = objective.evaluate(start.position), start.strengths
            for rounds_left in reversed(range(_LEVEL_ROUNDS)):
                point, strengths, converged = self._descend(objective, point, strengths)
                if not (rounds_left and self.fits_monopoles and objective.levels.has_rule.any()):
                    break
                position, matrix = (
                    point.position,
                    self.problem.sky.matrix(mean_vector(objective, point.position)),
                )
                levels = objective.levels.from_sums(point.sums.levels, matrix)
                vector = objective.levels.apply(position.vector[None], matrix[None], levels[None])[
                    0
                ]
                before, point = point.value, objective.evaluate(position._replace(vector=vector[0]))
                if abs(point.value - before) < 100 * self.tolerance * max(
                    1, before / self.problem.pixel_dof
                ):
                    break
            return Reached(point.position, strengths, converged)

        reached = self.remember(stage)
        return FieldFit(objective, objective.evaluate(reached.position), *reached[1:])

    def _smooth_start(
        self, fields: Sequence[SkyField], vector: Array, chosen: Collection[int]
    ) -> tuple[FieldObjective, Reached]:
        """Start smooth fields from a fit in each pixel, on the largest patches that can follow that.

        On bright sky, patches that are too large leave a misfit that would throw all else far off.
        """
        loose = self.objective(
            [f.in_each_pixel(vector[f.place]) if f.is_smooth else f for f in fields], vector
        )
        first = self.converge(loose, self.start(loose, vector))
        found, misfit = first.point.position, first.misfit
        by_place = dict(zip((f.place for f in loose.likelihood.local), found.local, strict=True))
        in_cells = {
            f.place: found.cells[part] for f, part in zip(loose.fields, loose.parts, strict=True)
        }
        while True:
            objective = self.objective(fields, vector)
            cells = [
                in_cells[f.place]
                if f.place in in_cells
                else layout.means(by_place[f.place], self.problem.region)
                for f, layout in zip(objective.fields, objective.likelihood.layouts, strict=True)
            ]
            local = np.reshape(
                [by_place[f.place] for f in objective.likelihood.local], (-1, found.local.shape[1])
            )
            position = Position(found.vector, np.concatenate(cells), local.astype(np.float32))
            start = Reached(position, np.full(len(cells), _FIRST_STRENGTH), False)
            finer = _finer(fields, dict.fromkeys(chosen, 2))
            if finer is None:
                return objective, start
            point = objective.evaluate(position)
            left = (
                point.sums.chi2
                - newton_step(objective, point, start.strengths).promise * self.problem.oversampling
            )
            if left < _TOLERABLE_MISFIT * misfit * self.problem.pixel_dof:
                return objective, start
            fields = finer

    def _refined(
        self, fit: FieldFit, chosen: Collection[int]
    ) -> tuple[FieldObjective, Reached] | None:
        """Go on with finer patches for those of the `chosen` fields that the data resolve."""
        old, factors = fit.objective, {}
        for field, part, used in zip(
            old.fields, old.parts, fit.used_dof if chosen else (), strict=False
        ):
            share = (
                used / max(1, np.count_nonzero(old.region_counts[part])) * (field.place in chosen)
            )
            factors[field.place] = 4 if share > _WELL_RESOLVED else 2 if share > _RESOLVED else 1
        if not (fields := _finer(old.likelihood.fields, factors)):
            return None
        new, position = self.objective(fields, fit.point.position.vector), fit.point.position
        repeats = np.diff(new.likelihood.edges) // np.diff(old.likelihood.edges)
        return new, Reached(
            position._replace(cells=np.repeat(position.cells, repeats[old.owners])),
            fit.strengths,
            False,
        )

    def _freed(self, fit: FieldFit, wider: FieldObjective) -> FieldFit:
        """The fit with more global parameters, if the data ask for them."""
        added = len(wider.space) - len(fit.objective.space)
        needed = fit.misfit * (_DECISIVE + _FOR_EACH * added)
        if (
            added <= 0
            or newton_step(wider, wider.evaluate(fit.point.position), fit.strengths).promise
            < needed
        ):
            return fit
        other = self.converge(wider, Reached(fit.point.position, fit.strengths, False))
        before, after = (
            wider.space.penalty(wider.space.position(each.point.position.vector))
            for each in (fit, other)
        )
        # Shifts far outside their priors have taken up some other fault.
        is_better = 2 * (other.ln_evidence - fit.ln_evidence) > needed * other.misfit / fit.misfit
        return other if is_better and after - before < _ABSURD * added else fit

    def fit(
        self,
        fields: Sequence[SkyField],
        vector: Array,
        chosen: Collection[int] = (),
        optional: Sequence[Sequence[int]] = (),
    ) -> FieldFit:
        """Fit from a vector's values.

        The fields at the `chosen` places get ever finer patches while the data resolve them. Each
        `optional` group of places is freed if the data ask for it.
        """
        if any(each.is_smooth for each in fields):
            stage = self._smooth_start(fields, vector, chosen)
        else:
            stage = (first := self.objective(fields, vector)), self.start(first, vector)
        fit = self.converge(*stage)
        while refined := self._refined(fit, chosen):
            del fit  # its factors are large
            fit = self.converge(*refined)
        objective, fields = fit.objective, fit.objective.likelihood.fields
        # A smoothness prior would raise a level without end, as that makes every change look smaller.
        if not any(each.is_smooth for each in fields):
            fit = self._freed(fit, self.objective(fields, vector, fits_levels=True))
        fits_levels, more = fit.objective is not objective, list[int]()
        for group in optional:
            wider = self.objective(fields, vector, [*more, *group], fits_levels=fits_levels)
            fit = self._freed(fit, wider)
            more += group if fit.objective is wider else []
        return fit
