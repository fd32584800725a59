"""Hold findings as plain text, which the terminal and the page each lay out in their own way."""

import math
from dataclasses import dataclass, field

POOR_FIT = 1.2  # the reduced χ² beyond which the findings blame the model or a band


@dataclass
class TextTable:
    """This is a titled table of formatted cells, with one cell in each row for each heading."""

    title: str
    headings: list[str]
    rows: list[list[str]]

    def without_empty_columns(self) -> "TextTable":
        """Return a copy without the columns in which every cell is empty."""
        kept = [
            index for index in range(len(self.headings)) if any(row[index] for row in self.rows)
        ]
        return TextTable(
            self.title,
            [self.headings[i] for i in kept],
            [[row[i] for i in kept] for row in self.rows],
        )


@dataclass
class Findings:
    """Findings are the sentences and tables that tell the user what a run found."""

    lead: list[str] = field(default_factory=list)  # shown first, before any number
    statements: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    tables: list[TextTable] = field(default_factory=list)  # the closing table shows these
    details: list[TextTable] = field(default_factory=list)  # and only the page shows these


def with_error(value: float, error: float) -> str:
    """Format `value ± error`, rounded to two significant digits of the error.

    If the error is not positive and finite, the value is given alone.
    """
    if not 0 < error < math.inf:
        return f"{value:.6g}"
    decimals = max(0, 1 - math.floor(math.log10(error)))
    if decimals > 6 and abs(value) < 1e-3:
        power = math.floor(math.log10(max(abs(value), error)))
        return f"({with_error(value / 10**power, error / 10**power)})e{power}"
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def unit_label(units: str) -> str:
    """Return a stored unit as it is shown: "uK" becomes "µK", and the unit "1" becomes empty."""
    return "" if units == "1" else units.replace("uK", "µK")


def with_unit(name: str, units: str) -> str:
    """Return the label "name (unit)", or the name alone if the quantity has no unit."""
    return name if units == "1" else f"{name} ({unit_label(units)})"


def parameter_label(name: str, units: str) -> str:
    """Return a parameter's label, such as "cold T (K)" for `cold_T` or "hot β" for `hot_beta`."""
    return with_unit(name.replace("_beta", " β").replace("_", " "), units)


def pair_label(name: str) -> str:
    """Return a pair's label, such as "hot × cii" for `hot_x_cii`."""
    return name.replace("_x_", " × ")
