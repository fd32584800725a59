"""Fitting a plan's points on all ranks, exactly or by moments."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dustsep.cluster.scheduler import share_in_groups
from dustsep.cluster.team import SERIAL
from dustsep.inference.choice import Choice, choose
from dustsep.inference.grid import Plan
from dustsep.inference.problem import PointFit
from dustsep.inference.quick_statistics import LinearSums, MomentSampler, QuickPoints
from dustsep.model.laws import parameter_units
from dustsep.products.maps import coarse_maps
from dustsep.results.scans import ScanTable
from dustsep.results.store import MAP_CHUNK, Store, Variable, map_attributes, pair_name
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.workflows.components.mixture_stage import MixtureStage
from dustsep.workflows.components.nodes import POINT_FIELDS, point_labels, point_variables
from dustsep.workflows.components.setup import ComponentSetup
from dustsep.workflows.config import HotColdMixture, RunConfig
from dustsep.workflows.context import Context

# Points travel in batches of about this many pixels, or a message would cost more than a fit.
_BATCH_PIXELS = 1 << 19
_POINT_OVERHEAD_PIXELS = 1 << 14
_LONGEST_BATCH_PIXELS = 1 << 25  # a batch is saved only when it is whole
_BATCHES_PER_RANK = 8
_QUICK_BATCH = 128  # fixed, as a matrix product's last bit may depend on its size

Columns = dict[str, Array]  # each field, over points


class Batch(NamedTuple):
    numbers: Array
    names: list[str]
    points: Array
    keeps_maps: Array
    is_exact: bool


class Scanner:
    """Every rank calls `scan`. Rank 0 alone has the store, and gets the results."""

    def __init__(self, config: RunConfig, setup: ComponentSetup, context: Context) -> None:
        self.problem, self.context, world = setup.problem, context, context.world
        self.keep_nside = min(config.grid.keep.nside, self.problem.group.nside)
        self.mixture, self.quick, self.recomputed = None, None, 0
        if isinstance(config.model, HotColdMixture):
            region = world.from_root(lambda: setup.masks and setup.masks.region)
            assert region is not None
            self.mixture = MixtureStage(config, self.problem, region, context)
        if isinstance(config.sampler, MomentSampler):
            self.quick = QuickPoints(
                self.problem, world.from_root(lambda: LinearSums(self.problem))
            )
            self.recomputed = config.sampler.recomputed

    def _extras(
        self, parameters: dict[str, float], fit: PointFit, is_exact: bool
    ) -> dict[str, Variable]:
        extras = self.mixture.variables(parameters, fit) if self.mixture else {}
        if self.quick:
            extras["exact"] = Variable((), is_exact, "1", "fitted again on every pixel")
            if not is_exact:
                extras["chi2_moments"] = Variable((), fit.chi2, "1", "as the moments give it")
        return extras

    def _kept_maps(self, parameters: dict[str, float], fit: PointFit) -> Array:
        design = self.problem.sky.at(parameters).design(fit.gain, fit.monopole)
        return np.hstack(list(coarse_maps(self.problem, design, self.keep_nside))).astype(
            np.float32
        )

    def fit_batch(self, batch: Batch) -> tuple[Columns, dict[int, Array]]:
        """The points' values, and the maps of those that keep them."""
        each = [dict(zip(batch.names, row, strict=True)) for row in batch.points.tolist()]
        # Whole points on threads leave no step serial. Too few points split their pixels instead.
        team = self.problem.team if len(each) >= self.problem.team.threads else SERIAL
        if batch.is_exact or not self.quick:
            fits = team.map(self.problem.fit, each)
        else:
            fits = self.quick.fit(batch.names, batch.points)
        extras = (team if self.mixture else SERIAL).map(
            lambda index: self._extras(each[index], fits[index], batch.is_exact), range(len(each))
        )
        columns = {name: np.array([getattr(fit, name) for fit in fits]) for name in POINT_FIELDS}
        columns |= {name: np.array([extra[name].values for extra in extras]) for name in extras[0]}
        kept = np.flatnonzero(batch.keeps_maps & np.isfinite(columns["chi2"]))
        return columns, {
            int(batch.numbers[index]): self._kept_maps(each[index], fits[index]) for index in kept
        }

    def _open_table(self, store: Store, plan: Plan) -> ScanTable:
        sky = self.problem.sky
        units = parameter_units(self.problem.sky.components)
        blank = self.problem.unfitted()
        shared = point_labels(self.problem) | (self.mixture.labels() if self.mixture else {})
        table = ScanTable(
            store,
            len(plan.points),
            point_variables(blank) | self._extras({}, blank, False),
            shared,
            plan.defaults,
        )
        pixels = sphere.pixel_count(self.keep_nside)
        for scan in plan.scans:
            axes = {
                name: Variable((name,), values, units[name]) for name, values in scan.axes.items()
            }
            if scan.name in plan.kept and not table.holds(scan.name, axes):
                store.write(f"kept/{scan.name}", axes, map_attributes(self.keep_nside))
                for name in sky.free:
                    like = Variable((*axes, "pixel"), np.float32(0), sky.components[name].unit)
                    chunks = (1,) * len(axes) + (min(pixels, MAP_CHUNK),)
                    store.create(f"kept/{scan.name}/{name}", like, (*scan.shape, pixels), chunks)
            table.add_scan(scan.name, axes, plan.layout[scan.name])
        store.consolidate()
        return table

    def _batch_size(self, points: int) -> int:
        pixels, threads = self.problem.group.pixel_count, self.problem.team.threads
        share = points // (self.context.world.size * _BATCHES_PER_RANK)
        size = (
            1
            if self.mixture
            else max(1, min(_BATCH_PIXELS // (pixels + _POINT_OVERHEAD_PIXELS), share))
        )
        if threads <= share and threads * pixels <= _LONGEST_BATCH_PIXELS:
            return -(-size // threads) * threads
        return size

    def batches(self, plan: Plan, pending: Array, *, is_exact: bool) -> list[Batch]:
        keeps_maps, groups = np.zeros(len(plan.points), bool), list[Array]()
        for name, kept in plan.kept.items():
            keeps_maps[plan.layout[name][kept]] = True
        if is_exact:
            size = self._batch_size(len(pending))
            groups = [pending[start : start + size] for start in range(0, len(pending), size)]
        else:
            starts = np.unique(pending // _QUICK_BATCH) * _QUICK_BATCH
            groups = [
                np.arange(start, min(start + _QUICK_BATCH, len(plan.points))) for start in starts
            ]
        return [
            Batch(group, plan.names, plan.points[group], keeps_maps[group], is_exact)
            for group in groups
        ]

    def _share(self, store: Store, plan: Plan, table: ScanTable, batches: list[Batch]) -> None:
        def collect(batch: Batch, result: tuple[Columns, dict[int, Array]]) -> None:
            for point, maps in result[1].items():
                for scan in plan.kept:
                    for place in np.argwhere((plan.layout[scan] == point) & plan.kept[scan]):
                        for name, values in zip(self.problem.sky.free, maps, strict=True):
                            store.array(f"kept/{scan}/{name}")[tuple(place)] = values
            table.record(batch.numbers, result[0])
            advance(len(batch.numbers))

        try:
            with self.context.progress(
                "Fitting points", sum(len(batch.numbers) for batch in batches)
            ) as advance:
                share_in_groups(
                    self.context.world,
                    self.problem.team,
                    batches,
                    self.fit_batch,
                    collect,
                    table.flush_if_due,
                )
        finally:
            table.flush()

    def _rounds(self, plan: Plan, table: ScanTable) -> Iterable[list[Batch]]:
        """All that is pending. With moments, then the best points again, until the best is exact."""
        columns, pending = table.columns, np.flatnonzero(~table.columns["done"])
        if 0 < len(pending) < len(plan.points):
            self.context.say(f"Resuming with {len(pending):,} points left")
        yield self.batches(plan, pending, is_exact=not self.quick)
        if not self.quick:
            return
        ranked = np.lexsort((columns["chi2_moments"], np.isnan(columns["chi2_moments"])))
        wanted, is_exact = ranked[: self.recomputed], columns["exact"]
        for _ in range(self.recomputed):
            yield self.batches(plan, wanted[~is_exact[wanted]], is_exact=True)
            if (
                len(wanted := ranked[columns["physical"][ranked]][: self.recomputed]) == 0
                or is_exact[wanted].all()
            ):
                break
        # The moments' χ² has an offset of its own, which the best exact point measures.
        anchor = ranked[is_exact[ranked] & np.isfinite(columns["chi2"][ranked])][:1]
        offset = (columns["chi2"] - columns["chi2_moments"])[anchor].sum()
        table.record(
            rest := np.flatnonzero(~is_exact), {"chi2": columns["chi2_moments"][rest] + offset}
        )
        table.flush()

    def scan(self, store: Store | None, plan: Plan | None) -> Columns:
        """Fit every point of rank 0's plan that the store lacks."""
        world = self.context.world
        if store is None or plan is None:
            while world.goes_on():
                share_in_groups(world, self.problem.team, [], self.fit_batch, lambda *_: None)
            return {}
        table = self._open_table(store, plan)
        for batches in self._rounds(plan, table):
            world.goes_on(True)
            self._share(store, plan, table, batches)
        world.goes_on(False)
        return table.columns

    def choose(self, plan: Plan, columns: dict[str, Any]) -> Choice:
        sky, statistics = self.problem.sky, self.problem.statistics
        templates = [str(sky.components[name].template) for name in sky.templated]
        overlaps = {pair_name(dust, name) for dust in statistics.dust for name in templates}
        overlap = columns["correlation"][:, [pair in overlaps for pair in statistics.pairs]]
        eligible = columns.get("exact", True)
        oversampling = self.problem.group.noise_oversampling
        return choose(
            plan,
            columns["chi2"],
            columns["physical"],
            self.problem.dof,
            overlap,
            oversampling,
            eligible,
        )
