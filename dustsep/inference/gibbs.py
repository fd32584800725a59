"""The blocked Gibbs chain that runs at every grid point and at the best point.

One block draws the gains and monopoles with the amplitudes integrated out: Gaussian proposals, and
a Metropolis test on the compressed sky. The other draws the amplitudes given them. The chain needs
only their zero levels, so it never reads a pixel; `products.maps` draws whole maps.
"""

from typing import NamedTuple

import numpy as np

from dustsep.inference.zero_levels import ZeroLevels
from dustsep.kernels.jit import kernel
from dustsep.kernels.lanes import WIDTH
from dustsep.likelihood.compressed import CompressedSky
from dustsep.likelihood.gain_skew import beyond_parabola
from dustsep.model.parameters import Space
from dustsep.sampling.streams import stream
from dustsep.settings import Array


class Chains(NamedTuple):
    """The chains of several points. A row is a fitted gain, and after those each band's monopole."""

    offsets: Array  # (point, row, chain, draw): from the best values, with the zero levels applied
    rms: Array  # (point, row)
    r_hat: Array  # the worst of any row, from split chains
    acceptance: Array


@kernel
def _run(proposals: Array, excess: Array, thresholds: Array, out: Chains) -> None:
    """`excess` is what each proposal's χ² has beyond that of the Gaussian that it was drawn from."""
    points, rows, chains, draws = out.offsets.shape
    held, half = np.empty(chains * draws, np.int64), draws // 2
    for point in range(points):
        for step in range(chains * draws):
            last = held[step - 1] if step % draws else -1  # a chain starts at the best values
            is_accepted = excess[point, step] < thresholds[step] + (
                excess[point, last] if last >= 0 else 0
            )
            held[step] = step if is_accepted else last
            out.acceptance[point] += is_accepted / len(held)
        for row in range(rows):
            own, means, squared_means, within = proposals[point, row], 0.0, 0.0, 0.0
            for chain in range(chains):
                values = out.offsets[point, row, chain]
                for draw in range(draws):
                    step = held[chain * draws + draw]
                    values[draw] = own[step] if step >= 0 else 0.0
                for part in (values[:half], values[draws - half :]):
                    total = squares = 0.0
                    for draw in range(half):
                        total, squares = total + part[draw], squares + part[draw] ** 2
                    means, squared_means = means + total / half, squared_means + (total / half) ** 2
                    within += (squares - total**2 / half) / (half - 1) / (2 * chains)
            between = (squared_means - means**2 / (2 * chains)) / (2 * chains - 1)
            variance = within * (half - 1) / half + between
            out.rms[point, row] = np.sqrt(variance) if np.isfinite(own[0]) else np.nan
            if own[0] != 0 and not np.sqrt(variance / within) <= out.r_hat[point]:
                out.r_hat[point] = np.sqrt(variance / within)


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
        self._normals = np.pad(normals, ((0, 0), (0, -normals.shape[1] % WIDTH)))
        self._thresholds = 2 * np.concatenate([r.standard_exponential(shape[1]) for r in randoms])
        gains = len(self.sky.gain_bands)
        self._rows = np.append(
            np.arange(gains), gains + space.among(self.sky.parameters.monopole)[1]
        )
        # Where each row of the chains is in the vector of parameters.
        self.places = np.append(space.places[:gains], np.r_[self.sky.parameters.monopole])

    def levelling(self, matrices: Array, gains: Array, moved: Array) -> tuple[Array, Array]:
        """Matrices from steps in the rows, and from standard normal values, to levelled rows.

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
        from_steps = to_rows @ by_step + np.eye(by_step.shape[2])
        from_steps[:, count + bands, np.arange(count)] += moved[:, bands] / gains
        noise = self.levels.noise_roots(estimators).swapaxes(1, 2) * np.sqrt(self.oversampling)
        return from_steps, to_rows @ noise

    def roots(
        self, vectors: Array, matrices: Array, levelled: Array, spread: Array
    ) -> tuple[Array, Array]:
        """Columns that are independent 1σ steps of the rows, before and after they are levelled."""
        steps = np.zeros((len(vectors), len(self.places), len(self.space)))
        steps[:, self._rows] = spread.swapaxes(1, 2)
        gains = vectors[:, self.places[: len(self.sky.gain_bands)]]
        moved = (levelled - vectors)[:, self.sky.parameters.monopole]
        from_steps, from_noise = self.levelling(matrices, gains, moved)
        return steps, np.concatenate([from_steps @ steps, from_noise], axis=2)

    def run(self, vectors: Array, matrices: Array, levelled: Array, spread: Array) -> Chains:
        """The chains about some solutions, with `Calibrator.spread` as their proposals."""
        count, gains = len(vectors), len(self.sky.gain_bands)
        steps, root = self.roots(vectors, matrices, levelled, spread)
        proposals, excess = root @ self._normals, np.zeros((count, self._normals.shape[1]))
        best = vectors[:, self.places[:gains], None]
        if self.compressed and gains:
            steps[:, :gains] /= best
            steps = steps @ self._normals[: len(self.space)]
            excess = (
                beyond_parabola(self.compressed, matrices, self.sky.gain_bands, steps)
                / self.oversampling
            )
        drawn = best + proposals[:, :gains]
        excess[
            ((drawn <= self.space.low[:gains, None]) | (drawn > self.space.high[:gains, None])).any(
                axis=1
            )
        ] = np.inf
        rows = (count, len(self.places))
        chains = Chains(
            np.empty(rows + self.shape), np.empty(rows), np.ones(count), np.zeros(count)
        )
        _run(proposals, excess, self._thresholds, chains)
        return chains
