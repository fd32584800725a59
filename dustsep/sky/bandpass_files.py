"""Bandpasses from Planck RIMO files and from text tables."""

import re
from pathlib import Path

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.physics.bands import Bandpass
from dustsep.physics.constants import LIGHT_SPEED
from dustsep.settings import Array
from dustsep.sky.fits_tables import choose_column, choose_table, open_fits, read_column
from dustsep.sky.settings import BandpassFile, resolve_path

# GHz = factor × value ** power
_AXES = {
    "GHz": (1.0, 1),
    "THz": (1e3, 1),
    "MHz": (1e-3, 1),
    "Hz": (1e-9, 1),
    "cm-1": (LIGHT_SPEED * 1e-7, 1),
    "mm": (LIGHT_SPEED * 1e-6, -1),
    "um": (LIGHT_SPEED * 1e-3, -1),
    "nm": (LIGHT_SPEED, -1),
    "Angstrom": (LIGHT_SPEED * 10, -1),
}
_SPELLINGS = {
    "cm-1": r"cm\s*(?:\^|\*\*)?\s*\(?-1\)?|1/cm|cm⁻¹|icm|wavenumbers?",
    "um": r"[uµμ]m|microns?|micromet(?:er|re)s?",
    "Angstrom": r"angstroe?ms?|ångströms?|å|aa",
}
_FITS_SUFFIXES = {".fits", ".fit", ".fts"}
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eEdD][-+]?\d+)?")
_CENTRE_TOLERANCE = 1.35  # a band's median lies within this factor of its nominal frequency


def _units_named(text: str) -> list[str]:
    return [
        unit
        for unit in _AXES
        if re.search(rf"(?<![^\W\d_])(?:{_SPELLINGS.get(unit, unit)})(?![^\W\d_])", text, re.I)
    ]


def _fields(line: str) -> list[str]:
    line = re.split(r"[#!]", line)[0].replace('"', "").replace("−", "-").strip(" \t\xa0,;")
    # Beside semicolons or tabs, a comma between digits is a decimal comma.
    if re.search(r"[;\t]", line) or re.fullmatch(r"[^,.]+(?:,\d[^,.]*)?\s+[^,.]+,\d[^,.]*", line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return re.split(r"\s*[,;|]\s*|\s+", line) if line else []


def _read_text(path: Path, column: str | int | None) -> tuple[Array, Array, str]:
    """The first column, the transmission, and the text above them."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError("is not UTF-8 text. Save it as UTF-8.") from None
    table = [_fields(line) for line in lines]
    numeric = [len(row) > 1 and all(_NUMBER.fullmatch(cell) for cell in row) for row in table]
    if not any(numeric):
        raise UserError("has no rows of numbers. It needs frequency and transmission columns.")
    first = numeric.index(True)
    for index in range(len(table)):
        is_stray = index > first and table[index] and not re.fullmatch(r"[-=_\s]+", lines[index])
        # A broken first row would otherwise pass for a title.
        is_broken = index == first - 1 and table[index] and _NUMBER.fullmatch(table[index][0])
        if (is_stray and not (numeric[index] and len(table[index]) == len(table[first]))) or (
            is_broken and len(table[index]) <= len(table[first])
        ):
            raise UserError(
                f"line {index + 1} ({lines[index].strip()[:60]!r}) is not a row of "
                f"{len(table[first])} numbers. Mend it, or start it with #."
            )
    rows = [row for row, is_numeric in zip(table, numeric, strict=True) if is_numeric]
    values = np.array([[float(cell.upper().replace("D", "E")) for cell in row] for row in rows])
    headings = [_fields(line.lstrip("#! ")) for line in lines[:first]]
    names = next((row for row in reversed(headings) if len(row) == values.shape[1]), [])
    names = names or [str(index) for index in range(values.shape[1])]
    if column is None and len(names) > 2:
        raise UserError(f"has {len(names)} columns. Give `column`, by name or by number from 0.")
    chosen = choose_column(names, 1 if column is None else column)
    return values[:, 0], values[:, chosen], "\n".join(lines[:first])


def _read_fits(
    path: Path, hdu: str | int | None, column: str | int | None
) -> tuple[Array, Array, str]:
    with open_fits(path) as hdus:
        table = choose_table(hdus, hdu)
        names = list(table.columns.names)
        chosen = choose_column(names, 1 if column is None else column)
        axis, transmission = (np.ravel(read_column(table, i)).astype(float) for i in (0, chosen))
        return axis, transmission, table.columns[0].unit or names[0]


def _interpret(
    axis: Array, transmission: Array, heading: str, source: BandpassFile, nominal_ghz: float
) -> Bandpass:
    """Take the stated unit; where none is stated, the one unit that suits the nominal frequency."""
    if source.unit is not None and len(_units_named(source.unit)) != 1:
        raise UserError(f"unknown `unit` {source.unit!r}. Use one of {', '.join(_AXES)}.")
    stated = _units_named(source.unit or heading)
    readings = {}
    for unit in stated or _AXES:
        factor, power = _AXES[unit]
        with np.errstate(divide="ignore"):
            ghz = factor * axis**power
        readings[unit] = Bandpass.from_samples(ghz, transmission, source.convention)
    fitting = [
        unit
        for unit, bandpass in readings.items()
        if abs(np.log(bandpass.centre_ghz / nominal_ghz)) < np.log(_CENTRE_TOLERANCE)
    ]
    if len(fitting) == 1:
        return readings[fitting[0]]
    if fitting:
        # Near 545 GHz a band is also near 545 µm. GHz is the documented default.
        if not stated and "GHz" in fitting:
            return readings["GHz"]
        raise UserError(f"its first column could be in {' or '.join(fitting)}. Give `unit`.")
    unit, bandpass = next(iter(readings.items()))
    raise UserError(
        f"read in {unit}, it is centred on {bandpass.centre_ghz:.4g} GHz, but the band is at "
        f"{nominal_ghz:g} GHz. Check `frequency_ghz` and the bandpass's `unit`, `hdu` and `column`."
    )


def read_bandpass(source: BandpassFile, nominal_ghz: float, root: str | None = None) -> Bandpass:
    """A band's transmission. Several HDUs, such as a horn's two detectors, are averaged."""
    path = resolve_path(source.file, root)
    if _FITS_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
        hdus = source.hdu if isinstance(source.hdu, tuple) else (source.hdu,)
        tables = [_read_fits(path, hdu, source.column) for hdu in hdus]
    else:
        with concerning(path):
            tables = [_read_text(path, source.column)]
    with concerning(path):
        parts = [_interpret(*table, source, nominal_ghz) for table in tables]
    if len(parts) == 1:
        return parts[0]
    ghz = np.unique(np.concatenate([part.ghz for part in parts]))
    resampled = [np.interp(ghz, part.ghz, part.transmission, left=0, right=0) for part in parts]
    return Bandpass(ghz, np.mean(resampled, axis=0))
