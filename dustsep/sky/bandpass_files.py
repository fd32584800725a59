"""Read bandpasses from Planck's instrument model (RIMO) files and from text tables."""

import re
from pathlib import Path

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.physics.bands import Bandpass
from dustsep.physics.constants import LIGHT_SPEED
from dustsep.settings import Array
from dustsep.sky.file_settings import BandpassFile, resolve_path
from dustsep.sky.fits_tables import choose_column, choose_table, is_fits, open_fits, read_column
from dustsep.sky.text_tables import read_text_table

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
_CENTRE_TOLERANCE = 1.35  # a band's median lies within this factor of its nominal frequency


def _units_named(text: str) -> list[str]:
    return [
        unit
        for unit in _AXES
        if re.search(rf"(?<![^\W\d_])(?:{_SPELLINGS.get(unit, unit)})(?![^\W\d_])", text, re.I)
    ]


def _read_text(path: Path, column: str | int | None) -> tuple[Array, Array, str]:
    """Return a text table's first column, its transmission column, and the text above them."""
    table = read_text_table(path, 2)
    if column is None and len(table.names) > 2:
        raise UserError(
            f"has {len(table.names)} columns. Give `column`, by name or by number from 0."
        )
    chosen = choose_column(table.names, 1 if column is None else column)
    return table.values[:, 0], table.values[:, chosen], table.heading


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
    """Return the bandpass, with its frequency or wavelength axis converted to GHz.

    The axis is read in its stated unit. Where none is stated, it is read in the one unit that puts
    the band near its nominal frequency.
    """
    if source.unit is not None and len(_units_named(source.unit)) != 1:
        raise UserError(f"unknown `unit` {source.unit!r}. Use one of {', '.join(_AXES)}.")
    # In a title such as "IRAS 100 um", the unit is the band's name and not the column's.
    stated = _units_named(source.unit or re.sub(r"(?<![\w^(-])[\d.]+ ?[^\W\d]+", "", heading))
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
        f"{nominal_ghz:g} GHz. Frequency must be the first column. Check `frequency_ghz`, `unit` and `hdu`."
    )


def read_bandpass(source: BandpassFile, nominal_ghz: float, root: str | None = None) -> Bandpass:
    """Read a band's transmission against frequency in GHz, from a FITS or text table.

    The first column is a frequency, wavenumber or wavelength, and must centre the band within a
    factor of 1.35 of `nominal_ghz`. Several HDUs, such as a horn's two detectors, are averaged. A
    relative file name starts from `root`.
    """
    path = resolve_path(source.file, root)
    if is_fits(path):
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
