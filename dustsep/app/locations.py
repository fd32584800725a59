"""Find the built-in config files, and list the options of each config group."""

from collections.abc import Sequence
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside the package.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def group_options(folders: Sequence[Path]) -> dict[str, list[str]]:
    """Return each config group's sorted option names, from `<folder>/<group>/<option>.yaml`."""
    options: dict[str, set[str]] = {}
    for file in (file for folder in folders for file in folder.glob("*/*.yaml")):
        options.setdefault(file.parent.name, set()).add(file.stem)
    return {group: sorted(names) for group, names in sorted(options.items())}
