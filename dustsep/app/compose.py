"""Composing a config from the built-in files, the user's files and the overrides."""

import pickle
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import hydra
import numpy as np
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from dustsep.app.config_files import CheckedFiles, check_interpolations
from dustsep.app.locations import BUILT_IN, group_options
from dustsep.app.overrides import Change, partition
from dustsep.app.validation import validate
from dustsep.errors import UserError
from dustsep.inference.grid import MAX_POINTS, AroundModel, Grid
from dustsep.model.laws import Law, varying_fits
from dustsep.sky.file_settings import resolve_path
from dustsep.workflows.config import Components, cache_folder

_PRIMARY = "dustsep_primary"
_Choice = tuple[str, str, bool]  # the key, text and `is_removal` of a `Change`


def _linspace(start: float, stop: float, count: int) -> list[float]:
    if not 1 <= count <= MAX_POINTS:
        raise ValueError(f"linspace takes 1 to {MAX_POINTS:,} points")
    return [float(f"{value:.12g}") for value in np.linspace(start, stop, count)]


def _galactic_masks(*, _root_: DictConfig) -> str | None:
    named = _root_.dataset.get("galactic_masks")
    name = named.get("file") if isinstance(named, DictConfig) else named
    return name and str(resolve_path(name, _root_.dataset.get("root")))


def _horn_file(pattern: str, horn: str, nside: int, *, _root_: DictConfig) -> str:
    text = str(_root_.dataset.variables[pattern])
    return text.replace("{horn}", horn).replace("{nside}", str(nside))


OmegaConf.register_new_resolver("horn_file", _horn_file, replace=True)
OmegaConf.register_new_resolver("linspace", _linspace, replace=True)
OmegaConf.register_new_resolver("inverse", lambda value: 1 / value, replace=True)
OmegaConf.register_new_resolver(
    "downloads", lambda name: str(cache_folder(name) / "downloads"), replace=True
)
OmegaConf.register_new_resolver("galactic_masks", _galactic_masks, replace=True)


@contextmanager
def _own_hydra() -> Iterator[None]:
    """A fresh Hydra, with that of a calling program put back afterwards."""
    state = GlobalHydra.instance()
    callers, state.hydra = state.hydra, None
    try:
        with hydra.initialize(config_path=None, version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


def _choose_groups(choices: Sequence[Change], folders: Sequence[Path]) -> DictConfig:
    keyed = tuple((change.key, change.text, change.is_removal) for change in choices)
    if list(folders) != [BUILT_IN]:
        return _by_hydra(keyed, folders)
    files = tuple((path, path.read_bytes()) for path in sorted(BUILT_IN.rglob("*.yaml")))
    return pickle.loads(_of_built_in_files(keyed, files))  # which copies faster than OmegaConf


@lru_cache(maxsize=64)
def _of_built_in_files(choices: tuple[_Choice, ...], _files: Hashable) -> bytes:
    """Hydra takes 0.1 s, which a sweep or a script need pay only once while the files are the same."""
    return pickle.dumps(_by_hydra(choices, [BUILT_IN]))


def _by_hydra(choices: Sequence[_Choice], folders: Sequence[Path]) -> DictConfig:
    # Hydra searches the primary config's own folder first. Held in memory, it has none, so the
    # user's files come before the built-in ones.
    primary = OmegaConf.load(BUILT_IN / "config.yaml")
    Plugins.instance().register(CheckedFiles)
    search = [
        f"{'file' if each == BUILT_IN else CheckedFiles.scheme()}://{each}" for each in folders
    ]
    OmegaConf.update(primary, "hydra.searchpath", search)
    ConfigStore.instance().store(_PRIMARY, primary)
    listed = {group for entry in primary.defaults if entry != "_self_" for group in entry}
    texts = [
        text if is_removal else ("" if key in listed else "+") + text.lstrip("+")
        for key, text, is_removal in choices
    ]
    try:
        with _own_hydra():
            return hydra.compose(_PRIMARY, texts)
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        known = ", ".join(group_options(folders).get(group, []))
        raise UserError(
            f"there is no {group} {name!r}. Choose from: {known}. For your own "
            f"{group}/{name}.yaml, give the folder that holds {group}/ with --config-dir."
        ) from None
    except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        raise UserError(f"cannot read the config files: {_one_line(error)}") from None


def _one_line(error: Exception) -> str:
    return re.sub(r"\s+", " ", re.split(r"\n\s+full_key|\nSee https", str(error))[0]).strip()


def _apply(config: DictConfig, changes: Sequence[Change]) -> None:
    """Any key may be set, with or without `+`. Validation then catches the unknown ones."""
    for change in changes:
        if change.is_removal:
            parent, _, leaf = change.key.rpartition(".")
            node = OmegaConf.select(config, parent)
            if not isinstance(node, DictConfig) or leaf not in node.keys():  # noqa: SIM118
                raise UserError(f"cannot remove {change.key}: there is no such key.")
            del node[leaf]
        else:
            parent = change.key.rpartition(".")[0]
            if parent and isinstance(name := OmegaConf.select(config, parent), str):
                OmegaConf.update(config, parent, {"file": name})  # for which a bare name stood
            OmegaConf.update(config, change.key, change.value, force_add=True)
    check_interpolations(OmegaConf.to_container(config))


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def _drop_null_entries(config: DictConfig) -> None:
    """A file cannot remove a key of the file that it extends, but can set it to null."""
    for key in ("model.components", "dataset.bands", "dataset.maps"):
        if isinstance(entries := OmegaConf.select(config, key), DictConfig):
            for name in [name for name, entry in entries.items_ex(resolve=False) if entry is None]:
                del entries[name]


def _drop_unpolarised(config: DictConfig) -> None:
    """Maps of Q and U alone hold nothing of an unpolarised component."""
    if config.dataset.get("stokes") == "QU" and "components" in config.model:
        for name, law in _components(config).items():
            if not law.polarised:
                del config.model.components[name]


def _components(config: DictConfig) -> dict[str, Law]:
    return validate(Components, {"components": _plain(config.model.components)}, "model").components


def _lay_scans_around_model(config: DictConfig) -> dict[str, Any]:
    around, scans = config.grid.pop("around_model", None), {}
    if around is not None:
        if "components" not in config.model:
            raise UserError(
                "this model has no components to scan. Leave out `grid`, or use model=hotcold_mixture."
            )
        scans = validate(AroundModel, _plain(around), "grid.around_model").scans(
            _components(config)
        )
        config.grid.scans = OmegaConf.merge(scans, config.grid.get("scans") or {})
    return scans


def _fit_in_place_of_scans(config: DictConfig, laid: dict[str, Any]) -> None:
    """Where spectra vary, each point is a whole fit, so what those scans would find is fitted directly."""
    if not laid:
        return
    components = _components(config)
    grid = validate(Grid, _plain(config.grid), "grid")
    for name, scan in laid.items() if varying_fits(components) or grid.scans_layouts else ():
        if name in config.grid.scans and config.grid.scans[name] == scan:
            del config.grid.scans[name]
            for component, axes in scan.items() if grid.polish else ():
                fits = {key: True for key in axes if key not in components[component].fit}
                OmegaConf.update(config.model.components[component], "fit", fits, force_add=True)


def compose(changes: Sequence[Change], config_dirs: Sequence[str | Path] = ()) -> dict[str, Any]:
    """The config as plain values, with interpolations resolved."""
    folders = [Path(folder).expanduser().absolute() for folder in config_dirs]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"--config-dir: {folder} is not a folder.")
    folders.append(BUILT_IN)
    groups = group_options(folders)
    choices, values = partition(
        changes, lambda c: c.key.partition("@")[0] in groups and not isinstance(c.value, dict)
    )
    # Scans follow the model as overridden, and can then be overridden in turn.
    of_scans, others = partition(values, lambda change: change.key.startswith("grid.scans"))
    try:
        config = _choose_groups(choices, folders)
        with open_dict(config):
            _apply(config, others)
            _drop_null_entries(config)
            _drop_unpolarised(config)
            laid = _lay_scans_around_model(config)
            _apply(config, of_scans)
            _fit_in_place_of_scans(config, laid)
        return dict(_plain(config))
    except MissingMandatoryValue as error:
        raise UserError(
            f"{error.full_key} has no value. Give it one: {error.full_key}=..."
        ) from None
    except RecursionError:
        raise UserError(
            "the config is nested too deeply, or a file's `defaults` name the file itself."
        ) from None
    except (OmegaConfBaseException, ValueError, TypeError, AttributeError, LookupError) as error:
        raise UserError(
            f"{getattr(error, 'full_key', None) or 'config'}: {_one_line(error)}"
        ) from None
