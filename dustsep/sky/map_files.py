"""Open HEALPix maps in FITS files, and read their pixels in NESTED order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import Array
from dustsep.sky import map_headers, sphere
from dustsep.sky.archive_formats import edenhofer_cube, edenhofer_map, firas_map
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.fits_tables import choose_table, header_value, open_fits
from dustsep.sky.integrity import check_data_sum
from dustsep.sky.map_tables import read_map_column
from dustsep.sky.missing import Markers, blank, find_markers
from dustsep.sky.settings import Source

_SAMPLED = 1 << 16  # values of a partial map in which markers are first sought
_QUICKLY_SUMMED = 1 << 25  # bytes


@dataclass(frozen=True, eq=False)
class FileMap:
    """This is one column of a file, whose values are read on demand."""

    path: Path
    nside: int
    ordering: str
    frame: str
    unit: str | None
    load: Callable[[], Array]  # (row, value in row), as on disk
    bad_values: tuple[float, ...] = ()  # the markers of missing pixels that are declared
    factor: float = 1.0
    pixels: Array | None = None  # the rising NESTED numbers of a partial map's rows
    finds_missing: bool = True
    is_observed: bool = False  # it has noise, so none of its pixels is exactly zero
    is_read_whole: bool = False  # so markers are sought in every pixel, and not just in a sample

    @cached_property
    def stored(self) -> Array:
        """Return the file's values, of shape (row, value in row), memory-mapped if possible."""
        return self.load()

    def _raw(self, part: slice) -> Array:
        if self.pixels is not None:
            listed = slice(*np.searchsorted(self.pixels, [part.start, part.stop]))
            values = np.full(part.stop - part.start, np.nan)
            values[self.pixels[listed] - part.start] = self.stored[listed, 0]
            return values
        width = self.stored.shape[1]
        if self.ordering == "RING":
            return self.stored[np.divmod(sphere.ring_numbers(self.nside, part), width)]
        rows = self.stored[part.start // width : -(-part.stop // width)]
        return rows.reshape(-1)[part.start % width :][: part.stop - part.start]

    def _pieces(self) -> Iterator[Array]:
        """Yield every value in the file's own order, which is the quickest to read."""
        kind = np.result_type(self.stored.dtype, np.float32)
        for rows in sphere.chunks(len(self.stored), max(1, sphere.CHUNK // self.stored.shape[1])):
            yield self.stored[rows].astype(kind).ravel()

    @cached_property
    def markers(self) -> Markers:
        """Return the markers of missing pixels that the values show and the header does not."""
        if not self.finds_missing or self.stored.itemsize == 1:  # bytes can hold no such marker
            return Markers()
        if self.pixels is None:
            sample = np.concatenate([self._raw(part) for part in sphere.sample_parts(self.nside)])
        else:
            sample = self.stored[:: len(self.stored) // _SAMPLED + 1, 0]
        whole = self._pieces() if self.is_read_whole and len(sample) < self.stored.size else ()
        return find_markers(sample, self.bad_values, is_observed=self.is_observed, whole=whole)

    def _marked_with_noise(self, variance: Callable[[slice], Array]) -> int:
        count = 0
        for part in sphere.chunks(sphere.pixel_count(self.nside)):
            values = blank(self._raw(part).astype(float), self.bad_values)
            is_usable = np.isfinite(values + variance(part))
            count += int(np.isnan(blank(values[is_usable], (), self.markers)).sum())
        return count

    def notes(self, variance: Callable[[slice], Array] | None = None) -> list[str]:
        """Return a note that counts the pixels that were found to be missing, if there are any.

        If a reader of the map's `variance` is given, the note says how many it had not excluded.
        """
        if not (count := self.markers.pixel_count):
            return []
        pixels = "1 pixel" if count == 1 else f"{count:,} pixels"
        note = f"took as missing {pixels} of {self.path.name} with {self.markers.describe()}."
        if variance and (unflagged := self._marked_with_noise(variance)) < count:
            note += f" Its noise had excluded all but {unflagged:,} of them."
        return [note]

    def read(self, part: slice) -> Array:
        """Return a range of NESTED pixels as float64, with NaN where they are missing."""
        with np.errstate(invalid="ignore"):  # a damaged file can hold signalling NaNs
            values = blank(self._raw(part).astype(float), self.bad_values, self.markers)
        return values if self.factor == 1 else values * self.factor


def _load_edenhofer(path: Path) -> Array:
    with open_fits(path) as hdus:
        try:
            return edenhofer_map(hdus)[:, None]
        except TypeError:  # how astropy reports a buffer that ends early
            raise UserError("is cut short. Copy it again.") from None


def _open_edenhofer(hdus: Any, path: Path) -> dict[str, Any]:
    cube = edenhofer_cube(hdus)
    nside = map_headers.nside_of(header_value(hdus, cube, "NSIDE"), cube.shape[1])
    return {"nside": nside, "unit": None, "load": lambda: _load_edenhofer(path)}


def _open_firas(hdus: Any, table: Any, source: Source) -> dict[str, Any]:
    if source.ghz is None:
        raise UserError("give `ghz`: the frequency to take from the spectra.")
    values = firas_map(hdus, table, source.ghz, is_line=source.format == "firas_line")
    nside = map_headers.nside_of(None, len(values))
    return {"nside": nside, "unit": "MJy/sr", "load": lambda: values[:, None]}


def open_map(
    source: Source,
    root: str | None = None,
    *,
    is_noise: bool = False,
    like: FileMap | None = None,
    default_frame: str | None = None,
    is_observed: bool = False,
    is_read_whole: bool = False,
) -> FileMap:
    """Check a map's header against what the config says of it, and return the map unread.

    In the file of the map `like`, what was said of that map's ordering and frame holds too. The
    `default_frame` serves if neither the config nor the header states one. A map
    that `is_observed` has noise, so its exact zeros are missing pixels. Set `is_read_whole` if more
    than a sample will be read: the checks for damage and for missing pixels then cover all of it.
    """
    path = resolve_path(str(source.file), root)
    like = like if like and like.path == path else None
    with open_fits(path) as hdus:
        is_cube = source.format == "edenhofer"
        table = edenhofer_cube(hdus) if is_cube else choose_table(hdus, source.hdu)
        if is_read_whole or table.size < _QUICKLY_SUMMED:
            check_data_sum(path, table)
        ordering = map_headers.ordering_of(
            hdus, table, source.ordering or (like.ordering if like else None)
        )
        if is_cube:
            parts = _open_edenhofer(hdus, path)
        elif source.format == "healpix":
            column = read_map_column(hdus, table, source.column, ordering, is_noise=is_noise)
            parts = {
                "nside": column.nside,
                "unit": column.unit,
                "load": lambda: column.values,
                "bad_values": column.bad_values,
                "pixels": column.pixels,
            }
        else:
            parts = _open_firas(hdus, table, source)
        frame = map_headers.frame_of(
            hdus, table, source.frame or (like.frame if like else None), default_frame
        )
    if source.missing is not None:
        parts["bad_values"] = (*parts.get("bad_values", ()), source.missing)
    parts["unit"] = map_headers.stated(source.unit or parts["unit"])
    return FileMap(
        path,
        ordering=ordering,
        frame=frame,
        finds_missing=source.find_missing is not False,
        is_observed=is_observed,
        is_read_whole=is_read_whole,
        **parts,
    )
