"""Hold a table's columns, and tell from their names and units what each one is."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from astropy import units

from dustsep.errors import UserError
from dustsep.settings import Array
from dustsep.sky.fits_tables import choose_column

_SPELLINGS = {
    "GHz": "GHz",
    "THz": "THz",
    "MHz": "MHz",
    "Hz": "Hz",
    "cm-1": r"cm\s*(?:\^|\*\*)?\s*[({]?-1[)}]?|1/cm|cm⁻¹|icm|invcm",
    "mm": "mm",
    "um": r"[uµμ]m|microns?|micromet(?:er|re)s?",
    "nm": "nm",
    "Angstrom": r"angstroe?ms?|ångströms?|å|aa",
}
USUAL_UNITS = tuple(_SPELLINGS)

_ERROR = r"e|err\w*|unc\w*|sig|sigma|std\w*|rms|var|variance|noise|eigen\w*"
_FLAG = r"flags?|mask|quality|valid|good|bad"
_INDEX = r"index|idx|row|recno|unnamed|id|i|n|no|number|channel|bin"


def units_named(text: str) -> list[str]:
    """Return the usual units of frequency and wavelength that a heading or a title mentions."""
    # In a title such as "IRAS 100 um", the unit is the band's name and not a column's.
    text = re.sub(r"(?<![^\W_])(?<![\^({-])[\d.]+ ?[^\W\d_]+", "", text)
    return [
        unit
        for unit, spelling in _SPELLINGS.items()
        if re.search(rf"(?<![^\W\d_])(?:{spelling})(?![^\W\d_])", text, re.I)
    ]


@lru_cache(maxsize=256)  # astropy's parser is slow
def spectral_unit(text: str) -> str | None:
    """Return astropy's name for a unit of frequency, wavenumber or wavelength, or else None."""
    text = "Angstrom" if text == "A" else text
    try:
        if units.Unit(text).is_equivalent((units.Hz, units.m, units.m**-1)) and text != "Mm":
            return text
    except (ValueError, TypeError, ArithmeticError):
        pass
    named = units_named(text)
    return named[0] if len(named) == 1 else None


@dataclass(frozen=True, eq=False)
class Column:
    """This is one column of a table. Its `name` and `unit` are empty where the file gives none."""

    name: str
    unit: str
    values: Array | None  # NaN where a value is missing; None for a column of text or of truths

    @classmethod
    def of(cls, name: str, unit: object, cells: Any) -> "Column":
        """Make a column from any array. Without a `unit`, one in brackets in the name is taken."""
        bracketed = re.search(r"\[(.*)\]|\((.*)\)", name)
        unit = unit or (bracketed and (bracketed[1] or bracketed[2])) or ""
        cells = np.ma.asarray(cells)
        with np.errstate(invalid="ignore"):
            is_numeric = cells.dtype.kind in "iuf"
            values = np.array(cells.astype(float).filled(np.nan)).ravel() if is_numeric else None
        return cls(name, str(unit).strip(), values)

    @property
    def words(self) -> list[str]:
        """Return the words of the name in lower case, without digits or anything in brackets."""
        name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})", " ", self.name)
        return re.findall(r"[^\W\d_]+", re.sub(r"\[.*\]|\(.*\)", " ", name).lower())

    def is_named(self, pattern: str) -> bool:
        """Return whether a word of the name matches the regular expression."""
        return any(re.fullmatch(pattern, word) for word in self.words)

    @property
    def counts_rows(self) -> bool:
        """Return whether the values are 0, 1, 2 and so on, or 1, 2, 3 and so on."""
        return self.values is not None and any(
            np.array_equal(self.values, start + np.arange(len(self.values))) for start in (0, 1)
        )

    @property
    def is_whole(self) -> bool:
        """Return whether every value is a whole number."""
        return self.values is not None and bool((self.values == np.floor(self.values)).all())

    @property
    def is_ordered(self) -> bool:
        """Return whether the values rise from first to last and never fall, or the reverse."""
        if self.values is None or len(self.values) < 2 or self.values[0] == self.values[-1]:
            return False
        earlier, later = self.values[:-1], self.values[1:]
        return bool((later >= earlier).all() or (later <= earlier).all())

    @property
    def is_index(self) -> bool:
        """Return whether the name and the values are those of row numbers."""
        is_named = bool(self.words) and all(re.fullmatch(_INDEX, word) for word in self.words)
        return is_named and self.is_whole

    @property
    def is_aside(self) -> bool:
        """Return whether the name marks errors, flags or row numbers, which are never the curve."""
        return self.is_named(f"{_ERROR}|{_FLAG}") or self.is_index


@dataclass(frozen=True, eq=False)
class Table:
    """This holds a file's columns in their order, and any text above them."""

    columns: list[Column]
    heading: str = ""

    def label(self, column: Column) -> str:
        """Return a column's name, or its number from 0 if it has none."""
        return column.name or str(self.columns.index(column))

    def chosen(self, key: str | int) -> Column:
        """Return the column with this name, in any case, or with this number from 0."""
        return self.columns[choose_column([self.label(each) for each in self.columns], key)]

    def numbers(self, *columns: Column) -> list[Array]:
        """Return the values of these columns, which must be numbers and of one length."""
        for column in columns:
            if column.values is None:
                raise UserError(
                    f"column {self.label(column)} holds something other than numbers. "
                    "Mend it, or give another `column`."
                )
        arrays = [column.values for column in columns if column.values is not None]
        if len({len(values) for values in arrays}) > 1:
            names = " and ".join(map(self.label, columns))
            raise UserError(f"columns {names} differ in length. Check `column`.")
        return arrays
