"""Check that a file is FITS at all, and that it matches the checksums that it carries."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dustsep.errors import UserError

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_OTHER_FORMATS = {
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy .npy file",
    b"CDF": "a netCDF file",
    b"#ASDF": "an ASDF file",
    b"PAR1": "a Parquet file",
    b"\x1f\x9d": "a Unix .Z archive",
    b"version https://git-lfs": "a Git LFS pointer",
}
_PIECE = 1 << 22
_WORD = 0xFFFFFFFF  # FITS checksums are sums modulo this

_sound: set[tuple[Any, ...]] = set()  # what has passed, as one file is opened many times


def _identity(path: Path) -> tuple[Any, ...]:
    stat = path.stat()
    return path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def check_container(path: Path) -> None:
    """Refuse a file of another known format, and read a compressed one to its end.

    Only there does the decompressor compare its checksum, and astropy hides a failure from gzip.
    The decompressor's own exception is raised.
    """
    with path.open("rb") as file:
        start = file.read(32)
    for magic, name in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UserError(
                f"is {name}, and not a FITS file. Save the data as a FITS table; "
                "for a map, healpy.write_map does that."
            )
    for magic, decompress in _DECOMPRESSORS.items():
        if start.startswith(magic) and _identity(path) not in _sound:
            with decompress(path) as file:
                while file.read(_PIECE):
                    pass
            _sound.add(_identity(path))


def check_data_sum(path: Path, hdu: Any) -> None:
    """Raise `UserError` if the data of an HDU of the file `path` do not match its DATASUM keyword.

    Headers are often copied onto new data, keywords and all. Such a header no longer matches its
    own CHECKSUM, and then DATASUM says nothing.
    """
    stated = str(hdu.header.get("DATASUM", "")).strip()
    key = (*_identity(path), hdu.fileinfo()["datLoc"])
    if not stated.isdecimal() or key in _sound:
        return
    header_sum = int.from_bytes(hdu.header.tostring().encode(), "big")
    is_copied = "CHECKSUM" in hdu.header and (header_sum + int(stated)) % _WORD
    if not is_copied and not hdu.verify_datasum():
        raise UserError(
            "is damaged: its data do not match the checksum in its header. Copy it again; "
            "or, if you changed them yourself, remove the keyword DATASUM."
        )
    _sound.add(key)
