"""The maps of a fitted point, made a piece at a time so that any sky streams."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dustsep.inference.errors import Errors
from dustsep.inference.problem import Problem
from dustsep.inference.varying.posterior import PixelMaps
from dustsep.likelihood.amplitudes import amplitudes
from dustsep.likelihood.design import REGION, Pixels, band_rows
from dustsep.model.laws import QUADRUPOLE, SCALE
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
    band_sums: Array  # over the region: (n, Σr, Σr², Σs, Σs²) by band, s being dust + residual r
    # (dust + residual, residual, variance; band; coarse pixel), in each band's unit with its gain.
    coarse: Array


def _pieces(part: slice, at_least: int = 1) -> list[slice]:
    stop, size = -(-part.stop // BLOCK) * BLOCK, max(_PIECE, at_least)
    return [slice(start, min(start + size, stop)) for start in range(part.start, stop, size)]


def _joined(problem: Problem, part: slice, pieces: list[Array]) -> Array:
    values = np.concatenate(pieces, axis=-1)[..., : part.stop - part.start]
    return np.where(problem.pixels.flags[part] > 0, values, np.nan)


def sources_of(sky: SkyModel, pixels: Pixels, amplitude: Array, part: slice) -> Array:
    """What the mixing matrix multiplies in some pixels: the amplitudes, the templates and 1."""
    return np.vstack(
        [amplitude, pixels.maps[list(sky.template_rows), part], np.ones(amplitude.shape[1])]
    )


def emission(sky: SkyModel, matrix: Array, sources: Array) -> tuple[Array, Array]:
    """The model's dust, and all else with the monopoles, over (band, pixel) with gains applied."""
    is_dust = np.append(sky.is_dust, False)
    return matrix[is_dust].T @ sources[is_dust], matrix[~is_dust].T @ sources[~is_dust]


def template_maps(problem: Problem, vector: Array, part: slice) -> dict[str, Array]:
    """Each of the user's templates, times the entry of a vector that is in the place of its scale."""
    values = problem.sky.parameters.named(vector)
    return {
        name: problem.group.maps[template.row, part] * (template.factor * values[f"{name}_{SCALE}"])
        for name, template in problem.sky.templates.items()
        if name != QUADRUPOLE
    }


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
        return {name: law.unit for name, law in self.problem.sky.components.items()}

    @cached_property
    def _matrices(self) -> list[Array]:
        sky = self.problem.sky
        return [sky.matrix(each)[:, : sky.main_count] for each in (self.vector, *self.drawn)]

    def _template_errors(self, part: slice) -> dict[str, Array]:
        """The rms of each template component whose scale was fitted, or whose map was found to err."""
        sky, errors = self.problem.sky, self.errors.quoted.copy()
        for cause in self.errors.misfit.causes:
            if cause.is_template:
                place = sky.parameters.names.index(f"{sky.order[cause.source]}_{SCALE}")
                errors[place] = np.hypot(errors[place], cause.size * self.vector[place])
        named = sky.parameters.named(errors)
        return {
            f"{name}_rms": np.abs(values)
            for name, values in template_maps(self.problem, errors, part).items()
            if named[f"{name}_{SCALE}"]
        }

    def __call__(self, part: slice) -> PixelMaps:
        """Return the best amplitudes, their rms with every error included, and their draws."""
        problem, sky, (matrix, *drawn) = self.problem, self.problem.sky, self._matrices
        amplitude, variance = amplitudes(problem.pixels, problem.exact.design(matrix), part)
        sources = sources_of(sky, problem.pixels, amplitude, part)
        variance *= self.errors.misfit.noise_factor
        variance += np.maximum(
            np.einsum("kip,ip->kp", self.errors.map_covariance @ sources, sources), 0
        )
        maps = dict(zip(sky.free, amplitude, strict=True))
        maps |= {f"{name}_rms": rms for name, rms in zip(sky.free, np.sqrt(variance), strict=True)}
        maps |= template_maps(problem, self.vector, part) | self._template_errors(part)
        draws = np.empty((len(sky.free), len(drawn), amplitude.shape[1]), np.float32)
        for draw, own in enumerate(drawn):
            random = stream(self.seed, "amplitudes", draw, part.start)
            draws[:, draw] = amplitudes(
                problem.pixels, problem.exact.design(own), part, random=random
            )[0]
        return PixelMaps(
            maps, dict(zip(sky.free, draws, strict=True)), *emission(sky, matrix, sources)
        )


def _best_piece(problem: Problem, solved: PixelMaps, part: slice, children: int) -> MapPiece:
    data, weight = band_rows(problem.pixels, part)
    cleaned = data - solved.other
    residual = cleaned - solved.dust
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
    return MapPiece(solved.maps | {"chi2": chi2}, solved.draws, np.array(sums), coarse)


def best_maps(problem: Problem, solver: Solver, part: slice, coarse_nside: int) -> MapPiece:
    """A solver's maps on a range of pixels, with χ² and the residuals."""
    children, count = (problem.group.nside // coarse_nside) ** 2, part.stop - part.start
    pieces = problem.team.map(
        lambda span: _best_piece(problem, solver(span), span, children), _pieces(part, children)
    )

    def joined(name: str, own: list[dict[str, Array]]) -> Array:
        values = [each[name] for each in own]
        is_known = (
            name.removesuffix("_rms") in problem.sky.templates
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
    design, children = (
        problem.exact.design(problem.sky.matrix(vector)),
        (problem.group.nside // nside) ** 2,
    )
    for part in sphere.chunks(problem.group.pixel_count, max(sphere.CHUNK, children)):
        pieces = problem.team.map(
            lambda span: amplitudes(problem.pixels, design, span)[0], _pieces(part)
        )
        yield sphere.average_children(_joined(problem, part, pieces), children)
