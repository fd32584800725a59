"""Read a bandpass from a table: find its two columns, and the unit of its frequencies."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from astropy import units

from dustsep.errors import UserError, concerning
from dustsep.physics.bands import Bandpass
from dustsep.settings import Array
from dustsep.sky import bandpass_checks
from dustsep.sky.columns import USUAL_UNITS, Column, Table, spectral_unit, units_named
from dustsep.sky.file_settings import BandpassFile, resolve_path
from dustsep.sky.table_files import read_table

# The words that name an axis, and the units that such an axis may be in.
_AXES = {
    r"freq\w*|nu|ν|bandpassx": ("GHz", "THz", "MHz", "Hz", "cm-1"),
    r"wavenum\w*|wn": ("cm-1",),
    r"wavelen\w*|wave|wav|wl|lambda|lam|λ": ("um", "mm", "nm", "Angstrom", "cm", "m"),
}
_RESPONSE = (
    r"trans\w*|resp\w*|weights?|throughput|tau|τ|bandpass|passband|rsrf?|efficiency|gain"
    r"|filter|detector|system|total"
)
_CENTRE_TOLERANCE = 1.35  # a band's median lies within this factor of its nominal frequency
_WELL_CENTRED = 1.1


@dataclass(frozen=True, eq=False)
class _Reading:
    """This is a bandpass, with the column and the unit that it was read from."""

    bandpass: Bandpass
    column: str
    unit: str


def _units_by_name(column: Column) -> tuple[str, ...]:
    """Return the units that a column's name allows, or none if it does not name an axis."""
    words = re.sub(r"\bwave number", "wavenumber", " ".join(column.words)).split()
    # The last word decides, as in "bandpass_frequency" and "frequency_response".
    for word in reversed(words):
        if re.fullmatch(_RESPONSE, word):
            break
        for pattern, allowed in _AXES.items():
            if re.fullmatch(pattern, word):
                return allowed
    return ()


def _own_unit(column: Column) -> str | None:
    named = units_named(column.name)
    return spectral_unit(column.unit) or (named[0] if len(named) == 1 else None)


def _is_axis(column: Column) -> bool:
    has_unit = _own_unit(column) is not None and not column.is_named(_RESPONSE)
    return not column.is_aside and (bool(_units_by_name(column)) or has_unit)


def _choose_axis(columns: list[Column], unit: str | None) -> Column:
    """Return the column of frequency or wavelength: one so named, or else the first of numbers."""
    if named := [each for each in columns if _is_axis(each)]:
        in_unit = [
            each for each in named if unit == _own_unit(each) or unit in _units_by_name(each)
        ]
        return (in_unit if unit and in_unit else named)[0]
    numeric = [each for each in columns if each.values is not None and not each.is_index]
    if not numeric:
        raise UserError("has no column of frequency or wavelength. Check `column`.")
    is_numbered = len(numeric) > 1 and numeric[0].counts_rows and numeric[1].is_ordered
    return numeric[1] if is_numbered else numeric[0]


def _choose_columns(table: Table, key: str | int | None, unit: str | None) -> tuple[Column, Column]:
    """Return the columns of frequency and of transmission."""
    chosen = None if key is None else table.chosen(key)
    if chosen and _is_axis(chosen) and chosen.is_ordered:
        raise UserError(
            f"`column` must name the transmission, and {table.label(chosen)} is not it."
        )
    axis = _choose_axis([each for each in table.columns if each is not chosen], unit)
    others = [
        each
        for each in table.columns
        if not (each is axis or each.is_aside or (_is_axis(each) and each.is_ordered))
        and not each.counts_rows
    ]
    named = [each for each in others if each.is_named(_RESPONSE)]
    candidates = [chosen] if chosen else named or [e for e in others if e.values is not None]
    if len(candidates) != 1:
        raise UserError(
            "its transmission cannot be told from its other columns. Give `column`, by name or by "
            f"number from 0. It has: {', '.join(map(table.label, table.columns))}."
        )
    if not (_is_axis(axis) or axis.is_ordered) and candidates[0].is_ordered:
        raise UserError(
            "its frequencies do not seem to come first. Put them first, or name the columns, "
            "as in `transmission frequency`."
        )
    return axis, candidates[0]


def _possible_units(axis: Column, heading: str) -> tuple[tuple[str, ...], bool]:
    """Return the units that the axis may be in, and whether the file narrowed them down."""
    if own := _own_unit(axis):
        return (own,), True
    allowed = _units_by_name(axis)
    in_heading = tuple(each for each in units_named(heading) if each in (allowed or USUAL_UNITS))
    return in_heading or allowed or USUAL_UNITS, bool(in_heading or allowed)


def _in_ghz(axis: Array, unit: str) -> Array:
    return (axis * units.Unit(unit)).to_value(units.GHz, units.spectral())


def _is_kept(ghz: Array, source: BandpassFile) -> Array:
    low, high = source.range_ghz or (-np.inf, np.inf)
    slack = 1e-9 * np.abs(ghz).clip(max=1e9)  # for the rounding of a change of unit
    return (ghz + slack >= low) & (ghz - slack <= high)


def _offset(bandpass: Bandpass, nominal_ghz: float) -> float:
    """Return the factor, 1 or more, between a band's centre and its nominal frequency."""
    return max(bandpass.centre_ghz / nominal_ghz, nominal_ghz / bandpass.centre_ghz)


def _choose_unit(
    readings: dict[str, Bandpass], nominal_ghz: float, heading: str, *, prefers_ghz: bool
) -> str:
    """Return the one unit in which the band lies near its nominal frequency."""
    offsets = {unit: _offset(each, nominal_ghz) for unit, each in readings.items()}
    fitting = [unit for unit, offset in offsets.items() if offset < _CENTRE_TOLERANCE]
    if len(fitting) == 1:
        return fitting[0]
    if not fitting:
        unit, bandpass = next(iter(readings.items()))
        bandpass_checks.check_strays(bandpass, nominal_ghz)
        raise UserError(
            f"read in {unit}, it is centred on {bandpass.centre_ghz:.4g} GHz, but the band is at "
            f"{nominal_ghz:g} GHz. Check `frequency_ghz`, `unit`, `column` and `hdu`."
        )
    # Near 545 GHz a band is also near 545 µm. GHz is the default, unless something speaks against it.
    if prefers_ghz and "GHz" in fitting and not re.search("wavelength|lambda|λ", heading, re.I):
        best = min(offsets.values())
        if offsets["GHz"] < _WELL_CENTRED or offsets["GHz"] == best:
            return "GHz"
    raise UserError(f"its frequencies could be in {' or '.join(fitting)}. Give `unit`.")


def _interpret(table: Table, source: BandpassFile, nominal_ghz: float) -> _Reading:
    """Return a table's bandpass, with its frequency or wavelength axis converted to GHz."""
    given = None if source.unit is None else spectral_unit(source.unit)
    if source.unit is not None and given is None:
        raise UserError(f"unknown `unit` {source.unit!r}. Use one of {', '.join(USUAL_UNITS)}.")
    axis_column, response_column = _choose_columns(table, source.column, given)
    axis, response = table.numbers(axis_column, response_column)
    if response_column.unit.lower() == "db" or response_column.is_named("db"):
        response = 10 ** (response / 10)
    bandpass_checks.check_values(axis, response)
    possible, is_stated = ((given,), True) if given else _possible_units(axis_column, table.heading)
    readings = {}
    for unit in possible:
        ghz = _in_ghz(axis, unit)
        kept = _is_kept(ghz, source)
        # In a wrong unit, `range_ghz` may leave nothing.
        with suppress(*[UserError] * bool(source.range_ghz)):
            readings[unit] = Bandpass.from_samples(ghz[kept], response[kept], source.convention)
    if not readings:
        raise UserError("it transmits nothing within `range_ghz`. Check that, and `unit`.")
    prefers_ghz = not (is_stated or source.range_ghz)
    unit = _choose_unit(readings, nominal_ghz, table.heading, prefers_ghz=prefers_ghz)
    if source.range_ghz is None:
        bandpass_checks.check_strays(readings[unit], nominal_ghz)
    ghz = _in_ghz(axis, unit)
    kept = _is_kept(ghz, source)
    bandpass_checks.check_ends(
        Bandpass.from_samples(ghz[kept], response[kept]), (kept[ghz.argmin()], kept[ghz.argmax()])
    )
    return _Reading(readings[unit], table.label(response_column), unit)


def _read(source: BandpassFile, nominal_ghz: float, root: str | None) -> _Reading:
    path = resolve_path(source.file, root)
    hdus = source.hdu if isinstance(source.hdu, tuple) else (source.hdu,)
    tables = [read_table(path, hdu, min_columns=2) for hdu in hdus or (None,)]
    # A wavelength of zero, or a wrong unit, gives infinities that the checks then deal with.
    with concerning(path), np.errstate(all="ignore"):
        first, *others = (_interpret(table, source, nominal_ghz) for table in tables)
    bandpass = first.bandpass
    if others:
        parts = [each.bandpass for each in (first, *others)]
        ghz = np.unique(np.concatenate([part.ghz for part in parts]))
        bandpass = Bandpass(ghz, np.mean([part.at(ghz) for part in parts], axis=0))
    return replace(first, bandpass=replace(bandpass, k_rj=source.k_rj))


def read_bandpass(source: BandpassFile, nominal_ghz: float, root: str | None = None) -> Bandpass:
    """Read a band's transmission against frequency in GHz, from a table in any known format.

    The table's frequency, wavenumber or wavelength must centre the band within a factor of 1.35 of
    `nominal_ghz`. Several HDUs, such as a horn's two detectors, are averaged. A relative file name
    starts from `root`.
    """
    return _read(source, nominal_ghz, root).bandpass


def describe_bandpass(source: BandpassFile, nominal_ghz: float, root: str | None = None) -> str:
    """Say which column of a bandpass's file is read, in what unit, and where that centres it."""
    reading = _read(source, nominal_ghz, root)
    return (
        f"column {reading.column} against {reading.unit}, "
        f"centred on {reading.bandpass.centre_ghz:.4g} GHz"
    ) + ", with flat K_RJ" * (source.k_rj == "flat")
