"""`grid=refine`: wide and sparse, then down the valleys, then dense about the best physical point."""

from dataclasses import dataclass, replace

import numpy as np

from dustsep.inference.choice import DELTA_CHI2
from dustsep.inference.grid import Grid, Plan, Refine
from dustsep.inference.minima import Minimum, find_minima, polish
from dustsep.inference.problem import Problem
from dustsep.inference.spectral import Profile, Space, default_parameters
from dustsep.model.laws import parameters_of, with_parameters
from dustsep.results.store import Store
from dustsep.workflows.components.scanning import Columns, Scanner
from dustsep.workflows.components.setup import describe_plan
from dustsep.workflows.context import Context

_DENSE_SIGMAS = 4.5
_WIDE_STARTS = 3


@dataclass(frozen=True)
class Refined:
    plan: Plan
    columns: Columns
    minima: list[Minimum]
    is_settled: bool


class _Refiner:
    """Rank 0's side. The other ranks only fit the points of each plan."""

    def __init__(
        self,
        problem: Problem,
        grid: Grid,
        settings: Refine,
        scanner: Scanner,
        store: Store,
        context: Context,
    ) -> None:
        self.problem, self.grid, self.settings = problem, grid, settings
        self.scanner, self.store, self.context = scanner, store, context
        self.laws = problem.sky.own_components
        self.space = Space(
            problem,
            settings.parameters
            or default_parameters(self.laws)
            or default_parameters(self.laws, templates=True),
            settings.bounds,
        )

    def _scan(self, grid: Grid, centre: dict[str, float]) -> tuple[Plan, Columns]:
        plan = Plan(grid, with_parameters(self.laws, centre))
        for line in describe_plan(plan):
            self.context.say(line)
        self.context.world.goes_on(True)
        return plan, self.scanner.scan(self.store, plan)

    def _wide_grid(self) -> Grid:
        scans: dict[str, dict[str, dict[str, list[float]]]] = {}
        for name, (low, high) in zip(self.space.names, self.space.limits, strict=True):
            component, _, key = name.rpartition("_")
            axes = scans.setdefault(f"wide_{component}", {}).setdefault(component, {})
            axes[key] = np.linspace(low, high, self.settings.wide_points).round(6).tolist()
        return Grid.model_validate({"scans": scans})

    def _with_templates_freed(self, best: Minimum) -> Minimum:
        """The templates' parameters move only if the data demand it: they are all but degenerate."""
        names = list(
            dict.fromkeys(self.space.names + default_parameters(self.laws, templates=True))
        )
        if self.settings.parameters or names == self.space.names:
            return best
        space = Space(self.problem, names, self.settings.bounds)
        start = space.position(
            np.array(
                [best.parameters.get(name, own) for name, own in zip(names, space.own, strict=True)]
            )
        )
        freed = polish(
            self.problem,
            Profile(self.problem.quick, space, self.problem.group.noise_oversampling),
            start,
        )
        gain = (
            (best.fit.chi2 - freed.fit.chi2)
            / max(1, freed.fit.chi2 / freed.fit.dof)
            / self.problem.group.noise_oversampling
        )
        return (
            freed
            if gain > DELTA_CHI2 + len(names) or freed.fit.physical > best.fit.physical
            else best
        )

    def _search(self) -> list[Minimum]:
        plan, columns = self._scan(self._wide_grid(), {})
        ranked = np.lexsort((columns["chi2"], ~columns["physical"]))[:_WIDE_STARTS]
        starts = [
            self.space.position(plan.points[point, [plan.names.index(n) for n in self.space.names]])
            for point in ranked
        ]
        minima = find_minima(self.problem, self.space, starts)
        if (
            not minima[0].fit.physical and columns["physical"].any()
        ):  # descend as far as stays physical
            profile = Profile(self.problem.quick, self.space, self.problem.group.noise_oversampling)
            minima.insert(0, polish(self.problem, profile, starts[0]))
        return [self._with_templates_freed(minima[0]), *minima[1:]]

    def _dense_grid(self, centre: dict[str, float], best: Minimum) -> Grid:
        widening = np.sqrt(max(1, best.fit.chi2 / best.fit.dof))
        reaches = {
            name: _DENSE_SIGMAS * widening * width
            for name, width in best.widths.items()
            if best.is_stationary
        }
        scans = self.settings.dense.scans(with_parameters(self.laws, centre), reaches)
        return Grid.model_validate(
            {"scans": scans | self.grid.model_dump()["scans"], "keep": self.grid.keep}
        )

    def run(self) -> Refined:
        minima = self._search()
        centre = parameters_of(self.laws) | minima[0].parameters
        for _ in range(self.settings.max_rounds):
            plan, columns = self._scan(self._dense_grid(centre, minima[0]), centre)
            choice = self.scanner.choose(plan, columns)
            here = plan.number_of(centre)
            # A point that is better by less than the range's own Δχ² is no reason to move.
            is_settled = columns["physical"][here] >= columns["physical"][choice.best]
            if is_settled := bool(
                is_settled
                and columns["chi2"][here] < columns["chi2"][choice.best] + choice.threshold
            ):
                break
            centre = plan.parameters(choice.best)
            minima[0] = replace(minima[0], is_stationary=False)
        plan.preferred = here if is_settled else None
        return Refined(plan, columns, minima, is_settled)


def refine(
    problem: Problem, grid: Grid, scanner: Scanner, store: Store | None, context: Context
) -> Refined | None:
    """Every rank calls this, and rank 0 gets the last round."""
    assert grid.refine
    if store is None:
        while context.world.goes_on():
            scanner.scan(None, None)
        return None
    refined = _Refiner(problem, grid, grid.refine, scanner, store, context).run()
    context.world.goes_on(False)
    return refined
