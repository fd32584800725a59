"""The errors of a fit of fields, from the Gaussian about its best point, and the maps that carry them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dustsep.inference.varying.fit import FieldFit
from dustsep.likelihood.varying.likelihood import Solved
from dustsep.model.laws import SCALE
from dustsep.model.parameters import Space
from dustsep.model.sky_model import SkyModel
from dustsep.sampling.density import covariance_root
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import sphere

RMS_DRAWS = 64  # whose scatter gives what the cells and the global parameters add to a map's rms

_PIECE, _LEVEL_PIECES = 1 << 11, 48


class PixelMaps(NamedTuple):
    """Some pixels of a fit. Maps are by name, such as `cmb`, `cmb_rms` or `dust_T`."""

    maps: dict[str, Array]
    draws: dict[str, Array]  # each over (draw, pixel)
    dust: Array  # the model's dust over (plane, band, pixel), with the gains applied
    other: Array  # likewise all else, with the monopoles


def template_maps(
    sky: SkyModel, maps: Array, part: slice, scales: Mapping[str, Any], errors: Mapping[str, Any]
) -> dict[str, Array]:
    """Return each of the user's templates times its scale, with an rms if that has an error.

    `scales` and `errors` are by the parameter's name, and each is a number or a map on `part`.
    """
    found = {}
    for name, (owner, row, factor) in sky.template_maps.items():
        values, key = maps[row, part] * factor, f"{owner}_{SCALE}"
        found[name] = values * scales[key]
        if np.any(errors.get(key, 0)):
            found[f"{name}_rms"] = np.abs(values) * errors[key]
    return found


def _level_slopes(fit: FieldFit) -> Array:
    """How each map's zero level follows each unknown, from a sample of a large sky."""
    objective, position = fit.objective, fit.point.position
    likelihood, free = objective.likelihood, len(objective.problem.sky.free)
    slopes, rows = (
        np.zeros((free, len(fit.point.unknowns))),
        len(objective.problem.sky.holdings.names) + len(likelihood.local),
    )
    parts = (
        list(sphere.chunks(len(objective.problem.region), _PIECE)) if objective.levels.rules else []
    )
    design, stride = (
        likelihood.design(position.vector, objective.space),
        (len(parts) // _LEVEL_PIECES) | 1,
    )
    for part in parts[::stride] if slopes.size else ():
        details = np.nan_to_num(likelihood.solve(position, design, part).details[:free, rows:])
        details *= stride * objective.levels.weights(part)[:, None]
        for own, by_cause in zip(slopes, details, strict=True):
            np.add.at(own, likelihood.cells_of(part), by_cause[: len(objective.fields)])
            own[objective.cells :] += by_cause[len(objective.fields) :].sum(axis=1)
    slopes[:, objective.cells :] *= objective.space.slopes(fit.point.unknowns[objective.cells :])
    return slopes


def _vector_slopes(fit: FieldFit) -> tuple[Array, Array]:
    """Some sums of the unknowns, over (sum, unknown), and how the levelled vector follows each."""
    objective, vector, unknowns = fit.objective, fit.vector, fit.point.unknowns
    sky, count, size = objective.problem.sky, len(objective.fields), len(objective.space)
    sums = np.vstack([np.zeros((count + size, len(unknowns))), _level_slopes(fit)])
    for own, field, part in zip(sums, objective.fields, objective.parts, strict=False):
        own[part] = (
            field.slopes(unknowns[part])
            * objective.region_counts[part]
            / objective.problem.region_pixels
        )
    sums[count : count + size, objective.cells :] = np.diag(
        objective.space.slopes(unknowns[objective.cells :])
    )
    changes, matrix = np.zeros((len(sums), len(vector))), sky.matrix(vector)
    changes[
        np.arange(count + size),
        np.array([*(f.place for f in objective.fields), *objective.space.places], int),
    ] = 1
    levels = [
        objective.levels.from_sums(own, np.vstack([matrix[:-1], change[sky.parameters.monopole]]))
        for own, change in zip(np.eye(len(sums))[:, count + size :], changes, strict=True)
    ]
    return sums, objective.levels.apply(changes, matrix[None], np.array(levels))[0]


class FieldPosterior:
    """Every error is multiplied by the root of `widening`. `map_draws` draws of the maps are made."""

    def __init__(self, fit: FieldFit, widening: float, seed: int = 0, map_draws: int = 0) -> None:
        self.fit, self.scale, self.seed, self.map_draws = fit, np.sqrt(widening), seed, map_draws
        objective, self.vector, self.sky = fit.objective, fit.vector, fit.objective.problem.sky
        (sums, slopes), gaussian = (
            _vector_slopes(fit),
            objective.for_errors(fit.point, fit.smoothness),
        )
        # Rows are independent 1σ changes of the vector, in which each field has its mean.
        self.steps = self.scale * covariance_root(sums @ gaussian.solve(sums.T.copy())) @ slopes
        self.cell_rms = self.scale * np.sqrt(gaussian.covariances()[objective.diagonal])
        count = max(RMS_DRAWS * (len(fit.point.unknowns) > 0), map_draws)
        draws = self.scale * gaussian.draw(count, stream(seed, "fields"))
        self.cell_changes, self.vector_changes = (
            draws[: objective.cells].astype(np.float32),
            (sums @ draws).T @ slopes,
        )
        moved = self.sky.parameters.places("monopole") if len(objective.space) else []
        self._space = Space(self.sky.parameters, [*objective.space.places, *moved])
        self._design = objective.likelihood.design(fit.point.position.vector, self._space)

    @property
    def units(self) -> dict[str, str]:
        """The unit of each map."""
        fields = self.fit.objective.likelihood.fields
        return self.sky.map_units | {f.parameter.name: f.parameter.unit for f in fields}

    def vector_draws(self, chains: int, draws: int) -> Array:
        """Return draws over (chain, draw, parameter). The first in each chain go with the maps' draws."""
        changes = (
            stream(self.seed, "vectors").standard_normal((draws * chains, len(self.steps)))
            @ self.steps
        )
        changes[: self.map_draws] = self.vector_changes[: min(self.map_draws, len(changes))]
        return self.vector + changes.reshape(draws, chains, -1).swapaxes(0, 1)

    @property
    def rows(self) -> list[str]:
        """The names of the amplitude maps."""
        return self.sky.holdings.names

    def _solve(self, part: slice) -> Solved:
        return self.fit.objective.likelihood.solve(self.fit.point.position, self._design, part)

    def _changes(self, solved: Solved, part: slice) -> Array:
        """How the amplitudes and local fields follow each draw of all else, over (row, draw, pixel)."""
        rows, cells = len(solved.details), self.fit.objective.likelihood.cells_of(part)
        _, by_cell, by_global = np.split(solved.details, [rows, rows + len(cells)], axis=1)
        changes = self.vector_changes[:, self._space.places] @ by_global
        for own, slopes in zip(cells, by_cell.swapaxes(0, 1), strict=True):
            changes += slopes[:, None] * self.cell_changes[own].T
        return changes

    def noise_roots(self, part: slice) -> Array:
        """Return the amplitudes' noise over (row, cause, pixel), for independent unit causes."""
        details = self._solve(part).details
        return details[: len(self.rows), : len(details)]

    def parameter_changes(self, part: slice) -> Array:
        """Return draws of the amplitudes' errors from the fitted parameters, over (row, draw, pixel)."""
        return self._changes(self._solve(part), part)[: len(self.rows)]

    def responses(self, part: slice) -> Array:
        """Return what each band reads of each free component, over (component, band, pixel)."""
        return self._responses(self._solve(part))[: len(self.sky.free)]

    def _responses(self, solved: Solved) -> Array:
        responses = np.repeat(self._design[0].matrix[..., None], len(solved.chi2), axis=2)
        for row, own in solved.responses.items():
            responses[row] = own
        return responses

    def __call__(self, part: slice) -> PixelMaps:
        """Return the maps on some whole blocks of pixels."""
        objective, position = self.fit.objective, self.fit.point.position
        likelihood, count, solved = objective.likelihood, part.stop - part.start, self._solve(part)
        rows, cells = len(solved.details), likelihood.cells_of(part)
        noise, changes = solved.details[:, :rows], self._changes(solved, part)
        variance = self.scale**2 * (noise**2).sum(axis=1) + (changes**2).sum(axis=1) / max(
            changes.shape[1], 1
        )
        drawn = changes[:, : self.map_draws]
        for draw in range(self.map_draws):
            normals = stream(self.seed, "amplitudes", draw, part.start).standard_normal(
                (rows, count)
            )
            drawn[:, draw] += self.scale * (noise * normals).sum(axis=1)
        maps, draws, free = {"chi2": solved.chi2}, dict[str, Array](), len(self.rows)
        for row, name in enumerate(self.rows):
            maps |= {name: solved.amplitudes[row], f"{name}_rms": np.sqrt(variance[row])}
            draws[name] = solved.amplitudes[row] + drawn[row]
        coordinates = [*zip(solved.local, np.sqrt(variance[free:]), drawn[free:], strict=True)]
        for field, own in zip(objective.fields, cells, strict=True):
            is_known = field.is_smooth | (objective.region_counts[own] > 0)
            coordinates.append(
                (
                    np.where(is_known, position.cells[own], np.nan),
                    self.cell_rms[own],
                    self.cell_changes[own, : self.map_draws].T,
                )
            )
        for field, (best, rms, change) in zip(likelihood.fields, coordinates, strict=True):
            if field.varies:
                name = field.parameter.name
                maps |= {name: field.values(best), f"{name}_rms": rms * np.abs(field.slopes(best))}
                draws[name] = field.values(np.clip(best + change, -1, 1))
        named = self.sky.parameters.named
        scales, errors = named(self.vector) | maps, named(np.linalg.norm(self.steps, axis=0))
        rms = {name: maps.get(f"{name}_rms", error) for name, error in errors.items()}
        return PixelMaps(
            maps | template_maps(self.sky, objective.problem.pixels.maps, part, scales, rms),
            draws,
            *self._emission(part, solved),
        )

    def _emission(self, part: slice, solved: Solved) -> Array:
        sky, matrix, maps = self.sky, self._design[0].matrix, self.fit.objective.problem.pixels.maps
        sources, is_dust = (
            sky.holdings.sources(solved.amplitudes, maps, part),
            [*sky.is_dust, False],
        )
        both = np.zeros((2, len(sources), matrix.shape[1], sources.shape[2]))
        for row, response in enumerate(matrix):
            own = solved.responses.get(row, response[:, None])
            both[int(not is_dust[row])] += own * sources[:, row, None]
        return both

    def whole_maps(self, names: list[str]) -> dict[str, Array]:
        """Return some whole maps, which are NaN where a pixel cannot be solved."""
        problem = self.fit.objective.problem
        pieces = problem.team.map(
            lambda part: np.array(
                [maps[name] for maps in [self(part).maps] for name in names], np.float32
            ),
            sphere.chunks(len(problem.region), _PIECE),
        )
        return dict(
            zip(names, np.where(problem.pixels.flags > 0, np.hstack(pieces), np.nan), strict=True)
        )
