"""Rank 0's way to the best point: the scans, the search from them, and `grid=refine`'s dense scans."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from dustsep.inference.best import Explored, find_best, freedom_of
from dustsep.inference.choice import Choice
from dustsep.inference.grid import Grid, Plan, Refine
from dustsep.model.parameters import with_parameters
from dustsep.settings import Array
from dustsep.workflows.components.planning import describe_plan, named_parameters
from dustsep.workflows.components.scanning import Columns, Scanner
from dustsep.workflows.components.setup import ComponentSetup
from dustsep.workflows.config import Analysis
from dustsep.workflows.context import Context

_DENSE_ERRORS = 4.5  # that a dense scan reaches from the best point
_GRID_STARTS = 4


@dataclass(frozen=True)
class Scanned:
    """A plan's points, their fits, and the best of them."""

    plan: Plan
    columns: Columns
    choice: Choice


class Explorer:
    """Only rank 0 has one. The other ranks fit the points of each plan that it scans."""

    def __init__(
        self, analysis: Analysis, setup: ComponentSetup, scanner: Scanner, context: Context
    ) -> None:
        self.analysis, self.setup, self.problem = analysis, setup, setup.problem
        self.scanner, self.context = scanner, context
        names, self.bounds = named_parameters(analysis)
        self.named = {name: np.empty(0) for name in names}  # with the values that were scanned
        self.is_settled = True

    def _scan(self, plan: Plan) -> Scanned:
        for line in describe_plan(plan):
            self.context.say(line)
        columns = self.scanner.scan(plan)
        return Scanned(plan, columns, self.scanner.choose(plan, columns))

    def _search(
        self, scanned: Scanned, varied: Mapping[str, Iterable[float]], *, frees_more: bool
    ) -> Explored:
        """From the best scanned point, the next few, and the model's own values."""
        problem, analysis = self.problem, self.analysis
        ranked = np.argsort(scanned.columns["chi2"], kind="stable")[:_GRID_STARTS]
        points = np.vstack(
            [
                scanned.plan.points[[scanned.choice.best, *ranked]],
                problem.start[problem.sky.parameters.spectral],
            ]
        )
        starts = problem.vectors(points)
        for place in (
            problem.sky.parameters.places("spectral", is_fitted=False) if frees_more else ()
        ):
            starts[:, place] = problem.start[place]
        freedom = freedom_of(problem, varied, self.bounds, frees_more=frees_more)
        if not freedom.space.is_linear:
            self.context.say(f"Searching {freedom.space.is_spectral.sum()} parameters together")
        with_jackknife = analysis.component_model.products.jackknife
        with self.context.team.alone():
            return find_best(
                problem,
                freedom,
                starts,
                analysis.component_sampler,
                analysis.seed,
                with_jackknife=with_jackknife,
            )

    def _plan(self, scans: Mapping[str, object], centre: Array | None = None) -> Plan:
        """Some scans about the model; or about a `centre`, with the user's own scans and kept maps."""
        laws, grid = self.analysis.component_model.components, self.analysis.grid
        if centre is None:
            return Plan(Grid.model_validate({"scans": scans}), laws)
        whole = Grid.model_validate(
            {"scans": {**scans, **grid.model_dump()["scans"]}, "keep": grid.keep}
        )
        return Plan(whole, with_parameters(laws, self.problem.sky.parameters.named(centre)))

    def _wide_plan(self, settings: Refine) -> Plan:
        """A scan between the bounds for each free component, or else for each template."""
        space = freedom_of(self.problem, self.named, self.bounds, frees_more=False).space
        fitted, scans = (
            [each for each in space.entries if each.name in self.named],
            dict[str, dict[str, dict[str, Array]]](),
        )
        for each in [each for each in fitted if each.owner in self.problem.sky.free] or fitted:
            axes = scans.setdefault(f"wide_{each.owner}", {}).setdefault(each.owner, {})
            axes[each.key] = np.linspace(*each.bounds, settings.wide_points).round(6).tolist()
        return self._plan(scans)

    def _refine(self, settings: Refine) -> tuple[Scanned, Explored]:
        layout, laws = self.problem.sky.parameters, self.analysis.component_model.components
        scanned, varied = (
            self._scan(self._wide_plan(settings)),
            self.named | self.setup.plan.scanned,
        )
        for _ in range(settings.max_rounds):
            explored = self._search(scanned, varied, frees_more=True)
            best = explored.best
            reaches = {
                name: _DENSE_ERRORS * error
                for name, error in layout.named(best.errors.quoted).items()
                if error
            }
            dense = settings.dense.scans(with_parameters(laws, layout.named(best.vector)), reaches)
            scanned = self._scan(self._plan(dense, best.vector))
            # The search starts again if a scan has found something better that it may reach.
            found = self.problem.vectors(scanned.plan.points[[scanned.choice.best]])
            reachable = best.space.vectors(best.space.position(found), best.vector)[
                0, layout.spectral
            ]
            gain = best.conditional.fit.chi2 - scanned.columns["chi2"][scanned.choice.best]
            self.is_settled = bool(
                gain < scanned.choice.threshold
                or not np.allclose(reachable, found[0, layout.spectral])
            )
            if self.is_settled:
                break
        return scanned, explored

    def explore(self) -> tuple[Scanned, Explored]:
        """The last scans, and the best point."""
        grid = self.analysis.grid
        if grid.refine:
            scanned, explored = self._refine(grid.refine)
            if grid.polish or self.analysis.component_sampler.posterior == "joint":
                return scanned, explored
            return scanned, self._search(scanned, {}, frees_more=False)
        scanned = self._scan(self.setup.plan)
        varied = self.named | (scanned.plan.scanned if grid.polish else {})
        return scanned, self._search(scanned, varied, frees_more=grid.polish)
