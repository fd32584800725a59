"""The white noise of a simulated band: its pattern on the sky, and draws of it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.simulate.settings import ObservedBand
from dustsep.sky import sphere
from dustsep.sky.layers import Layer
from dustsep.sky.stokes import plane_pairs

_ECLIPTIC_POLE = np.array([-0.0965, 0.8623, 0.4972])  # Galactic
_ELLIPTICITY = 0.25  # the greatest (QQ - UU) / (QQ + UU), and the greatest Q-U correlation
_INTENSITY_CORRELATION = 0.15  # the greatest of I with Q or U


def relative_rms(directions: Array, name: str) -> Array:
    """Deepest at the ecliptic poles, as a spinning survey is, with stripes of the horn's own."""
    phase = stream(0, "scan", name).uniform(0, 2 * np.pi)
    from_pole = np.sqrt(np.maximum(1 - (directions @ _ECLIPTIC_POLE) ** 2, 0))
    stripes = np.sin(9 * directions[:, 0] + 4 * directions[:, 2] + phase)
    return np.asarray(np.sqrt(0.08 + 1.17 * from_pole) * (1 + 0.15 * stripes))


def covariance_of(layer: Layer) -> Array:
    """Return the covariance of a layer's noise, with the rows of `spin.covariance_rows`."""
    variance = np.atleast_2d(np.asarray(layer.variance))
    rms, pairs = np.sqrt(variance), plane_pairs("IQU"[-len(variance) :])
    coefficients = np.zeros(len(pairs)) if layer.correlation is None else layer.correlation
    products = [each * rms[a] * rms[b] for each, (a, b) in zip(coefficients, pairs, strict=True)]
    return np.array([*variance, *products])


@dataclass(frozen=True, eq=False)
class WhiteNoise:
    """This is noise that is independent between pixels, though not between a pixel's planes."""

    stokes: str
    rms: Array  # over (plane, pixel), and NaN where the band has no data
    correlation: Array | None = None  # over (`plane_pairs`, pixel)

    @classmethod
    def of(
        cls, name: str, band: ObservedBand, stokes: str, nside: int, scale: float, is_uneven: bool
    ) -> "WhiteNoise":
        """Return a band's noise. Uneven noise is that of a scan which favours one angle."""
        depths = scale * np.array([[band.depth_in(plane)] for plane in stokes])
        rms = depths * np.full(sphere.pixel_count(nside), 60 / sphere.pixel_arcmin(nside))
        if not is_uneven:
            return cls(stokes, rms)
        directions = sphere.directions(nside)
        angle = directions @ stream(0, "scan angle", name).normal(size=3)
        stretch = _ELLIPTICITY * np.cos(4 * angle)
        shapes = {"I": np.ones_like(angle), "Q": np.sqrt(1 + stretch), "U": np.sqrt(1 - stretch)}
        rms *= relative_rms(directions, name) * np.array([shapes[plane] for plane in stokes])
        by_pair = {
            "IQ": _INTENSITY_CORRELATION * np.cos(2 * angle),
            "IU": _INTENSITY_CORRELATION * np.sin(2 * angle),
            "QU": _ELLIPTICITY * np.sin(4 * angle),
        }
        pairs = [by_pair[stokes[first] + stokes[second]] for first, second in plane_pairs(stokes)]
        return cls(stokes, rms, np.array(pairs) if pairs and np.isfinite(depths).all() else None)

    @cached_property
    def _roots(self) -> Array:
        """Return the Cholesky factor of each pixel's matrix of correlations."""
        assert self.correlation is not None
        matrices = np.tile(np.eye(len(self.stokes)), (self.rms.shape[1], 1, 1))
        for (first, second), values in zip(plane_pairs(self.stokes), self.correlation, strict=True):
            matrices[:, first, second] = matrices[:, second, first] = values
        return np.linalg.cholesky(matrices)

    def draw(self, seed: int, *labels: str | int) -> Array:
        """Return the noise over (plane, pixel) that this seed and these labels fix."""
        count = self.rms.shape[1]
        white = np.array(
            [stream(seed, *labels, each).standard_normal(count) for each in self.stokes]
        )
        if self.correlation is not None:
            white = np.einsum("pij,jp->ip", self._roots, white)
        return self.rms * white
