"""Solving for the gains and monopoles at given spectral parameters.

They are found on the compressed sky first. Its curvature then steers the exact passes. One
pass is enough where the step that it leaves is short, and the curvature is known to be close.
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
_PROBE_SIGMAS, _PROBES = 3.0, 2
_DOUBT_MARGIN = 2.0  # as the doubt is measured at one point, and in few directions
_LEAST_DOUBT = 0.004  # which keeps the pass that gives the statistics near the solution


class Guide(NamedTuple):
    """A likelihood that starts and steers the exact passes."""

    likelihood: Likelihood
    doubt: float = np.inf  # a bound on the relative error of its curvature, if one is known


class Calibrated(NamedTuple):
    """Solutions at several points. Their zero levels are still arbitrary."""

    vectors: Array
    chi2: Array
    converged: Array
    jacobian: Array  # how the equations that were solved change with the gains and monopoles
    passes: Array  # over the real sky


class LastPass(NamedTuple):
    """A point's last read of the sky, which is one short step from its solution."""

    matrix: Array
    sums: PassSums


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

    def _swept(self, sums: list[PassSums], positions: Array, jacobian: Array) -> Derivatives:
        """The objective and its gradient, from a pass at each position."""
        rows = np.append(len(self.sky.bands) + np.arange(self.gain_count), self.monopole_bands)
        gradient = np.array([each.gradient[rows] for each in sums])
        gradient[:, : self.gain_count] /= positions[:, : self.gain_count]
        found = Derivatives(np.array([each.chi2 for each in sums]), gradient, jacobian)
        found = with_priors(found, self.space, positions, self.oversampling)
        return found._replace(curvature=jacobian)

    def measure(self, likelihood: Likelihood, pixels: PixelLikelihood, vector: Array) -> Guide:
        """Find how far a likelihood's curvature is from the real sky's, by three passes.

        The first step is a random one. The next follows its error, and so finds a worse direction.
        """
        if self.is_split or not len(self.space):
            return Guide(likelihood)
        near = self.settle(likelihood, vector[None])
        objective, root = self.objective(pixels, near.vectors), inverse_roots(near.jacobian)[0]
        if not np.isfinite(root).all():
            return Guide(likelihood)

        def white_gradient(step: Array) -> Array:
            positions = self.space.position(near.vectors) + step @ root
            matrix = self.sky.matrix(objective.vectors(positions), objective.responses)[0]
            return root @ self._swept([pixels.sweep(matrix)], positions, near.jacobian).gradient[0]

        error = np.random.default_rng(0).standard_normal(len(root))
        centre, worst = white_gradient(0 * error), 0.0
        for _ in range(_PROBES):
            step = error * (_PROBE_SIGMAS / max(np.linalg.norm(error), np.finfo(float).eps))
            error = white_gradient(step) - centre - step
            worst = np.maximum(worst, np.linalg.norm(error) / _PROBE_SIGMAS)
        doubt = max(_DOUBT_MARGIN * worst, _LEAST_DOUBT)
        # Noise alone leaves a saving of about half the doubt for each parameter. Where even that is
        # too much for one pass, the first pass had better be spared the statistics.
        is_useful = len(root) * doubt**2 / 2 < TOLERANCE
        return Guide(likelihood, doubt) if is_useful else Guide(likelihood)

    def finish(
        self,
        pixels: PixelLikelihood,
        near: Calibrated,
        responses: Array,
        requests: Requests,
        tolerance: float,
        doubt: float = np.inf,
    ) -> tuple[Calibrated, dict[int, LastPass]]:
        """Converge by fast passes with the Jacobian held, whose `doubt` is as for `Guide`."""
        sky, space, last = self.sky, self.space, dict[int, LastPass]()
        objective = self.objective(pixels, near.vectors, responses)
        may_end_at_once = doubt < 1 or not len(space)
        if self.is_split:
            whitener = inverse_roots(near.jacobian.swapaxes(1, 2) * 0.5 + near.jacobian * 0.5)
            plain = (
                np.eye(len(space)) / np.sqrt(np.abs(np.diagonal(near.jacobian, 0, 1, 2)))[:, None]
            )
            whitener = np.where(np.isfinite(whitener), whitener, plain)

        def one_pass(positions: Array, items: Array) -> Derivatives:
            matrices = sky.matrix(objective.vectors(positions, items), responses[items])
            masks = OWN_MASKS if self.is_split else ONE_MASK
            for item, matrix in zip(items.tolist(), matrices, strict=True):
                # A pass that cannot be the last is spared the statistics.
                asked = requests if item in last or may_end_at_once else NO_REQUESTS
                last[item] = LastPass(matrix, pixels.sweep(matrix, masks, asked))
            sums = [last[item].sums for item in items]
            found = self._swept(sums, positions, near.jacobian[items])
            if self.is_split:
                return _as_squares(found.gradient, near.jacobian[items], whitener[items])
            return found

        allowed = (_SPLIT_TOLERANCE if self.is_split else tolerance) * np.fmax(
            1, near.chi2 / self.dof
        )
        allowed /= self.oversampling
        starts, items = space.position(near.vectors), np.arange(len(allowed))
        unused = [one_pass(starts, items)]
        if doubt < 1:  # the error of a predicted saving is at most that share of it
            white = inverse_roots(near.jacobian) @ unused[0].gradient[..., None]
            allowed[(white**2).sum(axis=(1, 2)) * doubt < allowed] /= doubt
        found = minimise(
            lambda *trials: unused.pop() if unused else one_pass(*trials),
            starts,
            space,
            tolerance=allowed,
            max_steps=_MAX_PASSES,
            min_steps=1 if may_end_at_once else 2,
            extrapolates=True,
        )
        if not may_end_at_once and len(once := items[found.evaluations < 2]):
            one_pass(found.position[once], once)  # they stopped with no statistics
        chi2 = (
            np.array([last[item].sums.chi2 for item in items.tolist()])
            if self.is_split
            else objective.chi2(found)
        )
        vectors = objective.vectors(found.position, items)
        return Calibrated(vectors, chi2, found.converged, near.jacobian, found.evaluations), last

    def solve(
        self,
        guide: Guide,
        pixels: PixelLikelihood,
        vectors: Array,
        responses: Array,
        requests: Requests,
        tolerance: float = TOLERANCE,
    ) -> tuple[Calibrated, dict[int, LastPass]]:
        """The exact solution from each vector, and its last pass."""
        near = self.settle(guide.likelihood, vectors, responses=responses)
        found, last = self.finish(pixels, near, responses, requests, tolerance, guide.doubt)
        for item in np.flatnonzero(~found.converged).tolist():  # the guide was too poor
            start = found.vectors if np.isfinite(found.chi2[item]) else vectors
            near = self.settle(pixels, start[[item]])
            again, own = self.finish(pixels, near, responses[[item]], requests, tolerance)
            last[item] = own[0]
            for column, value in zip(found, again, strict=True):
                column[item] = value[0]
        return found, last
