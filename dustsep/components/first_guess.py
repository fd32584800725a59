"""A start for the gains and monopoles that is close enough for Newton's method.

Divided by the gains, the data are linear in 1/g. With one weight for each band, that is a small
linear solve on the sky's moments.
"""

import numpy as np

from dustsep.components.calibration import Calibrator
from dustsep.components.design import REGION, Pixels
from dustsep.components.moments import unblock
from dustsep.components.sky_model import SkyModel
from dustsep.settings import Array

_PLAUSIBLE_GAINS = (0.05, 20.0)


class FirstGuess:
    def __init__(self, sky: SkyModel, stand_in: Pixels) -> None:
        self.sky = sky
        weight = unblock(stand_in.blocks, 1)
        used = (weight > 0).all(axis=0) & (stand_in.flags & REGION > 0)
        self.has_moments = bool(used.any())
        if self.has_moments:
            maps = stand_in.maps[list(sky.template_rows)]
            values = np.vstack([unblock(stand_in.blocks, 0), maps])[:, used]
            self.mean = np.average(values, axis=1, weights=weight[0, used])
            self.covariance = np.cov(values, aweights=weight[0, used], ddof=0)

    def _gains(self, calibrator: Calibrator) -> Array:
        sky, model, bands = self.sky, calibrator.model, len(self.sky.bands)
        fitted, root = sky.gain_bands, np.sqrt(sky.band_weights) * sky.start_gain
        absorbed = np.linalg.qr(model.response * root[:, None])[0] * root[:, None]
        leftover = (np.diag(root**2) - absorbed @ absorbed.T)[fitted]
        with_data, with_templates = self.covariance[fitted, :bands], self.covariance[fitted, bands:]
        normal = leftover * with_data
        target = (leftover * (with_templates @ model.template_response.T)).sum(axis=1)
        inverse = 1 / sky.start_gain
        inverse[fitted] += np.linalg.solve(normal[:, fitted], target - normal @ inverse)
        return np.asarray(1 / np.clip(inverse, *_PLAUSIBLE_GAINS))

    def __call__(self, calibrator: Calibrator) -> Array:
        theta, bands = calibrator.start.copy(), len(self.sky.bands)
        if self.has_moments and len(self.sky.gain_bands):
            gain = self._gains(calibrator)
            theta[bands:] = gain[self.sky.gain_bands]
            # The mean sky, less what the amplitudes can take, goes to the monopoles.
            templates = calibrator.model.template_response @ self.mean[bands:]
            root, basis = (
                np.sqrt(self.sky.band_weights),
                calibrator.basis[:bands, : calibrator.monopole_count],
            )
            columns = np.hstack(
                [basis, calibrator.model.response * gain[:, None] / calibrator.amplitude_scale]
            )
            excess = self.mean[:bands] - gain * templates - theta[:bands]
            shares = np.linalg.lstsq(columns * root[:, None], excess * root)[0]
            theta[:bands] += basis @ shares[: calibrator.monopole_count]
        return theta
