"""`task=apply`: the linear weights of an earlier fit, applied to other maps of the same bands."""

from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np

from dustsep.cluster.scheduler import share_out
from dustsep.cluster.world import World
from dustsep.errors import UserError, concerning
from dustsep.results.earlier_files import is_applied_map
from dustsep.results.export import origin_cards
from dustsep.results.map_headers import cards_of
from dustsep.results.ownership import OwnFiles
from dustsep.settings import Array
from dustsep.sky.map_files import FileMap
from dustsep.sky.map_writing import write_stokes
from dustsep.sky.prepared import ResolutionGroup
from dustsep.sky.settings import FileDataset, MapFile
from dustsep.sky.stokes_files import open_planes
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context, user_console
from dustsep.workflows.map_sets import Application, MapSet, map_sets
from dustsep.workflows.preparation import prepare_other_maps
from dustsep.workflows.stored_fit import StoredFit
from dustsep.workflows.stored_weights import StoredWeights, fitted_group


def _open_ready(group: ResolutionGroup, index: int, source: MapFile) -> dict[str, FileMap]:
    """Open a map that is already as a simulated band's is, and bring it to that band's unit."""
    band = group.bands[index]
    stokes = "".join(
        p for p, own in zip(group.stokes, group.planes, strict=True) if own[:, index, 1].any()
    )
    with concerning(f"the other map of {band.name}"):
        files = open_planes(source, None, stokes, "Q" in stokes, default_frame="galactic")
        file = next(iter(files.values()))
        if ("".join(files), file.frame, file.nside) != (stokes, "galactic", group.nside):
            raise UserError(
                f"{file.path} has {''.join(files)}, {file.frame} at nside {file.nside}. As the fit's "
                f"sky was simulated, it must have {stokes}, galactic at nside {group.nside}."
            )
        factor = band.conversion(file.unit or band.unit, band.unit)
    return {plane: replace(each, factor=each.factor * factor) for plane, each in files.items()}


def _read_files(stokes: str, bands: list[dict[str, FileMap]], part: slice) -> Array:
    absent = np.full(part.stop - part.start, np.nan)
    return np.array([[b[p].read(part) if p in b else absent for b in bands] for p in stokes])


def _read_prepared(group: ResolutionGroup, part: slice) -> Array:
    planes, bands = range(len(group.stokes)), range(len(group.bands))
    return np.array([[group.band_map(band, part, plane)[0] for band in bands] for plane in planes])


def _components_of(
    files: MapSet, weights: StoredWeights, config: RunConfig, context: Context, subtract: bool
) -> dict[str, Array]:
    """Prepare one set as the data were, on this rank alone, and return its components' maps."""
    group = weights.group
    if not isinstance(config.dataset, FileDataset):
        bands = [_open_ready(group, index, each) for index, each in enumerate(files.values())]
        return weights.apply(partial(_read_files, group.stokes, bands), subtract=subtract)
    alone = Context(World(), context.team, user_console(quiet=True))
    with TemporaryDirectory(prefix="apply-", dir=config.cache_folder) as scratch:
        own = config.model_copy(update={"cache_dir": scratch})
        other = prepare_other_maps(own, alone, files, have_sky=subtract).main
        return weights.apply(partial(_read_prepared, other), subtract=subtract)


def apply(fit: StoredFit, config: RunConfig, settings: Application, context: Context) -> None:
    """Write the components of each set of maps under `applied/`. The ranks share the sets."""
    world, group = context.world, fitted_group(fit, config, context)
    sets = world.from_root(lambda: map_sets(settings, [band.name for band in group.bands]))
    weights = StoredWeights(fit, group)
    folder, own = fit.folder / "applied" / (settings.name or ""), OwnFiles(fit.folder)
    components = {name: planes for name in weights.free if (planes := weights.planes_of(name))}
    paths = {(label, n): folder / label / f"{n}.fits" for label in sets for n in components}
    world.from_root(lambda: own.check(dict.fromkeys(paths.values(), is_applied_map)))
    solved, holes = np.isfinite(fit.maps[weights.names[0]].values), dict[str, int]()

    def work(label: str) -> dict[str, Array]:
        return _components_of(sets[label], weights, config, context, settings.subtract)

    def write(label: str, maps: dict[str, Array]) -> None:
        for name, planes in components.items():
            cards = origin_cards(fit.tree) | cards_of(fit.tree.children["maps"], name, {})
            cards |= {
                "SUBTRACT": (settings.subtract, "whether monopoles and templates were removed"),
                "COMMENT": ("Other maps, under the weights of a dustsep fit.", ""),
            }
            columns = {plane: maps[each] for plane, each in planes.items()}
            with own.replacing(paths[label, name]) as draft:
                write_stokes(draft, columns, weights.free[name].unit, cards)
        holes[label] = int(np.sum(solved & np.isnan(maps[weights.names[0]])))
        advance(1)

    with context.progress("Applying the weights", len(sets)) as advance:
        share_out(world, list(sets), work, write)
    where = (
        f"{folder}" if "" in sets else f"{len(sets):,} folder{'s' * (len(sets) > 1)} in {folder}"
    )
    context.say(f"Wrote {', '.join(f'{name}.fits' for name in components)} in {where}")
    if not settings.subtract:
        context.say(
            "Nothing was subtracted from the maps, as suits noise or a CMB. For skies like the data, "
            "with its monopoles and templates, add apply.subtract=true."
        )
    if any(holes.values()):
        context.say(
            f"Caution: up to {max(holes.values()):,} pixels of a set lack a value that the data had, "
            "and are NaN."
        )
