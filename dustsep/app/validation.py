"""Turn plain config values into typed settings, or into one message that names the faulty keys."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import ValidationError

from dustsep.errors import UserError
from dustsep.settings import Settings

Validated = TypeVar("Validated", bound=Settings)

_PROBLEMS_SHOWN = 8
_LARGEST = 1e30  # maps are held as float32, which ends near 1e38
_OF_ANY_SIZE = {"missing", "bounds", "values"}  # a marker, limits, and a table on any scale


def _key(location: Sequence[str | int], values: Any, is_missing: bool) -> list[str]:
    """Return the parts of the config key in the location of one of pydantic's errors.

    A location also names the branches of unions, which are not keys and are dropped.
    """
    parts = []
    for depth, part in enumerate(location):
        if isinstance(values, Mapping) and part in values:
            values = values[part]
        elif isinstance(values, list) and part in range(len(values)):
            values = values[int(part)]
        elif not (is_missing and depth == len(location) - 1):
            continue
        parts.append(str(part))
    return parts


def _known_keys(kind: type[Settings] = Settings) -> set[str]:
    return set(kind.model_fields).union(*map(_known_keys, kind.__subclasses__()))


def _explain(problem: Mapping[str, Any], key: str) -> str:
    if problem["type"] == "extra_forbidden":
        leaf = key.rpartition(".")[2]
        close = get_close_matches(leaf, sorted(_known_keys() - {leaf}), n=1, cutoff=0.7)
        return f"unknown key {key}." + "".join(f" Did you mean {name}?" for name in close)
    if problem["type"] == "missing":
        return f"{key} is missing."
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    given = "" if isinstance(problem["input"], Mapping | list) else f" = {problem['input']!r}"
    return f"{key}{given}: {message.rstrip('.')}.".removeprefix(": ")


def _odd_numbers(given: Any, read: Any, parts: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield the key and message of each number that is a misread yes or no, or is absurd in size.

    `given` is a plain value, and `read` is what the settings made of it.
    """
    if isinstance(given, Mapping) and isinstance(read, Mapping | Settings):
        own = dict(read)
        for name in given:
            yield from _odd_numbers(given[name], own.get(name), (*parts, str(name)))
    elif isinstance(given, list) and isinstance(read, tuple):
        for each, own in zip(given, read, strict=False):
            yield from _odd_numbers(each, own, parts)
    elif type(read) in (int, float):
        if isinstance(given, bool):  # which YAML makes of yes, no, on and off
            yield (key := ".".join(parts)), f"{key} = {given}: must be a number."
        elif (
            type(read) is float
            and read
            and not 1 / _LARGEST <= abs(read) <= _LARGEST
            and parts[-1] not in _OF_ANY_SIZE
        ):
            limits = f"{1 / _LARGEST:g} to {_LARGEST:g}"
            yield (
                (key := ".".join(parts)),
                f"{key} = {read:g}: a number's size must be 0, or {limits}.",
            )


def validate(kind: type[Validated], values: Any, prefix: str = "") -> Validated:
    """Return `values` as settings of the class `kind`.

    Invalid values raise one `UserError`, with a line for each of the first eight faulty keys.
    `prefix` is the config key under which `values` lie, and starts each key in the message.
    """
    problems: dict[str, str] = {}
    start = (prefix,) * bool(prefix)
    try:
        settings = kind.model_validate(values)
    except ValidationError as error:
        for problem in error.errors():
            parts = _key(problem["loc"], values, problem["type"] == "missing")
            key = ".".join([*start, *parts])
            problems.setdefault(key, _explain(problem, key))
    else:
        if not (problems := dict(_odd_numbers(values, settings, start))):
            return settings
    lines = list(problems.values())
    more = [f"And {len(lines) - _PROBLEMS_SHOWN} more."] * (len(lines) > _PROBLEMS_SHOWN)
    raise UserError("\n".join(lines[:_PROBLEMS_SHOWN] + more))
