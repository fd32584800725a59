"""The maps of a fitted point, made a piece at a time so that any sky streams."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dustsep.inference.errors import Errors
from dustsep.inference.problem import Problem
from dustsep.inference.varying.posterior import RMS_DRAWS, PixelMaps, template_maps
from dustsep.likelihood.design import REGION, band_rows
from dustsep.likelihood.polarised import solve_planes
from dustsep.model.laws import SCALE
from dustsep.model.sky_model import SkyModel
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import BLOCK

_PIECE = 1 << 11


Solver = Callable[[slice], PixelMaps]  # from some whole blocks of pixels to their maps


class MapPiece(NamedTuple):
    """Maps and their draws by name, with NaN where the pixel was not solved; and the residuals."""

    maps: dict[str, Array]
    draws: dict[str, Array]
    band_sums: (
        Array  # over the region: (n, Σr, Σr², Σs, Σs²) by plane and band, s being dust + residual r
    )
    # (plane; dust + residual, residual, variance; band; coarse pixel), in each band's unit with its gain.
    coarse: Array


def _pieces(part: slice, at_least: int = 1) -> list[slice]:
    stop, size = -(-part.stop // BLOCK) * BLOCK, max(_PIECE, at_least)
    return [slice(start, min(start + size, stop)) for start in range(part.start, stop, size)]


def _joined(problem: Problem, part: slice, pieces: list[Array]) -> Array:
    values = np.concatenate(pieces, axis=-1)[..., : part.stop - part.start]
    return np.where(problem.pixels.flags[part] > 0, values, np.nan)


def emission(sky: SkyModel, matrix: Array, sources: Array) -> tuple[Array, Array]:
    """The model's dust, and all else with the monopoles, over (plane, band, pixel) with gains applied."""
    is_dust = np.append(sky.is_dust, False)
    return matrix[is_dust].T @ sources[:, is_dust], matrix[~is_dust].T @ sources[:, ~is_dust]


@dataclass(frozen=True, eq=False)
class ConstantMaps:
    """The `Solver` of a fit whose spectra are constant. `drawn` has a vector for each draw of the maps."""

    problem: Problem
    vector: Array
    errors: Errors
    drawn: Array
    seed: int

    @property
    def units(self) -> dict[str, str]:
        """The unit of each map."""
        return self.problem.sky.map_units

    @property
    def rows(self) -> list[str]:
        """The names of the amplitude maps."""
        return self.problem.sky.holdings.names

    @cached_property
    def _matrices(self) -> list[Array]:
        sky = self.problem.sky
        return [sky.matrix(each)[:, : sky.main_count] for each in (self.vector, *self.drawn)]

    @cached_property
    def _drawn_moves(self) -> Array:
        moves = self.errors.map_moves
        return np.tensordot(
            stream(self.seed, "moves").standard_normal((RMS_DRAWS, len(moves))), moves, 1
        )

    def _solve(self, part: slice) -> tuple[Array, Array]:
        """The sources over (plane, row, pixel), and the amplitudes' variances from noise."""
        amplitudes, variances = self.problem.exact.amplitudes(self._matrices[0], part)
        return self.problem.sky.holdings.sources(
            amplitudes, self.problem.pixels.maps, part
        ), variances

    def noise_roots(self, part: slice) -> Array:
        """Return the amplitudes' noise over (row, cause, pixel), for independent unit causes."""
        problem = self.problem
        return solve_planes(problem.pixels, problem.sky.holdings, self._matrices[0], part).details

    def parameter_changes(self, part: slice) -> Array:
        """Return draws of the amplitudes' errors from the fitted parameters, over (row, draw, pixel)."""
        sources, places = self._solve(part)[0], self.problem.sky.holdings.amplitudes
        return np.array(
            [self._drawn_moves[:, plane, row] @ sources[plane] for plane, row in places]
        )

    def responses(self, part: slice) -> Array:
        """Return what each band reads of each free component, over (component, band, pixel)."""
        own = self._matrices[0][: len(self.problem.sky.free), :, None]
        return np.broadcast_to(own, (*own.shape[:2], part.stop - part.start))

    def _template_maps(self, part: slice) -> dict[str, Array]:
        """Each has an rms if its scale was fitted, or if its map was found to err."""
        sky, errors = self.problem.sky, self.errors.quoted.copy()
        for cause in self.errors.misfit.causes:
            if cause.is_template:
                place = sky.parameters.names.index(f"{sky.order[cause.source]}_{SCALE}")
                errors[place] = np.hypot(errors[place], cause.size * self.vector[place])
        return template_maps(
            sky, self.problem.pixels.maps, part, *map(sky.parameters.named, (self.vector, errors))
        )

    def __call__(self, part: slice) -> PixelMaps:
        """Return the best amplitudes, their rms with every error included, and their draws."""
        problem, sky, (matrix, *drawn) = self.problem, self.problem.sky, self._matrices
        (sources, variances), places = self._solve(part), tuple(sky.holdings.amplitudes.T)
        added = np.einsum("skip,sip->skp", self.errors.map_covariance @ sources[:, None], sources)
        rms = np.sqrt(variances * self.errors.misfit.noise_factor + np.maximum(added[places], 0))
        maps = dict(zip(self.rows, sources[places], strict=True))
        maps |= {f"{name}_rms": own for name, own in zip(self.rows, rms, strict=True)}
        draws = np.empty((len(self.rows), len(drawn), sources.shape[2]), np.float32)
        for draw, own in enumerate(drawn):
            random = stream(self.seed, "amplitudes", draw, part.start)
            draws[:, draw] = problem.exact.amplitudes(own, part, random)[0]
        if problem.pixels.correlations.size:  # otherwise it follows from the residuals
            maps["chi2"] = solve_planes(problem.pixels, sky.holdings, matrix, part).chi2
        return PixelMaps(
            maps | self._template_maps(part),
            dict(zip(self.rows, draws, strict=True)),
            *emission(sky, matrix, sources),
        )


def _best_piece(problem: Problem, solved: PixelMaps, part: slice, children: int) -> MapPiece:
    planes = map(problem.pixels.plane, range(len(solved.dust)))
    data, weight = map(np.vstack, zip(*(band_rows(each, part) for each in planes), strict=True))
    cleaned = data - solved.other.reshape(data.shape)
    residual = cleaned - solved.dust.reshape(data.shape)
    chi2 = np.einsum("bp,bp,bp->p", weight, residual, residual)
    present = (weight > 0) & (problem.pixels.flags[part] > 0)
    counts = present & (problem.pixels.flags[part] & REGION > 0)
    sums = [counts.sum(axis=1)]
    for values in (np.where(counts, residual, 0), np.where(counts, cleaned, 0)):
        sums += [values.sum(axis=1), np.einsum("bp,bp->b", values, values)]
    rows = [
        present,
        np.where(present, cleaned, 0),
        np.where(present, residual, 0),
        present / np.where(present, weight, 1),
    ]
    members, *totals = (row.reshape(len(row), -1, children) @ np.ones(children) for row in rows)
    members[members == 0] = np.nan
    coarse = np.array(
        [totals[0] / members, totals[1] / members, totals[2] / members**2], np.float32
    )
    shape = solved.dust.shape[:2]
    return MapPiece(
        solved.maps | {"chi2": solved.maps.get("chi2", chi2)},
        solved.draws,
        np.reshape(sums, (-1, *shape)),
        coarse.reshape(3, *shape, -1).swapaxes(0, 1),
    )


def best_maps(problem: Problem, solver: Solver, part: slice, coarse_nside: int) -> MapPiece:
    """A solver's maps on a range of pixels, with χ² and the residuals."""
    children, count = (problem.group.nside // coarse_nside) ** 2, part.stop - part.start
    pieces = problem.team.map(
        lambda span: _best_piece(problem, solver(span), span, children), _pieces(part, children)
    )

    def joined(name: str, own: list[dict[str, Array]]) -> Array:
        values = [each[name] for each in own]
        is_known = (
            name.removesuffix("_rms") in problem.sky.template_maps
        )  # even where bands are missing
        return np.hstack(values)[:count] if is_known else _joined(problem, part, values)

    return MapPiece(
        {name: joined(name, [each.maps for each in pieces]) for name in pieces[0].maps},
        {name: joined(name, [each.draws for each in pieces]) for name in pieces[0].draws},
        np.sum([piece.band_sums for piece in pieces], axis=0),
        np.concatenate([piece.coarse for piece in pieces], axis=-1)[..., : count // children],
    )


def efficiency(band_sums: Array) -> Array:
    """1 - var(residual) / var(data less every term but dust), for each band."""
    n, r, rr, s, ss = band_sums
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(1 - (n * rr - r * r) / (n * ss - s * s))


def coarse_maps(problem: Problem, vector: Array, nside: int) -> Iterator[Array]:
    """Best-fit amplitudes averaged down to `nside`, in order of pixel."""
    matrix, children = problem.sky.matrix(vector), (problem.group.nside // nside) ** 2
    for part in sphere.chunks(problem.group.pixel_count, max(sphere.CHUNK, children)):
        pieces = problem.team.map(
            lambda span: problem.exact.amplitudes(matrix, span)[0], _pieces(part)
        )
        yield sphere.average_children(_joined(problem, part, pieces), children)
