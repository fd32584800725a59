"""Download a dataset's public files, for `task=fetch`. No other task touches the network."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import pooch
import requests

from dustsep.errors import UserError
from dustsep.sky.file_settings import File, resolve_path
from dustsep.sky.settings import AuxiliaryMap, FileDataset
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context

_TIMEOUT_SECONDS = 60
_CHUNK = 1 << 20


class _Meter:
    """This passes pooch's progress on to `advance`, through the interface that pooch expects.

    pooch ends each file by resetting the bar and then filling it, which must not count twice.
    """

    def __init__(self, advance: Callable[[int], None]) -> None:
        self.advance, self.total, self.counted, self.is_ending = advance, 0, 0, False

    def update(self, amount: int) -> None:
        """Count newly downloaded bytes, never going beyond the file's size."""
        amount = (
            self.total - self.counted if self.is_ending else min(amount, self.total - self.counted)
        )
        self.counted += amount
        self.advance(amount)

    def reset(self) -> None:
        """Note that the file has ended, so that the next update counts only what is left."""
        self.is_ending = True

    def close(self) -> None:
        """Get ready for the next file."""
        self.counted, self.is_ending = 0, False


def _named_files(dataset: FileDataset) -> Iterator[tuple[Path, File]]:
    for part in (*dataset.parts().values(), dataset.galactic_masks):
        while part and part.file:
            yield resolve_path(part.file, dataset.root), part
            part = part.otherwise if isinstance(part, AuxiliaryMap) else None


def _size(url: str) -> int | None:
    with suppress(requests.RequestException, KeyError, ValueError):
        response = requests.head(url, allow_redirects=True, timeout=_TIMEOUT_SECONDS)
        response.raise_for_status()
        return int(response.headers["Content-Length"])
    return None


def _amount(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _matches(path: Path, checksum: str) -> bool:
    algorithm, _, digest = checksum.lower().partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == digest


def _download(path: Path, part: File, advance: Callable[[int], None]) -> None:
    """Download one file, and refuse a web page that the server sends in its place.

    pooch writes to a temporary name, and renames the file once it is whole and matches its
    checksum.
    """
    download = pooch.HTTPDownloader(
        progressbar=_Meter(advance), chunk_size=_CHUNK, timeout=_TIMEOUT_SECONDS
    )

    def checked(url: str, target: str, owner: object) -> None:
        download(url, target, owner)
        with open(target, "rb") as file:
            if file.read(64).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
                raise ValueError("the server sent a web page in place of the file")

    pooch.retrieve(part.url, part.checksum, fname=path.name, path=path.parent, downloader=checked)


def _download_all(wanted: dict[Path, File], context: Context) -> list[str]:
    """Download the wanted files, and return a message for each one that failed."""
    sizes = [_size(str(part.url)) for part in wanted.values()]
    total, unknown = sum(size or 0 for size in sizes), sizes.count(None)
    folder = next(iter(wanted)).parent
    folder.mkdir(parents=True, exist_ok=True)
    context.say(
        f"Downloading {len(wanted)} files to {folder}: {_amount(total)}"
        + f", and {unknown} of unknown size" * bool(unknown)
    )
    if (free := shutil.disk_usage(folder).free) < total:
        raise UserError(f"{folder} has only {_amount(free)} free. Choose another dataset.root.")
    pooch.get_logger().setLevel("WARNING")
    failures = []
    with context.progress("Downloading bytes", total) as advance:
        for path, part in wanted.items():
            try:
                _download(path, part, advance)
            except (requests.RequestException, ValueError) as error:
                failures.append(f"{path.name} from {part.url}: {str(error).split('. ')[0]}")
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
        if path.is_file() and part.checksum and not _matches(path, part.checksum)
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
