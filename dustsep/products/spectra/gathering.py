"""Gather what the spectra need of each free component, a piece at a time so that any sky streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dustsep.inference.varying.posterior import FieldPosterior
from dustsep.model.laws import Law
from dustsep.model.sky_model import SkyModel
from dustsep.products.maps import ConstantMaps
from dustsep.products.weights import linear_weights
from dustsep.settings import Array
from dustsep.sky import sphere, spin
from dustsep.sky.prepared import BLOCK, ResolutionGroup
from dustsep.sky.stokes import plane_name

_PIECE = 1 << 12
_FULL_CHANGES_NSIDE = 128  # above it, the many draws of the parameters' errors are kept coarser


Solver = ConstantMaps | FieldPosterior


class ComponentMaps(NamedTuple):
    """One component on some NESTED pixels, with 0 in those that are left out."""

    values: Array  # (plane, pixel)
    covariance: Array  # (plane, plane, pixel), of the noise
    changes: Array  # (draw, plane, pixel or coarser pixel), from the fitted parameters' errors
    splits: Array  # (split, plane, pixel)


Gathered = tuple[Array, dict[str, ComponentMaps]]  # where there are values, and those by component


def _sky_of(solver: Solver) -> SkyModel:
    return solver.problem.sky if isinstance(solver, ConstantMaps) else solver.sky


def solved(solver: Solver, part: slice) -> tuple[Array, Array]:
    """Return the amplitudes over (row, pixel), and roots of their noise over (row, cause, pixel).

    The roots give the covariance of each component's own planes, but not that between components.
    """
    if isinstance(solver, ConstantMaps) and not solver.problem.pixels.correlations.size:
        # The planes are independent, and the kernel for their covariance need not be compiled.
        problem = solver.problem
        values, variances = problem.exact.amplitudes(problem.sky.matrix(solver.vector), part)
        return values, np.sqrt(variances) * np.eye(len(values))[..., None]
    maps = solver(part).maps
    return np.array([maps[row] for row in solver.rows]), solver.noise_roots(part)


def has_pixel_parameters(solver: Solver) -> bool:
    """Return whether a parameter is fitted in each pixel on its own, and so adds to its noise."""
    return isinstance(solver, FieldPosterior) and len(solver.fit.objective.likelihood.local) > 0


def free_laws(solver: Solver) -> dict[str, Law]:
    """Return the law of each component that is free in every pixel."""
    sky = _sky_of(solver)
    return {name: sky.components[name] for name in sky.free}


def planes_of(solver: Solver, name: str) -> dict[str, int]:
    """Return the row of each Stokes parameter that the fit has of a component."""
    names = {plane: plane_name(name, plane) for plane in _sky_of(solver).holdings.stokes}
    return {plane: solver.rows.index(own) for plane, own in names.items() if own in solver.rows}


def fit_weights(group: ResolutionGroup, solver: Solver, part: slice) -> Array:
    """Return the fit's linear weights, over (row, plane, band, pixel)."""
    return linear_weights(group, solver.responses(part), free_laws(solver), part)


def _data(group: ResolutionGroup, part: slice) -> Array:
    """Return the bands over (plane, band, pixel), with NaN where they are missing."""
    blocks = group.planes[:, part.start // BLOCK : part.stop // BLOCK]
    data = np.where(blocks[:, :, :, 1] > 0, blocks[:, :, :, 0], np.float64("nan"))
    return data.swapaxes(1, 2).reshape(len(data), len(group.bands), -1)


@dataclass(frozen=True, eq=False)
class Gatherer:
    """Averages the components `names` down to `nside`, over the pixels of `region` that have all."""

    group: ResolutionGroup
    solver: Solver
    names: Sequence[str]
    region: Array  # boolean, at the group's nside
    nside: int
    draws: int  # the most that are kept of the parameters' errors
    splits: Sequence[ResolutionGroup] = ()

    @property
    def _children(self) -> int:
        return (self.group.nside // self.nside) ** 2

    @property
    def _change_children(self) -> int:
        return self._children * (4 if self.nside > _FULL_CHANGES_NSIDE else 1)

    def parts(self) -> list[slice]:
        """Return the ranges of pixels that hold some of the region."""
        parts = sphere.chunks(self.group.pixel_count, max(_PIECE, self._change_children))
        return [part for part in parts if self.region[part].any()]

    def _split_maps(self, values: Array, part: slice) -> Array:
        """Return the rows of each split, whose templates and monopoles are those of the fit."""
        result = np.empty((len(self.splits), *values.shape))
        if self.splits:
            weights, whole = fit_weights(self.group, self.solver, part), _data(self.group, part)
            for own, split in zip(result, self.splits, strict=True):
                excess = np.where(np.isnan(whole), 0, _data(split, part) - whole)
                own[:] = values + np.einsum("rsbp,sbp->rp", weights, excess)
        return result

    def piece(self, part: slice) -> Gathered:
        """Return the averages over one of the `parts`."""
        solver, children = self.solver, self._children
        values, roots = solved(solver, part)
        splits = self._split_maps(values, part)
        changes = solver.parameter_changes(part)[:, : self.draws]
        present = self.region[part] & np.isfinite(splits.sum(axis=0) + values).all(axis=0)

        def mean(maps: Array, size: int = children) -> Array:
            maps = np.where(present, maps, 0)
            if size > 1:
                maps = maps.reshape(*maps.shape[:-1], len(present) // size, size) @ np.ones(size)
                maps /= np.maximum(present.reshape(-1, size).sum(axis=1), 1)
            return maps.astype(np.float32)

        counts, found = present.reshape(-1, children).sum(axis=1), {}
        angle = spin.angle_to_parent(self.group.nside, part, self.nside) if children > 1 else None
        for name in self.names:
            planes = planes_of(solver, name)
            rows = list(planes.values())
            own = np.concatenate([values[None], splits])[:, rows]
            if "Q" in planes and angle is not None:
                own = spin.turned(own.swapaxes(0, 1), angle).swapaxes(0, 1)
            covariance = np.einsum("icp,jcp->ijp", roots[rows], roots[rows])
            found[name] = ComponentMaps(
                mean(own[0]),
                mean(covariance) / np.maximum(counts, 1, dtype=np.float32),
                mean(changes[rows].swapaxes(0, 1), self._change_children),
                mean(own[1:]),
            )
        return 2 * counts > children, found


class WholeSky:
    """Collects the pieces of a `Gatherer`, in any order."""

    def __init__(self, gatherer: Gatherer) -> None:
        self._count = gatherer.group.pixel_count
        self.kept = np.zeros(sphere.pixel_count(gatherer.nside), bool)
        self.components: dict[str, ComponentMaps] = {}

    def add(self, part: slice, piece: Gathered) -> None:
        """Put one piece in its place."""

        def children(own: Array) -> int:
            return (part.stop - part.start) // own.shape[-1]

        def put(whole: Array, own: Array) -> None:
            whole[..., part.start // children(own) : part.stop // children(own)] = own

        put(self.kept, piece[0])
        for name, maps in piece[1].items():
            if name not in self.components:
                shapes = [(*own.shape[:-1], self._count // children(own)) for own in maps]
                self.components[name] = ComponentMaps(*(np.zeros(s, np.float32) for s in shapes))
            for whole, own in zip(self.components[name], maps, strict=True):
                put(whole, own)
