"""Separate Galactic dust in HEALPix maps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dustsep.errors import UserError

if TYPE_CHECKING:
    from dustsep.app.api import run
    from dustsep.app.arrays import fit_mixture
    from dustsep.app.component_arrays import fit_components, fit_single_dust
    from dustsep.app.weights import apply_weights
    from dustsep.model.registry import register_law
    from dustsep.physics.bands import Band, Bandpass
    from dustsep.results.store import open_result
    from dustsep.settings import Prior

__all__ = [
    "Band",
    "Bandpass",
    "Prior",
    "UserError",
    "apply_weights",
    "fit_components",
    "fit_mixture",
    "fit_single_dust",
    "open_result",
    "register_law",
    "run",
]

# Loaded on first use, so that `dustsep --help` answers at once.
_HOMES = {
    "Band": "physics.bands",
    "Bandpass": "physics.bands",
    "apply_weights": "app.weights",
    "fit_mixture": "app.arrays",
    "fit_components": "app.component_arrays",
    "fit_single_dust": "app.component_arrays",
    "open_result": "results.store",
    "Prior": "settings",
    "register_law": "model.registry",
    "run": "app.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dustsep' has no attribute {name!r}")
    return getattr(import_module(f"dustsep.{_HOMES[name]}"), name)
