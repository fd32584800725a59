"""The points as residuals about one rough line, with a rough model of how their scatter grows.

Every model of the same points shares this frame, so their priors and evidence can be compared.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import nnls

from dustsep.populations.brightness import brightness_level, centre_and_width
from dustsep.populations.points import Points, robust_line, spread_sample
from dustsep.populations.posterior import packed
from dustsep.settings import Array

MISSING = 1e16  # the variance that stands for no value
# This share of each band's pixels, its deepest, take the noise of the next. Below that, scatter of
# low rank would leave the covariance all but singular, where HMC needs tens of steps a draw.
DEEPEST = 0.2
_SAMPLE, _BINS = 20_000, 16
_LEVELS_IN_SIGMA = 8  # levels are rounded, so that the odds are normalised once for each
_PIVOTS = -np.sinh(np.linspace(-1, 3, 25))  # in σ from the faintest pixel
_OUTLIER_WIDTH = 10.0  # times the rough scatter
_FARTHEST = 5.0  # in σ: a point beyond it counts for less in the rough correlations


def _scatter_by_brightness(x: Array, residuals: Array) -> tuple[Array, Array]:
    """Return the median x of each bin, and robust variances over (band, bin)."""
    bins = np.array_split(np.argsort(x), np.clip(len(x) // 60, 1, _BINS))
    variances = np.full((len(residuals), len(bins)), np.nan)
    for place, members in enumerate(bins):
        for band, row in enumerate(residuals[:, members]):
            if len(row := row[np.isfinite(row)]) > 1:
                variances[band, place] = (
                    np.quantile(np.abs(row - np.median(row)), 0.9) / 1.645
                ) ** 2
    return np.array([np.median(x[members]) for members in bins]), variances


def _fit_growth(x: Array, residuals: Array, floors: Array, pivots: Array) -> tuple[float, Array]:
    """Fit variance = a + b (x - pivot)², and return the pivot and (band, a and b)."""
    centres, variances = _scatter_by_brightness(x, residuals)
    fits = []
    for pivot in pivots:
        columns, terms, misfit = np.column_stack([centres**0, (centres - pivot) ** 2]), [], 0.0
        for row, floor in zip(variances, floors, strict=True):
            relative = (columns / np.maximum(row, floor)[:, None])[np.isfinite(row)]
            own, norm = nnls(relative, np.ones(len(relative)))
            terms.append([max(own[0], floor, np.nanmin(row) / 100), own[1]])
            misfit += norm**2
        fits.append((misfit, float(pivot), np.array(terms)))
    return min(fits, key=lambda fit: fit[0])[1:]


@dataclass(frozen=True, eq=False)
class Frame:
    """A true value is `origin` + `unit` × the one here, and both have the reference first."""

    x: Array  # the mean of the true brightness
    x_variance: Array  # its variance, above the least
    residuals: Array  # (band, point), 0 where missing
    noise: Array  # likewise: the variance above the band's least, or MISSING
    shared: Array  # the variance of the noise that all bands share, above its least
    level: Array
    origin: Array
    unit: Array
    rough_slope: Array
    noise_slope: Array  # of each band's noise against the reference's
    shared_response: Array
    least_x_variance: float
    least_noise: Array  # (band, band)
    pivot: float  # the x at which the scatter is least
    levers: tuple[float, float]  # the least and the greatest (x - pivot)²
    rough_variance: Array  # (faintest and brightest, band)
    correlation_root: Array

    @classmethod
    def of(cls, points: Points, *, offset: bool, has_scatter: bool) -> "Frame":
        """With scatter, the least noise is fitted as a part of it."""
        mean, x_variance = points.brightness
        centre, width = centre_and_width(mean)
        level = np.round(brightness_level((mean - centre) / width) * _LEVELS_IN_SIGMA)
        x, chosen = (mean - centre * offset) / width, spread_sample(len(mean), _SAMPLE)
        y, is_seen = points.values[1:], np.isfinite(points.values[1:])
        floors = np.nanmedian(np.where(is_seen, points.variance[1:], np.nan)[:, chosen], axis=1)
        floors = floors / 100 + 1e-24 * np.nanvar(y[:, chosen], axis=1)

        def lines(rms: Array) -> tuple[Array, Array, Array]:
            fits = [
                robust_line(x[own], row[own], 1e-9, offset=offset, rms=spread[own])
                for row, spread in zip(y, rms, strict=True)
                for own in [chosen[np.isfinite(row[chosen])]]
            ]
            slope, level, _ = np.transpose(fits)
            return slope, level, y - level[:, None] - np.outer(slope, x)

        residuals = lines(np.broadcast_to(np.sqrt(floors)[:, None], y.shape))[2]
        # Polarisation has a true zero, at which the dust's scatter vanishes.
        pivots = np.zeros(1) if points.across else x[chosen].min() + _PIVOTS
        pivot, terms = _fit_growth(x[chosen], residuals[:, chosen], floors, pivots)
        lever = (x - pivot) ** 2
        rms = np.sqrt(terms[:, :1] + terms[:, 1:] * lever)
        slope, origin, residuals = lines(rms)
        unit = np.median(rms[:, chosen], axis=1)
        white = np.nan_to_num(residuals / rms)[:, chosen]
        white /= np.maximum(1, np.abs(white).max(axis=0) / _FARTHEST)
        products = white @ white.T + 1e-9 * len(chosen) * np.eye(len(y))
        sizes = np.sqrt(np.diag(products))

        shared = np.broadcast_to(points.shared_variance, len(x)) * (len(y) > 1)
        response = np.broadcast_to(points.shared_response, len(y) + 1)[1:] / unit
        noise = np.maximum(
            points.variance[1:] / unit[:, None] ** 2 - np.outer(response**2, shared), 0
        )
        least = np.nanquantile(np.where(is_seen, noise, np.nan), DEEPEST * has_scatter, axis=1)
        least_x = float(np.quantile(x_variance, DEEPEST)) * has_scatter
        return cls(
            x=x,
            x_variance=np.maximum(x_variance - least_x, 0) / width**2,
            residuals=np.nan_to_num(residuals / unit[:, None]),
            noise=np.where(is_seen, np.maximum(noise - least[:, None], 0), MISSING),
            shared=shared - shared.min(),
            level=level / _LEVELS_IN_SIGMA,
            origin=np.append(centre * offset, origin),
            unit=np.append(width, unit),
            rough_slope=slope / unit,
            noise_slope=points.noise_slope * width / unit,
            shared_response=response,
            least_x_variance=least_x / width**2,
            least_noise=np.diag(least) + shared.min() * np.outer(response, response),
            pivot=pivot,
            levers=(lever.min(), lever.max()),
            rough_variance=np.array([[1, lever.min()], [1, lever.max()]]) @ terms.T / unit**2,
            correlation_root=np.linalg.cholesky(products / sizes / sizes[:, None]),
        )

    @cached_property
    def growth(self) -> Array:
        """g at each point, which runs from 0 where the scatter is least to 1 where it is greatest."""
        least, greatest = self.levers
        return ((self.x - self.pivot) ** 2 - least) / (greatest - least)

    @cached_property
    def rough_rms(self) -> Array:
        """The rough scatter, over (band, point)."""
        return np.sqrt(self.rough_variance.T @ [1 - self.growth, self.growth])

    @cached_property
    def roots(self) -> Array:
        """Roots of the rough covariance of the faintest, the brightest and a typical point."""
        rms = np.vstack([np.sqrt(self.rough_variance), np.ones(len(self.rough_slope))])
        return np.ascontiguousarray(rms[:, :, None] * self.correlation_root)

    @cached_property
    def log_constant(self) -> float:
        """What the kernel's ln L lacks to be a density in the maps' own units."""
        missing = (self.noise == MISSING).sum(axis=1)
        norms = (len(self.x) - missing) @ np.log(math.sqrt(2 * math.pi) * self.unit[1:])
        return float(missing.sum() * math.log(MISSING) / 2 - norms)

    @cached_property
    def packed(self) -> Array:
        """The points in the kernel's order. As residuals, they lose nothing in single precision."""
        # The outliers' density is fixed, and so wide that it can take no real line.
        width = _OUTLIER_WIDTH * self.rough_rms
        cauchy = -np.log(math.sqrt(math.pi / 2) * (width + self.residuals**2 / width))
        outlier = np.where(self.noise == MISSING, -math.log(MISSING) / 2, cauchy).sum(axis=0)
        bands = [row for both in zip(self.residuals, self.noise, strict=True) for row in both]
        rows = [self.x, self.growth, self.x_variance, self.shared, self.level, outlier, *bands]
        return packed(rows, np.float32)

    def on(self, chosen: Array) -> "Frame":
        """Return the same frame for some of the points."""
        names = ("x", "x_variance", "residuals", "noise", "shared", "level")
        return replace(self, **{name: getattr(self, name)[..., chosen] for name in names})
