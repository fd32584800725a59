"""The pixels in band space, in units of each band's rough scatter."""

from dataclasses import dataclass, replace

import numpy as np

from dustsep.errors import UserError
from dustsep.populations.points import Points, brightness_level
from dustsep.settings import Array

MISSING = 1e16  # the variance that stands for no value
# This share of each band's pixels, its deepest, take the noise of the next. Below that, scatter of
# low rank would leave the covariance all but singular, where HMC needs tens of steps a draw.
DEEPEST = 0.2
_GAUSSIANS, _EM_STEPS, _EM_POINTS = 8, 60, 30_000
_MIN_POINTS = 50


def _given(
    x: Array, variance: Array, mixture: tuple[Array, Array, Array]
) -> tuple[Array, Array, Array]:
    """Over (Gaussian, point): its share of the point, and the true x's mean and variance in it."""
    weights, means, widths = (each[:, None] for each in mixture)
    whole = widths + variance
    logs = np.log(weights) - 0.5 * ((x - means) ** 2 / whole + np.log(whole))
    shares = np.exp(logs - logs.max(axis=0))
    return (
        shares / shares.sum(axis=0),
        means + widths / whole * (x - means),
        widths * variance / whole,
    )


def true_brightness(x: Array, variance: Array) -> tuple[Array, Array]:
    """Its mean and variance in each pixel, under a mixture of Gaussians fitted as in Kelly 2007."""
    seen = np.flatnonzero(variance < MISSING)
    seen = np.random.default_rng(0).permutation(seen)[:_EM_POINTS]
    parts = np.array_split(np.sort(x[seen]), _GAUSSIANS)
    mixture = (
        np.full(_GAUSSIANS, 1 / _GAUSSIANS),
        np.array([p.mean() for p in parts]),
        np.array([4 * p.var() + 1e-6 for p in parts]),
    )
    for _ in range(_EM_STEPS):
        shares, means, widths = _given(x[seen], variance[seen], mixture)
        counts = shares.sum(axis=1) + 1e-9
        centres = (shares * means).sum(axis=1) / counts
        spread = (shares * ((means - centres[:, None]) ** 2 + widths)).sum(axis=1) / counts
        mixture = (counts / len(seen), centres, spread + 1e-9)
    shares, means, widths = _given(x, variance, mixture)
    mean = (shares * means).sum(axis=0)
    return mean, (shares * (widths + (means - mean) ** 2)).sum(axis=0)


@dataclass(frozen=True, eq=False)
class BandPoints:
    """A true value is `origin` + `unit` × the one here. The reference comes first in both."""

    x: Array  # the true brightness's mean
    x_variance: Array
    y: Array  # (band, point), 0 where missing
    noise: Array  # likewise: the variance above the band's least
    shared: Array  # the variance of the noise that all bands share, above its least
    shared_response: Array
    least_noise: Array  # (band, band)
    rough_slope: Array
    origin: Array
    unit: Array
    used: Array
    weight: float = 1.0

    @classmethod
    def checked(
        cls,
        values: Array,
        variance: Array,
        shared: Array | float = 0.0,
        response: Array | float = 0.0,
        weight: float = 1.0,
    ) -> "BandPoints":
        """Both are (band, pixel). `variance` includes the shared noise, `shared` × `response`²."""
        present = np.isfinite(values + variance)
        used = present.sum(axis=0) >= 2
        present, values, variance = present[:, used], values[:, used], variance[:, used]
        if (present & present[0]).sum(axis=1).min() < _MIN_POINTS:
            raise UserError(
                f"a band shares fewer than {_MIN_POINTS} pixels with the reference. Check model.bands."
            )
        shared = np.nan_to_num(np.broadcast_to(shared, used.shape)[used])
        response = np.broadcast_to(response, len(values))
        errors = np.sqrt(variance)
        pairs = (
            Points.checked(values[0], y, errors[0], error)
            for y, error in zip(values[1:], errors[1:], strict=True)
        )
        slope, offset, scatter = np.transpose([pair.rough_line(offset=True) for pair in pairs])
        centre = values[0, present[0]].mean()
        spread = values[0, present[0]].std()
        origin = np.append(centre, offset + slope * centre)
        unit = np.append(spread, scatter)
        values, variance = (values - origin[:, None]) / unit[:, None], variance / unit[:, None] ** 2
        values[~present], response = 0, (response / unit)[1:]
        own = np.where(
            present[1:], np.maximum(variance[1:] - np.outer(response**2, shared), 0), np.inf
        )
        least = np.array([np.quantile(row[row < np.inf], DEEPEST) for row in own])
        return cls(
            *true_brightness(values[0], np.where(present[0], variance[0], MISSING)),
            y=values[1:],
            noise=np.clip(own - least[:, None], 0, MISSING),
            shared=shared - shared.min(),
            shared_response=response,
            least_noise=np.diag(least) + shared.min() * np.outer(response, response),
            rough_slope=slope * spread / scatter,
            origin=origin,
            unit=unit,
            used=used,
            weight=weight,
        )

    def __len__(self) -> int:
        return len(self.x)

    @property
    def level(self) -> Array:
        return brightness_level(self.x)

    @property
    def rough_residuals(self) -> Array:
        """About the rough line, and 0 where missing."""
        return np.where(self.noise < MISSING, self.y - np.outer(self.rough_slope, self.x), 0)

    def thinned(self, count: int) -> "BandPoints":
        chosen = np.sort(np.random.default_rng(0).permutation(len(self))[:count])
        names = ("x", "x_variance", "y", "noise", "shared")
        return replace(self, **{name: getattr(self, name)[..., chosen] for name in names})
