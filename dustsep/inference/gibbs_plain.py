"""The hot/cold paper's own sampler, its Eqs. 3 to 5: amplitudes, then gains, then monopoles.

The common 857 GHz gain trades against the dust maps, so this chain barely moves along it. It is a
cross-check of the blocked sampler.
"""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dustsep.cluster.team import SERIAL
from dustsep.inference.gibbs import ComponentSampler, Posterior
from dustsep.inference.problem import Problem
from dustsep.kernels.jit import kernel
from dustsep.kernels.lanes import WIDTH, has_bits, load, scratch, total, where, zeros
from dustsep.likelihood.amplitudes import scatter_amplitudes
from dustsep.likelihood.design import GAIN, MONOPOLE, Design, Pixels
from dustsep.likelihood.pixel_pass import OWN_MASKS
from dustsep.likelihood.pixel_solve import ROW, new_solution, signal, solve
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import sphere

_PIECE = 1 << 14
_DISPERSION = 3.0  # of a chain's start, in σ of the blocked sampler


class GibbsPlain(ComponentSampler):
    kind: Literal["gibbs_plain"] = "gibbs_plain"
    warmup: Annotated[int, Field(ge=0, le=10_000_000)] = 500


@kernel
def _drawn_sums(pixels: Pixels, design: Design, first: int, normals: Array) -> Array:
    """Draw amplitudes. For each band, with s the model less its monopole and r the residual, return
    Σws², Σwsr over the gain mask and Σw, Σws, Σwr over the monopole mask."""
    bands, block = len(design.gain), pixels.blocks.shape[3]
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
                pixels.blocks,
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


def _draw(precision: Array, pull: Array, oversampling: float, random: np.random.Generator) -> Array:
    root = np.linalg.cholesky(precision)
    return np.linalg.solve(
        root.T,
        np.linalg.solve(root, pull) + np.sqrt(oversampling) * random.standard_normal(len(pull)),
    )


def plain_chain(
    problem: Problem, blocked: Posterior, settings: GibbsPlain, seed: int, chain: int
) -> Array:
    """Draws of θ. Low-resolution bands join the last two steps through their Gaussian approximation."""
    sky = problem.sky
    calibrator = blocked.calibrator
    random = stream(seed, "plain", chain)
    bands = len(sky.bands)
    gains = len(sky.bands) + np.arange(len(sky.gain_bands))
    monopoles = np.flatnonzero(sky.has_free_monopole)
    low_hessian = np.zeros((len(blocked.theta),) * 2)
    low_gradient = np.zeros(len(blocked.theta))
    oversampling = problem.group.noise_oversampling
    if low := problem.skies[1:]:
        low_gradient = calibrator.sweep(low, blocked.theta, SERIAL, OWN_MASKS).gradient
        low_hessian = calibrator.curvature(low, blocked.theta, MONOPOLE, SERIAL).hessian
    theta = (
        blocked.theta + _DISPERSION * random.standard_normal(len(blocked.spread)) @ blocked.spread
    )
    parts = list(sphere.chunks(len(problem.pixels.flags), _PIECE))
    draws = np.empty((settings.warmup + settings.draws, len(theta)))
    streams = [stream(seed, "plain", chain, part.start) for part in parts]
    for draw in draws:
        design, sums = calibrator.design(theta), np.zeros((bands, 5))

        def piece(index: int, design: Design = design) -> Array:
            normals = streams[index].standard_normal(
                (len(sky.free), parts[index].stop - parts[index].start)
            )
            return _drawn_sums(problem.pixels, design, parts[index].start, normals)

        sums[: sky.main_count] = problem.team.total_of(piece, len(parts), (sky.main_count, 5))
        squares, by_gain, weights, models, pulls = sums.T
        own, fitted = theta[gains], sky.gain_bands
        low_pull = -(low_gradient + low_hessian @ (theta - blocked.theta))
        precision = np.diag(squares[fitted] / own**2) + low_hessian[np.ix_(gains, gains)]
        theta[gains] += (
            change := _draw(
                precision, by_gain[fitted] / own + low_pull[gains], oversampling, random
            )
        )
        pulls[fitted] -= models[fitted] * change / own
        low_pull = -(low_gradient + low_hessian @ (theta - blocked.theta))
        precision = np.diag(weights[monopoles]) + low_hessian[np.ix_(monopoles, monopoles)]
        theta[monopoles] += _draw(
            precision, (pulls + low_pull[:bands])[monopoles], oversampling, random
        )
        draw[:] = theta
    return (
        blocked.theta
        + (draws[settings.warmup :] - blocked.theta) @ blocked.levelled
        + blocked.level_scatter(settings.draws, random)
    )
