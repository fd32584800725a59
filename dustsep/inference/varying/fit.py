"""The best fit of some fields: its χ², its degrees of freedom and its evidence."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dustsep.inference.varying.objective import FieldObjective, Point
from dustsep.inference.varying.smoothness import Smoothness
from dustsep.likelihood.varying.likelihood import Position
from dustsep.sampling.sparse_gaussian import SparseGaussian
from dustsep.settings import Array

_LEAST_DOF = 0.02  # of those that the amplitudes leave


@dataclass(frozen=True, eq=False)
class FieldFit:
    """The best fit of some fields, and the Gaussian that approximates the posterior about it."""

    objective: FieldObjective
    point: Point
    smoothness: Smoothness
    converged: bool

    @cached_property
    def gaussian(self) -> SparseGaussian:
        """Of the cells' coordinates and the global parameters, with the local fields integrated out."""
        return self.objective.gaussian(self.point, self.smoothness, self.point.trust)

    @cached_property
    def covariances(self) -> Array:
        """At the entries of the objective's pattern."""
        return self.gaussian.covariances()

    @property
    def chi2(self) -> float:
        """On the region, without the priors."""
        return self.point.sums.chi2

    @cached_property
    def used_dof(self) -> Array:
        """For each field in cells, how many values the data determine."""
        return self.objective.used_dof(self.point, self.smoothness, self.covariances)

    @property
    def dof(self) -> float:
        """The values in the region, less all that they determine. It need not be a whole number."""
        problem = self.objective.problem
        # After smoothing a value takes up the noise of several pixels, but no more than there are.
        used = np.minimum(self.used_dof * problem.oversampling, problem.region_pixels).sum()
        return float(
            problem.pixel_dof - self.point.sums.used_dof - used - len(self.objective.space)
        )

    @property
    def reduced_chi2(self) -> float:
        """χ² over that, or NaN if too few values are left to tell."""
        is_tested = self.dof > _LEAST_DOF * self.objective.problem.pixel_dof > 0
        return self.chi2 / self.dof if is_tested else np.nan

    @property
    def misfit(self) -> float:
        """The reduced χ² if that is above 1, and otherwise 1."""
        return float(np.fmax(1.0, self.reduced_chi2))

    @cached_property
    def ln_evidence(self) -> float:
        """By Laplace's approximation in the fields, at the best amplitudes and global parameters."""
        objective, point = self.objective, self.point
        volume = (
            self.gaussian.log_determinant - objective.prior(point, self.smoothness).log_determinant
        )
        volume += point.sums.log_determinant / objective.problem.oversampling
        volume += self.smoothness.penalty(objective.sharing)
        return float(-(objective.total(point, self.smoothness) + volume) / 2)

    @property
    def vector(self) -> Array:
        """The vector of all parameters, with each field's mean over the region in its place."""
        return mean_vector(self.objective, self.point.position)


def mean_vector(objective: FieldObjective, position: Position) -> Array:
    """Return a position's vector, with each field's mean over the region in its place."""
    vector, region = position.vector.copy(), objective.problem.region
    for field, part in zip(objective.fields, objective.parts, strict=True):
        vector[field.place] = np.average(
            field.values(position.cells[part]), weights=objective.region_counts[part]
        )
    for field, own in zip(objective.likelihood.local, position.local, strict=True):
        vector[field.place] = field.values(own[region]).mean(dtype=float)
    return vector
