"""The settings of `task=apply`, and the sets of files that its patterns name."""

import glob
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from pydantic import model_validator

from dustsep.errors import UserError
from dustsep.settings import Name, Settings
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.settings import MapFile

BAND, SET = "{band}", "{set}"

MapSet = dict[str, MapFile]  # by band


class Application(Settings):
    """Other maps of a fit's bands. In a file's name, `{set}` matches any text, which names its set."""

    maps: MapFile | None = None  # with `{band}` in place of each band's name
    bands: dict[Name, MapFile] = {}  # for those that do not follow `maps`
    subtract: bool = False  # whether to take off them all that was taken off the data
    name: Name | None = None  # of a folder of their own under applied/

    @model_validator(mode="after")
    def _names_files(self) -> Self:
        if not (self.maps or self.bands):
            raise ValueError(f"name the files, as in apply.maps=sims/{SET}/{BAND}.fits")
        if self.maps and BAND not in self.maps.file:
            raise ValueError(f"`maps` needs {BAND} where each band's name goes")
        return self


def _sets_matching(pattern: str) -> set[str]:
    head, *rest = pattern.split(SET)
    expression = re.escape(head) + "(?P<set>[^/]+)" + "(?P=set)".join(map(re.escape, rest))
    paths = glob.glob("*".join(map(glob.escape, (head, *rest))))
    return {match["set"] for path in paths if (match := re.fullmatch(expression, path))}


def _patterns(settings: Application, bands: Sequence[str]) -> MapSet:
    if unknown := [name for name in settings.bands if name not in bands]:
        raise UserError(
            f"apply.bands.{unknown[0]} is not a band that the weights use: {', '.join(bands)}."
        )
    patterns = {}
    for name in bands:
        if (source := settings.bands.get(name, settings.maps)) is None:
            raise UserError(f"apply.bands.{name} is missing. Give it, or a pattern in apply.maps.")
        file = str(resolve_path(source.file.replace(BAND, name)))
        patterns[name] = source.model_copy(update={"file": file})
    return patterns


def _one_set(patterns: Mapping[str, MapFile], label: str) -> MapSet:
    files = {name: each.file.replace(SET, label) for name, each in patterns.items()}
    for name, file in files.items():
        if not Path(file).is_file():
            raise UserError(
                f"apply: {file} is missing. Each set needs a map of every band; if that of {name} "
                f"has another name, give it as apply.bands.{name}."
            )
    return {name: each.model_copy(update={"file": files[name]}) for name, each in patterns.items()}


def map_sets(settings: Application, bands: Sequence[str]) -> dict[str, MapSet]:
    """Return the files of each set, by its label. That is empty if no name has `{set}` in it."""
    patterns = _patterns(settings, bands)
    if not (varied := [each.file for each in patterns.values() if SET in each.file]):
        return {"": _one_set(patterns, "")}
    if not (labels := sorted(set().union(*map(_sets_matching, varied)) - {".", ".."})):
        raise UserError(f"apply: no file has a name like {varied[0]}.")
    return {label: _one_set(patterns, label) for label in labels}
