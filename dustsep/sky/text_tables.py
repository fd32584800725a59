"""Read plain columns of numbers, as editors and spreadsheets save them.

astropy's readers for plain text take no title lines or decimal commas, and can take a broken first
row for the names. The text formats that declare their own layout do go to astropy.
"""

import csv
import re
from collections import Counter

import numpy as np

from dustsep.errors import UserError
from dustsep.sky.columns import Column, Table, spectral_unit

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eEdD][-+]?[0-9]+)?")
_MISSING = re.compile(r"|[-+]?(?:nan|inf)|n/?a|null|--?", re.I)
_COMMENT = re.compile(r"(?:#(?!N/A|DIV/0|VALUE|REF|NUM)|!).*")  # but not a spreadsheet's error
_RULE = re.compile(r"[-=_+|:\s]*")
_WORD_AND_UNIT = re.compile(r'"[^"]*"|[\[(][^\])]*[\])]|[^\s\[(]+(?:\s*[\[(][^\])]*[\])])?')
_OTHER_UNIT = re.compile(
    r"[\[(].*[\])]|-*|[1%]|n/?a|none|db|arb.*|a\.?u\.?|(?:unit|dimension)less|normali[sz]ed"
    r"|relative|percent|deg|arcmin|arcsec|rad",
    re.I,
)
_LONGEST_LINE = 100_000


def _split(line: str, delimiter: str) -> list[str]:
    """Split a line at a delimiter, and drop the empty cells at its end."""
    line = line.strip().strip("|")
    cells = [
        c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _cells(line: str) -> list[str]:
    line = _COMMENT.sub("", line).replace("−", "-")
    if _RULE.fullmatch(line):
        return []
    words = line.replace('"', "").split()
    # Between spaces or tabs, a comma inside a number is a decimal comma.
    is_spaced = len(words) > 1 and all(
        _NUMBER.fullmatch(word) and word.strip(",") == word for word in words if "," in word
    )
    for delimiter in ";|" if is_spaced else ";|,":
        if delimiter in line:
            return _split(line, delimiter)
    return words


def _layout(cells: list[str]) -> tuple[bool, ...]:
    """Return, for each cell, whether it is a number."""
    return tuple(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _follows(cells: list[str], layout: tuple[bool, ...]) -> bool:
    """Return whether a row has a number, or the mark of a missing one, wherever one belongs."""
    return len(cells) == len(layout) and all(
        _NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell)
        for cell, is_number in zip(cells, layout, strict=True)
        if is_number
    )


def _starts_rows(cells: list[str], layout: tuple[bool, ...]) -> bool:
    """Return whether a line is a row, whole or broken, which must not pass for a title."""
    own, first = _layout(cells), layout.index(True)
    if len(cells) <= first or cells == ["", *map(str, range(len(cells) - 1))]:  # pandas's names
        return False
    without_a_word = (own[:index] + own[index + 1 :] for index in range(len(own)))
    if len(layout) > 1 and layout in without_a_word:
        return True
    if own[first]:
        return len(cells) <= len(layout) or _follows(cells[: len(layout)], layout)
    if len(cells) != len(layout):
        return False
    if re.search(r"\d[.．]\d", cells[first]) or _MISSING.fullmatch(cells[first]):
        return len(layout) == 1 or any(own[first + 1 :])
    return cells[first][:1].isdigit() and any(own[first + 1 :])


def _heading_cells(line: str, width: int) -> list[str] | None:
    """Return a line's names or units, if some way of splitting it gives one for each column."""
    line = line.lstrip("#!% ")
    if _RULE.fullmatch(line):
        return None
    ways = [_split(line, delimiter) for delimiter in ";|,\t" if delimiter in line]
    # The last name or unit may be empty, but a spreadsheet pads a title in the same way.
    if line.rstrip()[-1] in ",;" and (len(ways[0]) > 1 or any(map(spectral_unit, ways[0]))):
        ways.append(ways[0] + [""] * (width - len(ways[0])))
    ways += [re.split(r"\s{2,}", line.strip()), _WORD_AND_UNIT.findall(line)]
    return next(([cell.strip('",') for cell in way] for way in ways if len(way) == width), None)


def _is_unit(cell: str) -> bool:
    is_band_name = re.match(r"[\d.]+ ?[^\W\d]+$", cell)  # such as 100GHz
    return bool(_OTHER_UNIT.fullmatch(cell) or (spectral_unit(cell) and not is_band_name))


def _names_and_units(lines: list[str], width: int) -> tuple[list[str], list[str]]:
    """Return the columns' names and units from the lines above them. Unknown ones are empty."""
    names, units = [""] * width, [""] * width
    for cells in filter(None, (_heading_cells(line, width) for line in reversed(lines))):
        if any(units) or not all(map(_is_unit, cells)):
            return cells, units
        units = [cell.strip("[]()") for cell in cells]
    return names, units


def _number(cell: str) -> float:
    if not _NUMBER.fullmatch(cell):
        return np.nan
    return float(cell.upper().replace("D", "E").replace(",", "."))


def _refuse_mixed_marks(rows: dict[int, list[str]]) -> None:
    """Refuse numbers with commas beside numbers with points, as either may part thousands."""
    numbers = [(line, c) for line, row in rows.items() for c in row if _NUMBER.fullmatch(c)]
    with_comma = next(((line, cell) for line, cell in numbers if "," in cell), None)
    if with_comma and any("." in cell for _, cell in numbers):
        raise UserError(
            f"line {with_comma[0] + 1} has {with_comma[1]}, and other numbers have a point. "
            "Use one decimal mark, and none between thousands."
        )


def read_text_table(text: str, min_columns: int) -> Table:
    """Read a table in which at least `min_columns` columns hold numbers.

    Spaces, tabs, commas, semicolons or bars may separate the columns, and `#` or `!` starts a
    comment. Titles, names and units may come before the rows. After the first row, a line that is
    not laid out like most rows raises `UserError`.
    """
    lines = text.splitlines()
    if any(len(line) > _LONGEST_LINE for line in lines):
        raise UserError("has a line too long for a table. Put each sample on its own line.")
    rows = {index: cells for index, line in enumerate(lines) if (cells := _cells(line))}
    # Where two layouts are as common, the later one is the rows' and the earlier the names'.
    layouts = Counter(_layout(cells) for cells in reversed(rows.values()))
    layout = next((each for each, _ in layouts.most_common() if sum(each) >= min_columns), None)
    if layout is None:
        raise UserError(f"has no row of {min_columns} or more numbers.")
    first = next(index for index, cells in rows.items() if _layout(cells) == layout)
    for index in reversed([index for index in rows if index < first]):
        if not _starts_rows(rows[index], layout):
            break
        first = index
    for index, cells in rows.items():
        is_row = index >= first or (len(cells) >= max(min_columns, 2) and all(_layout(cells)))
        if is_row and not (index >= first and _follows(cells, layout)):
            raise UserError(
                f"line {index + 1} ({lines[index].strip()[:60]!r}) is not a row of {sum(layout)} "
                "numbers like the others. Mend it, or start it with #."
            )
    rows = {index: cells for index, cells in rows.items() if index >= first}
    _refuse_mixed_marks(rows)
    cells_by_column = list(zip(*rows.values(), strict=True))
    names, units = _names_and_units(lines[:first], len(layout))
    values = [
        [*map(_number, cells)] if is_number else cells
        for cells, is_number in zip(cells_by_column, layout, strict=True)
    ]
    if not any(names) and Column.of("", "", values[0]).counts_rows and len(layout) > 2:
        # pandas and R leave the row numbers without a name.
        names, units = (["", *each] for each in _names_and_units(lines[:first], len(layout) - 1))
    columns = [
        Column.of(name, unit, each)
        for name, unit, each, cells in zip(names, units, values, cells_by_column, strict=True)
        if any(cells)
    ]
    return Table(columns, "\n".join(lines[:first]))
