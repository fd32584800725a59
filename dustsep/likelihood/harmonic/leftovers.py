"""Gains and monopoles, from what the amplitudes cannot absorb of a change in each.

The amplitudes are always fitted on the whole sky, as a masked solve converges very slowly. The
residuals are then made orthogonal to those leftovers inside the region alone. With equal beams
this is the pixel solver's masked fit.

What the amplitudes absorb of a monopole is smooth, as it follows only the differences between the
bands' noise patterns. So it is found on coarse pixels, and only the gains need full solves. The
fit is unbiased with any leftovers: better ones only make it a little more precise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from dustsep.likelihood.harmonic.equations import Equations, Signal, Sums, Target
from dustsep.settings import Array

_ABSORBED_TO = 0.002  # the χ² left to absorb, over that of the leftover
_MONOPOLE_NSIDE = 32

Solver = Callable[[Equations, Array, float], Array]  # of a right side, to a χ² left


@dataclass(frozen=True, eq=False)
class Calibration:
    """θ holds every band's monopole and then the fitted gains, and moves within `basis`.

    The monopoles are those of the intensity. A band's planes share its gain.
    """

    theta: Array
    held_gain: Array
    gain_bands: Array
    basis: Array  # (θ, direction). Its directions should be about independent.
    prior_mean: Array | float = 0.0  # of θ
    prior_precision: Array | float = 0.0

    @property
    def prior_pull(self) -> Array:
        """The gradient of the priors' χ²/2 along the basis."""
        return (self.prior_precision * (self.theta - self.prior_mean)) @ self.basis

    @property
    def prior_curvature(self) -> Array:
        """The curvature of the priors' χ²/2 along the basis."""
        return self.basis.T * self.prior_precision @ self.basis

    def split(self, theta: Array, held: Array | float = 0.0) -> tuple[Array, Array]:
        """Each band's monopole and gain."""
        bands = len(self.held_gain)
        gain = held * np.ones(bands)
        gain[self.gain_bands] = theta[bands:]
        return theta[:bands], gain

    @property
    def gain(self) -> Array:
        """Every band's gain, held or fitted."""
        return self.split(self.theta, self.held_gain)[1]

    def shift(self, step: Array) -> Target:
        """What a step in θ adds to the maps."""
        monopole, gain = self.split(step)
        return lambda piece, signal: (
            monopole[piece.members, None] * piece.monopole + gain[piece.members, None] * signal
        )


def _blank(shape: tuple[int, ...], folder: Path | None) -> Array:
    """Return complex zeros, which are mapped from a nameless file if there is a folder."""
    if folder is None or not all(shape):
        return np.zeros(shape, complex)
    with TemporaryFile(dir=folder) as file:
        # Written out, as a full disk under a sparse mapping ends the process with no message.
        for _ in range(shape[0]):
            np.zeros(shape[1:], complex).tofile(file)
        return np.asarray(np.memmap(file, complex, "r+", shape=shape))


class Leftovers:
    """What is left of each direction of the calibration once the amplitudes have followed it.

    What they absorb of the gains is kept in the folder `scratch`, if there is one.
    """

    def __init__(
        self,
        equations: Equations,
        calibration: Calibration,
        coefficients: Array,
        solve: Solver,
        scratch: Path | None = None,
    ) -> None:
        self.calibration, self._solve, system = calibration, solve, equations.system
        self.signal = Signal(coefficients, calibration.gain_bands)
        has_gain = calibration.basis[len(equations.gain) :].any(axis=0)
        self._smooth, self._sharp = np.flatnonzero(~has_gain), np.flatnonzero(has_gain)
        coarse = system.coarsened(_MONOPOLE_NSIDE)
        rough = Equations(coarse, equations.gain)
        self._low_modes = np.flatnonzero(system.ell <= coarse.lmax)
        self._of_monopoles = _blank((len(self._smooth), *coarse.is_free.shape), None)
        self._of_gains = _blank((len(self._sharp), *coefficients.shape), scratch)
        size = calibration.basis.shape[1]
        products = np.zeros((size, size))

        def of_monopoles(column: np.integer) -> tuple[Sums, Array]:
            return self._absorb(rough, column, None, absorbed := coarse.zeros()), absorbed

        for place, (sums, absorbed) in enumerate(system.share(of_monopoles, self._smooth)):
            self._of_monopoles[place] = absorbed
            products[self._smooth[place]] = self.pull(sums)
        for column, absorbed in zip(self._sharp, self._of_gains, strict=True):
            products[column] = self.pull(self._absorb(equations, column, self.signal, absorbed))
        # Each row saw only the columns that were found before it whole.
        turn = np.argsort(np.append(self._smooth, self._sharp))
        self.curvature = np.where(turn[:, None] >= turn, products, products.T)

    def _absorb(
        self, equations: Equations, column: np.integer, signal: Signal | None, absorbed: Array
    ) -> Sums:
        """Fill in what the amplitudes absorb of a direction, and sum its leftover in the region."""
        step = self.calibration.basis[:, column]
        shift, sky = self.calibration.shift(step), signal.coefficients if signal else absorbed
        absorbed += equations.inverse.absorbed(*self.calibration.split(step), sky)
        while True:
            left = equations.sweep(shift, absorbed, signal)
            chi2 = left.chi2.sum()
            change = self._solve(equations, left.downhill, _ABSORBED_TO * chi2)
            absorbed += change
            # Unless the leftover has shrunk much, the solve's goal was the right one.
            is_done = left.downhill @ change.view(float).ravel() <= 0.1 * chi2
            del left, change
            if is_done:
                return equations.sweep(shift, absorbed, signal, in_region=True)

    def absorbed(self, step: Array) -> Array:
        """Return the coefficients that absorb a step along the basis."""
        total = np.tensordot(step[self._sharp], self._of_gains, 1)
        total[:, self._low_modes] += np.tensordot(step[self._smooth], self._of_monopoles, 1)
        return total

    def pull(self, sums: Sums) -> Array:
        """Each leftover's product with residual maps, and with the prior's own.

        The `sums` are those of a sweep in the region with `signal`. Those of the coarse pixels give
        only the products with the monopoles' leftovers.
        """
        calibration, rows = self.calibration, len(self.signal.coefficients)
        pull = np.append(sums.monopole, sums.signal[calibration.gain_bands]) @ calibration.basis
        through = sums.downhill.view(complex).reshape(rows, -1)
        if through.shape == self.signal.coefficients.shape:
            pull[self._sharp] -= [np.vdot(each, through).real for each in self._of_gains]
            through = through[:, self._low_modes]
        pull[self._smooth] -= [np.vdot(each, through).real for each in self._of_monopoles]
        return pull
