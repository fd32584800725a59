"""The hot/cold paper's own sampler, its Eqs. 3 to 5: amplitudes, then gains, then monopoles.

The common 857 GHz gain trades against the dust maps, so this chain barely moves along it. It is a
cross-check of the blocked sampler.
"""

from dataclasses import replace

import numpy as np

from dustsep.inference.best import Conditional
from dustsep.inference.objective import Objective
from dustsep.inference.problem import Problem
from dustsep.inference.settings import ComponentSampler
from dustsep.kernels.jit import kernel
from dustsep.kernels.lanes import WIDTH, has_bits, load, scratch, total, where, zeros
from dustsep.likelihood.amplitudes import scatter_amplitudes
from dustsep.likelihood.design import GAIN, MONOPOLE, Design, Pixels, band_rows
from dustsep.likelihood.pixel_solve import ROW, new_solution, signal, solve
from dustsep.likelihood.polarised import noise_precisions
from dustsep.model.parameters import Space
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import sphere

_PIECE = 1 << 14
_DISPERSION = 3.0  # of a chain's start, in σ of the blocked sampler


@kernel
def _drawn_sums(pixels: Pixels, design: Design, first: int, normals: Array) -> Array:
    """Draw amplitudes. For each band, with s the model less its monopole and r the residual, return
    Σws², Σwsr over the gain mask and Σw, Σws, Σwr over the monopole mask."""
    bands, block = len(design.monopole), pixels.planes.shape[4]
    solution = new_solution(scratch(bands), scratch(bands))
    scaled = scratch(ROW)
    sums = zeros(5 * bands)
    for offset in range(0, normals.shape[1], WIDTH):
        start = first + offset
        solve(pixels, design, start, solution)
        scatter_amplitudes(design, solution, normals, offset, scaled)
        in_gain = has_bits(pixels.flags, start, GAIN)
        in_monopole = has_bits(pixels.flags, start, MONOPOLE)
        for band in range(bands):
            data = load(
                pixels.planes,
                (start - start % block) * 2 * bands + 2 * block * band + start % block,
            )
            model, weight = signal(design, solution, band), solution.weight[band]
            pull = weight * (data - design.monopole[band] - model)
            sums[5 * band] += where(in_gain, weight * model * model, 0.0)
            sums[5 * band + 1] += where(in_gain, pull * model, 0.0)
            sums[5 * band + 2] += where(in_monopole, weight, 0.0)
            sums[5 * band + 3] += where(in_monopole, weight * model, 0.0)
            sums[5 * band + 4] += where(in_monopole, pull, 0.0)
    totals = np.empty((bands, 5))
    for index in range(5 * bands):
        totals[index // 5, index % 5] = total(sums[index])
    return totals


def _polarised_sums(
    problem: Problem, matrix: Array, part: slice, random: np.random.Generator
) -> Array:
    """As `_drawn_sums`, for several planes. The monopoles are those of the first."""
    pixels, matrix = problem.pixels, matrix[:, : problem.sky.main_count]
    drawn = problem.exact.amplitudes(matrix, part, random)[0]
    sources = problem.sky.holdings.sources(drawn, pixels.maps, part)
    sources[..., pixels.flags[part] == 0] = 0
    data = np.array([band_rows(pixels.plane(plane), part)[0] for plane in range(len(sources))])
    models, residuals = matrix[:-1].T @ sources[:, :-1], data - matrix.T @ sources
    precisions = noise_precisions(pixels.planes, pixels.correlations, part).swapaxes(0, 1)
    weighted, pulls = (np.einsum("bpst,tbp->sbp", precisions, each) for each in (models, residuals))
    in_gain, in_monopole = (pixels.flags[part] & bit > 0 for bit in (GAIN, MONOPOLE))
    by_gain = [(each * models).sum(axis=0) @ in_gain for each in (weighted, pulls)]
    by_monopole = [each @ in_monopole for each in (precisions[..., 0, 0], weighted[0], pulls[0])]
    return np.transpose(by_gain + by_monopole)


def _draw(precision: Array, pull: Array, random: np.random.Generator) -> Array:
    root = np.linalg.cholesky(precision)
    return np.linalg.solve(root.T, np.linalg.solve(root, pull) + random.standard_normal(len(pull)))


def _other_terms(problem: Problem, space: Space, best: Array) -> tuple[Array, Array]:
    """The gradient and curvature of the priors and of any low-resolution bands, at the best point."""
    position, exact = space.position(best[None]), problem.exact
    if len(exact.skies) == 1:
        return space.precision * (position[0] - space.mean), np.diag(space.precision)
    low = replace(exact, skies=exact.skies[1:], layouts=exact.layouts[1:])
    on_gains, on_monopoles = (
        Objective(problem.sky, low.on(mask), space, best, problem.oversampling)(position)
        for mask in (GAIN, MONOPOLE)
    )
    is_gain = np.arange(len(space)) < len(problem.sky.gain_bands)
    return np.where(
        is_gain, on_gains.gradient[0], on_monopoles.gradient[0]
    ), on_monopoles.curvature[0]


def plain_chain(
    problem: Problem, blocked: Conditional, settings: ComponentSampler, seed: int, chain: int
) -> Array:
    """Draws of the whole vector. Low-resolution bands join through their Gaussian approximation."""
    sky, layout, best = problem.sky, problem.sky.parameters, blocked.fit.vector
    fitted = sky.gain_bands
    space = Space(layout, layout.places("gain") + layout.places("monopole"))
    gains, monopoles, bands = slice(len(fitted)), slice(len(fitted), None), sky.has_free_monopole
    gradient, curvature = _other_terms(problem, space, best)
    random, responses = stream(seed, "plain", chain), sky.responses(best[None])
    centre = space.position(best)
    position = space.position(
        best + _DISPERSION * random.standard_normal(len(blocked.steps)) @ blocked.steps
    )
    parts = list(sphere.chunks(len(problem.pixels.flags), _PIECE))
    streams = [stream(seed, "plain", chain, part.start) for part in parts]
    draws, sums = (
        np.empty((settings.warmup + settings.draws, len(space))),
        np.zeros((len(sky.bands), 5)),
    )
    for draw in draws:
        matrix = sky.matrix(space.vectors(position[None], best), responses)[0]

        def piece(index: int, matrix: Array = matrix) -> Array:
            if len(problem.pixels.planes) > 1:
                return _polarised_sums(problem, matrix, parts[index], streams[index])
            normals = streams[index].standard_normal(
                (len(sky.free), parts[index].stop - parts[index].start)
            )
            return _drawn_sums(
                problem.pixels, problem.exact.design(matrix), parts[index].start, normals
            )

        sums[: sky.main_count] = problem.team.total_of(piece, len(parts), (sky.main_count, 5))
        squares, by_gain, weights, models, pulls = sums.T / problem.oversampling
        own, other = position[gains].copy(), gradient + curvature @ (position - centre)
        precision = np.diag(squares[fitted] / own**2) + curvature[gains, gains]
        drawn = own + _draw(precision, by_gain[fitted] / own - other[gains], random)
        if ((space.low[gains] < drawn) & (drawn < space.high[gains])).all():
            position[gains] = drawn
        pulls[fitted] -= models[fitted] * (position[gains] / own - 1)
        other = gradient + curvature @ (position - centre)
        precision = np.diag(weights[bands]) + curvature[monopoles, monopoles]
        position[monopoles] += _draw(precision, pulls[bands] - other[monopoles], random)
        draw[:] = position
    vectors = space.vectors(draws[settings.warmup :], best)
    levelled = np.vstack(
        [problem.levels.follow(vectors[part], best) for part in sphere.chunks(len(vectors), 1024)]
    )
    return (
        levelled
        + random.standard_normal((len(vectors), len(blocked.level_steps))) @ blocked.level_steps
    )
