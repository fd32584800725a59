"""Gains, monopoles and χ² on the stand-in sky, for many points in one compiled call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dustsep.kernels.jit import kernel
from dustsep.likelihood.amplitudes import amplitudes
from dustsep.likelihood.compression import unblock
from dustsep.likelihood.design import REGION, Design, Pixels, scaled_design
from dustsep.likelihood.pixel_curvature import NO_PROBES, curvature_sums
from dustsep.likelihood.pixel_pass import NO_REQUESTS, Requests, sweep
from dustsep.likelihood.sky_model import SkyModel
from dustsep.settings import Array

MAX_GAIN_STEP = 0.5
_MAX_STEPS = 100


@kernel
def _damped_factor(hessian: Array, active: Array) -> Array:
    """A Cholesky factor of the active part, with its diagonal raised as far as that takes."""
    size, damping = len(active), 0.0
    factor = np.zeros((size, size))
    for _ in range(20):
        is_positive = True
        for i in range(size):
            for j in range(i + 1):
                value = hessian[active[i], active[j]]
                value += damping * abs(value) * (i == j)
                for k in range(j):
                    value -= factor[i, k] * factor[j, k]
                is_positive &= j < i or value > 0
                factor[i, j] = value / factor[j, j] if j < i else np.sqrt(value)
        if is_positive:
            break
        damping = max(1e-7, 10 * damping)
    return factor


@kernel
def _newton_step(factor: Array, gradient: Array, active: Array, step: Array) -> float:
    """Fill `step`, and return the χ² that it should save."""
    white, saving = np.empty(len(active)), 0.0
    for i in range(len(active)):
        value = -gradient[active[i]]
        for k in range(i):
            value -= factor[i, k] * white[k]
        white[i] = value / factor[i, i]
        saving += white[i] ** 2
    for i in range(len(active) - 1, -1, -1):
        step[active[i]] = white[i] / factor[i, i]
        for k in range(i):
            white[k] -= factor[i, k] * step[active[i]]
    return saving


@kernel
def _settle(
    pixels: Pixels,
    shape: Design,
    requests: Requests,
    response: Array,
    templates: Array,
    active: Array,
    tolerance: tuple[float, float],
    theta: Array,
) -> float:
    """Newton's method in place on θ. Returns χ², or NaN if it finds no minimum."""
    bands, gain = len(shape.gain), shape.gain.copy()
    partials = np.zeros((1, 2 + len(theta)))
    step = np.zeros(len(theta))
    factor = np.zeros((0, 0))
    last_chi2 = last_saving = np.inf
    for _ in range(_MAX_STEPS):
        for index, band in enumerate(shape.gain_bands):
            gain[band] = theta[bands + index]
        design = scaled_design(shape, response, templates, gain, theta[:bands].copy())
        sweep(pixels, design, (REGION, REGION, REGION), requests, step, 0, 1, partials)
        chi2, gradient = partials[0, 0], partials[0, 2:]
        allowed = max(tolerance[0], tolerance[1] * chi2)
        if chi2 > last_chi2 + max(allowed, 1e-3):
            for index in range(len(theta)):
                step[index] /= 2
                theta[index] -= step[index]
            continue
        saving = _newton_step(factor, gradient, active, step) if len(factor) else np.inf
        # The last step's Hessian will do for a step that ends the search.
        if not saving * np.sqrt(saving / last_saving) < allowed:
            hessian = curvature_sums(pixels, design, REGION, 0, len(pixels.flags), NO_PROBES.copy())
            factor = _damped_factor(hessian, active)
            saving = _newton_step(factor, gradient, active, step)
        if not np.isfinite(saving):
            break
        shrink = 1.0
        for index in range(bands, len(theta)):
            shrink = max(shrink, abs(step[index] / theta[index]) / MAX_GAIN_STEP)
        for index in range(len(theta)):
            step[index] /= shrink
            theta[index] += step[index]
        if (
            saving * min(1.0, np.sqrt(saving / last_saving) if last_saving < np.inf else 1.0)
            < allowed
        ):
            return chi2 - saving
        last_chi2, last_saving = chi2, saving
    return np.nan


class QuickFits(NamedTuple):
    """Over points. Zero levels have not been applied."""

    chi2: Array
    theta: Array
    responses: Array
    template_responses: Array


class QuickFitter:
    """Every point starts from the solution at the model's own values, and so from no other point."""

    def __init__(
        self, sky: SkyModel, stand_in: Pixels, basis: Array, dof: int, start: Array | None = None
    ) -> None:
        """`basis` spans what the data can constrain; here, as many monopoles are held as it lacks."""
        from scipy.linalg import qr

        self.sky, self.pixels, self.dof = sky, stand_in, max(dof, 1)
        scales = np.concatenate([np.sqrt(sky.band_weights), np.ones(len(sky.gain_bands))])
        self.active = np.sort(
            qr((basis * scales[:, None]).T, pivoting=True)[2][: basis.shape[1]]
        ).astype(np.int64)
        self._data = unblock(stand_in.blocks, 0)
        self._weight = unblock(stand_in.blocks, 1)
        self._weight *= stand_in.flags & REGION > 0
        self.start = sky.start_theta if start is None else start
        for active in (
            (self.active[self.active < len(sky.bands)], self.active) if start is None else ()
        ):
            found = self.fit([], np.empty((1, 0)), active=active)
            self.start = found.theta[0] if np.isfinite(found.chi2[0]) else self.start

    def fit(
        self,
        names: Sequence[str],
        points: Array,
        tolerance: float = 0.02,
        active: Array | None = None,
    ) -> QuickFits:
        """`points` is (point, parameter). Parameters that are not named keep the model's values."""
        responses, templates = self.sky.responses(names, points)
        theta = np.tile(self.start, (len(points), 1))
        shape = self.sky.shapes[len(self.sky.bands)]
        limits = (tolerance, tolerance / self.dof)
        active = self.active if active is None else active
        chi2 = [
            _settle(self.pixels, shape, NO_REQUESTS, *arrays[:2], active, limits, arrays[2])
            for arrays in zip(responses, templates, theta, strict=True)
        ]
        return QuickFits(np.array(chi2), theta, responses, templates)

    def chi2_slopes(self, design: Design) -> Array:
        """∂χ²/∂(response at unit gain), over (band, component) with the free components first."""
        used = self.pixels.flags > 0
        maps = amplitudes(self.pixels, design, slice(0, len(used)))[0]
        maps = np.where(used, np.vstack([maps, self.pixels.maps[list(design.templates)]]), 0)
        response = np.hstack(
            [design.response[:, np.argsort(design.free)], design.template_response]
        )
        pull = self._weight * (self._data - design.monopole[:, None] - response @ maps)
        return -2 * design.gain[:, None] * (pull @ maps.T)
