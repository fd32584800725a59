"""Solving for gains and monopoles together, with the amplitudes integrated out.

θ holds every band's monopole and then the fitted gains. It moves only within `basis`, which
leaves out held monopoles and the zero levels that the data cannot see.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dustsep.cluster.team import Team
from dustsep.inference.quick import MAX_GAIN_STEP
from dustsep.likelihood.design import GAIN, MONOPOLE, REGION, Design, LinearModel, Pixels
from dustsep.likelihood.pixel_curvature import Curvature, curvature
from dustsep.likelihood.pixel_pass import NO_REQUESTS, OWN_MASKS, PassSums, Requests, pixel_pass
from dustsep.likelihood.sky_model import SkyModel
from dustsep.settings import Array

ONE_MASK = (REGION, REGION, REGION)
TOLERANCE = 0.02  # in χ², times the reduced χ² where that exceeds 1

_MAX_STEPS = 60
_SLOW = 0.1  # a Hessian is replaced when the remaining χ² falls by less than this factor
_UNSEEN_LEVEL = 1e-7


class Solved(NamedTuple):
    theta: Array
    chi2: float
    converged: bool
    sums: PassSums  # of the last pass, one small step before `theta`
    jacobian: Array  # in `basis`
    passes: int


def _null_space(matrix: Array) -> Array:
    _, values, vectors = np.linalg.svd(matrix)
    return np.asarray(vectors[np.count_nonzero(values > _UNSEEN_LEVEL) :].T)


def positive_part(hessian: Array) -> Array:
    """The Hessian, with any direction of negative curvature turned uphill."""
    try:
        np.linalg.cholesky(hessian)
    except np.linalg.LinAlgError:
        scale = np.sqrt(np.abs(np.diag(hessian)) + np.finfo(float).tiny)
        values, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
        vectors *= scale[:, None]
        return np.asarray(vectors * np.maximum(np.abs(values), 1e-12) @ vectors.T)
    return hessian


class Calibrator:
    """Newton's method for one set of spectral parameters."""

    def __init__(self, sky: SkyModel, model: LinearModel, dof: int) -> None:
        self.sky, self.model, self.dof = sky, model, max(dof, 1)
        bands, fitted = len(sky.bands), sky.has_free_monopole
        white, self.amplitude_scale = sky.whitened(model.response * sky.start_gain[:, None])
        unseen = np.eye(len(sky.free)) if fitted.all() else _null_space(white[~fitted])
        self.free_levels = unseen / self.amplitude_scale[:, None]  # (component, direction)
        seen = np.linalg.qr(white[fitted] @ unseen, mode="complete")[0][:, unseen.shape[1] :]
        gains = len(sky.gain_bands)
        self.monopole_count = seen.shape[1]
        self.basis = np.zeros((bands + gains, seen.shape[1] + gains))
        self.basis[:bands, : seen.shape[1]][fitted] = seen / np.sqrt(sky.band_weights[fitted, None])
        self.basis[bands:, seen.shape[1] :] = np.eye(gains)

    def design(self, theta: Array, bands: int | None = None) -> Design:
        return self.model.design(self.sky.gains(theta), theta, bands)

    def _places(self, pixels: Pixels) -> Array | slice:
        """Where in θ these pixels' parameters are."""
        return (
            slice(None) if pixels.blocks.shape[1] == len(self.sky.bands) else self.sky.main_places
        )

    def sweep(
        self,
        skies: Sequence[Pixels],
        theta: Array,
        team: Team,
        masks: tuple[int, int, int] = ONE_MASK,
        requests: Requests = NO_REQUESTS,
    ) -> PassSums:
        """The pixel pass, summed over some skies. `requests` are of the first."""
        parts, gradient = list[PassSums](), np.zeros_like(theta)
        for pixels in skies:
            design = self.design(theta, pixels.blocks.shape[1])
            parts.append(
                pixel_pass(
                    pixels, design, team, masks=masks, requests=NO_REQUESTS if parts else requests
                )
            )
            gradient[self._places(pixels)] += parts[-1].gradient
        return parts[0]._replace(chi2=sum(part.chi2 for part in parts), gradient=gradient)

    def curvature(
        self,
        skies: Sequence[Pixels],
        theta: Array,
        mask: int,
        team: Team,
        probes: Callable[[slice], Array] | None = None,
    ) -> Curvature:
        """Likewise for the Hessian. `probes` are of the first sky."""
        parts: list[Curvature] = []
        hessian = np.zeros((len(theta),) * 2)
        slopes = np.zeros((len(self.sky.free), len(theta)))
        for pixels in skies:
            places = np.arange(len(theta))[self._places(pixels)]
            parts.append(
                curvature(
                    pixels,
                    self.design(theta, pixels.blocks.shape[1]),
                    mask,
                    team,
                    None if parts else probes,
                )
            )
            hessian[np.ix_(places, places)] += parts[-1].hessian
            slopes[:, places] += parts[-1].probe_slopes
        return Curvature(hessian, slopes, parts[0].probe_covariance)

    def hessian(self, skies: Sequence[Pixels], theta: Array, mask: int, team: Team) -> Array:
        return self.basis.T @ self.curvature(skies, theta, mask, team).hessian @ self.basis

    def jacobian(self, skies: Sequence[Pixels], theta: Array, is_split: bool, team: Team) -> Array:
        """How the gradient changes. With split masks, each row comes from its parameter's mask."""
        if not is_split:
            return positive_part(self.hessian(skies, theta, REGION, team))
        rows = positive_part(self.hessian(skies, theta, GAIN, team))
        count = self.monopole_count
        rows[:count] = self.hessian(skies, theta, MONOPOLE, team)[:count]
        return rows

    def _newton_step(self, theta: Array, gradient: Array, jacobian: Array) -> tuple[Array, float]:
        """The step, and the χ² that it should gain."""
        reduced = np.linalg.solve(jacobian, -self.basis.T @ gradient)
        step, bands = self.basis @ reduced, len(self.sky.bands)
        gain_change = np.abs(step[bands:] / theta[bands:]).max(initial=0)
        saving = abs(float(reduced @ jacobian @ reduced))
        return step / max(1, gain_change / MAX_GAIN_STEP), saving

    def solve(
        self,
        skies: Sequence[Pixels],
        theta: Array,
        team: Team,
        *,
        is_split: bool = False,
        jacobian: Array | None = None,
        requests: Requests = NO_REQUESTS,
        tolerance: float = TOLERANCE,
    ) -> Solved:
        """Converge from `theta`. A `jacobian` given is kept for as long as it serves."""
        masks = OWN_MASKS if is_split else ONE_MASK
        is_kept, step = jacobian is not None, np.zeros_like(theta)
        last_chi2 = last_saving = np.inf
        for count in range(1, _MAX_STEPS + 1):
            is_complete = count > 1 or requests is NO_REQUESTS or self.basis.shape[1] == 0
            asked = requests if is_complete else NO_REQUESTS
            sums = self.sweep(skies, theta, team, masks, asked)
            allowed = tolerance * max(1, sums.chi2 / self.dof)
            if not is_split and sums.chi2 > last_chi2 + allowed:
                step /= 2
                theta, is_kept = theta - step, False
                continue
            if jacobian is None or not is_kept:
                jacobian = self.jacobian(skies, theta, is_split, team)
            step, saving = self._newton_step(theta, sums.gradient, jacobian)
            if not np.isfinite(saving):
                break
            # The saving is predicted to about the factor by which steps have been shrinking.
            shrinking = saving / last_saving if 0 < last_saving < np.inf else 1.0
            error = saving * min(1, np.sqrt(shrinking))
            if is_split and saving > 0:  # the region's χ² is not stationary at this solution
                error = max(error, abs(sums.chi2 - last_chi2) * min(1, np.sqrt(shrinking)))
            if error < allowed and is_complete:
                chi2 = sums.chi2 if is_split else sums.chi2 - saving
                return Solved(theta + step, chi2, True, sums, jacobian, count)
            is_kept &= count == 1 or shrinking < _SLOW
            theta, last_chi2, last_saving = theta + step, sums.chi2, saving
        assert jacobian is not None
        return Solved(theta - step, min(sums.chi2, last_chi2), False, sums, jacobian, count)
