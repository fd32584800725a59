"""The likelihood of the tensor-to-scalar ratio r and the lensing amplitude, from the CMB's B modes.

The measured power is modelled as r × tensors + lensing × lensed E + noise + α × residual. The residual
is the power that the errors of the fitted parameters add. It rests on what the fit has learned of the
indices' smoothness, so α is fitted too, under a prior about 1. Each bin has the gamma distribution of
its effective number of modes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid

from dustsep.physics.cmb_spectra import cmb_spectra
from dustsep.products.settings import Cosmology
from dustsep.products.spectra.components import ComponentSpectra
from dustsep.products.spectra.estimator import SpectrumEstimator
from dustsep.settings import Array, Prior

_FEWEST_MODES = 4.0  # bins with fewer are joined, as their neighbours are far from independent
_LEAKAGE_DRAWS = 24
_LEAST_POWER = 0.02  # of a bin's model at r = 0
_LENSING_SIGMA = 0.05  # about twice the error of the lensing power that Planck and ACT measure
_REJECTED = 9.0  # in -2 ln L
_STEPS, _SETTLED = 40, 1e-9
_REACH = 30.0  # in -2 ln L, to which the grids extend
_R_POINTS, _LENSING_POINTS = 401, 61
_R, _LENSING, _RESIDUAL = np.eye(3, dtype=bool)


class BModes(NamedTuple):
    """Bandpowers of B in µK², with the parts of their model."""

    ell: Array
    measured: Array
    mode_counts: Array
    tensor: Array  # for r = 1
    lensing: Array
    noise: Array  # with what E leaks into B
    residual: Array


def _joining(counts: Array) -> Array:
    """Return 1 over (joined bin, bin), such that each joined bin has enough modes if any can."""
    numbers, number, total = np.zeros(len(counts), int), 0, 0.0
    for index, count in enumerate(counts):
        is_full = total >= _FEWEST_MODES and counts[index:].sum() >= _FEWEST_MODES
        number, total = (number + 1, count) if is_full else (number, total + count)
        numbers[index] = number
    return 1.0 * (numbers == np.arange(number + 1)[:, None])


class BModeModel:
    """This turns the spectra of an estimator into `BModes`."""

    def __init__(self, estimator: SpectrumEstimator) -> None:
        self.estimator, self.row = estimator, estimator.modes.index("BB")
        counts = estimator.mode_counts[self.row]
        members = _joining(counts)
        self.counts = members @ counts
        self.means = members * counts / self.counts[:, None]
        lensed, tensors = (cmb_spectra(estimator.band_limit, *each) for each in ((0, 1), (1, 0)))
        self.tensor, self.lensing, self.leakage = (
            self.means @ estimator.binned({mode: spectra[mode]})[self.row]
            for spectra, mode in ((tensors, "BB"), (lensed, "BB"), (lensed, "EE"))
        )
        self.leaked_variance = (
            self.means**2
            @ estimator.sample_variance({"EE": lensed["EE"]}, _LEAKAGE_DRAWS)[self.row]
        )

    def __call__(self, spectra: ComponentSpectra) -> BModes:
        """Errors that crowd into a part of the mask scatter more, which leaves fewer modes."""
        measured, noise, residual = (
            self.means @ each[self.row]
            for each in (spectra.raw_cl, spectra.noise_cl, spectra.parameter_cl)
        )
        crowded = self.means**2 @ spectra.quadratic_variance[self.row]
        excess = np.maximum(crowded - 2 * (noise + residual) ** 2 / self.counts, 0)
        if splits := spectra.splits:  # they show the real noise, which need not be white
            shown = self.means @ splits.noise_cl[self.row]
            excess += 2 * np.maximum(noise, shown) ** 2 / self.counts / (splits.count - 1)
            noise = np.maximum(shown, 0)
        noise, residual = noise + self.leakage, np.maximum(residual, 0)
        squares = 2 * (self.lensing + noise + residual) ** 2
        counts = squares / (squares / self.counts + excess + self.leaked_variance)
        return self.modes(measured, counts, noise, residual)

    def modes(self, measured: Array, counts: Array, noise: Array, residual: Array) -> BModes:
        """Return these bandpowers and numbers of modes, with the theory beside them."""
        ell = self.means @ self.estimator.ell
        rows = ell, measured, counts, self.tensor, self.lensing, noise, residual
        return BModes(*np.array(rows, np.float32).astype(float))  # for the same bits in every run


class Estimate(NamedTuple):
    """The best r and lensing amplitude. An error is half the width of the 68% interval."""

    r_best: float
    r_error: float
    r_upper: float  # at 95%, with a flat prior on r ≥ 0
    lensing_best: float  # from the data alone, whatever the prior
    lensing_error: float


@dataclass(frozen=True, eq=False)
class TensorLikelihood:
    """A point is (r, lensing amplitude, ln α). Whatever is not held is at its best value.

    r may be negative while the model's power is not, so that the best value has no bias from a bound.
    """

    modes: BModes
    lensing: Prior
    residual_sigma: float

    @classmethod
    def of(cls, modes: BModes, settings: Cosmology, expected: float | None) -> "TensorLikelihood":
        """Return the likelihood that the settings ask for.

        Unless they give a prior, lensing is held near its `expected` amplitude. It is left free if there
        is none, or if the data ask for more, as a white excess would otherwise pass for r.
        """
        if settings.lensing is not None:
            return cls(modes, settings.lensing, settings.residual_sigma)
        free = cls(modes, Prior(), settings.residual_sigma)
        held = replace(free, lensing=Prior(mean=expected, sigma=_LENSING_SIGMA))
        is_rejected = held.deviance(held.best) > free.deviance(free.best) + _REJECTED
        is_rejected &= free.best[1] > held.best[1]
        return free if expected is None or is_rejected else held

    @cached_property
    def _priors(self) -> tuple[Array, Array]:
        """The means and precisions."""
        lensing = self.lensing
        sigmas = np.array([np.inf, lensing.sigma or np.inf, self.residual_sigma])
        return np.array([0, 1 if lensing.mean is None else lensing.mean, 0]), sigmas**-2

    def power(self, points: Array) -> Array:
        """Return the model's bandpowers, over (..., bin)."""
        modes, (r, lensing, ln_residual) = self.modes, np.moveaxis(points[..., None], -2, 0)
        return (
            r * modes.tensor
            + lensing * modes.lensing
            + modes.noise
            + np.exp(ln_residual) * modes.residual
        )

    @cached_property
    def _measured(self) -> Array:
        """Undoing the mask's coupling can leave a bin below 0, where the gamma distribution has none."""
        return np.maximum(self.modes.measured, _LEAST_POWER * self.power(np.array([0.0, 1, 0])))

    def deviance(self, points: Array) -> Array:
        """Return -2 ln L with the priors, which is 0 for a perfect fit and about a χ² otherwise."""
        (means, precisions), power = self._priors, self.power(points)
        ratios = self._measured / np.where(power > 0, power, np.nan)
        value = (ratios - np.log(ratios) - 1) @ self.modes.mode_counts + (
            points - means
        ) ** 2 @ precisions
        return np.where(np.isnan(value), np.inf, value)

    def _scoring(self, points: Array) -> tuple[Array, Array]:
        """Return the gradient of ln L and Fisher's matrix."""
        modes, (means, precisions), power = self.modes, self._priors, self.power(points)
        residual = np.exp(points[..., 2:]) * modes.residual
        slopes = np.stack(np.broadcast_arrays(modes.tensor, modes.lensing, residual), axis=-2)
        weighted = slopes * (modes.mode_counts / 2 / power**2)[..., None, :]
        gradient = (weighted * (self._measured - power)[..., None, :]).sum(axis=-1)
        fisher = weighted @ slopes.swapaxes(-1, -2)
        return gradient - precisions * (points - means), fisher + np.diag(precisions)

    def _climbed(self, points: Array, is_free: Array) -> Array:
        """Return the best points that differ from these only in the free coordinates."""
        points, strides, values = points.copy(), np.ones(points.shape[:-1]), self.deviance(points)
        for _ in range(_STEPS):
            gradient, fisher = self._scoring(points)
            fisher = fisher[..., is_free, :][..., is_free] * (1 + 1e-9 * np.eye(is_free.sum()))
            steps, trials = (
                np.linalg.solve(fisher, gradient[..., is_free, None])[..., 0],
                points.copy(),
            )
            trials[..., is_free] += strides[..., None] * steps
            trials[..., 2] = np.clip(trials[..., 2], -30, 30)
            found = self.deviance(trials)
            is_better = (found < values) | np.isinf(values)
            promises = (steps * gradient[..., is_free]).sum(axis=-1)
            if (promises[np.isfinite(values)] < _SETTLED).all() and not (found < np.inf)[
                np.isinf(values)
            ].any():
                break
            points, values = (
                np.where(is_better[..., None], trials, points),
                np.where(is_better, found, values),
            )
            strides = np.where(is_better, np.minimum(2 * strides, 1), strides / 3)
        return points

    @cached_property
    def best(self) -> Array:
        """The point of the highest likelihood."""
        return self._climbed(self._priors[0] * 1.0, _R | _LENSING | _RESIDUAL)

    def _profile(self, held: Array, count: int) -> tuple[Array, Array]:
        """Return values of one coordinate that span its likelihood, and Δ(-2 ln L) at each."""
        covariance = np.linalg.pinv(self._scoring(self.best)[1], rcond=1e-15, hermitian=True)
        along = covariance[held][0] / np.sqrt(covariance[held, held])

        def at(sigmas: Array) -> tuple[Array, Array]:
            points = self._climbed(self.best + np.outer(sigmas, along * ~_RESIDUAL), ~held)
            return points[:, held][:, 0], self.deviance(points) - self.deviance(self.best)

        # Few modes give a long tail towards high power, so the points thin out away from the peak.
        wide = np.sinh(np.linspace(-6, 9, 61))
        inside = np.flatnonzero(at(wide)[1] < _REACH)
        ends = np.arcsinh(wide[[max(inside[0] - 1, 0), min(inside[-1] + 1, len(wide) - 1)]])
        return at(np.sinh(np.linspace(ends[0], ends[1], count)))

    @cached_property
    def r_profile(self) -> tuple[Array, Array]:
        """Values of r, and Δ(-2 ln L) at each."""
        return self._profile(_R, _R_POINTS)

    @cached_property
    def lensing_profile(self) -> tuple[Array, Array]:
        """Values of the lensing amplitude, and Δ(-2 ln L) at each."""
        return self._profile(_LENSING, _LENSING_POINTS)

    def surface(self) -> Array:
        """Return Δ(-2 ln L) over the values of both profiles."""
        meshes = np.meshgrid(
            self.r_profile[0], self.lensing_profile[0], self.best[2], indexing="ij"
        )
        points = np.stack(meshes, axis=-1)[:, :, 0]
        return self.deviance(self._climbed(points, _RESIDUAL)) - self.deviance(self.best)

    def sigmas_from(self, r: float) -> float:
        """Return √Δ(-2 ln L) at a value of r. The 68% and 95% intervals hold those below 1 and 1.96."""
        point = self._climbed(np.where(_R, r, self.best), ~_R)
        return float(np.sqrt(np.maximum(self.deviance(point) - self.deviance(self.best), 0)))

    def _upper_limit(self) -> float:
        (r, excess), start = self.r_profile, max(self.r_profile[0][0], 0)
        if r[-1] <= 0:  # the data rule out every positive r, so the model is at fault
            return np.nan
        positive = np.append(start, r[r > start])
        excess = np.interp(positive, r, np.minimum(excess, 1e3))
        shares = cumulative_trapezoid(np.exp((excess.min() - excess) / 2), positive, initial=0)
        return float(np.interp(0.95 * shares[-1], shares, positive))

    @property
    def estimate(self) -> Estimate:
        """The best values and their errors."""
        free = replace(self, lensing=Prior())
        return Estimate(
            float(self.best[0]),
            _half_interval(*self.r_profile, self.best[0]),
            self._upper_limit(),
            float(free.best[1]),
            _half_interval(*free.lensing_profile, free.best[1]),
        )


def _half_interval(values: Array, excess: Array, best: float) -> float:
    sigmas = np.maximum.accumulate(np.sign(values - best) * np.sqrt(np.clip(excess, 0, 1e3)))
    return float(np.ptp(np.interp([-1, 1], sigmas, values)) / 2)
