"""Preparing a dataset once into the cache, with its bands shared among the ranks."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dustsep.cluster.scheduler import share_out
from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.physics.emission import QUADRUPOLE, quadrupole_template
from dustsep.results.run_folder import check_same_config
from dustsep.settings import Array
from dustsep.simulate.observation import Observation
from dustsep.simulate.settings import Simulation
from dustsep.simulate.skies import observation_of
from dustsep.sky import sphere
from dustsep.sky.masks import check_mask_files
from dustsep.sky.prepared import (
    MAIN,
    Layer,
    MapInfo,
    PreparedDataset,
    calibrated,
    open_prepared,
    write_prepared,
)
from dustsep.sky.settings import FileDataset
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context

if TYPE_CHECKING:
    from dustsep.sky.loading import Files

_SHAPING_PACKAGES = ("physics", "sky", "simulate", "sampling")
_FIT_ONLY: Any = {"bands": {"__all__": {"gain", "monopole", "co_response"}}, "root": True}


def check_exist(files: Mapping[str, Path]) -> None:
    missing = {path: key for key, path in reversed(list(files.items())) if not path.is_file()}
    if missing:
        path, key = list(missing.items())[-1]
        others = f" So are {len(missing) - 1} more." * (len(missing) > 1)
        hint = " Relative names start from dataset.root." * key.startswith("dataset")
        raise UserError(f"{key}: the file {path} is missing.{others}{hint}")


def checksums(files: Mapping[str, Path]) -> dict[str, str]:
    """SHA-256 of each file, by the key that names it."""
    digests = {}
    for path in set(files.values()):
        with path.open("rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return {key: digests[path] for key, path in files.items()}


def files_of(dataset: FileDataset | Simulation) -> dict[str, Path]:
    return dataset.files() if isinstance(dataset, FileDataset) else {}


def cache_path(config: RunConfig) -> Path:
    """Named by all that shapes the file: the settings, the inputs' identities and the code."""
    dataset, files = config.dataset, files_of(config.dataset)
    check_exist(files)
    settings = dataset.model_dump(exclude=_FIT_ONLY if files else None)
    # Unlike the modification time, the change time cannot be set back by a copy.
    stats = [
        (str(p), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in files.values()
    ]
    digest = hashlib.sha256(json.dumps([settings, stats]).encode())
    for package in _SHAPING_PACKAGES:
        for source in sorted((Path(__file__).parents[1] / package).glob("*.py")):
            digest.update(source.read_bytes())
    return config.cache_folder / "prepared" / f"{digest.hexdigest()[:24]}.h5"


def _quadrupole(nside: int) -> Layer:
    values = np.empty(sphere.pixel_count(nside), np.float32)
    for part in sphere.chunks(len(values)):
        values[part] = quadrupole_template(sphere.directions(nside, part))
    return Layer(MapInfo("uK_CMB"), values)


def _source(dataset: FileDataset | Simulation, threads: int = 1) -> "Files | Observation":
    if isinstance(dataset, Simulation):
        return observation_of(dataset, threads)
    from dustsep.sky.loading import Files  # astropy is slow to import

    return Files(dataset)


def preview(config: RunConfig) -> tuple[Sequence[Band], Mapping[str, MapInfo]]:
    """The dataset's bands and maps, after every check that needs none of their pixels."""
    if config.folder and config.task == "fit":
        check_same_config(config.folder, config.model_dump(mode="json"))
    check_exist(files_of(config.dataset) | config.mask_files())
    check_mask_files(config.mask, config.dataset.nside)
    settings = config.dataset.bands
    if (path := cache_path(config)).exists():
        group = open_prepared(path, settings).main
        return group.bands, group.map_info
    source = _source(config.dataset)
    entries = [(key.partition(".")[2], source.about(key)) for key in source.keys]
    bands = [
        calibrated(about, settings[name]) for name, about in entries if isinstance(about, Band)
    ]
    return bands, {name: about for name, about in entries if isinstance(about, MapInfo)}


def _build(dataset: FileDataset | Simulation, path: Path, context: Context) -> None:
    source = _source(dataset, context.team.threads)
    keys = source.keys + [f"maps.{QUADRUPOLE}"] * dataset.kinematic_quadrupole

    def make_scratch() -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{path.stem}.", suffix=".partial", dir=path.parent))

    scratch = context.world.from_root(make_scratch)

    def spill(key: str) -> Layer:
        """Each rank leaves its layer's pixels on the disk, so it holds a few maps at a time."""
        layer = _quadrupole(dataset.nside) if key == f"maps.{QUADRUPOLE}" else source.layer(key)
        rows = [row for row in (layer.values, layer.variance) if row is not None]
        np.save(scratch / f"{key}.npy", np.array(rows, np.float32))
        return replace(layer, values=np.empty(0), variance=None)

    layers: dict[str, Layer] = {}

    def collect(key: str, layer: Layer) -> None:
        rows: Array = np.load(scratch / f"{key}.npy", mmap_mode="r")
        layers[key] = replace(layer, values=rows[0], variance=rows[1] if len(rows) > 1 else None)
        advance(1)

    def assemble() -> None:
        ordered = {key: layers[key] for key in keys}
        write_prepared(scratch / path.name, {MAIN: ordered}, checksums(files_of(dataset)))
        (scratch / path.name).replace(path)

    try:
        with context.progress("Preparing maps", len(keys)) as advance:
            share_out(context.world, keys, spill, collect)
        context.world.from_root(assemble)
    finally:
        if context.world.is_root:
            shutil.rmtree(scratch, ignore_errors=True)


def prepare(config: RunConfig, context: Context) -> PreparedDataset:
    """The dataset from the cache, where it is put first if need be."""
    path = context.world.from_root(lambda: cache_path(config))
    if not context.world.from_root(path.exists):
        _build(config.dataset, path, context)
    return open_prepared(path, config.dataset.bands)
