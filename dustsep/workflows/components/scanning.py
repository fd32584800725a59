"""Fitting a plan's points on all ranks, to the real sky or to the compressed one."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dustsep.cluster.scheduler import share_in_groups
from dustsep.inference.choice import Choice, choose
from dustsep.inference.compressed_points import CompressedPoints, LinearSums
from dustsep.inference.grid import Plan
from dustsep.inference.problem import PointFit
from dustsep.products.maps import coarse_maps
from dustsep.results.scans import ScanTable
from dustsep.results.store import MAP_CHUNK, Store, Variable, map_attributes, pair_name
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.workflows.components.mixture_stage import MixtureStage
from dustsep.workflows.components.nodes import POINT_FIELDS, point_labels, point_variables
from dustsep.workflows.components.setup import ComponentSetup
from dustsep.workflows.config import Analysis, HotColdMixture
from dustsep.workflows.context import Context

# Points travel in batches of about this many pixels, or a message would cost more than a fit.
_BATCH_PIXELS = 1 << 22
_POINT_OVERHEAD_PIXELS = 1 << 14
_LONGEST_BATCH_PIXELS = 1 << 25  # a batch is saved only when it is whole
_BATCHES_PER_RANK = 8
# These are fixed, as a matrix product's last bit may depend on its size.
_COMPRESSED_BATCH, _COMPRESSED_SHARE = 256, 64
_CHAINS = 2  # at each point

Columns = dict[str, Array]  # each field, over points


class Batch(NamedTuple):
    """Some points of a plan, which one rank fits together."""

    numbers: Array
    points: Array
    keeps_maps: Array
    is_exact: bool


class Scanner:
    """Rank 0 calls `scan`, while the other ranks `serve` it."""

    def __init__(
        self, analysis: Analysis, setup: ComponentSetup, store: Store, context: Context
    ) -> None:
        self.problem, self.store, self.context, world = setup.problem, store, context, context.world
        sampler = analysis.component_sampler
        self.keep_nside = min(analysis.grid.keep.nside, self.problem.group.nside)
        self.gibbs = self.problem.gibbs(_CHAINS, sampler.scan_draws, analysis.seed)
        self.mixture, self.compressed, self.recomputed = None, None, sampler.recomputed
        if isinstance(analysis.model, HotColdMixture):
            region = world.from_root(lambda: setup.masks and setup.masks.region)
            assert region is not None
            self.mixture = MixtureStage(analysis, self.problem, region, context)
        if sampler.scan == "compressed":
            self.compressed = CompressedPoints(
                self.problem, world.from_root(lambda: LinearSums(self.problem))
            )
        self.guide = self.problem.scan_guide()

    def _compressed_fields(self, fits: PointFit, is_exact: bool) -> dict[str, Variable]:
        exact = Variable(
            (), np.full(np.shape(fits.chi2), is_exact), "1", "fitted again on every pixel"
        )
        chi2 = {"chi2_moments": Variable((), fits.chi2, "1", "as the compressed sky gives it")}
        return {"exact": exact} | ({} if is_exact else chi2) if self.compressed else {}

    def _fit(self, points: Array, is_exact: bool) -> Columns:
        vectors = self.problem.vectors(points)
        if is_exact or not self.compressed:
            fits = self.problem.fit_points(vectors, self.gibbs, guide=self.guide)
        else:
            fits = self.compressed.fit_points(vectors, self.gibbs)
        columns = {name: getattr(fits, name) for name in (*POINT_FIELDS, "vector")}
        columns |= {
            name: each.values for name, each in self._compressed_fields(fits, is_exact).items()
        }
        if self.mixture:
            rows = [self.mixture.variables(fits[index]) for index in range(len(points))]
            columns |= {name: np.array([row[name].values for row in rows]) for name in rows[0]}
        return columns

    def fit_batch(self, batch: Batch) -> tuple[Columns, dict[int, Array]]:
        """The points' values, and the maps of those that keep them."""
        # Whole points on threads leave no step serial. Too few points split their pixels instead.
        team, count = self.problem.team, len(batch.points)
        shares = (
            -(-count // _COMPRESSED_SHARE)
            if not batch.is_exact
            else team.threads
            if count >= team.threads
            else 1
        )
        parts = team.map(
            lambda points: self._fit(points, batch.is_exact), np.array_split(batch.points, shares)
        )
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        vectors, maps = columns.pop("vector"), {}
        for index in np.flatnonzero(batch.keeps_maps & np.isfinite(columns["chi2"])):
            pieces = coarse_maps(self.problem, vectors[index], self.keep_nside)
            maps[int(batch.numbers[index])] = np.hstack(list(pieces)).astype(np.float32)
        return columns, maps

    def _open_table(self, plan: Plan) -> ScanTable:
        sky, store, blank = self.problem.sky, self.store, self.problem.unfitted(1)[0]
        units = {each.name: each.unit for each in sky.parameters.entries[sky.parameters.spectral]}
        shared = point_labels(self.problem) | (self.mixture.labels() if self.mixture else {})
        table = ScanTable(
            store,
            len(plan.points),
            point_variables(blank)
            | self._compressed_fields(blank, False)
            | (self.mixture.variables(blank) if self.mixture else {}),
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
                for name in sky.holdings.names:
                    like = Variable((*axes, "pixel"), np.float32(0), sky.map_units[name])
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
        """Divide some of a plan's points into batches."""
        keeps_maps, groups = np.zeros(len(plan.points), bool), list[Array]()
        for name, kept in plan.kept.items():
            keeps_maps[plan.layout[name][kept]] = True
        if is_exact:
            size = self._batch_size(len(pending))
            groups = [pending[start : start + size] for start in range(0, len(pending), size)]
        else:
            starts = np.unique(pending // _COMPRESSED_BATCH) * _COMPRESSED_BATCH
            groups = [
                np.arange(start, min(start + _COMPRESSED_BATCH, len(plan.points)))
                for start in starts
            ]
        return [Batch(group, plan.points[group], keeps_maps[group], is_exact) for group in groups]

    def _share(self, plan: Plan, table: ScanTable, batches: list[Batch]) -> None:
        def collect(batch: Batch, result: tuple[Columns, dict[int, Array]]) -> None:
            for point, maps in result[1].items():
                for scan in plan.kept:
                    for place in np.argwhere((plan.layout[scan] == point) & plan.kept[scan]):
                        for name, values in zip(self.problem.sky.holdings.names, maps, strict=True):
                            self.store.array(f"kept/{scan}/{name}")[tuple(place)] = values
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
        """All that is pending. On the compressed sky, then the best points again, until the best is exact."""
        columns, pending = table.columns, np.flatnonzero(~table.columns["done"])
        if 0 < len(pending) < len(plan.points):
            self.context.say(f"Resuming with {len(pending):,} points left")
        yield self.batches(plan, pending, is_exact=not self.compressed)
        if not self.compressed:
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
        # The compressed sky's χ² has an offset of its own, which the best exact point measures.
        nearest = ranked[is_exact[ranked] & np.isfinite(columns["chi2"][ranked])][:1]
        offset = (columns["chi2"] - columns["chi2_moments"])[nearest].sum()
        table.record(
            rest := np.flatnonzero(~is_exact), {"chi2": columns["chi2_moments"][rest] + offset}
        )
        table.flush()

    def scan(self, plan: Plan) -> Columns:
        """Fit every point of a plan that the store lacks."""
        table = self._open_table(plan)
        for batches in self._rounds(plan, table):
            self.context.world.goes_on(True)
            self._share(plan, table, batches)
        return table.columns

    def serve(self) -> None:
        """Fit the batches that rank 0 sends, until it says that there are no more."""
        while self.context.world.goes_on():
            share_in_groups(
                self.context.world, self.problem.team, [], self.fit_batch, lambda *_: None
            )

    def choose(self, plan: Plan, columns: dict[str, Any]) -> Choice:
        """The best of a plan's points, and the range about it."""
        sky, statistics = self.problem.sky, self.problem.statistics
        templates = [str(sky.components[name].template) for name in sky.templated]
        overlaps = {pair_name(dust, name) for dust in statistics.dust for name in templates}
        overlap = columns["correlation"][:, [pair in overlaps for pair in statistics.pairs]]
        eligible = columns.get("exact", True)
        oversampling = self.problem.oversampling
        return choose(
            plan,
            columns["chi2"],
            columns["physical"],
            self.problem.dof,
            overlap,
            oversampling,
            eligible,
        )
