"""`task=export`: every node of a result, each component's Stokes maps together, and a PySM model."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from xarray import DataTree

from dustsep.results.export import ExportedFile, export, origin_cards
from dustsep.results.layout import EXPORT, stokes_of
from dustsep.results.map_headers import cards_of, map_cards
from dustsep.results.store import read_result
from dustsep.sky.map_writing import write_maps, write_stokes
from dustsep.sky.stokes import plane_name
from dustsep.workflows.context import Context
from dustsep.workflows.pysm_model import FOLDER, PysmModel
from dustsep.workflows.stored_fit import StoredFit


def _write_together(node: DataTree, names: dict[str, str], path: Path) -> None:
    maps = node.to_dataset()
    planes = {plane: maps[name].values for plane, name in names.items()}
    cards = origin_cards(node.root) | cards_of(node, names["Q"], {})
    write_stokes(path, planes, maps[names["Q"]].units, cards)


def _stokes_files(tree: DataTree) -> Iterator[ExportedFile]:
    """Yield one file with all the planes of each polarised component, and one with their rms."""
    stokes, components = stokes_of(tree), tree.attrs["config"]["model"].get("components", ())
    for node in (tree.children[name] for name in ("maps", "native") if name in tree.children):
        for component in components if "Q" in stokes else ():
            # A header has one beam, and at native resolution that of I may not be that of Q and U.
            shares_beam = map_cards(node, component) == map_cards(node, plane_name(component, "Q"))
            planes = stokes if shares_beam else "QU"
            for suffix in ("", "_rms"):
                names = {plane: plane_name(component, plane) + suffix for plane in planes}
                if all(name in node.data_vars for name in names.values()):
                    yield ExportedFile(
                        f"{node.name}/{component}_{planes.lower()}{suffix}.fits",
                        partial(_write_together, node, names),
                    )


def export_run(folder: Path, context: Context) -> None:
    """Write `export/` in a run's folder, and say what its PySM model lacks."""
    tree = read_result(folder)
    has_sky = tree.attrs["status"] == "complete" and "maps" in tree.children
    model = PysmModel(StoredFit(folder, "export")) if has_sky else None
    written = export(folder, write_maps, [*_stokes_files(tree), *(model.files if model else ())])
    context.say(f"Wrote {len(written)} files in {folder / EXPORT}")
    if model and model.files:
        context.say(f"PySM model: {folder / EXPORT / FOLDER / 'sky.toml'}")
    for note in model.notes if model else ():
        context.say(note)
