"""Find the columns of Q, U and their noise in a file, and open them in HEALPix's convention."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from dustsep.errors import UserError, concerning
from dustsep.physics.units import parse_unit
from dustsep.sky import map_headers
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.fits_tables import choose_column, choose_table, column_names, open_fits
from dustsep.sky.map_files import FileMap, open_map
from dustsep.sky.settings import MapFile, StokesSource

# Names are compared without case or punctuation.
_MAP_NAMES = "{0}(STOKES|POLARI[SZ]ATION|POL|MAP)?|(STOKES|MAP){0}"
_OTHER_INTENSITY_NAMES = "T|TEMPERATURE|INTENSITY|SIGNAL"


def _plain(name: str) -> str:
    return re.sub(r"[^A-Z0-9]", "", name.upper())


@lru_cache(maxsize=1024)
def _read_header(path: Path, hdu: str | int | None, _: object) -> tuple[list[str], str | None]:
    with open_fits(path) as hdus:
        table = choose_table(hdus, hdu)
        return column_names(table), map_headers.stated_convention(hdus, table)


def _header(source: StokesSource, root: str | None) -> tuple[list[str], str | None]:
    """Return a file's columns and its POLCCONV. They are kept, as a file may be slow to unpack."""
    path = resolve_path(str(source.file), root)
    return _read_header(path, source.hdu, path.exists() and path.stat().st_ctime_ns)


def convention_of(source: StokesSource, root: str | None) -> str | None:
    """Return COSMO or IAU, as the user or else the header says, or None if neither does."""
    with concerning(resolve_path(str(source.file), root)):
        return map_headers.convention_of(source.convention or _header(source, root)[1])


def usual_map_names() -> dict[str, str]:
    """Return a regular expression for the name of each plane's column."""
    usual = {plane: _MAP_NAMES.format(plane) for plane in "IQU"}
    return usual | {"I": f"{usual['I']}|{_OTHER_INTENSITY_NAMES}"}


def column_key(entry: str) -> str:
    """Return the setting that names the column of a plane, such as Q, or of a pair, such as QU."""
    return "column" if entry == "I" else f"column_{entry.lower()}"


def _relatives(names: list[str], intensity: str, entry: str) -> list[str]:
    """Return the columns named like the intensity's, as Q_STOKES_INP is like I_STOKES_INP."""
    rest = _plain(intensity).lstrip("I")
    letters = len(_plain(intensity)) - len(rest)  # two in the name of a covariance
    own = entry * letters if len(entry) == 1 else entry
    return [name for name in names if letters and _plain(name) == own + rest]


def _choose(names: list[str], source: StokesSource, usual: Mapping[str, str]) -> dict[str, str]:
    given = {
        entry: names[choose_column(names, column)]
        for entry in usual
        if entry != "I" and (column := getattr(source, column_key(entry))) is not None
    }
    matches = {
        entry: [name for name in names if re.fullmatch(pattern, _plain(name))]
        for entry, pattern in usual.items()
    }
    if source.column is not None and not given.keys() & {"Q", "U"}:
        intensity = names[choose_column(names, source.column)]
        if intensity not in matches["I"]:
            relatives = {entry: _relatives(names, intensity, entry) for entry in usual}
            if matches["Q"] and not relatives["Q"]:
                raise UserError(
                    f"has the column {matches['Q'][0]}, which may not go with {intensity}. "
                    "Give `column_q` and `column_u`."
                )
            matches = relatives
    elif any(given[plane] not in matches[plane] for plane in given.keys() & {"Q", "U"}):
        matches = {"I": matches["I"]}  # the usual names are another map's
    found = {}
    for entry, candidates in matches.items():
        is_given = entry in given or (entry == "I" and source.column is not None)
        if len(candidates) > 1 and not is_given:
            raise UserError(
                f"has several columns that may be {entry}. "
                f"Give `{column_key(entry)}`: {', '.join(candidates)}."
            )
        if candidates and not is_given:
            found[entry] = candidates[0]
    found |= given
    if ("Q" in found) != ("U" in found):
        has, lacks = ("Q", "U") if "Q" in found else ("U", "Q")
        raise UserError(
            f"has {has} in the column {found[has]}, but no {lacks}. "
            f"Give `{column_key(lacks)}`: {', '.join(names)}."
        )
    return found


def find_columns(
    source: StokesSource, root: str | None, usual: Mapping[str, str]
) -> dict[str, str | int]:
    """Return the column of each plane or pair that the user names or that has its `usual` name."""
    names = _header(source, root)[0]
    with concerning(resolve_path(str(source.file), root)):
        found: dict[str, str | int] = dict(_choose(names, source, usual))
    return found if source.column is None else found | {"I": source.column}


def lacks_polarisation(source: StokesSource, root: str | None, remedy: str) -> UserError:
    """Return the error for a file in which Q and U cannot be found."""
    return UserError(
        f"{resolve_path(str(source.file), root)} has no columns with the usual names for Q and U. "
        f"Give `column_q` and `column_u`: {', '.join(_header(source, root)[0])}. {remedy}".strip()
    )


def map_columns(
    source: MapFile, root: str | None, polarised: bool | None
) -> dict[str, str | int | None]:
    """Return the column of each plane that a map has, where None leaves the choice to the reader.

    If `polarised` is None, a file that plainly holds an intensity may lack Q and U.
    """
    if polarised is False or source.format != "healpix":
        return {"I": source.column}
    found = find_columns(source, root, usual_map_names())
    if "Q" in found:
        if found["Q"] == found["U"]:
            raise UserError(
                f"Q and U are the same column, {found['Q']}. Check `column_q` and `column_u`."
            )
        return {plane: found[plane] for plane in "IQU" if plane in found}
    if polarised or not (found or len(_header(source, root)[0]) <= 2):
        raise lacks_polarisation(source, root, "If it has none, set `polarised: false`.")
    return {"I": source.column}


def signed(file: FileMap, entry: str, convention: str | None) -> FileMap:
    """Return a column in HEALPix's convention. IAU's differs in the sign of U, IU and QU."""
    is_flipped = convention == "IAU" and entry.endswith("U")
    return replace(file, factor=-file.factor) if is_flipped else file


def _meaning(unit: str | None) -> object:
    try:
        return parse_unit(str(unit))
    except UserError:  # which is reported where the unit is needed
        return unit


def open_planes(
    source: MapFile, root: str | None, stokes: str, polarised: bool | None, **options: Any
) -> dict[str, FileMap]:
    """Open each of the planes `stokes` that a map has, or its intensity if it has no Q and U.

    The `options` are those of `open_map`. A Q or U that states no unit has that of the first plane.
    """
    columns = map_columns(source, root, stokes != "I" and polarised)
    if "Q" not in columns:
        return {"I": open_map(source, root, **options)}
    files: dict[str, FileMap] = {}
    for plane in (plane for plane in stokes if plane in columns):
        file = open_map(source.model_copy(update={"column": columns[plane]}), root, **options)
        first = next(iter(files.values()), file)
        if file.unit is not None and _meaning(file.unit) != _meaning(first.unit):
            raise UserError(
                f"{file.path} has its Stokes parameters in different units, {first.unit} and "
                f"{file.unit}. Save them in one; or, if the header is wrong, give `unit`."
            )
        files[plane] = signed(replace(file, unit=first.unit), plane, convention_of(source, root))
    return files
