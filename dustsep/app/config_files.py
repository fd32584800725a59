"""Refuse config files that YAML would misread, or that would expand without bound."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult

from dustsep.errors import UserError, concerning

MAX_REPEATED = 20_000  # values that aliases may add to a file, or interpolations to a config

_CHARACTERS_PER_VALUE = 200  # a long text counts as several values
_NOT_DECIMAL = re.compile(r"[-+]?(0[\d_]+|[\d_]+(:\d+)+(\.\d*)?)")
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.[\w.]+:\s*)?(\.*)([\w.\[\]-]*)")

Key = tuple[str, ...]


def _check_number(node: yaml.ScalarNode) -> None:
    if node.tag in _NUMBER_TAGS and _NOT_DECIMAL.fullmatch(node.value):
        base = 60 if ":" in node.value else 8
        raise UserError(
            f"line {node.start_mark.line + 1}: YAML reads {node.value} in base {base}. Write a "
            "number without leading zeros or colons, and put a name in quotes."
        )


@lru_cache(maxsize=64)  # Hydra loads each file several times
def check_yaml(text: str) -> None:
    """Raise `UserError` if a YAML text has too many aliased values, or a number not in base 10."""
    sizes: dict[yaml.Node, int] = {}
    repeated = 0

    def size(node: yaml.Node) -> int:
        nonlocal repeated
        if node in sizes:
            repeated += sizes[node]
            if repeated > MAX_REPEATED:
                raise UserError(
                    f"its aliases (*name) repeat more than the limit of {MAX_REPEATED:,} values. "
                    "Do not nest aliases within aliases."
                )
            return sizes[node]
        sizes[node] = MAX_REPEATED + 1  # which an alias inside its own anchor meets
        if isinstance(node, yaml.ScalarNode):
            _check_number(node)
            sizes[node] = 1 + len(node.value) // _CHARACTERS_PER_VALUE
        elif isinstance(node, yaml.MappingNode):
            sizes[node] = 1 + sum(size(part) for pair in node.value for part in pair)
        else:
            sizes[node] = 1 + sum(map(size, node.value))
        return sizes[node]

    if root := yaml.compose(text, yaml.SafeLoader):
        size(root)
        if not isinstance(root, yaml.MappingNode):
            raise UserError("it holds no keys. Write each setting as `key: value`.")


class CheckedFiles(FileConfigSource):
    """This gives Hydra the files of a user's folder, each checked before Hydra expands it."""

    @staticmethod
    def scheme() -> str:
        """Return the prefix that chooses this source in Hydra's search path."""
        return "dustsep"

    def load_config(self, config_path: str) -> ConfigResult:
        """Load one file, or raise a `UserError` that names it."""
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            with concerning(path):
                check_yaml(path.read_text(encoding="utf-8"))
            return super().load_config(config_path)
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except yaml.YAMLError as error:
            cause = re.sub(r'\s+in "[^"]*",|:\n.*\n\s*\^', "", str(error))
            raise UserError(f"{path} is not valid YAML: {' '.join(cause.split())}.") from None


def _by_key(value: Any, key: Key = ()) -> dict[Key, Any]:
    """Return every value of a config, at any depth, by the parts of its key."""
    found = {key: value}
    for name, child in _children(value):
        found |= _by_key(child, (*key, name))
    return found


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(str(name), child) for name, child in value.items()]
    return [(str(n), child) for n, child in enumerate(value)] if isinstance(value, list) else []


def check_interpolations(config: Any) -> None:
    """Raise `UserError` if resolving a config, given as plain values, would repeat too many."""
    values, sizes = _by_key(config), dict[Key, int]()

    def referred(key: Key) -> int:
        total = 0
        for dots, path in _REFERENCE.findall(values[key]):
            target = (*(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", path))
            while target not in values:  # it lies beyond another interpolation, or is a resolver
                target = target[:-1]
            total += size(target) if target else 1
        return total

    def size(key: Key) -> int:
        if key not in sizes:
            sizes[key] = 1  # OmegaConf itself reports a value that refers to itself
            if isinstance(value := values[key], str):
                sizes[key] += len(value) // _CHARACTERS_PER_VALUE + referred(key)
            sizes[key] += sum(size((*key, name)) for name, _ in _children(value))
        return sizes[key]

    added = {key: referred(key) for key, value in values.items() if isinstance(value, str)}
    if sum(added.values()) > MAX_REPEATED:
        raise UserError(
            f"{'.'.join(max(added, key=added.__getitem__))}: interpolations (${{key}}) repeat more "
            f"than the limit of {MAX_REPEATED:,} values. Do not nest them so deeply."
        )
