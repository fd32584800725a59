"""The grid search: points shared among the ranks, then the best one in full."""

from pathlib import Path
from typing import Any

import numpy as np

from dustsep.cluster.scheduler import share_out
from dustsep.components.choice import Choice, choose
from dustsep.components.maps import coarse_maps
from dustsep.components.problem import PointFit
from dustsep.components.statistics import pair_name
from dustsep.physics.emission import parameter_units
from dustsep.results.run_folder import new_folder, writing
from dustsep.results.scans import ScanTable
from dustsep.results.store import MAP_CHUNK, Store, Variable, map_attributes
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.workflows.best_point import point_labels, point_variables, store_best_point
from dustsep.workflows.component_setup import ComponentSetup, describe_plan, set_up
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.preparation import checksums

# Points travel in batches of about this many pixels, or a message would cost more than a fit.
_BATCH_PIXELS = 1 << 19
_POINT_OVERHEAD_PIXELS = 1 << 14
_BATCHES_PER_RANK = 8

Fitted = tuple[PointFit, Array | None]  # and its kept maps


class GridSearch:
    def __init__(self, config: RunConfig, setup: ComponentSetup, context: Context) -> None:
        self.setup, self.plan, self.problem, self.context = (
            setup,
            setup.plan,
            setup.problem,
            context,
        )
        self.keep_nside = min(config.grid.keep.nside, self.problem.group.nside)
        self.keeps_maps = np.zeros(len(self.plan.points), bool)
        for name, kept in self.plan.kept.items():
            self.keeps_maps[self.plan.layout[name][kept]] = True

    def _fit(self, point: int) -> Fitted:
        parameters = self.plan.parameters(point)
        fit = self.problem.fit(parameters)
        if not (self.keeps_maps[point] and np.isfinite(fit.chi2)):
            return fit, None
        design = self.problem.sky.at(parameters).design(fit.gain, fit.monopole)
        maps = np.concatenate(list(coarse_maps(self.problem, design, self.keep_nside)), axis=1)
        return fit, maps.astype(np.float32)

    def _fit_batch(self, batch: list[int]) -> list[Fitted]:
        return [self._fit(point) for point in batch]

    def _open_table(self, store: Store) -> ScanTable:
        sky, units = self.problem.sky, parameter_units(self.problem.sky.components)
        fields = point_variables(self.problem.unfitted())
        table = ScanTable(store, len(self.plan.points), fields, point_labels(self.problem))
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
        """Bring no points: rank 0 then releases the others, which fit what they are sent."""
        share_out(self.context.world, [], self._fit_batch, lambda *_: None)

    def scan(self, store: Store) -> dict[str, Array]:
        """Rank 0: fit every point that the store lacks, and return the results of all."""
        table, world = self._open_table(store), self.context.world
        pending = np.flatnonzero(~table.columns["done"]).tolist()
        if len(pending) < len(self.plan.points):
            self.context.say(f"Resuming with {len(pending):,} points left")
        size = _BATCH_PIXELS // (self.problem.group.pixel_count + _POINT_OVERHEAD_PIXELS)
        size = max(1, min(size, len(pending) // (world.size * _BATCHES_PER_RANK)))
        batches = [pending[start : start + size] for start in range(0, len(pending), size)]

        def collect(batch: list[int], results: list[Fitted]) -> None:
            for point, (fit, maps) in zip(batch, results, strict=True):
                if maps is not None:
                    self._store_kept(store, point, maps)
                values: dict[str, Any] = {k: v.values for k, v in point_variables(fit).items()}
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
            self.plan, columns["chi2"], columns["physical"], int(columns["dof"].max()), overlap
        )


def grid_search(config: RunConfig, context: Context) -> Path:
    """Fit a component model over its grid, and return the run folder."""
    setup, world = set_up(config, context), context.world
    for line in describe_plan(setup.plan):
        context.say(line)
    search = GridSearch(config, setup, context)
    folder = world.from_root(lambda: config.folder or new_folder())
    if not world.is_root:
        search.serve()
        return folder
    inputs = setup.dataset.checksums | checksums(config.mask.files())
    with writing(
        folder, config.model_dump(mode="json"), inputs, list(setup.dataset.notes)
    ) as store:
        if store is None:
            context.say(f"{folder} already holds this run, complete.")
            search.serve()
        else:
            columns = search.scan(store)
            store_best_point(store, config, setup, search.choose(columns), columns, context)
    return folder
