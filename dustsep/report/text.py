"""Findings as plain text, which the terminal and the page each lay out in their own way."""

import math
from dataclasses import dataclass, field


@dataclass
class TextTable:
    title: str
    headings: list[str]
    rows: list[list[str]]

    def without_empty_columns(self) -> "TextTable":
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
    lead: list[str] = field(default_factory=list)  # read before any number
    statements: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    tables: list[TextTable] = field(default_factory=list)  # the closing table shows these
    details: list[TextTable] = field(default_factory=list)  # and only the page shows these


def with_error(value: float, error: float) -> str:
    """`value ± error`, to two digits of the error."""
    if not 0 < error < math.inf:
        return f"{value:.6g}"
    decimals = max(0, 1 - math.floor(math.log10(error)))
    if decimals > 6 and abs(value) < 1e-3:
        power = math.floor(math.log10(max(abs(value), error)))
        return f"({with_error(value / 10**power, error / 10**power)})e{power}"
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def unit_label(units: str) -> str:
    return "" if units == "1" else units.replace("uK", "µK")


def with_unit(name: str, units: str) -> str:
    return name if units == "1" else f"{name} ({unit_label(units)})"


def parameter_label(name: str, units: str) -> str:
    return with_unit(name.replace("_beta", " β").replace("_", " "), units)


def pair_label(name: str) -> str:
    return name.replace("_x_", " × ")
