"""Form the normal equations for the components' harmonic coefficients, at given gains.

The equations are (Sᵀ N⁻¹ S + P) a = Sᵀ N⁻¹ d. Here a holds the coefficients, S turns them into
every band's map, N is the noise covariance, P is the prior's precision, and d is the data less the
templates and monopoles.

"Coefficients" are a complex array of shape (row, ℓm). A "vector" is the same numbers viewed
as a flat real array, which is what conjugate gradients work on.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import starmap

import numpy as np

from dustsep.likelihood.harmonic.preconditioner import Preconditioner
from dustsep.likelihood.harmonic.system import System
from dustsep.settings import Array


class Equations:
    """These are the normal equations of a `System` at one `gain` for each band.

    Maps are passed and returned as one array for each beam group. Each has shape (plane, band,
    pixel), in RING order and in the bands' own units.
    """

    def __init__(self, system: System, gain: Array) -> None:
        self.system = system
        self.gain = gain

    @cached_property
    def inverse(self) -> Preconditioner:
        """Return the approximate inverse of the normal matrix, which is built on first use."""
        return Preconditioner(self.system, self.gain)

    def unpack(self, vector: Array) -> Array:
        """Return a flat real vector viewed as complex coefficients of shape (row, ℓm)."""
        return vector.view(complex).reshape(self.system.is_free.shape)

    def observe(self, coefficients: Array) -> Iterator[Array]:
        """Yield each beam group's maps S a of these coefficients, with the gains applied."""
        return (
            self.gain[group.members, None] * group.observe(coefficients)
            for group in self.system.groups
        )

    def right_side(self, maps: Iterable[Array], prior_pull: Array) -> Array:
        """Return the vector Sᵀ N⁻¹ maps + prior_pull, with zeros outside each row's multipoles.

        `prior_pull` is the prior's term, and is shaped like the coefficients.
        """
        coefficients = prior_pull.copy()
        for group, values in zip(self.system.groups, maps, strict=True):
            group.add_transpose(
                group.noise.weigh(self.gain[group.members, None] * values), coefficients
            )
        return (coefficients * self.system.is_free).view(float).ravel()

    def apply(self, vector: Array) -> Array:
        """Return the normal matrix Sᵀ N⁻¹ S + P times a vector."""
        coefficients = self.unpack(vector)
        return self.right_side(self.observe(coefficients), self.system.prior * coefficients)

    def precondition(self, vector: Array) -> Array:
        """Return the approximate inverse of the normal matrix times a vector."""
        return self.inverse(self.unpack(vector)).view(float).ravel()

    def less_observed(self, maps: Iterable[Array], coefficients: Array) -> list[Array]:
        """Return each beam group's maps less S a, the emission of these coefficients."""
        if not coefficients.any():
            return list(maps)
        return list(starmap(np.subtract, zip(maps, self.observe(coefficients), strict=True)))

    def residuals(self, monopole: Array, coefficients: Array) -> list[Array]:
        """Return each beam group's data less its templates, monopoles and components.

        `monopole` starts with the value of each band's intensity, in the band's unit. Later entries
        are ignored.
        """
        cleaned = (
            group.data
            - self.gain[group.members, None] * group.template
            - monopole[group.members, None] * group.monopole
            for group in self.system.groups
        )
        return self.less_observed(cleaned, coefficients)

    def downhill(self, monopole: Array, coefficients: Array) -> Array:
        """Return the vector Sᵀ N⁻¹ r - P a, where r holds the residual maps.

        This is the gradient of the log posterior in the coefficients a. Solving the normal
        equations with it as the right side gives the step from a to the best fit.
        """
        return self.right_side(
            self.residuals(monopole, coefficients), -self.system.prior * coefficients
        )
