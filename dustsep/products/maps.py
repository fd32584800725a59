"""The maps of a fitted point, made a piece at a time so that any sky streams."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dustsep.inference.gibbs import Posterior
from dustsep.inference.problem import Problem
from dustsep.likelihood.amplitudes import amplitudes
from dustsep.likelihood.compression import band_rows
from dustsep.likelihood.design import REGION, Design, Pixels
from dustsep.model.laws import Dust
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


def emission(
    problem: Problem, design: Design, amplitude: Array, part: slice, pixels: Pixels | None = None
) -> tuple[Array, Array]:
    """The model's dust, and all else with the monopoles, over (band, pixel) with gains applied."""
    sky = problem.sky
    maps = np.vstack([amplitude, (pixels or problem.pixels).maps[list(design.templates), part]])
    response = np.hstack([design.response[:, np.argsort(design.free)], design.template_response])
    is_dust = np.array([isinstance(sky.components[n], Dust) for n in sky.free + sky.templated])
    other = response[:, ~is_dust] @ maps[~is_dust] + design.monopole[:, None]
    return response[:, is_dust] @ maps[is_dust], other


def _amplitude_and_variance(
    problem: Problem, posterior: Posterior, design: Design, part: slice
) -> tuple[Array, Array]:
    if not posterior.variations:
        spread = np.ascontiguousarray(posterior.spread[:, problem.sky.main_places])
        return amplitudes(problem.pixels, design, part, spread=spread)
    amplitude, variance = amplitudes(problem.pixels, design, part)
    for _, drawn in posterior.variations:
        variance += (amplitudes(problem.pixels, drawn, part)[0] - amplitude) ** 2 / len(
            posterior.variations
        )
    return amplitude, variance


def _best_piece(
    problem: Problem, posterior: Posterior, design: Design, part: slice, children: int
) -> MapPiece:
    amplitude, variance = _amplitude_and_variance(problem, posterior, design, part)
    data, weight = band_rows(problem.pixels, part)
    dust, other = emission(problem, design, amplitude, part)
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


def best_maps(problem: Problem, posterior: Posterior, part: slice, coarse_nside: int) -> MapPiece:
    """Best-fit amplitudes, their rms with that of the gains and monopoles, χ², and residuals."""
    design, children = posterior.design, (problem.group.nside // coarse_nside) ** 2
    spans = _pieces(part, children)
    pieces = problem.team.map(
        lambda span: _best_piece(problem, posterior, design, span, children), spans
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


def drawn_maps(problem: Problem, posterior: Posterior, part: slice, seed: int, draw: int) -> Array:
    """Amplitudes drawn given one of the draws of the gains and monopoles."""
    chains, length, _ = posterior.draws.shape
    design = posterior.calibrator.design(posterior.draws[draw % chains, draw // chains % length])
    if posterior.variations:
        design = posterior.variations[draw % len(posterior.variations)][1]

    def piece(span: slice) -> Array:
        random = stream(seed, "amplitudes", draw, span.start)
        return amplitudes(problem.pixels, design, span, random=random)[0]

    return _joined(problem, part, problem.team.map(piece, _pieces(part)))


def coarse_maps(problem: Problem, design: Design, nside: int) -> Iterator[Array]:
    """Best-fit amplitudes averaged down to `nside`, in order of pixel."""
    children = (problem.group.nside // nside) ** 2
    for part in sphere.chunks(problem.group.pixel_count, max(sphere.CHUNK, children)):
        pieces = problem.team.map(
            lambda span: amplitudes(problem.pixels, design, span)[0], _pieces(part)
        )
        yield sphere.average_children(_joined(problem, part, pieces), children)
