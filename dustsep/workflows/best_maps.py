"""The best point's maps, streamed into `/maps` and `/map_draws`."""

from dataclasses import dataclass

import numpy as np

from dustsep.components.maps import best_maps, drawn_maps
from dustsep.components.problem import Problem
from dustsep.physics.emission import QUADRUPOLE, with_parameters
from dustsep.results.store import MAP_CHUNK, Store, Variable, map_attributes
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.posteriors import BestPoint


@dataclass(frozen=True, eq=False)
class MapSummary:
    """What the products need, at their own nside."""

    nside: int
    components: dict[str, Array]
    bands: Array  # as `MapPiece.coarse`
    band_sums: Array


def _template_maps(problem: Problem, best: BestPoint, part: slice) -> dict[str, Array]:
    sky, laws, maps = problem.sky, with_parameters(problem.sky.components, best.parameters), {}
    for name, row, factor in zip(
        sky.templated, sky.template_rows, sky.template_factors, strict=True
    ):
        template = problem.group.maps[row, part] * factor
        if name != QUADRUPOLE:
            maps[name] = template * laws[name].scale
        if best.joint and f"{name}_scale" in best.joint.parameters:
            maps[f"{name}_rms"] = np.abs(template) * best.joint.parameters[f"{name}_scale"].std()
    return maps


def store_maps(
    store: Store, config: RunConfig, problem: Problem, best: BestPoint, context: Context
) -> MapSummary:
    sky, group, draws = problem.sky, problem.group, config.component_sampler.map_draws
    count, nside = group.pixel_count, min(group.nside, config.component_model.products.nside)
    names = [
        *sky.free,
        *(f"{name}_rms" for name in sky.free),
        *_template_maps(problem, best, slice(0, 1)),
    ]
    units = {name: sky.components[name.removesuffix("_rms")].unit for name in names} | {"chi2": "1"}
    for node in ("maps", "map_draws"):
        store.write(node, {}, map_attributes(group.nside))
    arrays = {
        name: store.create(f"maps/{name}", Variable(("pixel",), np.float32(0), unit), (count,))
        for name, unit in units.items()
    }
    drawn = [
        store.create(
            f"map_draws/{name}",
            Variable(("draw", "pixel"), np.float32(0), units[name]),
            (draws, count),
            (1, min(count, MAP_CHUNK)),
        )
        for name in sky.free
    ]
    children, band_sums, coarse = (group.nside // nside) ** 2, [], []
    components: dict[str, list[Array]] = {name: [] for name in sky.components if name in units}
    with context.progress("Making maps", count) as advance:
        for part in sphere.chunks(count, max(MAP_CHUNK, children)):
            piece = best_maps(problem, best.posterior, part, nside)
            maps = dict(zip(names, [*piece.amplitude, *piece.rms], strict=False)) | _template_maps(
                problem, best, part
            )
            for name, values in (maps | {"chi2": piece.chi2}).items():
                arrays[name][part] = values
            for name, parts in components.items():
                parts.append(sphere.average_children(maps[name], children))
            band_sums.append(piece.band_sums)
            coarse.append(piece.coarse)
            for draw in range(draws):
                for array, values in zip(
                    drawn, drawn_maps(problem, best.posterior, part, config.seed, draw), strict=True
                ):
                    array[draw, part] = values
            advance(part.stop - part.start)
    joined = {name: np.concatenate(parts) for name, parts in components.items()}
    return MapSummary(nside, joined, np.concatenate(coarse, axis=-1), np.sum(band_sums, axis=0))
