"""The blocked Gibbs chain that runs at every grid point and at the best point.

One block draws the gains and monopoles with the amplitudes integrated out: Gaussian proposals, and
a Metropolis test on the compressed sky. The other draws the amplitudes given them. The chain needs
only their zero levels, so it never reads a pixel; `products.maps` draws whole maps.
"""

from typing import NamedTuple

import numpy as np

from dustsep.inference.zero_levels import ZeroLevels
from dustsep.kernels.algebra import multiply, pad, padded_zeros, transpose
from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import WIDTH, Lanes, load, repeat, store
from dustsep.likelihood.compressed import CompressedSky
from dustsep.likelihood.gain_skew import beyond_parabola
from dustsep.model.parameters import Space
from dustsep.sampling.streams import stream
from dustsep.settings import Array


class Chains(NamedTuple):
    """The chains of several points. A row is a fitted gain, and after those each band's monopole."""

    root: Array  # columns that are independent 1σ steps of the rows, with the zero levels applied
    held: Array  # (point, chain, draw): the number of a proposal, or -1 for the best values
    rms: Array  # (point, row)
    r_hat: Array  # the worst of any row, from split chains
    acceptance: Array


@inline
def _walk(excess: Array, thresholds: Array, held: Array) -> float:
    """Fill `held` for one point, and return the share of its proposals that were accepted."""
    (chains, draws), accepted = held.shape, 0
    for chain in range(chains):
        last, last_excess = -1, 0.0
        for draw in range(draws):
            step = chain * draws + draw
            if excess[step] < thresholds[step] + last_excess:
                last, last_excess, accepted = step, excess[step], accepted + 1
            held[chain, draw] = last
    return accepted / held.size


@inline
def _variances(proposals: Array, held: Array, start: int) -> tuple[Lanes, Lanes]:
    """For some columns of `proposals`, the variance in all, and that within halves of chains."""
    (chains, draws), half = held.shape, held.shape[1] // 2
    means = squared_means = within = repeat(0.0)
    for chain in range(chains):
        for first in (0, draws - half):
            total = squares = repeat(0.0)
            for draw in range(first, first + half):
                if held[chain, draw] >= 0:
                    value = load(proposals, held[chain, draw] * proposals.shape[1] + start)
                    total, squares = total + value, squares + value * value
            mean = total / half
            means, squared_means = means + mean, squared_means + mean * mean
            within += (squares - total * mean) / (half - 1) / (2 * chains)
    between = (squared_means - means * means / (2 * chains)) / (2 * chains - 1)
    return within * (half - 1) / half + between, within


@kernel
def _run(normals: Array, excess: Array, thresholds: Array, out: Chains) -> None:
    """`excess` is what each proposal's χ² has beyond that of the Gaussian that it was drawn from."""
    points, rows, columns = out.root.shape
    steps, proposals = padded_zeros(columns, rows), padded_zeros(normals.shape[1], rows)
    variance, within = np.empty(steps.shape[1]), np.empty(steps.shape[1])
    for point in range(points):
        out.acceptance[point] = _walk(excess[point], thresholds, out.held[point])
        transpose(out.root[point], steps)
        multiply(normals.T, steps, proposals)
        for start in range(0, rows, WIDTH):
            both = _variances(proposals, out.held[point], start)
            store(variance, start, both[0])
            store(within, start, both[1])
        for row in range(rows):
            first, r_hat = proposals[0, row], np.sqrt(variance[row] / within[row])
            out.rms[point, row] = np.sqrt(variance[row]) if np.isfinite(first) else np.nan
            if first != 0 and not r_hat <= out.r_hat[point]:
                out.r_hat[point] = r_hat


class Gibbs:
    """Every point uses the same random numbers, so that widths change smoothly along a scan."""

    def __init__(
        self,
        space: Space,
        levels: ZeroLevels,
        compressed: CompressedSky | None,
        oversampling: float,
        shape: tuple[int, int],
        seed: int,
    ) -> None:
        """`shape` is (chains, draws). Without a `compressed` sky, every proposal is accepted."""
        self.space, self.levels, self.sky = space, levels, levels.sky
        self.compressed, self.oversampling, self.shape = compressed, oversampling, shape
        randoms = [stream(seed, "gibbs", chain) for chain in range(shape[0])]
        normals = np.hstack(
            [r.standard_normal((len(space) + len(self.sky.free), shape[1])) for r in randoms]
        )
        self._normals = pad(normals)
        self._thresholds = 2 * np.concatenate([r.standard_exponential(shape[1]) for r in randoms])
        gains = len(self.sky.gain_bands)
        self._rows = np.append(
            np.arange(gains), gains + space.among(self.sky.parameters.monopole)[1]
        )
        # Where each row of the chains is in the vector of parameters.
        self.places = np.append(space.places[:gains], np.r_[self.sky.parameters.monopole])

    def _levelled(self, steps: Array, matrices: Array, gains: Array, moved: Array) -> Array:
        """Steps in the rows with the zero levels applied, and then those from the levels' noise.

        `moved` is what the zero levels have added to each point's monopoles.
        """
        sky, (data, known, _) = self.sky, self.levels.sampled
        free, count, bands, main = (
            len(sky.free),
            len(sky.gain_bands),
            sky.gain_bands,
            sky.main_count,
        )
        estimators = sky.estimators(matrices)
        by_step = np.zeros((len(matrices), free, count + len(sky.bands)))
        signals = data[:, bands] - known[:, -1:] * matrices[:, -1:, bands]
        by_step[..., :count] = -estimators[..., bands] * signals / gains[:, None]
        by_step[..., count : count + main] = -estimators * known[:, -1:]
        to_rows = np.zeros((len(matrices), by_step.shape[2], free))
        to_rows[:, count:] = (matrices[:, :free] * sky.has_free_monopole).swapaxes(
            1, 2
        ) @ self.levels.shifters(matrices)
        noise = self.levels.noise_roots(estimators).swapaxes(1, 2) * np.sqrt(self.oversampling)
        root = to_rows @ np.concatenate([by_step @ steps, noise], axis=2)
        from_steps = root[..., : steps.shape[2]]
        from_steps += steps
        from_steps[:, count + bands] += (moved[:, bands] / gains)[..., None] * steps[:, :count]
        return root

    def run(self, vectors: Array, matrices: Array, levelled: Array, spread: Array) -> Chains:
        """The chains about some solutions, with `Calibrator.spread` as their proposals."""
        count, gains = len(vectors), len(self.sky.gain_bands)
        steps = np.zeros((count, len(self.places), len(self.space)))
        steps[:, self._rows] = spread.swapaxes(1, 2)
        best = vectors[:, self.places[:gains], None]
        moved = (levelled - vectors)[:, self.sky.parameters.monopole]
        root = self._levelled(steps, matrices, best[..., 0], moved)
        excess = np.zeros((count, self._normals.shape[1]))
        if self.compressed and gains:
            steps[:, :gains] /= best
            normals = self._normals[: len(self.space)]
            excess = beyond_parabola(self.compressed, matrices, self.sky.gain_bands, steps, normals)
            excess /= self.oversampling
        drawn = best + root[:, :gains] @ self._normals
        is_outside = (drawn <= self.space.low[:gains, None]) | (
            drawn > self.space.high[:gains, None]
        )
        excess[is_outside.any(axis=1)] = np.inf
        held, rms = np.empty((count, *self.shape), int), np.empty(root.shape[:2])
        chains = Chains(root, held, rms, np.ones(count), np.zeros(count))
        _run(self._normals, excess, self._thresholds, chains)
        return chains

    def offsets(self, chains: Chains, point: int) -> Array:
        """How far one point's draws lie from its best values, over (chain, draw, row)."""
        held = chains.held[point]
        return np.where(held[..., None] >= 0, (chains.root[point] @ self._normals).T[held], 0)
