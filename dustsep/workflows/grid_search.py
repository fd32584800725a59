"""The grid search: points shared among the ranks, then the best one in full."""

from pathlib import Path
from typing import Any

import numpy as np

from dustsep.cluster.scheduler import share_out
from dustsep.components.choice import Choice, choose
from dustsep.components.maps import coarse_maps
from dustsep.components.problem import PointFit
from dustsep.physics.emission import parameter_units
from dustsep.results.scans import ScanTable
from dustsep.results.store import MAP_CHUNK, Store, Variable, map_attributes, pair_name
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.workflows.best_point import point_labels, point_variables, store_best_point
from dustsep.workflows.component_setup import ComponentSetup, describe_plan, set_up
from dustsep.workflows.config import HotColdMixture, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.hotcold_mixture import MixtureStage
from dustsep.workflows.run_store import run_store

# Points travel in batches of about this many pixels, or a message would cost more than a fit.
_BATCH_PIXELS = 1 << 19
_POINT_OVERHEAD_PIXELS = 1 << 14
_BATCHES_PER_RANK = 8

Fitted = tuple[dict[str, Any], Array | None]  # a point's values, and its kept maps


class GridSearch:
    def __init__(self, config: RunConfig, setup: ComponentSetup, context: Context) -> None:
        self.setup, self.plan, self.problem, self.context = (
            setup,
            setup.plan,
            setup.problem,
            context,
        )
        self.keep_nside = min(config.grid.keep.nside, self.problem.group.nside)
        self.mixture = None
        if isinstance(config.model, HotColdMixture):
            region = context.world.from_root(lambda: setup.masks and setup.masks.region)
            assert region is not None
            self.mixture = MixtureStage(config, self.problem, region, context)
        self.keeps_maps = np.zeros(len(self.plan.points), bool)
        for name, kept in self.plan.kept.items():
            self.keeps_maps[self.plan.layout[name][kept]] = True

    def _variables(self, parameters: dict[str, float], fit: PointFit) -> dict[str, Variable]:
        return point_variables(fit) | (
            self.mixture.variables(parameters, fit) if self.mixture else {}
        )

    def _fit(self, point: int) -> Fitted:
        parameters = self.plan.parameters(point)
        fit = self.problem.fit(parameters)
        values = {name: each.values for name, each in self._variables(parameters, fit).items()}
        if not (self.keeps_maps[point] and np.isfinite(fit.chi2)):
            return values, None
        design = self.problem.sky.at(parameters).design(fit.gain, fit.monopole)
        maps = np.concatenate(list(coarse_maps(self.problem, design, self.keep_nside)), axis=1)
        return values, maps.astype(np.float32)

    def _fit_batch(self, batch: list[int]) -> list[Fitted]:
        return [self._fit(point) for point in batch]

    def _open_table(self, store: Store) -> ScanTable:
        sky, units = self.problem.sky, parameter_units(self.problem.sky.components)
        fields = self._variables({}, self.problem.unfitted())
        shared = point_labels(self.problem) | (self.mixture.labels() if self.mixture else {})
        table = ScanTable(store, len(self.plan.points), fields, shared)
        pixels = sphere.pixel_count(self.keep_nside)
        for scan in self.plan.scans:
            axes = {
                name: Variable((name,), values, units[name]) for name, values in scan.axes.items()
            }
            if scan.name in self.plan.kept and not store.has(f"scans/{scan.name}/done"):
                store.write(f"kept/{scan.name}", axes, map_attributes(self.keep_nside))
                for name in sky.free:
                    like = Variable((*axes, "pixel"), np.float32(0), sky.components[name].unit)
                    chunks = (1,) * len(axes) + (min(pixels, MAP_CHUNK),)
                    store.create(f"kept/{scan.name}/{name}", like, (*scan.shape, pixels), chunks)
            table.add_scan(scan.name, axes, self.plan.layout[scan.name])
        store.consolidate()
        return table

    def _store_kept(self, store: Store, point: int, maps: Array) -> None:
        for scan in self.plan.kept:
            for place in np.argwhere(self.plan.layout[scan] == point):
                for name, values in zip(self.problem.sky.free, maps, strict=True):
                    store.array(f"kept/{scan}/{name}")[tuple(place)] = values

    def serve(self) -> None:
        """Any rank but 0: fit the points that it is sent."""
        share_out(self.context.world, [], self._fit_batch, lambda *_: None)

    def scan(self, store: Store) -> dict[str, Array]:
        """Rank 0: fit every point that the store lacks, and return the results of all."""
        table, world = self._open_table(store), self.context.world
        pending = np.flatnonzero(~table.columns["done"]).tolist()
        if len(pending) < len(self.plan.points):
            self.context.say(f"Resuming with {len(pending):,} points left")
        size = _BATCH_PIXELS // (self.problem.group.pixel_count + _POINT_OVERHEAD_PIXELS)
        size = (
            1
            if self.mixture
            else max(1, min(size, len(pending) // (world.size * _BATCHES_PER_RANK)))
        )
        batches = [pending[start : start + size] for start in range(0, len(pending), size)]

        def collect(batch: list[int], results: list[Fitted]) -> None:
            for point, (values, maps) in zip(batch, results, strict=True):
                if maps is not None:
                    self._store_kept(store, point, maps)
                table.record(point, values)
            advance(len(batch))

        try:
            with self.context.progress("Fitting points", len(pending)) as advance:
                share_out(world, batches, self._fit_batch, collect)
        finally:
            table.flush()
        return table.columns

    def choose(self, columns: dict[str, Array]) -> Choice:
        sky, statistics = self.problem.sky, self.problem.statistics
        templates = [str(sky.components[name].template) for name in sky.templated]
        overlaps = {pair_name(dust, name) for dust in statistics.dust for name in templates}
        overlap = columns["correlation"][:, [pair in overlaps for pair in statistics.pairs]]
        return choose(
            self.plan,
            columns["chi2"],
            columns["physical"],
            int(columns["dof"].max()),
            overlap,
            self.problem.group.noise_oversampling,
        )


def grid_search(config: RunConfig, context: Context) -> Path:
    """Fit a component model over its grid, and return the run folder."""
    setup, world = set_up(config, context), context.world
    for line in describe_plan(setup.plan):
        context.say(line)
    search = GridSearch(config, setup, context)
    with run_store(config, setup.dataset, context) as run:
        if run.is_complete:
            return run.folder
        best = None
        if run.store:
            columns = search.scan(run.store)
            choice = search.choose(columns)
            store_best_point(run.store, config, setup, choice, columns, context)
            best = setup.plan.parameters(choice.best)
        else:
            search.serve()
        if search.mixture:
            parameters = world.from_root(lambda: best or {})
            search.mixture.store_best(run.store, parameters, setup.problem.fit(parameters))
    return run.folder
