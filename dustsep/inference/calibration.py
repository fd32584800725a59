"""Solving for the gains and monopoles at given spectral parameters.

They are found on the compressed sky first. Its curvature then steers two or three exact passes.
"""

from typing import NamedTuple

import numpy as np

from dustsep.inference.objective import Objective, with_priors
from dustsep.inference.optimiser import minimise
from dustsep.kernels.algebra import inverse_roots
from dustsep.likelihood.design import GAIN, MONOPOLE
from dustsep.likelihood.pixel_pass import NO_REQUESTS, ONE_MASK, OWN_MASKS, PassSums, Requests
from dustsep.likelihood.pixels import PixelLikelihood
from dustsep.likelihood.protocol import Derivatives, Likelihood
from dustsep.model.parameters import Space
from dustsep.model.sky_model import SkyModel
from dustsep.settings import Array

TOLERANCE = 0.02  # in χ², times the reduced χ² where that exceeds 1

_MAX_PASSES = 8
_SPLIT_TOLERANCE = 1e-7  # χ² on the region is not stationary at a solution on other masks


class Calibrated(NamedTuple):
    """Solutions at several points. Their zero levels are still arbitrary."""

    vectors: Array
    chi2: Array
    converged: Array
    jacobian: Array  # how the equations that were solved change with the gains and monopoles
    passes: Array  # over the real sky


def _as_squares(gradient: Array, jacobian: Array, whitener: Array) -> Derivatives:
    """A sum of squares that is zero where the gradient is, for equations that minimise nothing."""
    misses, slopes = whitener @ gradient[..., None], whitener @ jacobian
    across = slopes.swapaxes(1, 2)
    return Derivatives((misses**2).sum(axis=(1, 2)), (across @ misses)[..., 0], across @ slopes)


class Calibrator:
    """With split masks, the gains' equations are summed on one mask and the monopoles' on another."""

    def __init__(
        self, sky: SkyModel, space: Space, oversampling: float, dof: int, is_split: bool
    ) -> None:
        """`space` has the fitted gains, and as many monopoles as the data can constrain."""
        self.sky, self.space, self.is_split = sky, space, is_split
        self.oversampling, self.dof = oversampling, max(dof, 1)
        self.gain_count = len(sky.gain_bands)
        self.monopole_bands = space.among(sky.parameters.monopole)[1]

    def objective(
        self, likelihood: Likelihood, vectors: Array, responses: Array | None = None
    ) -> Objective:
        """The objective in the gains and monopoles about each of some vectors."""
        return Objective(self.sky, likelihood, self.space, vectors, self.oversampling, responses)

    def equations(self, likelihood: Likelihood, vectors: Array) -> tuple[Array, Array]:
        """The gradient that is to be zero, and its Jacobian, at each vector."""
        first, *second = (
            self.objective(each, vectors)(self.space.position(vectors), np.arange(len(vectors)))
            for each in (
                [likelihood.on(MONOPOLE), likelihood.on(GAIN)] if self.is_split else [likelihood]
            )
        )
        gains = slice(self.gain_count)
        for other in second:
            first.gradient[:, gains], first.curvature[:, gains] = (
                other.gradient[:, gains],
                other.curvature[:, gains],
            )
        return first.gradient, first.curvature

    def spread(self, likelihood: Likelihood, found: Calibrated) -> Array:
        """Rows that are independent 1σ steps of the gains and monopoles, for each point.

        Split masks define no posterior, so they get the sandwich estimate.
        """
        if not self.is_split:
            return inverse_roots(found.jacobian)
        overlap = self.objective(likelihood.on(GAIN | MONOPOLE), found.vectors)
        noise = overlap(self.space.position(found.vectors), np.arange(len(found.vectors))).curvature
        for part in (slice(self.gain_count), slice(self.gain_count, None)):
            noise[:, part, part] = found.jacobian[:, part, part]
        white = inverse_roots(noise) @ found.jacobian
        return inverse_roots(white.swapaxes(1, 2) @ white)

    def settle(
        self,
        likelihood: Likelihood,
        vectors: Array,
        tolerance: float = TOLERANCE,
        responses: Array | None = None,
    ) -> Calibrated:
        """Solve from each vector, on one likelihood alone. `responses` are as for `Objective`."""
        objective, items = self.objective(likelihood, vectors, responses), np.arange(len(vectors))
        found = objective.minimise(self.space.position(vectors), tolerance, self.dof)
        chi2, jacobian = objective.chi2(found), found.curvature
        if self.is_split:  # after one mask, whose χ² can guard the early, long steps
            whitener = inverse_roots(found.curvature)

            def squares(positions: Array, items: Array) -> Derivatives:
                gradient, jacobian[items] = self.equations(
                    likelihood, objective.vectors(positions, items)
                )
                return _as_squares(gradient, jacobian[items], whitener[items])

            found = minimise(
                squares, found.position, self.space, tolerance=tolerance, extrapolates=True
            )
        return Calibrated(
            objective.vectors(found.position, items), chi2, found.converged, jacobian, 0 * items
        )

    def finish(
        self, pixels: PixelLikelihood, near: Calibrated, requests: Requests, tolerance: float
    ) -> tuple[Calibrated, dict[int, PassSums]]:
        """Converge by fast passes with the Jacobian held. The sums are of each point's last pass."""
        sky, space, bands = self.sky, self.space, len(self.sky.bands)
        objective, sums = self.objective(pixels, near.vectors), dict[int, PassSums]()
        rows = np.append(bands + np.arange(self.gain_count), self.monopole_bands)
        if self.is_split:
            whitener = inverse_roots(near.jacobian.swapaxes(1, 2) * 0.5 + near.jacobian * 0.5)
            plain = (
                np.eye(len(space)) / np.sqrt(np.abs(np.diagonal(near.jacobian, 0, 1, 2)))[:, None]
            )
            whitener = np.where(np.isfinite(whitener), whitener, plain)

        def one_pass(positions: Array, items: Array) -> Derivatives:
            assert objective.responses is not None
            matrices = sky.matrix(objective.vectors(positions, items), objective.responses[items])
            for item, matrix in zip(items.tolist(), matrices, strict=True):
                # The first pass is never the last, so it is spared the statistics.
                asked = requests if item in sums or not len(space) else NO_REQUESTS
                sums[item] = pixels.sweep(matrix, OWN_MASKS if self.is_split else ONE_MASK, asked)
            gradient = np.array([sums[item].gradient[rows] for item in items])
            gradient[:, : self.gain_count] /= positions[:, : self.gain_count]
            found = Derivatives(
                np.array([sums[item].chi2 for item in items]), gradient, near.jacobian[items]
            )
            found = with_priors(found, space, positions, self.oversampling)
            if self.is_split:
                return _as_squares(found.gradient, near.jacobian[items], whitener[items])
            return found._replace(curvature=near.jacobian[items])

        allowed = (_SPLIT_TOLERANCE if self.is_split else tolerance) * np.fmax(
            1, near.chi2 / self.dof
        )
        found = minimise(
            one_pass,
            space.position(near.vectors),
            space,
            tolerance=allowed / self.oversampling,
            max_steps=_MAX_PASSES,
            min_steps=2 if len(space) else 1,
            extrapolates=True,
        )
        items = np.arange(len(allowed))
        if len(space) and len(
            once := items[found.evaluations < 2]
        ):  # they stopped with no statistics
            one_pass(found.position[once], once)
        chi2 = (
            np.array([sums[item].chi2 for item in items.tolist()])
            if self.is_split
            else objective.chi2(found)
        )
        vectors = objective.vectors(found.position, items)
        return Calibrated(vectors, chi2, found.converged, near.jacobian, found.evaluations), sums

    def solve(
        self,
        compressed: Likelihood,
        pixels: PixelLikelihood,
        vectors: Array,
        requests: Requests,
        tolerance: float = TOLERANCE,
    ) -> tuple[Calibrated, dict[int, PassSums]]:
        """The exact solution from each vector, with the sums of its last pass."""
        found, sums = self.finish(pixels, self.settle(compressed, vectors), requests, tolerance)
        for item in np.flatnonzero(
            ~found.converged
        ).tolist():  # the compressed sky was too poor a guide
            start = found.vectors if np.isfinite(found.chi2[item]) else vectors
            again, own = self.finish(
                pixels, self.settle(pixels, start[[item]]), requests, tolerance
            )
            sums[item] = own[0]
            for column, value in zip(found, again, strict=True):
                column[item] = value[0]
        return found, sums
