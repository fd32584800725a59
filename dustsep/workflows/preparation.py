"""Prepare a dataset once and keep it in the cache, sharing its bands among the ranks."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from dustsep.errors import UserError
from dustsep.model.laws import QUADRUPOLE
from dustsep.physics.emission import quadrupole_template
from dustsep.results.locks import locked
from dustsep.simulate.settings import Simulation
from dustsep.sky import sphere
from dustsep.sky.layers import Layer, MapInfo, regressed_factor
from dustsep.sky.prepared import LOW, MAIN, PreparedDataset, open_prepared, write_prepared
from dustsep.sky.settings import FactorFromData, FileDataset, MapFile
from dustsep.workflows.checkpoints import share_resumably
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.inputs import cache_path, checksums, files_of, resolved, source_of
from dustsep.workflows.other_maps import split_maps, with_other_maps

Spilled = dict[str, Layer]  # by resolution group, and without their pixels
_ARRAYS = ("values", "variance", "correlation")  # of a layer


def _quadrupole(nside: int) -> Layer:
    values = np.empty(sphere.pixel_count(nside), np.float32)
    for part in sphere.chunks(len(values)):
        values[part] = quadrupole_template(sphere.directions(nside, part))
    return Layer(MapInfo("uK_CMB"), values)


class _Builder:
    """This builds a prepared dataset, one layer (a band or an auxiliary map) at a time.

    Each rank leaves a layer's pixels in the scratch folder, so it holds only a few maps at once.
    """

    def __init__(self, dataset: FileDataset | Simulation, scratch: Path, context: Context) -> None:
        self.dataset, self.scratch, self.context = dataset, scratch, context
        self.source = source_of(dataset, context.team.threads, scratch)
        self.keys = self.source.keys + [f"maps.{QUADRUPOLE}"] * dataset.kinematic_quadrupole
        self.spilled: dict[str, Spilled] = {}

    def _read(self, key: str, group: str = MAIN) -> Layer:
        arrays = {
            part: np.load(path, mmap_mode="c") if path.exists() else None
            for part in _ARRAYS
            for path in [self.scratch / f"{group}.{key}.{part}.npy"]
        }
        return replace(self.spilled[key][group], **cast(Any, arrays))

    def _spill(self, key: str) -> Spilled:
        section, _, name = key.partition(".")
        if key == f"maps.{QUADRUPOLE}":
            layer = _quadrupole(self.dataset.nside)
        else:
            layer = self.source.layer(key, lambda other: self._read(f"maps.{other}"))
        groups = {LOW if section == "bands" and self.dataset.bands[name].nside else MAIN: layer}
        if MAIN in groups and self.source.resolutions.low:
            groups[LOW] = self.source.resolutions.lowered(layer)
        for group, each in groups.items():
            for part in _ARRAYS:
                if (values := getattr(each, part)) is not None:
                    np.save(
                        self.scratch / f"{group}.{key}.{part}.npy", np.asarray(values, np.float32)
                    )
        return {
            group: replace(each, values=np.empty(0), variance=None, correlation=None)
            for group, each in groups.items()
        }

    def make_layers(self) -> None:
        """Prepare every layer on the ranks. The maps come first, as bands may subtract them."""
        for section in ("maps", "bands"):
            keys = [key for key in self.keys if key.startswith(section)]
            self.spilled |= share_resumably(
                f"Preparing {section}", keys, self._spill, self.scratch, self.context
            )
            self.spilled = self.context.world.from_root(lambda: self.spilled)

    def _set_factors(self, groups: dict[str, dict[str, Layer]], dataset: FileDataset) -> None:
        for name, entry in dataset.maps.items():
            if isinstance(entry.factor, FactorFromData):
                factor = regressed_factor(name, entry.factor, groups[MAIN])
                key = f"maps.{name}"
                note = f"{key}: its factor, {factor:.5g}, is from a regression on {entry.factor.regress}."
                for layers in groups.values():
                    about = replace(cast(MapInfo, layers[key].about), regressed_factor=factor)
                    layer = layers[key] = replace(
                        layers[key], about=about, notes=(*layers[key].notes, note)
                    )
                    layer.values[:] *= factor
                    if layer.variance is not None:
                        layer.variance[:] *= factor**2

    def assemble(self, path: Path) -> None:
        """Gather the layers into one HDF5 file, and move it to `path` once it is whole."""
        groups: dict[str, dict[str, Layer]] = {}
        for key in sorted(self.keys, key=lambda key: MAIN not in self.spilled[key]):
            for group in self.spilled[key]:
                groups.setdefault(group, {})[key] = self._read(key, group)
        notes = []
        if isinstance(self.dataset, FileDataset):
            self._set_factors(groups, self.dataset)
            for name in sorted(self.dataset.subtracted):  # they have done their work
                notes += [
                    note for layers in groups.values() for note in layers.pop(f"maps.{name}").notes
                ]
        notes += [
            note for layers in groups.values() for layer in layers.values() for note in layer.notes
        ]
        record = {
            "checksums": checksums(files_of(self.dataset)),
            "notes": list(dict.fromkeys(notes)),
        }
        write_prepared(
            self.scratch / path.name, groups, self.source.resolutions, record, self.dataset.stokes
        )
        (self.scratch / path.name).replace(path)


def _clear_abandoned(path: Path) -> None:
    """Remove the scratch folders that dead jobs left beside `path`, but for the one that it resumes.

    A live job holds its dataset's lock for as long as it has a scratch folder.
    """
    for scratch in list(path.parent.glob("[0-9a-f]" * len(path.stem) + ".partial")):
        lock = scratch.with_suffix(".lock")
        if lock.exists() and (scratch.stem != path.stem or path.exists()):
            with suppress(UserError, OSError), locked(lock):  # a live job's, or another user's
                shutil.rmtree(scratch)


def _build(dataset: FileDataset | Simulation, path: Path, context: Context) -> None:
    """Build the prepared dataset at `path`, unless another job has done so meanwhile.

    Jobs that want the same dataset take turns, and each goes on from where the last one stopped.
    """
    scratch, world = path.with_suffix(".partial"), context.world

    def is_still_wanted() -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(path.with_suffix(".lock"), wait=True))
        if not path.exists():
            scratch.mkdir(exist_ok=True)
        return not path.exists()

    with ExitStack() as stack:
        try:
            if world.from_root(is_still_wanted):
                builder = _Builder(dataset, scratch, context)
                builder.make_layers()
                world.from_root(lambda: builder.assemble(path))
        except UserError:  # the mended input will have another name
            if world.is_root:  # which holds the lock
                shutil.rmtree(scratch, ignore_errors=True)
            raise
        if world.is_root:
            shutil.rmtree(scratch, ignore_errors=True)


def _prepared(dataset: FileDataset | Simulation, cache: Path, context: Context) -> PreparedDataset:
    path = context.world.from_root(lambda: cache_path(dataset, cache))
    context.world.from_root(lambda: _clear_abandoned(path))
    if not context.world.from_root(path.exists):
        _build(dataset, path, context)
    return open_prepared(path, dataset.bands)


def prepare(config: RunConfig, context: Context) -> PreparedDataset:
    """Return the run's prepared dataset from the cache, building it first if it is not there.

    Every rank must call this.
    """
    dataset = context.world.from_root(lambda: resolved(config)[0])
    return _prepared(dataset, config.cache_folder, context)


def prepare_other_maps(
    config: RunConfig, context: Context, maps: Mapping[str, MapFile], *, have_sky: bool = True
) -> PreparedDataset:
    """Send other maps of the run's bands through the same steps, and return them as a dataset.

    `maps` has one for each full-resolution band, at the nside and in the frame of the band's own.
    Relative names start from `dataset.root`. Each band keeps its unit, its holes and its noise.

    If the maps `have_sky`, as data splits do, then the dipole, the zodiacal light and the maps in
    `subtract` are removed from them. If not, as for noise simulations, nothing is, and the result
    has no auxiliary maps. It stays in the cache until its `path` is deleted. Every rank must call
    this.
    """
    dataset = context.world.from_root(lambda: with_other_maps(config, maps, have_sky))
    return _prepared(dataset, config.cache_folder, context)


def split_datasets(config: RunConfig, context: Context) -> list[PreparedDataset]:
    """Return a dataset for each of the bands' splits, or none if a full-resolution band has none.

    They hold only the full-resolution bands, each with the noise of its whole map. Every rank must
    call this.
    """
    splits = context.world.from_root(lambda: split_maps(config))
    return [prepare_other_maps(config, context, maps) for maps in splits]
