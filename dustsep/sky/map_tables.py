"""Find a map in a FITS table: the column of its values, and the pixels that they belong to."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import Array
from dustsep.sky import map_headers, sphere
from dustsep.sky.arrays import UNSEEN
from dustsep.sky.fits_tables import choose_column, column_names, header_value, read_column

_INTENSITY_COLUMNS = ("I_STOKES", "TEMPERATURE", "INTENSITY", "SIGNAL", "I", "T")
_PIXEL_COLUMN = re.compile(r"(HPX?|HEALPIX)?_?(I?PIX(ELS?)?)?_?(INDEX|IDX|ID|NUM|NO)?", re.I)
_HEALPIX_ROW = 1024  # values in a row, as the HEALPix libraries write them
_CHECKED_ROWS = 1024


class MapColumn(NamedTuple):
    """This holds a table's map. A partial one has a row for each of its NESTED `pixels`."""

    nside: int
    values: Array  # (row, value in row)
    unit: str | None
    bad_values: tuple[float, ...]
    pixels: Array | None


def _numbers(table: Any, index: int) -> Array:
    values = np.asarray(read_column(table, index))
    if values.dtype.kind not in "fiub" or not values.size:
        raise UserError(f"column {table.columns.names[index]} does not hold numbers.")
    return values.reshape(len(values), -1)


def _pixel_column(hdus: Any, table: Any, names: list[str]) -> int | None:
    """Return the index of the column of pixel numbers, if there is one.

    The header's word is not enough: it is often copied from a partial map onto a whole one.
    """
    if len(names) == 1:
        return None
    for index, name in enumerate(names):
        if _PIXEL_COLUMN.fullmatch(name):
            first = np.asarray(read_column(table, index)[:_CHECKED_ROWS])
            if first.dtype.kind in "iuf" and (first == np.floor(first)).all():
                return index
    scheme = header_value(hdus, table, "INDXSCHM") or header_value(hdus, table, "OBJECT") or ""
    is_listed = scheme.upper() in ("EXPLICIT", "PARTIAL")
    return 0 if is_listed and read_column(table, 0).dtype.kind in "iu" else None


def _value_column(
    names: list[str], wanted: str | int | None, listing: int | None, is_noise: bool
) -> int:
    others = [name for index, name in enumerate(names) if index != listing]
    if wanted is None:
        if len(others) == 1 or (not is_noise and others[0].upper() in _INTENSITY_COLUMNS):
            return names.index(others[0])
        lacks_intensity = not is_noise and [name[0].upper() for name in others[:2]] == ["Q", "U"]
        hint = " To read Q and U, set dataset.stokes=QU." * lacks_intensity
        raise UserError(f"has several columns. Give `column`: {', '.join(names)}.{hint}")
    if (index := choose_column(names, wanted)) != listing:
        return index
    if wanted == 0 and len(others) == 1:  # healpy counts its fields from after the pixel numbers
        return 1
    raise UserError(
        f"column {wanted} holds the pixels' numbers. Give `column`: {', '.join(others)}."
    )


def _bad_values(hdus: Any, table: Any, column: Any) -> tuple[float, ...]:
    markers = [UNSEEN]
    if isinstance(column.null, int):  # it is stated as it is stored, before any scaling
        markers.append(column.null * float(column.bscale or 1) + float(column.bzero or 0))
    if text := map_headers.stated(header_value(hdus, table, "BAD_DATA")):
        try:
            markers.append(float(text.upper().replace("D", "E")))
        except ValueError:
            raise UserError(f"has BAD_DATA = {text!r}, which is no number.") from None
    return tuple(marker for marker in markers if math.isfinite(marker))


def _is_pixel_count(count: int) -> bool:
    return count == sphere.pixel_count(math.isqrt(count // 12))


def _refuse_cube(values: Array, nside: str | None, listed: Array | None) -> None:
    rows, width = values.shape
    if listed is not None:
        is_cube = listed.shape[1] == 1
    elif nside is not None:
        is_cube = rows == sphere.pixel_count(map_headers.stated_nside(nside))
    else:
        is_cube = width != _HEALPIX_ROW and _is_pixel_count(rows)
    if is_cube and width > 1:
        raise UserError(
            f"is a spectral cube, with {width} values in each of {rows} pixels. Save one channel "
            "as a map, with healpy.write_map. FIRAS's spectra need `format: firas`."
        )


def _counts_rows(listed: Array) -> bool:
    """Return whether a whole sky's pixel column only counts its rows, from 0 or from 1."""
    places = np.linspace(0, listed.size - 1, _CHECKED_ROWS, dtype=int)
    offsets = listed[np.divmod(places, listed.shape[1])] - places
    return bool((offsets == 0).all() or (offsets == 1).all())


def _listed_pixels(hdus: Any, table: Any, values: Array, listed: Array | None) -> Array | None:
    """Return the number of each value's pixel, or None if they are a whole sky in order."""
    nside = header_value(hdus, table, "NSIDE")
    _refuse_cube(values, nside, listed)
    if nside is None:
        is_whole = _is_pixel_count(values.size)
    else:
        is_whole = values.size == sphere.pixel_count(map_headers.stated_nside(nside))
    if listed is not None:
        return None if is_whole and _counts_rows(listed) else listed.ravel()
    first, last = table.header.get("FIRSTPIX"), table.header.get("LASTPIX")
    is_range = isinstance(first, int) and isinstance(last, int) and last - first + 1 == values.size
    is_partial = (header_value(hdus, table, "OBJECT") or "").upper() == "PARTIAL"
    return np.arange(first, last + 1) if is_range and is_partial and not is_whole else None


def _in_nested_order(
    pixels: Array, values: Array, nside: int, ordering: str
) -> tuple[Array, Array]:
    is_pixel = (pixels >= 0) & (pixels < sphere.pixel_count(nside)) & (pixels == np.floor(pixels))
    if len(pixels) != values.size or not is_pixel.all():
        raise UserError(f"lists its pixels, but they are not pixels of nside {nside}.")
    pixels = pixels.astype(np.int64)
    if ordering == "RING":
        pixels = sphere.grid(nside).ring2nest(pixels)
    rising, places = np.unique(pixels, return_index=True)
    if len(rising) < len(pixels):
        raise UserError("lists a pixel more than once.")
    return rising, values.reshape(-1, 1)[places]


def read_map_column(
    hdus: Any, table: Any, wanted: str | int | None, ordering: str, *, is_noise: bool
) -> MapColumn:
    """Return the map in the column `wanted`, or in the only one that could be meant.

    A whole sky stays memory-mapped, in the file's `ordering`. A noise map is never chosen for
    having the name of an intensity.
    """
    if not (names := column_names(table)):
        raise UserError("has a table with no columns.")
    listing = _pixel_column(hdus, table, names)
    index = _value_column(names, wanted, listing, is_noise)
    values, stated = _numbers(table, index), header_value(hdus, table, "NSIDE")
    listed = None if listing is None else _numbers(table, listing)
    pixels = _listed_pixels(hdus, table, values, listed)
    if pixels is None:
        nside = map_headers.nside_of(stated, values.size)
    elif stated is None:
        raise UserError("lists its pixels but has no NSIDE in its header.")
    else:
        nside = map_headers.stated_nside(stated)
        pixels, values = _in_nested_order(pixels, values, nside, ordering)
    column = table.columns[index]
    unit = map_headers.stated(column.unit) or table.header.get("BUNIT")
    return MapColumn(nside, values, unit, _bad_values(hdus, table, column), pixels)
