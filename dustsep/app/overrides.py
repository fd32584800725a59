"""Read Hydra's override grammar into choices of config groups and changes of values."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from dustsep.errors import UserError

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
    except HydraException as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"cannot read {text!r} ({cause}). Overrides look like key=value.") from None


def _change(override: Override) -> Change:
    key = override.key_or_group + (f"@{override.package}" if override.package else "")
    return Change(key, override.value(), override.is_delete(), str(override.input_line))


def _alternatives(text: str, is_sweep: bool) -> list[Change]:
    override = _parse(text, is_sweep)
    if not override.is_sweep_override():
        return [_change(override)]
    if not is_sweep:
        raise UserError(
            f"{text} has several values. Add -m to sweep them, or write a list as [a,b]."
        )
    if not override.is_discrete_sweep() and not (
        override.is_choice_sweep() or override.is_range_sweep()
    ):
        raise UserError(f"{text}: a sweep takes a list of values or range(start,stop,step).")
    key = override.get_key_element()
    return [_change(_parse(f"{key}={value}", False)) for value in override.sweep_string_iterator()]


def expand(texts: Sequence[str], *, is_sweep: bool) -> list[tuple[list[Change], list[str]]]:
    """Expand command-line overrides into runs, one for each combination of the swept values.

    Each run is a pair: all of its changes, and the text of those that differ between runs. Without
    `is_sweep` there is one run, and an override with several values raises `UserError`.
    """
    options = [_alternatives(text, is_sweep) for text in texts]
    return [
        (
            list(run),
            [change.text for change, each in zip(run, options, strict=True) if len(each) > 1],
        )
        for run in product(*options)
    ]


def partition(
    changes: Sequence[Change], test: Callable[[Change], bool]
) -> tuple[list[Change], list[Change]]:
    """Split the changes into those that pass `test` and those that do not, keeping their order."""
    return [c for c in changes if test(c)], [c for c in changes if not test(c)]
