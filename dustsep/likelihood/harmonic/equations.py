"""Form the normal equations for the components' harmonic coefficients, at given gains.

The equations are (Sᵀ N⁻¹ S + P) a = Sᵀ N⁻¹ d. Here a holds the coefficients, S turns them into
every band's map, N is the noise covariance, P is the prior's precision, and d is the data less the
templates and monopoles.

"Coefficients" are a complex array of shape (row, ℓm). A "vector" is the same numbers viewed
as a flat real array, which is what conjugate gradients work on.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dustsep.likelihood.harmonic.bands import Piece
from dustsep.likelihood.harmonic.groups import BeamGroup
from dustsep.likelihood.harmonic.preconditioner import Preconditioner
from dustsep.likelihood.harmonic.system import System
from dustsep.settings import Array

Target = Callable[[Piece, Array], Array]  # a piece's maps, given the piece and its `Signal`


class Signal(NamedTuple):
    """A signal is the emission of these coefficients and of the templates, at unit gain.

    It is needed only in `bands`. A beam group that has none of them takes it as 0.
    """

    coefficients: Array
    bands: Array


class Sums(NamedTuple):
    """These are the products of N⁻¹ r, where r holds every band's residual maps.

    `downhill` is the vector Sᵀ N⁻¹ r - P a. The others have a value for each band: the product with
    r, with a unit monopole and with the `Signal`, and then the number of values that count.
    """

    downhill: Array
    chi2: Array
    monopole: Array
    signal: Array
    pixels: Array


class Equations:
    """These are the normal equations of a `System` at one `gain` for each band.

    A preconditioner that was built at nearly the same gains may be given as `inverse`.
    """

    def __init__(self, system: System, gain: Array, inverse: Preconditioner | None = None) -> None:
        self.system, self.gain = system, gain
        self.inverse = inverse or Preconditioner(system, gain)

    def unpack(self, vector: Array) -> Array:
        """Return a flat real vector viewed as complex coefficients of shape (row, ℓm)."""
        return vector.view(complex).reshape(self.system.is_free.shape)

    def sweep(
        self,
        target: Target | None,
        coefficients: Array,
        signal: Signal | None = None,
        in_region: bool = False,
    ) -> Sums:
        """Read every band once, and return the `Sums` of r = target - S a.

        With no target, r is -S a and only `downhill` is found. No band's map is ever held whole,
        unless its noise has a colour.
        """
        system, is_blank = self.system, not coefficients.any()

        def sweep_group(group: BeamGroup) -> tuple[list[Array], Array]:
            gain = self.gain[group.members, None]
            rings = group.blank_rings() if is_blank else group.rings(coefficients)
            emission = None
            if signal is not None and np.isin(group.members, signal.bands).any():
                emission = group.rings(signal.coefficients)

            def visit(piece: Piece) -> Array:
                left, sums = -gain * group.maps(rings, piece), np.zeros((4, len(gain)))
                seen, region = np.zeros((1, 1, 1)), piece.read("region") if in_region else None
                if emission is not None:
                    seen = group.maps(emission, piece) + piece.read("template")
                if target:
                    left += target(piece, seen)
                weighted = piece.noise.weigh(left, region)
                if target:
                    for row, maps in enumerate((left, piece.monopole, seen)):
                        maps = np.broadcast_to(maps, left.shape)
                        sums[row] = np.einsum("sbp,sbp->b", weighted, maps)
                if region is not None:
                    sums[3] = (piece.noise.is_present * region).sum(axis=(0, 2))
                weighted *= gain
                group.put_transpose(weighted, piece, rings)
                return sums

            sums = np.sum(group.for_each_piece(visit), axis=0)
            emission = None
            return group.coefficients(rings), sums

        total, by_band = system.zeros(), np.zeros((4, len(self.gain)))
        results = system.share(sweep_group, system.groups)
        for group in system.groups:
            parts, by_band[:, group.members] = next(results)
            group.subtract(parts, total)
            del parts
        system.add_prior(total, coefficients)
        total *= -system.is_free.view(np.int8)
        return Sums(total.view(float).ravel(), *by_band)

    def apply(self, vector: Array) -> Array:
        """Return the normal matrix Sᵀ N⁻¹ S + P times a vector."""
        product = self.sweep(None, self.unpack(vector)).downhill
        return np.negative(product, out=product)

    def precondition(self, vector: Array) -> Array:
        """Return the approximate inverse of the normal matrix times a vector."""
        return self.inverse(self.unpack(vector)).view(float).ravel()

    def data(self, monopole: Array) -> Target:
        """Return the data less their templates and monopoles, as a target.

        `monopole` starts with the value of each band's intensity, in the band's unit. Later entries
        are ignored.
        """
        return lambda piece, _: (
            piece.read("data")
            - self.gain[piece.members, None] * piece.read("template")
            - monopole[piece.members, None] * piece.monopole
        )

    def downhill(self, monopole: Array, coefficients: Array) -> Array:
        """Return the vector Sᵀ N⁻¹ r - P a, where r holds the data's residual maps.

        This is the gradient of the log posterior in the coefficients a. Solving the normal
        equations with it as the right side gives the step from a to the best fit.
        """
        return self.sweep(self.data(monopole), coefficients).downhill
