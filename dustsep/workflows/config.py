"""A whole run's settings."""

from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, Discriminator, Field, Tag

from dustsep.components.gibbs import Gibbs
from dustsep.components.grid import Grid
from dustsep.components.problem import Physicality
from dustsep.physics.emission import QUADRUPOLE, Component
from dustsep.settings import Count, Name, Settings
from dustsep.simulate.settings import Simulation
from dustsep.sky.settings import FileDataset, Mask

# These name variables and dimensions of the result, beside the components.
_RESERVED = {"chi2", "pixel", "draw", "band", QUADRUPOLE}


def _by_kind(default: str) -> Discriminator:
    """Chooses among settings tagged `<kind>`. The brackets keep a tag from passing for a key."""

    def tag(value: Any) -> str:
        return f"<{value.get('kind', default) if isinstance(value, dict) else getattr(value, 'kind', '')}>"

    return Discriminator(tag)


def _check_names(components: dict[str, Any]) -> dict[str, Any]:
    for name in components:
        if name in _RESERVED or name.endswith("_rms"):
            raise ValueError(f"the result uses the name {name}; call the component something else")
    return components


class ComponentModel(Settings):
    kind: Literal["components"] = "components"
    components: Annotated[dict[Name, Component], Field(min_length=1), AfterValidator(_check_names)]
    physical: Physicality = Physicality()


Dataset = Annotated[
    Annotated[FileDataset, Tag("<files>")] | Annotated[Simulation, Tag("<sim>")], _by_kind("files")
]


class RunConfig(Settings):
    task: Literal["fit", "check", "prepare", "simulate", "report"]
    output: str | None
    seed: int
    threads: Annotated[Count, Field(le=4096)] | None
    report: bool
    cache_dir: str | None
    dataset: Dataset
    mask: Mask
    model: ComponentModel
    sampler: Gibbs
    grid: Grid

    @property
    def folder(self) -> Path | None:
        return None if self.output is None else Path(self.output).expanduser()

    @property
    def cache_folder(self) -> Path:
        return (
            Path(self.cache_dir or platformdirs.user_cache_dir("dustsep")).expanduser().absolute()
        )
