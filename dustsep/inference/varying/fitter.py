"""Converge fields on given layouts, together with the global parameters and the zero levels."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from dustsep.inference.varying.descent import Reached, descend
from dustsep.inference.varying.fit import FieldFit, mean_vector
from dustsep.inference.varying.objective import FieldObjective, Point
from dustsep.inference.varying.problem import FieldProblem
from dustsep.inference.varying.smoothness import Smoothness
from dustsep.likelihood.varying.likelihood import Position
from dustsep.model.parameters import Space
from dustsep.model.variation import SkyField
from dustsep.settings import Array

_LEVEL_ROUNDS = 5

Remember = Callable[
    [Callable[[], Reached]], Reached
]  # runs a stage, or gives what an earlier run saved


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
            Smoothness.first(len(cells)),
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
        self, objective: FieldObjective, point: Point, smoothness: Smoothness
    ) -> tuple[Point, Smoothness, bool]:
        """If the fit is poor, local fields start again, as the first misfit may have led them astray."""
        point, smoothness, converged = descend(objective, point, smoothness, self.tolerance)
        local = point.position.local
        if len(local) and point.sums.chi2 > self.problem.pixel_dof:
            middle = np.median(local[:, self.problem.region], axis=1, keepdims=True)
            again = objective.evaluate(point.position._replace(local=middle + 0 * local))
            if again.value < 0.99 * point.value:
                return descend(objective, again, smoothness, self.tolerance)
        return point, smoothness, converged

    def _levelled(self, objective: FieldObjective, point: Point) -> Point:
        matrix = self.problem.sky.matrix(mean_vector(objective, point.position))
        levels = objective.levels.from_sums(point.sums.levels, matrix)
        vectors, _ = objective.levels.apply(point.position.vector[None], matrix[None], levels[None])
        return objective.evaluate(point.position._replace(vector=vectors[0]))

    def converge(self, objective: FieldObjective, start: Reached) -> FieldFit:
        """Descend, and apply the zero levels, until those no longer move the fit."""

        point: Point | None = None

        def stage() -> Reached:
            nonlocal point
            point, smoothness = objective.evaluate(start.position), start.smoothness
            for rounds_left in reversed(range(_LEVEL_ROUNDS)):
                point, smoothness, converged = self._descend(objective, point, smoothness)
                has_levels = (
                    objective.levels.has_rule.any() and self.problem.sky.has_free_monopole.any()
                )
                if not (rounds_left and self.fits_monopoles and has_levels):
                    break
                before, point = point.value, self._levelled(objective, point)
                negligible = 100 * self.tolerance * max(1, before / self.problem.pixel_dof)
                if abs(point.value - before) < negligible:
                    break
            return Reached(point.position, smoothness, converged)

        reached = self.remember(stage)
        if (
            point is None or objective.likelihood.local
        ):  # those take a last step, and are then rounded
            point = objective.evaluate(reached.position)
        return FieldFit(objective, point, *reached[1:])

    def fit(
        self, fields: Sequence[SkyField], vector: Array, *, fits_levels: bool = False
    ) -> FieldFit:
        """Converge from a vector's values."""
        objective = self.objective(fields, vector, fits_levels=fits_levels)
        return self.converge(objective, self.start(objective, vector))
