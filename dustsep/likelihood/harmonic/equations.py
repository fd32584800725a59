"""The amplitudes' normal equations at given gains. A vector is the real view of the coefficients."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import starmap

import numpy as np

from dustsep.likelihood.harmonic.preconditioner import Preconditioner
from dustsep.likelihood.harmonic.system import System
from dustsep.settings import Array


class Equations:
    """Maps come and go as one array for each beam group."""

    def __init__(self, system: System, gain: Array) -> None:
        self.system = system
        self.gain = gain

    @cached_property
    def inverse(self) -> Preconditioner:
        return Preconditioner(self.system, self.gain)

    def unpack(self, vector: Array) -> Array:
        return vector.view(complex).reshape(self.system.is_free.shape)

    def observe(self, coefficients: Array) -> Iterator[Array]:
        return (
            self.gain[group.members, None] * group.observe(coefficients)
            for group in self.system.groups
        )

    def right_side(self, maps: Iterable[Array], prior_pull: Array) -> Array:
        """Sᵀ N⁻¹ maps + prior_pull, where S observes."""
        coefficients = prior_pull.copy()
        for group, values in zip(self.system.groups, maps, strict=True):
            group.add_transpose(
                group.weight * (self.gain[group.members, None] * values), coefficients
            )
        return (coefficients * self.system.is_free).view(float).ravel()

    def apply(self, vector: Array) -> Array:
        coefficients = self.unpack(vector)
        return self.right_side(self.observe(coefficients), self.system.prior * coefficients)

    def precondition(self, vector: Array) -> Array:
        return self.inverse(self.unpack(vector)).view(float).ravel()

    def less_observed(self, maps: Iterable[Array], coefficients: Array) -> list[Array]:
        if not coefficients.any():
            return list(maps)
        return list(starmap(np.subtract, zip(maps, self.observe(coefficients), strict=True)))

    def residuals(self, monopole: Array, coefficients: Array) -> list[Array]:
        cleaned = (
            group.data
            - self.gain[group.members, None] * group.template
            - monopole[group.members, None]
            for group in self.system.groups
        )
        return self.less_observed(cleaned, coefficients)

    def downhill(self, monopole: Array, coefficients: Array) -> Array:
        return self.right_side(
            self.residuals(monopole, coefficients), -self.system.prior * coefficients
        )
