"""Download a dataset's public files, for `task=fetch`. No other task touches the network."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from dustsep.errors import UserError
from dustsep.sky.file_settings import File, resolve_path
from dustsep.sky.settings import AuxiliaryMap, FileDataset
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.downloads import DownloadError, download, matches, remote_size


def _named_files(dataset: FileDataset) -> Iterator[tuple[Path, File]]:
    for part in (*dataset.parts().values(), dataset.galactic_masks):
        while part and part.file:
            yield resolve_path(part.file, dataset.root), part
            part = part.otherwise if isinstance(part, AuxiliaryMap) else None


def _amount(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _download_all(wanted: dict[Path, File], context: Context) -> list[str]:
    """Download the wanted files, and return a message for each one that failed."""
    sizes = [remote_size(str(part.url)) for part in wanted.values()]
    total, unknown = sum(size or 0 for size in sizes), sizes.count(None)
    folder = next(iter(wanted)).parent
    folder.mkdir(parents=True, exist_ok=True)
    context.say(
        f"Downloading {len(wanted)} files to {folder}: {_amount(total)}"
        + f", and {unknown} of unknown size" * bool(unknown)
    )
    if (free := shutil.disk_usage(folder).free) < total:
        raise UserError(f"{folder} has only {_amount(free)} free. Choose another dataset.root.")
    failures = []
    with context.progress("Downloading bytes", total) as advance:
        for (path, part), size in zip(wanted.items(), sizes, strict=True):
            try:
                download(str(part.url), path, part.checksum, size, advance)
            except DownloadError as error:
                failures.append(f"{path.name} from {part.url}: {error}")
    return failures


def fetch(config: RunConfig, context: Context) -> None:
    """Download the dataset's missing public files, and list those that the user has to bring.

    Public files that are already there are checked against their checksums. Any failures are raised
    together as one `UserError`, after every file has been tried.
    """
    if not isinstance(config.dataset, FileDataset):
        raise UserError("this dataset is simulated, and needs no file. Try dataset=planck_pr3.")
    named = list(_named_files(config.dataset))
    public = {path: part for path, part in named if part.url}
    failures = [
        f"{path} is there, but does not match its checksum. Remove it to get it again"
        for path, part in public.items()
        if path.is_file() and part.checksum and not matches(path, part.checksum)
    ]
    if wanted := {path: part for path, part in public.items() if not path.is_file()}:
        failures += _download_all(wanted, context)
    absent = {path: part for path, part in named if path not in public and not path.is_file()}
    for is_needed, heading in (
        (True, "You have to bring these:"),
        (False, "These are yours to bring too, but a run can do without:"),
    ):
        paths = [
            str(path)
            for path, part in absent.items()
            if is_needed
            != bool(getattr(part, "optional", False) or getattr(part, "otherwise", None))
        ]
        if paths:
            context.say("\n  ".join([heading, *paths]))
    if failures:
        raise UserError(
            "\n- ".join(
                ["some files could not be had. The same command tries those again.", *failures]
            )
        )
    context.say(f"All {len(public)} public files are in place.")
