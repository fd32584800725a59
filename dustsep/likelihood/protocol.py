"""What an optimiser or a sampler asks of a likelihood."""

from typing import NamedTuple, Protocol

from dustsep.model.sky_model import Mixing
from dustsep.settings import Array


class Derivatives(NamedTuple):
    """χ² at several points, with the gradient and the curvature of χ²/2."""

    value: Array  # (point,)
    gradient: Array  # (point, parameter)
    curvature: Array  # (point, parameter, parameter)


class Likelihood(Protocol):
    """χ² at the best amplitudes, as a function of the mixing matrix.

    The curvature is exact where the matrix is linear in the parameters. Elsewhere it leaves out
    the terms that vanish at a good fit, as the Gauss-Newton method does.
    """

    def chi2(self, matrices: Array) -> Array:
        """χ² of each matrix in a stack over (point, component, band)."""

    def derivatives(self, mixing: Mixing) -> Derivatives:
        """χ² and its derivatives in the parameters that `mixing` describes."""

    def on(self, mask: int) -> "Likelihood":
        """The same sum over the pixels that have these flag bits, in place of the region."""
