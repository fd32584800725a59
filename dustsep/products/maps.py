"""The maps of a fitted point, made a piece at a time so that any sky streams."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dustsep.inference.errors import Errors
from dustsep.inference.problem import Problem
from dustsep.likelihood.amplitudes import amplitudes
from dustsep.likelihood.design import REGION, Pixels, band_rows
from dustsep.model.laws import QUADRUPOLE, SCALE
from dustsep.model.sky_model import SkyModel
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import BLOCK

_PIECE = 1 << 11


class MapPiece(NamedTuple):
    """Over (component, pixel) or pixel, with NaN where the pixel was not solved."""

    amplitude: Array
    rms: Array
    chi2: Array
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


def _best_piece(
    problem: Problem, matrix: Array, errors: Errors, part: slice, children: int
) -> MapPiece:
    amplitude, variance = amplitudes(problem.pixels, problem.exact.design(matrix), part)
    data, weight = band_rows(problem.pixels, part)
    sources = sources_of(problem.sky, problem.pixels, amplitude, part)
    variance *= errors.misfit.noise_factor
    variance += np.maximum(np.einsum("kip,ip->kp", errors.map_covariance @ sources, sources), 0)
    dust, other = emission(problem.sky, matrix, sources)
    cleaned = data - other
    residual = cleaned - dust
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
    return MapPiece(amplitude, np.sqrt(variance), chi2, np.array(sums), coarse)


def best_maps(
    problem: Problem, vector: Array, errors: Errors, part: slice, coarse_nside: int
) -> MapPiece:
    """Best-fit amplitudes, their rms with every error included, χ², and residuals."""
    matrix, children = (
        problem.sky.matrix(vector)[:, : problem.sky.main_count],
        (problem.group.nside // coarse_nside) ** 2,
    )
    spans = _pieces(part, children)
    pieces = problem.team.map(
        lambda span: _best_piece(problem, matrix, errors, span, children), spans
    )
    amplitude, rms, chi2 = (_joined(problem, part, [p[i] for p in pieces]) for i in range(3))
    coarse = np.concatenate([piece.coarse for piece in pieces], axis=-1)[
        ..., : (part.stop - part.start) // children
    ]
    return MapPiece(
        amplitude, rms, chi2, np.sum([piece.band_sums for piece in pieces], axis=0), coarse
    )


def efficiency(band_sums: Array) -> Array:
    """1 - var(residual) / var(data less every term but dust), for each band."""
    n, r, rr, s, ss = band_sums
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(1 - (n * rr - r * r) / (n * ss - s * s))


def drawn_maps(problem: Problem, vector: Array, part: slice, seed: int, draw: int) -> Array:
    """Amplitudes drawn given one vector of parameters, over (component, pixel)."""
    design = problem.exact.design(problem.sky.matrix(vector))

    def piece(span: slice) -> Array:
        random = stream(seed, "amplitudes", draw, span.start)
        return amplitudes(problem.pixels, design, span, random=random)[0]

    return _joined(problem, part, problem.team.map(piece, _pieces(part)))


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
