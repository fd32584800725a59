"""HEALPix maps in FITS files."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import MAX_NSIDE, Array
from dustsep.sky import sphere
from dustsep.sky.archive_formats import edenhofer_cube, edenhofer_map, firas_map
from dustsep.sky.arrays import UNSEEN
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.fits_tables import (
    choose_column,
    choose_table,
    header_value,
    open_fits,
    read_column,
)
from dustsep.sky.settings import Source

_ORDERINGS = {"RING": "RING", "NEST": "NESTED", "NESTED": "NESTED"}
_FRAMES = {
    **dict.fromkeys(("G", "GAL", "GALACTIC"), "galactic"),
    **dict.fromkeys(("C", "Q", "CELESTIAL", "EQUATORIAL", "ICRS", "FK5"), "equatorial"),
    **dict.fromkeys(("E", "ECL", "ECLIPTIC"), "ecliptic"),
}
_INTENSITY_COLUMNS = ("I_STOKES", "TEMPERATURE", "INTENSITY", "I", "T")
_NO_UNIT = ("", "unknown", "none", "n/a")


@dataclass(frozen=True, eq=False)
class FileMap:
    """One column of a file. Values are read on demand."""

    path: Path
    nside: int
    ordering: str
    frame: str
    unit: str | None
    load: Callable[[], Array]  # (row, value in row), as on disk
    bad_values: tuple[float, ...] = ()
    factor: float = 1.0

    @cached_property
    def stored(self) -> Array:
        return self.load()

    def read(self, part: slice) -> Array:
        """A range of NESTED pixels as float64, NaN where missing."""
        width = self.stored.shape[1]
        if self.ordering == "RING":
            raw = self.stored[np.divmod(sphere.ring_numbers(self.nside, part), width)]
        else:
            rows = self.stored[part.start // width : -(-part.stop // width)]
            raw = rows.reshape(-1)[part.start % width :][: part.stop - part.start]
        values = raw.astype(float)
        lowest, highest = values.min(), values.max()
        if not np.isfinite(lowest + highest):
            values[np.isinf(values)] = np.nan
            lowest, highest = -np.inf, np.inf
        for bad in self.bad_values:
            # A marker is only near its float64 value once it has been through float32.
            margin = 1e-6 * abs(bad)
            if lowest - margin <= bad <= highest + margin:
                values[np.abs(values - bad) <= margin] = np.nan
        return values if self.factor == 1 else values * self.factor


def _choice(key: str, text: str | None, meanings: Mapping[str, str]) -> str:
    if text is not None and text.upper() in meanings:
        return meanings[text.upper()]
    problem = f"does not state its {key}" if text is None else f"has the unknown {key} {text!r}"
    raise UserError(f"{problem}. Give `{key}`: {' or '.join(dict.fromkeys(meanings.values()))}.")


def _nside(stated: str | None, values: int, explicit: bool) -> int:
    if stated is None and explicit:
        raise UserError("lists its pixels but has no NSIDE in its header.")
    try:
        nside = math.isqrt(values // 12) if stated is None else int(float(stated))
    except (ValueError, OverflowError):
        raise UserError(f"has NSIDE = {stated!r} in its header, which is no number.") from None
    if nside > MAX_NSIDE:
        raise UserError(f"has nside {nside}, and the limit is {MAX_NSIDE}.")
    if not explicit and (nside < 1 or values != sphere.pixel_count(nside)):
        claim = f", but its header says nside {nside}" if stated else ""
        raise UserError(f"is not a whole HEALPix map: its column has {values} values{claim}.")
    if nside < 1 or nside & (nside - 1):
        raise UserError(f"has nside {nside}, which is not a power of two.")
    return nside


def _value_column(names: list[str], source: Source, explicit: bool, is_noise: bool) -> int:
    if source.column is not None:
        return choose_column(names, source.column)
    candidates = names[1:] if explicit else names
    if len(candidates) == 1 or (not is_noise and candidates[0].upper() in _INTENSITY_COLUMNS):
        return names.index(candidates[0])
    raise UserError(f"has several columns. Give `column`: {', '.join(candidates)}.")


def _fill_sky(table: Any, values: Array, nside: int) -> Array:
    pixels = np.ravel(read_column(table, 0))
    count = sphere.pixel_count(nside)
    is_valid = pixels.dtype.kind in "iu" and len(pixels) == values.size
    if not is_valid or ((pixels < 0) | (pixels >= count)).any():
        raise UserError(
            f"is marked as partial, but its first column is not pixels of nside {nside}."
        )
    if len(np.unique(pixels)) < len(pixels):
        raise UserError("lists a pixel more than once.")
    sky = np.full(count, np.nan, np.result_type(values.dtype, np.float32))
    sky[pixels] = np.ravel(values)
    return sky


def _bad_values(hdus: Any, table: Any, column: Any) -> tuple[float, ...]:
    markers = [UNSEEN, column.null, header_value(hdus, table, "BAD_DATA")]
    try:
        return tuple(
            float(str(marker).upper().replace("D", "E")) for marker in markers if marker is not None
        )
    except ValueError:
        raise UserError(f"has BAD_DATA = {markers[2]!r}, which is no number.") from None


def _open_column(hdus: Any, table: Any, source: Source, is_noise: bool) -> dict[str, Any]:
    names = list(table.columns.names)
    scheme = header_value(hdus, table, "INDXSCHM") or header_value(hdus, table, "OBJECT") or ""
    explicit = scheme.upper() in ("EXPLICIT", "PARTIAL") or (
        len(names) > 1 and names[0].upper() == "PIXEL"
    )
    index = _value_column(names, source, explicit, is_noise)
    column = table.columns[index]
    count = table.header["NAXIS2"] * getattr(column.format, "repeat", 1)
    nside = _nside(header_value(hdus, table, "NSIDE"), count, explicit)
    stored = read_column(table, index)
    if stored.dtype.kind not in "fiub":
        raise UserError(f"column {names[index]} does not hold numbers.")
    stored = _fill_sky(table, stored, nside) if explicit else np.asarray(stored)
    return {
        "nside": nside,
        "unit": column.unit or table.header.get("BUNIT"),
        "load": lambda: stored.reshape(len(stored), -1),
        "bad_values": _bad_values(hdus, table, column),
    }


def _load_edenhofer(path: Path) -> Array:
    with open_fits(path) as hdus:
        try:
            return edenhofer_map(hdus)[:, None]
        except TypeError:  # how astropy reports a buffer that ends early
            raise UserError("is cut short. Copy it again.") from None


def open_map(
    source: Source, root: str | None = None, *, is_noise: bool = False, like: FileMap | None = None
) -> FileMap:
    """Check a map's header against what the config says of it.

    In the file of the map `like`, what was said of that map's ordering and frame holds too.
    """
    path = resolve_path(str(source.file), root)
    like = like if like and like.path == path else None
    with open_fits(path) as hdus:
        if source.format == "edenhofer":
            table = edenhofer_cube(hdus)
            nside = _nside(header_value(hdus, table, "NSIDE"), table.shape[1], False)
            parts: dict[str, Any] = {
                "nside": nside,
                "unit": None,
                "load": lambda: _load_edenhofer(path),
            }
        elif source.format == "healpix":
            parts = _open_column(hdus, table := choose_table(hdus, source.hdu), source, is_noise)
        elif source.ghz is None:
            raise UserError("give `ghz`: the frequency to take from the spectra.")
        else:
            table = choose_table(hdus, source.hdu)
            values = firas_map(hdus, table, source.ghz, is_line=source.format == "firas_line")
            parts = {
                "nside": _nside(None, len(values), False),
                "unit": "MJy/sr",
                "load": lambda: values[:, None],
            }
        ordering = (
            source.ordering or (like and like.ordering) or header_value(hdus, table, "ORDERING")
        )
        frame = (
            source.frame
            or (like and like.frame)
            or header_value(hdus, table, "COORDSYS", "SKYCOORD")
        )
        parts |= {
            "ordering": _choice("ordering", ordering, _ORDERINGS),
            "frame": _choice("frame", frame, _FRAMES),
        }
    if source.missing is not None:
        parts["bad_values"] = (*parts.get("bad_values", ()), source.missing)
    unit = (source.unit or parts["unit"] or "").strip()
    parts["unit"] = None if unit.lower() in _NO_UNIT else unit
    return FileMap(path, **parts)
