"""The exact likelihood, which reads every pixel of one or more skies and adds their χ²."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dustsep.cluster.team import Team
from dustsep.likelihood.design import REGION, Design, Layout, Pixels, band_spans
from dustsep.likelihood.pixel_derivatives import Directions, pixel_derivatives
from dustsep.likelihood.pixel_pass import NO_REQUESTS, ONE_MASK, PassSums, Requests, pixel_pass
from dustsep.likelihood.protocol import Derivatives
from dustsep.model.sky_model import Mixing, SkyModel
from dustsep.settings import Array


def layout_of(sky: SkyModel, bands: int) -> Layout:
    """The layout of a model's designs, for its first `bands` bands."""
    return Layout(
        sky.is_seen[: len(sky.free), :bands], sky.is_line, sky.template_rows, sky.gain_bands
    )


def _directions(by_component: Array, by_band: Array, *, is_exact: bool = False) -> Directions:
    return Directions(by_component.copy(), by_band.copy(), band_spans(by_band), float(is_exact))


@dataclass(frozen=True, eq=False)
class PixelLikelihood:
    """The first sky is at full resolution. A second one has the low-resolution bands too."""

    skies: Sequence[Pixels]
    layouts: Sequence[Layout]
    team: Team
    mask: int = REGION

    def on(self, mask: int) -> "PixelLikelihood":
        """The same sum over the pixels that have these flag bits."""
        return replace(self, mask=mask)

    def design(self, matrix: Array, sky: int = 0) -> Design:
        """The pixel kernels' view of a mixing matrix, for one of the skies."""
        return self.layouts[sky].design(matrix)

    def sweep(
        self,
        matrix: Array,
        masks: tuple[int, int, int] = ONE_MASK,
        requests: Requests = NO_REQUESTS,
    ) -> PassSums:
        """The fast pass, whose gradient is in the monopoles and the logs of the fitted gains alone.

        `requests` are of the first sky.
        """
        parts, bands = list[PassSums](), matrix.shape[1]
        for index, pixels in enumerate(self.skies):
            design, asked = self.design(matrix, index), NO_REQUESTS if index else requests
            sums = pixel_pass(pixels, design, self.team, masks=masks, requests=asked)
            seen = len(design.monopole)
            padded = [sums.gradient[:seen], np.zeros(bands - seen), sums.gradient[seen:]]
            parts.append(sums._replace(gradient=np.concatenate(padded)))
        return parts[0]._replace(
            chi2=sum(each.chi2 for each in parts),
            gradient=np.sum([each.gradient for each in parts], axis=0),
        )

    def chi2(self, matrices: Array) -> Array:
        """χ² of each matrix in a stack."""
        return np.array([self.sweep(each, (self.mask,) * 3).chi2 for each in matrices])

    def _sums(
        self, matrix: Array, by_component: Array, by_band: Array, is_exact: bool
    ) -> tuple[float, Array, Array]:
        chi2, pulls = 0.0, np.zeros((len(self.skies), *matrix.shape))
        curvature = np.zeros((len(by_band),) * 2)
        for index, pixels in enumerate(self.skies):
            bands = pixels.blocks.shape[1]
            directions = _directions(by_component, by_band[:, :bands], is_exact=is_exact)
            own = pixel_derivatives(
                pixels, self.design(matrix, index), self.mask, directions, self.team
            )
            chi2, pulls[index, :, :bands], curvature = chi2 + own[0], own[1], curvature + own[2]
        return chi2, pulls, curvature

    def pulls(self, matrix: Array) -> tuple[float, Array]:
        """χ², and -∂(χ²/2)/∂matrix over (sky, component, band)."""
        rows, bands = matrix.shape
        return self._sums(matrix, np.zeros((0, rows)), np.zeros((0, bands)), False)[:2]

    def derivatives(self, mixing: Mixing) -> Derivatives:
        """χ² and its derivatives in the parameters that `mixing` describes."""
        found = []
        for matrix, by_component, by_band in zip(*mixing[:3], strict=True):
            chi2, pulls, curvature = self._sums(matrix, by_component, by_band, mixing.is_linear)
            gradient = -(by_component @ pulls.sum(axis=0) * by_band).sum(axis=1)
            found.append((chi2, gradient, curvature))
        return Derivatives(*map(np.array, zip(*found, strict=True)))
