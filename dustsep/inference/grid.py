"""Scans over spectral parameters, and their distinct points."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator

from dustsep.errors import UserError
from dustsep.model.laws import Dust, Law
from dustsep.model.parameters import spectral_parameters
from dustsep.settings import Array, Name, Nside, Positive, Settings

MAX_POINTS = 2_000_000
MAX_KEPT = 5000  # each kept map is a file

_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value)
Axis = Annotated[tuple[float, ...], _AS_LIST, Field(min_length=1)]
_Counts = Annotated[tuple[Annotated[int, Field(ge=0)], ...], _AS_LIST, Field(min_length=1)]
# Under a component, a parameter's values; or under its `fit`, each parameter's layouts.
_Entry = Annotated[
    Annotated[Axis, Tag("<values>")]
    | Annotated[dict[str, dict[Literal["nside", "clusters"], _Counts]], Tag("<layouts>")],
    Discriminator(lambda entry: "<layouts>" if isinstance(entry, dict) else "<values>"),
]


class Keep(Settings):
    """Maps to store along the scans: at `all` points, or where parameters have given values."""

    points: Literal["all"] | tuple[dict[str, float], ...] = ()
    scans: tuple[Name, ...] | None = None
    nside: Nside = 64  # or the dataset's, if that is lower


class AroundModel(Settings):
    """Scans centred on a model: a (T, β) plane for each dust, and a line for its template's scale."""

    plane_points: Annotated[int, Field(ge=2, le=1001)]
    line_points: Annotated[int, Field(ge=2, le=100_001)]
    T_fraction: Annotated[float, Field(gt=0, lt=1)]
    beta_offset: Positive
    scale_fraction: Positive

    def scans(
        self, components: Mapping[str, Law], reaches: Mapping[str, float] | None = None
    ) -> dict[str, Any]:
        """The scans, as `Grid` takes them. `reaches` narrows the axes of the parameters that it names."""

        def around(key: str, centre: float, reach: float, count: int) -> list[float]:
            reach = min(reach, (reaches or {}).get(f"{name}_{key}", reach))
            offsets = (2 * np.arange(count) / (count - 1) - 1) * reach
            return [float(f"{centre + offset:.12g}") if offset else centre for offset in offsets]

        planes, lines = {}, {}
        for name, law in components.items():
            if isinstance(law, Dust):
                temperatures = around("T", law.T, law.T * self.T_fraction, self.plane_points)
                betas = around("beta", law.beta, self.beta_offset, self.plane_points)
                planes[name] = {name: {"T": temperatures, "beta": betas}}
                if law.template:
                    reach = abs(law.scale or 1) * self.scale_fraction
                    lines[f"{name}_scale"] = {
                        name: {"scale": around("scale", law.scale, reach, self.line_points)}
                    }
        return planes | lines


class Refine(Settings):
    """A wide and sparse scan, then the search, and then dense scans about the best point."""

    parameters: tuple[str, ...] | None = None  # by default, every parameter of the dust
    bounds: dict[str, tuple[float, float]] = {}
    wide_points: Annotated[int, Field(ge=2, le=101)] = 6
    max_rounds: Annotated[int, Field(ge=1, le=100)] = 8
    dense: AroundModel

    @field_validator("dense")
    @classmethod
    def _through_the_centre(cls, dense: AroundModel) -> AroundModel:
        if not dense.plane_points % 2 or not dense.line_points % 2:
            raise ValueError("the numbers of points must be odd, so that the centre is one of them")
        return dense


class Grid(Settings):
    """The scans. With `polish`, all that they scan is then fitted together."""

    polish: bool = True
    refine: Refine | None = None
    scans: dict[Name, dict[Name, dict[str, _Entry]]] = {}
    keep: Keep = Keep()

    @property
    def scans_layouts(self) -> bool:
        """Whether some axis is of the layouts on which a parameter varies."""
        return any("fit" in entries for scan in self.scans.values() for entries in scan.values())


@dataclass(frozen=True, eq=False)
class Scan:
    """The product of its axes, each named `<component>_<parameter>`.

    An axis of layouts has `_nside` or `_clusters` after that, and its three parts in `layouts`.
    """

    name: str
    axes: dict[str, Array]
    layouts: dict[str, tuple[str, str, str]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of values on each axis."""
        return tuple(len(values) for values in self.axes.values())

    @property
    def size(self) -> int:
        """The number of points."""
        return math.prod(self.shape)

    def table(self, defaults: Mapping[str, float]) -> Array:
        """(point, parameter), in C order, with the model's value for what is not scanned."""
        table = np.tile(list(defaults.values()), (self.size, 1))
        meshes = np.meshgrid(*self.axes.values(), indexing="ij")
        for name, mesh in zip(self.axes, meshes, strict=True):
            table[:, list(defaults).index(name)] = mesh.ravel()
        return table


def _axis(key: str, law: Law, parameter: str, values: tuple[float, ...]) -> Array:
    if parameter not in law.quantities:
        known = ", ".join(law.quantities) or "none"
        raise UserError(f"{key}: no such parameter can be scanned. This component has: {known}.")
    if len(set(values)) < len(values):
        raise UserError(f"{key} lists a value twice.")
    for value in (min(values), max(values)):
        if fault := law.fault_in(parameter, value):
            raise UserError(f"{key} has the value {value:g}: {fault}.")
    return np.array(values)


def scans_of(grid: Grid, components: Mapping[str, Law]) -> list[Scan]:
    """The grid's scans, checked against the model."""
    scans = []
    for name, by_component in grid.scans.items():
        axes, layouts = {}, dict[str, tuple[str, str, str]]()
        for component, by_parameter in by_component.items():
            if component not in components:
                raise UserError(
                    f"grid.scans.{name}.{component}: the model has no such component. "
                    f"It has: {', '.join(components)}."
                )
            for parameter, values in by_parameter.items():
                key = f"grid.scans.{name}.{component}.{parameter}"
                law = components[component]
                if isinstance(values, dict) != (parameter == "fit"):
                    raise UserError(
                        f"{key}: give a parameter a list of values, or give fit.<parameter>.nside one."
                    )
                if not isinstance(values, dict):
                    axes[f"{component}_{parameter}"] = _axis(key, law, parameter, values)
                    continue
                for varied, by_kind in values.items():
                    for kind, counts in by_kind.items():
                        _axis(f"{key}.{varied}", law, varied, (getattr(law, varied, 0),))
                        axes[f"{component}_{varied}_{kind}"] = np.array(list(dict.fromkeys(counts)))
                        layouts[f"{component}_{varied}_{kind}"] = component, varied, kind
        if not axes:
            raise UserError(f"grid.scans.{name} has no axis. Give <component>.<parameter>: a list.")
        scans.append(Scan(name, axes, layouts))
    if (count := sum(scan.size for scan in scans)) > MAX_POINTS:
        raise UserError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}.")
    return scans


class Plan:
    """The distinct points of all scans. One that several scans share is fitted once."""

    def __init__(self, grid: Grid, components: Mapping[str, Law]) -> None:
        self.scans = scans_of(grid, components)
        self.defaults = defaults = {
            name: each.value for name, each in spectral_parameters(components).items()
        }
        self.names = list(defaults)
        tables = [scan.table(defaults) for scan in self.scans] or [np.array([[*defaults.values()]])]
        self.points, inverse = np.unique(np.concatenate(tables), axis=0, return_inverse=True)
        places = np.split(inverse.ravel(), np.cumsum([len(table) for table in tables])[:-1])
        # For each scan, the number of the point at each place in it.
        self.layout = {s.name: p.reshape(s.shape) for s, p in zip(self.scans, places, strict=False)}
        self.kept = self._kept(grid.keep)
        if (count := sum(int(kept.sum()) for kept in self.kept.values())) > MAX_KEPT:
            raise UserError(
                f"grid.keep asks for the maps of {count:,} points, and the limit is {MAX_KEPT:,}."
            )

    def parameters(self, point: int) -> dict[str, float]:
        """One point's spectral parameters, by name."""
        return dict(zip(self.names, self.points[point].tolist(), strict=True))

    @property
    def scanned(self) -> dict[str, Array]:
        """The lowest and highest value of each parameter that some scan varies."""
        varied = {name for scan in self.scans for name, axis in scan.axes.items() if len(axis) > 1}
        ends = zip(self.points.min(axis=0), self.points.max(axis=0), strict=True)
        return {
            name: np.array(own)
            for name, own in zip(self.names, ends, strict=True)
            if name in varied
        }

    def _matching(self, wanted: Mapping[str, float]) -> Array:
        matches = np.ones(len(self.points), bool)
        for name, value in wanted.items():
            if name not in self.names:
                raise UserError(f"grid.keep.points: {name} is none of {', '.join(self.names)}.")
            matches &= np.isclose(self.points[:, self.names.index(name)], value, rtol=1e-6, atol=0)
        return matches

    def _kept(self, keep: Keep) -> dict[str, Array]:
        """For each scan that keeps maps, whether it does at each place."""
        names = list(self.layout) if keep.scans is None else keep.scans
        for name in set(names) - set(self.layout):
            raise UserError(f"grid.keep.scans: there is no scan {name}.")
        chosen = np.full(
            len(self.points), keep.points == "all" or (bool(keep.scans) and not keep.points)
        )
        for wanted in () if keep.points == "all" else keep.points:
            matches = self._matching(wanted)
            if not any(matches[self.layout[name]].any() for name in names):
                raise UserError(f"grid.keep.points: no point of the scans has {wanted}.")
            chosen |= matches
        return {name: kept for name in names if (kept := chosen[self.layout[name]]).any()}
