"""Make every check that is possible before the long work of preparing a dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.results.run_folder import check_same_config
from dustsep.simulate.settings import Simulation
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.layers import MapInfo
from dustsep.sky.masks import check_mask_files, unmasked_share
from dustsep.sky.prepared import calibrated, open_prepared
from dustsep.sky.settings import FileDataset
from dustsep.workflows.config import RunConfig
from dustsep.workflows.inputs import cache_path, files_of, resolved, source_of

ModelCheck = Callable[[Sequence[Band], Mapping[str, MapInfo]], None]


class _Problems:
    """This gathers every problem for `task=check`, and raises the first for any other task."""

    def __init__(self, *, gathers: bool) -> None:
        self.gathers, self.found = gathers, dict[str, None]()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Record a `UserError` from the block if problems are gathered, or else let it rise."""
        try:
            yield
        except UserError as error:
            if not self.gathers:
                raise
            self.found[str(error)] = None

    def raise_any(self) -> None:
        """Raise one `UserError` that lists the recorded problems, if there are any."""
        if len(self.found) > 1:
            raise UserError(
                f"{len(self.found)} problems:\n" + "\n".join(f"- {text}" for text in self.found)
            )
        for text in self.found:
            raise UserError(text)


def _missing_files(
    config: RunConfig, dataset: FileDataset | Simulation, problems: _Problems
) -> list[str]:
    """Note each missing input file as a problem, and return the config keys that name them."""
    files: dict[str, Path] = config.mask_files()
    with problems.noting():
        files = files_of(dataset) | files
    missing = {key: path for key, path in files.items() if not path.is_file()}
    parts = (
        [*dataset.parts().values(), dataset.galactic_masks]
        if isinstance(dataset, FileDataset)
        else []
    )
    public = {
        resolve_path(str(part.file), getattr(dataset, "root", None))
        for part in parts
        if part and part.url
    }
    for path in (paths := dict.fromkeys(missing.values())):
        key = next(key for key in missing if missing[key] == path)
        others = f" So are {len(paths) - 1} more; task=check lists them." * (
            len(paths) > 1 and not problems.gathers
        )
        hint = " Relative names start from dataset.root." * key.startswith("dataset")
        hint = " task=fetch gets it." if path in public else hint
        with problems.noting():
            raise UserError(f"{key}: the file {path} is missing.{hint}{others}")
    return list(missing)


def _read_headers(
    dataset: FileDataset | Simulation, missing: list[str], problems: _Problems
) -> tuple[list[Band], dict[str, MapInfo]]:
    source, bands, maps = source_of(dataset), [], {}
    subtracted = dataset.subtracted if isinstance(dataset, FileDataset) else set()
    for key in source.keys:
        if not any(each.startswith(f"dataset.{key}.") for each in missing):
            with problems.noting():
                about, name = source.about(key), key.partition(".")[2]
                if isinstance(about, Band) and not dataset.bands[name].nside:
                    bands.append(calibrated(about, dataset.bands[name]))
                elif isinstance(about, MapInfo) and name not in subtracted:
                    maps[name] = about
    if isinstance(dataset, FileDataset) and not any("source" in key for key in missing):
        with problems.noting():
            unmasked_share(dataset.source_masks, dataset.root, 1)
    return bands, maps


def preview(config: RunConfig, check_model: ModelCheck | None = None) -> None:
    """Check the run folder and the input files with their headers, and raise any `UserError`.

    If those pass, `check_model` is called with the bands and maps, to check the model against them.
    """
    if config.folder and config.task == "fit":
        check_same_config(config.folder, config.recorded)
    problems = _Problems(gathers=config.task == "check")
    dataset = resolved(config)[0]
    missing = _missing_files(config, dataset, problems)
    if not any(key.startswith("mask") for key in missing):
        with problems.noting():
            check_mask_files(config.mask, dataset.nside)
    if not problems.found and (path := cache_path(dataset, config.cache_folder)).exists():
        group = open_prepared(path, dataset.bands).main
        bands, maps = list(group.bands), group.map_info
    else:
        bands, maps = _read_headers(dataset, missing, problems)
    problems.raise_any()
    if check_model:
        check_model(bands, maps)
