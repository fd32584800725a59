"""Read tables of numbers from text files, as editors and spreadsheets save them."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dustsep.errors import UserError
from dustsep.settings import Array

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eEdD][-+]?\d+)?")
_DECIMAL_COMMAS = re.compile(
    r"(?:[-+]?\d+(?:,\d+)?(?:[eE][-+]?\d+)?\s+)+[-+]?\d+(?:,\d+)?(?:[eE][-+]?\d+)?"
)


@dataclass(frozen=True, eq=False)
class TextTable:
    """This holds the numbers of a text file, its columns' names and the text above them."""

    values: Array  # (row, column)
    names: list[str]  # from a line of headings; or else numbers from 0
    heading: str  # all the text above the numbers


def _fields(line: str) -> list[str]:
    line = re.split(r"[#!]", line)[0].replace('"', "").replace("−", "-").strip(" \t\xa0,;|")
    # Beside semicolons, tabs or spaces, a comma between digits is a decimal comma.
    if ";" in line or _DECIMAL_COMMAS.fullmatch(line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return re.split(r"\s*[,;|]\s*|\s+", line) if line else []


def read_text_table(path: Path, min_columns: int) -> TextTable:
    """Read a table with at least `min_columns` columns of numbers from a UTF-8 text file.

    Spaces, tabs, commas, semicolons or bars may separate the columns, and `#` or `!` starts a
    comment. Titles may come before the rows. After the first row, any other text raises
    `UserError`.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError("is not UTF-8 text. Save it as UTF-8.") from None
    table = [_fields(line) for line in lines]
    numeric = [len(row) >= min_columns and all(map(_NUMBER.fullmatch, row)) for row in table]
    if not any(numeric):
        raise UserError(f"has no row of {min_columns} or more numbers.")
    first = numeric.index(True)
    width = len(table[first])
    for index, row in enumerate(table):
        is_stray = index > first and row and not re.fullmatch(r"[-=_\s]+", lines[index])
        # A broken first row would otherwise pass for a title.
        is_broken = index == first - 1 and 0 < len(row) <= width and _NUMBER.fullmatch(row[0])
        if is_broken or (is_stray and not (numeric[index] and len(row) == width)):
            raise UserError(
                f"line {index + 1} ({lines[index].strip()[:60]!r}) is not a row of {width} numbers. "
                "Mend it, or start it with #."
            )
    rows = [row for row, is_numeric in zip(table, numeric, strict=True) if is_numeric]
    values = np.array([[float(cell.upper().replace("D", "E")) for cell in row] for row in rows])
    headings = [_fields(line.lstrip("#! ")) for line in lines[:first]]
    names = next(
        (row for row in reversed(headings) if len(row) == width), [*map(str, range(width))]
    )
    return TextTable(values, names, "\n".join(lines[:first]))
