"""Read Hydra's override grammar into choices of config groups and changes of values."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep
from hydra.errors import HydraException

from dustsep.errors import UserError

MAX_RUNS = 100_000  # of a sweep

# Hydra would read `output=1.10` as 1.1, and refuse a path with `é` or `~` in it.
_PATH_OVERRIDE = re.compile(
    r"(\+{0,2}(?:output|cache_dir|[\w.-]+\.(?:root|file)|dataset\.variables\.\w+))=(?![\"']|null$|\$\{)(.+)"
)


@dataclass(frozen=True)
class Change:
    """One command-line override sets or removes a config key, or chooses a group's option."""

    key: str
    value: Any
    is_removal: bool
    text: str  # the whole override, as Hydra reads it


def _quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def _parse(text: str, is_sweep: bool) -> Override:
    if match := _PATH_OVERRIDE.fullmatch(text):
        paths = match[2].split(",") if is_sweep else [match[2]]
        text = f"{match[1]}={','.join(map(_quoted, paths))}"
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except (HydraException, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"cannot read {text!r} ({cause}). Overrides look like key=value.") from None


def _change(override: Override) -> Change:
    key = override.key_or_group + (f"@{override.package}" if override.package else "")
    return Change(key, override.value(), override.is_delete(), str(override.input_line))


def _alternatives(text: str, is_sweep: bool) -> list[str]:
    """Return an override's text for each of its values, or for one more than a sweep may have."""
    override = _parse(text, is_sweep)
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not is_sweep:
        raise UserError(
            f"{text} has several values. Add -m to sweep them, or write a list as [a,b]."
        )
    sweep, key = override.value(), override.get_key_element()
    if not isinstance(sweep, ChoiceSweep | RangeSweep) or (
        isinstance(sweep, RangeSweep) and not 0 < abs(sweep.step) < math.inf
    ):
        raise UserError(f"{text}: a sweep takes a list of values or range(start,stop,step).")
    if sweep.shuffle:
        raise UserError(f"{text}: a run's number must always mean the same run. Leave out shuffle.")
    try:
        values = list(islice(override.sweep_string_iterator(), MAX_RUNS + 1))
    except ArithmeticError:  # from a range with NaN in it
        values = []
    if not values:
        raise UserError(f"{text} has no values. A range is range(start,stop,step).")
    return [f"{key}={value}" for value in values]


class Sweep:
    """A sweep has one run for each combination of the swept values, with the last varying fastest.

    Without `is_sweep` there is one run, and an override with several values raises `UserError`.
    """

    def __init__(self, texts: Sequence[str], *, is_sweep: bool) -> None:
        self._options: list[list[str]] = []
        self.count = 1
        for text in texts:
            self._options.append(_alternatives(text, is_sweep))
            self.count *= len(self._options[-1])
            if self.count > MAX_RUNS:
                raise UserError(
                    f"with {text}, the sweep has more than the limit of {MAX_RUNS:,} runs. Sweep "
                    "fewer values, or scan the model's parameters with grid.scans."
                )

    def run(self, number: int) -> tuple[list[Change], str]:
        """Return all of one run's changes, and the text of those that differ between runs."""
        changes: list[Change] = []
        swept: list[str] = []
        for options in reversed(self._options):
            number, place = divmod(number, len(options))
            changes.insert(0, _change(_parse(options[place], False)))
            swept[:0] = [changes[0].text] * (len(options) > 1)
        return changes, " ".join(swept)


def partition(
    changes: Sequence[Change], test: Callable[[Change], bool]
) -> tuple[list[Change], list[Change]]:
    """Split the changes into those that pass `test` and those that do not, keeping their order."""
    return [c for c in changes if test(c)], [c for c in changes if not test(c)]
