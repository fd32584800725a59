"""The best point's maps, streamed into `/maps` and `/map_draws`."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dustsep.cluster.scheduler import share_out
from dustsep.inference.problem import Problem
from dustsep.model.laws import SCALE
from dustsep.products.maps import best_maps, drawn_maps, template_maps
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
    components: dict[str, Array]
    bands: Array  # as `MapPiece.coarse`
    band_sums: Array


def _template_errors(problem: Problem, best: BestPoint, part: slice) -> dict[str, Array]:
    """The rms of each template component whose scale was fitted, or whose map was found to err."""
    sky, errors = problem.sky, best.errors.quoted.copy()
    for cause in best.errors.misfit.causes:
        if cause.is_template:
            place = sky.parameters.names.index(f"{sky.order[cause.source]}_{SCALE}")
            errors[place] = np.hypot(errors[place], cause.size * best.fit.vector[place])
    named = sky.parameters.named(errors)
    return {
        f"{name}_rms": np.abs(values)
        for name, values in template_maps(problem, errors, part).items()
        if named[f"{name}_{SCALE}"]
    }


class _Chunk(NamedTuple):
    maps: dict[str, Array]  # by their paths in the store, as float32
    summary: MapSummary


def _chunk(
    analysis: Analysis, problem: Problem, best: BestPoint, nside: int, part: slice
) -> _Chunk:
    sky = problem.sky
    piece = best_maps(problem, best.fit.vector, best.errors, part, nside)
    maps = dict(zip(sky.free, piece.amplitude, strict=True))
    maps |= {f"{name}_rms": rms for name, rms in zip(sky.free, piece.rms, strict=True)}
    maps |= (
        template_maps(problem, best.fit.vector, part)
        | _template_errors(problem, best, part)
        | {"chi2": piece.chi2}
    )
    children = (problem.group.nside // nside) ** 2
    coarse = {
        name: sphere.average_children(maps[name], children)
        for name in sky.components
        if name in maps
    }
    stored = {f"maps/{name}": values.astype(np.float32) for name, values in maps.items()}
    draws = np.empty(
        (len(sky.free), analysis.component_sampler.map_draws, part.stop - part.start), np.float32
    )
    for draw in range(draws.shape[1]):
        vector = best.draws[draw % len(best.draws), draw // len(best.draws) % best.draws.shape[1]]
        draws[:, draw] = drawn_maps(problem, vector, part, analysis.seed, draw)
    stored |= {f"map_draws/{name}": values for name, values in zip(sky.free, draws, strict=True)}
    return _Chunk(stored, MapSummary(nside, coarse, piece.coarse, piece.band_sums))


def store_maps(
    store: Store,
    analysis: Analysis,
    problem: Problem,
    best: BestPoint,
    context: Context,
) -> MapSummary | None:
    """Every rank makes chunks. Rank 0 writes them and gets the summary."""
    group, summaries = problem.group, dict[int, MapSummary]()
    count = group.pixel_count
    nside = min(group.nside, analysis.component_model.products.nside)
    size = min(count, max(_CHUNK, (group.nside // nside) ** 2))
    arrays: dict[str, Any] = {}

    def create(path: str, values: Array) -> Any:
        law = problem.sky.components.get(path.partition("/")[2].removesuffix("_rms"))
        like = Variable(("draw", "pixel")[-values.ndim :], np.float32(0), law.unit if law else "1")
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
        store.write(node, {}, map_attributes(group.nside) | {"fwhm_arcmin": group.fwhm_arcmin})
    with context.progress("Making maps", count) as advance:
        work = partial(_chunk, analysis, problem, best, nside)
        share_out(context.world, list(sphere.chunks(count, size)), work, collect)
    if not (parts := [summaries[start] for start in sorted(summaries)]):
        return None
    return MapSummary(
        nside,
        {
            name: np.concatenate([part.components[name] for part in parts])
            for name in parts[0].components
        },
        np.concatenate([part.bands for part in parts], axis=-1),
        np.sum([part.band_sums for part in parts], axis=0),
    )
