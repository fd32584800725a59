"""Download one file over HTTP, with retries, and give it its name only once it is whole."""

import glob
import hashlib
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import requests
import urllib3

_TIMEOUT_SECONDS = 60
_CHUNK = 1 << 20
_WAITS = (0.5, 1.0, 2.0, 4.0)  # seconds, after each attempt in a row that gets no further
_LONGEST_WAIT = 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_AS_STORED = {"Accept-Encoding": "identity"}  # so that sizes and ranges count the file's own bytes


class DownloadError(Exception):
    """A download has failed, and another attempt now would not help."""


class _Interrupted(Exception):
    """An attempt has failed, and another may succeed after `wait` seconds."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


def _stated_size(response: requests.Response) -> int | None:
    length = response.headers.get("Content-Length", "")
    is_packed = response.headers.get("Content-Encoding", "identity") != "identity"
    return int(length) if length.isdecimal() and not is_packed else None


def remote_size(url: str) -> int | None:
    """Return the size in bytes that the server states for a file, or None if it states none."""
    with suppress(requests.RequestException):
        response = requests.head(
            url, headers=_AS_STORED, allow_redirects=True, timeout=_TIMEOUT_SECONDS
        )
        response.raise_for_status()
        return _stated_size(response) or None
    return None


def matches(path: Path, checksum: str) -> bool:
    """Return whether a file has this checksum, which is `md5:…` or `sha256:…`."""
    algorithm, _, digest = checksum.lower().partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == digest


def _get(url: str, headers: dict[str, str]) -> requests.Response:
    response = requests.get(
        url, headers=_AS_STORED | headers, stream=True, timeout=_TIMEOUT_SECONDS
    )
    if response.status_code == 200 or (headers and response.status_code in (206, 416)):
        return response
    response.close()
    cause = f"the server answered {response.status_code} {response.reason}"
    if response.status_code not in _PASSING_STATUSES:
        raise DownloadError(cause)
    wait = response.headers.get("Retry-After", "")
    raise _Interrupted(cause, min(int(wait), _LONGEST_WAIT) if wait.isdecimal() else 0)


def _version(response: requests.Response) -> str | None:
    """Return the mark by which the server tells one version of a file from the next."""
    tag = response.headers.get("ETag", "")
    return tag if tag.startswith('"') else response.headers.get("Last-Modified")


def _is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096).lstrip().lower()
    return start.startswith((b"<!doctype", b"<html", b"<?xml")) and b"<votable" not in start


def _check_own_end(path: Path) -> None:
    """Make sure that a file of unknown size is whole, which a FITS file's headers can show."""
    from astropy.io import fits

    with path.open("rb") as file:
        start = file.read(9)
    if not b"SIMPLE  =".startswith(start):
        raise DownloadError(
            "the server does not say where the file ends, so it may be cut short. "
            "Give its `checksum`, or bring the file yourself"
        )
    with suppress(OSError), warnings.catch_warnings(action="ignore"), fits.open(path) as hdus:
        last = hdus.fileinfo(len(hdus) - 1)
        if hdus[-1].size and last["datLoc"] + last["datSpan"] == path.stat().st_size:
            return
    raise _Interrupted("the transfer was cut short")


@dataclass
class _Download:
    """This holds what the attempts at one file share."""

    url: str
    path: Path
    checksum: str | None
    size: int | None  # as the server stated it beforehand
    advance: Callable[[int], None]
    furthest: int = 0  # the most bytes that any attempt has held

    def _partial(self, identity: str) -> Path:
        """Return the file for the bytes of this version, and remove those of any other."""
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        partial = self.path.with_name(f".{self.path.name}.{digest}.download")
        for other in self.path.parent.glob(f".{glob.escape(self.path.name)}.{'?' * 16}.download"):
            if other != partial:
                other.unlink(missing_ok=True)
        return partial

    def _receive(self, response: requests.Response, partial: Path, start: int) -> None:
        # Writing in place, and not appending, keeps the file right if two jobs fetch it at once.
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(start)
            while chunk := response.raw.read1(_CHUNK, decode_content=True):
                file.write(chunk)
                self.advance(max(0, file.tell() - self.furthest))
                self.furthest = max(self.furthest, file.tell())

    def _resume(self, partial: Path, size: int, version: str | None) -> None:
        """Fetch the bytes that `partial` lacks."""
        start = min(partial.stat().st_size, size - 1)
        headers = {"Range": f"bytes={start}-"} | ({"If-Range": version} if version else {})
        with _get(self.url, headers) as response:
            if response.status_code == 200:  # it sends the whole file after all
                start, is_expected = 0, _stated_size(response) == size
            else:
                sent = response.headers.get("Content-Range", "")
                is_expected = sent.startswith(f"bytes {start}-") and sent.endswith(f"/{size}")
            if not is_expected or _version(response) not in (None, version):
                partial.unlink()
                raise _Interrupted("the server did not send the rest of the same file")
            self._receive(response, partial, start)

    def _check(self, partial: Path, *, is_resumed: bool, has_known_end: bool) -> None:
        if _is_web_page(partial):
            raise DownloadError("the server sent a web page in place of the file")
        if not self.checksum:
            if not has_known_end:
                _check_own_end(partial)
        elif not matches(partial, self.checksum):
            may_be_damaged = is_resumed or not has_known_end
            raise (_Interrupted if may_be_damaged else DownloadError)(
                "what came does not match its checksum"
            )

    def attempt(self) -> None:
        """Try once to finish the file. What has come is kept if the server can send the rest."""
        with _get(self.url, {}) as response:
            stated, version = _stated_size(response), _version(response)
            is_framed = "Content-Length" in response.headers or response.raw.chunked
            size = stated if is_framed else self.size
            takes_ranges = response.headers.get("Accept-Ranges") == "bytes"
            can_resume = bool(size and takes_ranges and (version or self.checksum))
            identity = f"{self.url} {size} {version} {self.checksum}"
            partial = self._partial(identity if can_resume else os.urandom(8).hex())
            is_resumed, keeps_partial = partial.exists(), can_resume
            try:
                if is_resumed and size:
                    response.close()
                    self._resume(partial, size, version)
                else:
                    self._receive(response, partial, 0)
                received = partial.stat().st_size
                if received < (size or 1):
                    raise _Interrupted("the transfer was cut short")
                keeps_partial = False
                if size and received > size:
                    raise _Interrupted("the server sent more than the size that it stated")
                self._check(partial, is_resumed=is_resumed, has_known_end=bool(is_framed or size))
                partial.replace(self.path)
            finally:
                if not keeps_partial:
                    partial.unlink(missing_ok=True)


def download(
    url: str, path: Path, checksum: str | None, size: int | None, advance: Callable[[int], None]
) -> None:
    """Download `url` to `path`, or raise `DownloadError`.

    `size` is from `remote_size`, and `advance` is called with each number of new bytes. Attempts go
    on for as long as they get further. A later call carries on from the bytes that this one got.
    """
    job, waits = _Download(url, path, checksum, size, advance), iter(_WAITS)
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        before = job.furthest
        try:
            return job.attempt()
        except _Interrupted as error:
            failure = error
        except (requests.ConnectionError, requests.Timeout) as error:
            failure = _Interrupted(f"the server could not be reached ({type(error).__name__})")
        except urllib3.exceptions.HTTPError:
            failure = _Interrupted("the transfer was cut short")
        except OSError as error:  # a full disk, or an address that requests refuses
            raise DownloadError(str(error)) from None
        if job.furthest > before:
            waits = iter(_WAITS)
        if (wait := next(waits, None)) is None:
            raise DownloadError(str(failure))
        time.sleep(max(wait, failure.wait))
