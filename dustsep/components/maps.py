"""The maps of a fitted point, made a piece at a time so that any sky streams."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dustsep.components.amplitudes import amplitudes
from dustsep.components.design import REGION, Design
from dustsep.components.gibbs import Posterior
from dustsep.components.moments import unblock
from dustsep.components.problem import Problem
from dustsep.physics.emission import Dust
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import BLOCK

_PIECE = 1 << 13


class MapPiece(NamedTuple):
    """Over (component, pixel) or pixel, with NaN where the pixel was not solved."""

    amplitude: Array
    rms: Array
    chi2: Array
    band_sums: Array  # over the region: (n, Σr, Σr², Σs, Σs²) by band, s being dust + residual r


def _pieces(problem: Problem, part: slice) -> list[slice]:
    stop = -(-part.stop // BLOCK) * BLOCK
    return [slice(start, min(start + _PIECE, stop)) for start in range(part.start, stop, _PIECE)]


def _joined(problem: Problem, part: slice, pieces: list[Array]) -> Array:
    values = np.concatenate(pieces, axis=-1)[..., : part.stop - part.start]
    return np.where(problem.pixels.flags[part] > 0, values, np.nan)


def emission(
    problem: Problem, design: Design, amplitude: Array, part: slice
) -> tuple[Array, Array]:
    """The model's dust, and all else with the monopoles, over (band, pixel) with gains applied."""
    sky = problem.sky
    maps = np.vstack([amplitude, problem.pixels.maps[list(design.templates), part]])
    response = np.hstack([design.response[:, np.argsort(design.free)], design.template_response])
    is_dust = np.array([isinstance(sky.components[n], Dust) for n in sky.free + sky.templated])
    other = response[:, ~is_dust] @ maps[~is_dust] + design.monopole[:, None]
    return response[:, is_dust] @ maps[is_dust], other


def _best_piece(problem: Problem, posterior: Posterior, design: Design, part: slice) -> MapPiece:
    amplitude, variance = amplitudes(problem.pixels, design, part, spread=posterior.spread)
    blocks = problem.pixels.blocks[part.start // BLOCK : part.stop // BLOCK]
    dust, other = emission(problem, design, amplitude, part)
    cleaned, weight = unblock(blocks, 0) - other, unblock(blocks, 1)
    residual = cleaned - dust
    chi2 = np.einsum("bp,bp,bp->p", weight, residual, residual)
    counts = (weight > 0) & (problem.pixels.flags[part] & REGION > 0)
    sums = [counts.sum(axis=1)]
    for values in (np.where(counts, residual, 0), np.where(counts, cleaned, 0)):
        sums += [values.sum(axis=1), np.einsum("bp,bp->b", values, values)]
    return MapPiece(amplitude, np.sqrt(variance), chi2, np.array(sums))


def best_maps(problem: Problem, posterior: Posterior, part: slice) -> MapPiece:
    """Best-fit amplitudes, their rms with that of the gains and monopoles, and χ²."""
    design = posterior.design
    pieces = problem.team.map(
        lambda piece: _best_piece(problem, posterior, design, piece), _pieces(problem, part)
    )
    amplitude, rms, chi2 = (_joined(problem, part, [p[i] for p in pieces]) for i in range(3))
    return MapPiece(amplitude, rms, chi2, np.sum([piece.band_sums for piece in pieces], axis=0))


def efficiency(band_sums: Array) -> Array:
    """1 - var(residual) / var(data less every term but dust), for each band."""
    n, r, rr, s, ss = band_sums
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(1 - (n * rr - r * r) / (n * ss - s * s))


def drawn_maps(problem: Problem, posterior: Posterior, part: slice, seed: int, draw: int) -> Array:
    """Amplitudes drawn given one of the draws of the gains and monopoles."""
    chains, length, _ = posterior.draws.shape
    design = posterior.calibrator.design(posterior.draws[draw % chains, draw // chains % length])

    def piece(span: slice) -> Array:
        random = stream(seed, "amplitudes", draw, span.start)
        return amplitudes(problem.pixels, design, span, random=random)[0]

    return _joined(problem, part, problem.team.map(piece, _pieces(problem, part)))


def coarse_maps(problem: Problem, design: Design, nside: int) -> Iterator[Array]:
    """Best-fit amplitudes averaged down to `nside`, in order of pixel."""
    children = (problem.group.nside // nside) ** 2
    for part in sphere.chunks(problem.group.pixel_count, max(sphere.CHUNK, children)):
        pieces = problem.team.map(
            lambda span: amplitudes(problem.pixels, design, span)[0], _pieces(problem, part)
        )
        yield sphere.average_children(_joined(problem, part, pieces), children)
