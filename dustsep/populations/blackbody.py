"""One modified blackbody's slopes against the reference, through the bands' real bandpasses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import OptimizeResult, least_squares

from dustsep.model.instrument import Instrument
from dustsep.populations.settings import SpectrumRanges
from dustsep.sampling.density import Gaussian
from dustsep.settings import Array

_GRID_POINTS, _GRID_SIGMAS = 401, 6.0
_REACH, _NODES = np.array([0.5, 0.8]), 101  # of the tabulated surface, in ln T and in β


@dataclass(frozen=True, eq=False)
class Blackbody:
    """`factors` makes the reference, and then each other axis, from the instrument's bands."""

    instrument: Instrument
    factors: Array
    ranges: SpectrumRanges

    def slopes(self, temperatures: Array, betas: Array) -> Array:
        """Return the slopes over (T, β, band)."""
        responses = np.tensordot(
            self.factors, self.instrument.dust_responses(temperatures, betas), 1
        )
        return np.moveaxis(responses[1:] / responses[0], 0, -1)

    def _nearest(self, shape: Gaussian) -> OptimizeResult:
        limits = np.array([self.ranges.T_range, self.ranges.beta_range])
        return least_squares(
            lambda both: shape.whiten(self.slopes(both[:1], both[1:])).ravel(),
            limits.mean(axis=1),
            bounds=limits.T,
            x_scale="jac",
        )

    def surface(self, slopes: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Describe the blackbodies about the one nearest to these slopes.

        This returns the slopes' derivatives by ln T and β, over (band, 2), and a function from
        steps in those two, over (point, 2), to what the derivatives miss, over (point, band).
        """
        temperature, beta = self._nearest(Gaussian(slopes, np.diag(np.abs(slopes) + 1e-30))).x
        steps, middle = np.linspace(-_REACH, _REACH, _NODES).T, _NODES // 2
        table = self.slopes(temperature * np.exp(steps[0]), beta + steps[1])
        tangent = np.transpose(
            [each[middle, middle] for each in np.gradient(table, *steps, axis=(0, 1))]
        )
        plane = table[middle, middle] + np.dstack(np.meshgrid(*steps, indexing="ij")) @ tangent.T
        bend = RegularGridInterpolator(tuple(steps), table - plane)
        return tangent, lambda moved: bend(np.clip(moved, -_REACH, _REACH))

    def draws(self, slopes: Array, random: np.random.Generator) -> tuple[Array, float]:
        """Return a (T, β) for each draw of one population's slopes, and the best blackbody's χ².

        Where that χ² exceeds its degrees of freedom, the draws are widened to match.
        """
        shape = Gaussian.of_draws(slopes)
        best, (low, high) = (
            self._nearest(shape),
            np.transpose([self.ranges.T_range, self.ranges.beta_range]),
        )
        widening = max(1, 2 * best.cost / max(1, slopes.shape[1] - 2))
        reach = _GRID_SIGMAS * np.sqrt(widening * np.diag(np.linalg.pinv(best.jac.T @ best.jac)))
        axes = np.linspace(
            np.maximum(best.x - reach, low), np.minimum(best.x + reach, high), _GRID_POINTS
        ).T
        chi2 = (shape.whiten(self.slopes(*axes)) ** 2).sum(axis=2).ravel() / widening
        weights = np.exp((chi2.min() - chi2) / 2)
        rows, columns = np.divmod(
            random.choice(len(weights), len(slopes), p=weights / weights.sum()), _GRID_POINTS
        )
        return np.array([axes[0, rows], axes[1, columns]]), 2 * best.cost
