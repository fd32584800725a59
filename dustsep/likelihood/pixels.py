"""The exact likelihood, which reads every pixel of one or more skies and adds their χ²."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dustsep.cluster.team import Team
from dustsep.likelihood.amplitudes import amplitudes
from dustsep.likelihood.design import REGION, Design, Layout, Pixels, band_spans
from dustsep.likelihood.pixel_derivatives import Directions, pixel_derivatives
from dustsep.likelihood.pixel_pass import NO_REQUESTS, ONE_MASK, PassSums, Requests, pixel_pass
from dustsep.likelihood.polarised import polarised_derivatives, solve_planes
from dustsep.likelihood.protocol import Derivatives
from dustsep.likelihood.varying.sums import EXACT, GAUSS_NEWTON, NO_CURVATURE
from dustsep.model.planes import Holdings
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
    holdings: Holdings
    mask: int = REGION

    def on(self, mask: int) -> "PixelLikelihood":
        """The same sum over the pixels that have these flag bits."""
        return replace(self, mask=mask)

    def design(self, matrix: Array, sky: int = 0) -> Design:
        """The pixel kernels' view of a mixing matrix, for one of the skies."""
        return self.layouts[sky].design(matrix)

    def _polarised(
        self,
        pixels: Pixels,
        matrix: Array,
        mask: int,
        directions: tuple[Array, Array],
        curvature: int,
    ) -> Derivatives:
        bands = pixels.planes.shape[2]
        own = directions[0], directions[1][:, :bands]
        return polarised_derivatives(
            pixels, self.holdings, matrix[:, :bands], mask, own, curvature, self.team
        )

    def _polarised_sweep(
        self,
        pixels: Pixels,
        matrix: Array,
        design: Design,
        masks: tuple[int, int, int],
        asked: Requests,
    ) -> PassSums:
        """What is `asked` is of the intensity, so its own fast pass gives that."""
        bands, gains = len(design.monopole), design.gain_bands
        by_component = np.vstack([np.eye(len(matrix))[[-1] * bands], matrix[:, gains].T])
        by_component[bands:, -1] = 0
        directions = by_component, np.eye(bands)[np.append(np.arange(bands), gains)]
        found = {
            mask: self._polarised(pixels, matrix, mask, directions, NO_CURVATURE)
            for mask in set(masks)
        }
        gradient = np.append(found[masks[1]].gradient[:bands], found[masks[2]].gradient[bands:])
        chi2 = float(found[masks[0]].value)
        if len(asked.comparisons) + len(asked.cells) == 0:
            return PassSums(chi2, int(np.isnan(chi2)), gradient, np.zeros((0, 6)), np.zeros(0))
        sums = pixel_pass(pixels.plane(0), design, self.team, masks=masks, requests=asked)
        return sums._replace(chi2=chi2, gradient=gradient)

    def amplitudes(
        self, matrix: Array, part: slice, random: np.random.Generator | None = None
    ) -> tuple[Array, Array]:
        """The amplitudes of every plane and their variances, each over (amplitude, pixel).

        `part` is whole blocks. With `random`, the amplitudes are drawn about their best fit.
        """
        pixels = self.skies[0]
        if len(pixels.planes) == 1:
            return amplitudes(pixels, self.design(matrix), part, random=random)
        solved = solve_planes(pixels, self.holdings, matrix[:, : pixels.planes.shape[2]], part)
        roots = np.where(
            np.isfinite(solved.details), solved.details, np.nan
        )  # which warns of nothing
        scatter = (roots * random.standard_normal(roots.shape[1:])).sum(axis=1) if random else 0
        return solved.amplitudes + scatter, (roots**2).sum(axis=1)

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
            if len(pixels.planes) > 1:
                sums = self._polarised_sweep(pixels, matrix, design, masks, asked)
            else:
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

    def _polarised_sums(
        self, pixels: Pixels, matrix: Array, directions: tuple[Array, Array], is_exact: bool
    ) -> tuple[float, Array, Array]:
        """As `pixel_derivatives`. Each pull is the gradient in one entry of the matrix."""
        rows, bands = len(matrix), pixels.planes.shape[2]
        entries = np.repeat(np.eye(rows), bands, axis=0), np.tile(np.eye(bands), (rows, 1))
        chi2, gradient, _ = self._polarised(pixels, matrix, self.mask, entries, NO_CURVATURE)
        curvature = np.zeros((0, 0))
        if len(directions[0]):
            order = EXACT if is_exact else GAUSS_NEWTON
            curvature = self._polarised(pixels, matrix, self.mask, directions, order).curvature
        return float(chi2), -gradient.reshape(rows, bands), curvature

    def _sums(
        self, matrix: Array, by_component: Array, by_band: Array, is_exact: bool
    ) -> tuple[float, Array, Array]:
        chi2, pulls = 0.0, np.zeros((len(self.skies), *matrix.shape))
        curvature = np.zeros((len(by_band),) * 2)
        for index, pixels in enumerate(self.skies):
            bands = pixels.blocks.shape[1]
            if len(pixels.planes) > 1:
                own = self._polarised_sums(pixels, matrix, (by_component, by_band), is_exact)
            else:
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
