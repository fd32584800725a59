"""The best point's maps, streamed into `/maps` and `/map_draws`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dustsep.cluster.scheduler import share_out
from dustsep.inference.problem import Problem
from dustsep.inference.varying.posterior import FieldPosterior
from dustsep.products.maps import ConstantMaps, Solver, best_maps
from dustsep.results.store import MAP_CHUNK, Store, Variable, map_attributes
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.workflows.components.posteriors import BestPoint
from dustsep.workflows.config import Analysis
from dustsep.workflows.context import Context

_CHUNK = MAP_CHUNK // 2  # rank 0 holds several of these, each of every map and draw


@dataclass(frozen=True, eq=False)
class MapSummary:
    """What the products need, at their own nside."""

    nside: int
    components: dict[str, Array]  # every map of `/maps`
    planes: Array  # as `MapPiece.coarse`
    band_sums: Array

    @property
    def bands(self) -> Array:
        """The first of the `planes`, which is the intensity if there is one."""
        return self.planes[0]


class Separation(NamedTuple):
    """A fit whose maps are still to be made."""

    solver: ConstantMaps | FieldPosterior
    reduced_chi2: float
    finish: Callable[
        [MapSummary | None], None
    ]  # writes the rest, given rank 0's summary of the maps
    best: BestPoint | None = None  # of constant spectra


class _Chunk(NamedTuple):
    maps: dict[str, Array]  # by their paths in the store, as float32
    summary: MapSummary


def _chunk(problem: Problem, solver: Solver, nside: int, part: slice) -> _Chunk:
    piece, children = best_maps(problem, solver, part, nside), (problem.group.nside // nside) ** 2
    coarse = {
        name: sphere.average_children(values, children) for name, values in piece.maps.items()
    }
    stored = {f"maps/{name}": values.astype(np.float32) for name, values in piece.maps.items()}
    stored |= {
        f"map_draws/{name}": values.astype(np.float32) for name, values in piece.draws.items()
    }
    return _Chunk(stored, MapSummary(nside, coarse, piece.coarse, piece.band_sums))


def store_maps(
    store: Store,
    analysis: Analysis,
    problem: Problem,
    solver: ConstantMaps | FieldPosterior,
    context: Context,
) -> MapSummary | None:
    """Every rank makes chunks. Rank 0 writes them and gets the summary."""
    group, summaries = problem.group, dict[int, MapSummary]()
    count = group.pixel_count
    nside = min(group.nside, analysis.component_model.products.nside)
    size = min(count, max(_CHUNK, (group.nside // nside) ** 2))
    arrays: dict[str, Any] = {}

    def create(path: str, values: Array) -> Any:
        unit = solver.units.get(path.partition("/")[2].removesuffix("_rms"), "1")
        like = Variable(("draw", "pixel")[-values.ndim :], np.float32(0), unit)
        return store.create(path, like, (*values.shape[:-1], count), (1, size)[-values.ndim :])

    def collect(part: slice, chunk: _Chunk) -> None:
        for path, values in chunk.maps.items():
            if path not in arrays:
                arrays[path] = create(path, values)
            if values.size:
                arrays[path][..., part] = values
        summaries[part.start] = chunk.summary
        advance(part.stop - part.start)

    for node in ("maps", "map_draws") if context.world.is_root else ():
        store.write(
            node,
            {},
            map_attributes(group.nside)
            | {"fwhm_arcmin": group.fwhm_arcmin, "stokes": group.stokes},
        )
    with context.progress("Making maps", count) as advance:
        work = partial(_chunk, problem, solver, nside)
        share_out(context.world, list(sphere.chunks(count, size)), work, collect)
    if not (parts := [summaries[start] for start in sorted(summaries)]):
        return None
    return MapSummary(
        nside,
        {
            name: np.concatenate([part.components[name] for part in parts])
            for name in parts[0].components
        },
        np.concatenate([part.planes for part in parts], axis=-1),
        np.sum([part.band_sums for part in parts], axis=0),
    )
