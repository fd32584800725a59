"""Zero levels, which the data leave open: a constant in a map can be taken from the monopoles.

Dust has zero intercept against H I where that is diffuse. Anything else has zero mean at high
latitude. The rules move no χ².
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dustsep.likelihood.coverage import HI
from dustsep.likelihood.design import DIFFUSE, POLAR, Pixels, band_rows
from dustsep.model.planes import known_maps
from dustsep.model.sky_model import SkyModel
from dustsep.settings import Array
from dustsep.sky.prepared import BLOCK

_MIN_PIXELS = 10
_UNSEEN_LEVEL = 1e-7
_SAMPLED_PIECES, _PIECE = 64, 16 * BLOCK


class _Rule(NamedTuple):
    """level = Σ (constant + slope × H I) × amplitude, over the pixels with `bits`."""

    bits: int
    constant: float
    slope: float


def _intercept_rule(hi: Array) -> _Rule | None:
    if len(hi) < _MIN_PIXELS or hi.min() == hi.max():
        return None
    mean = hi.mean(dtype=float)
    slope = -mean / (len(hi) * hi.var(dtype=float))
    return _Rule(DIFFUSE, 1 / len(hi) - slope * mean, slope)


class RuleSums(NamedTuple):
    """Each free map's rule, applied to the inputs in place of that map."""

    data: Array  # (free component, full-resolution band)
    known: Array  # (free component, template and then the constant)
    noise: Array  # (free component, free component, band): the covariance of `data`


class ZeroLevels:
    """The rules for one model, and the monopoles that meet them."""

    def __init__(
        self,
        sky: SkyModel,
        pixels: Pixels,
        map_names: list[str],
        varying: Iterable[str] = (),
        *,
        fits_varying: bool = False,
    ) -> None:
        """The level of a component whose spectrum is `varying` matters, so a zero mean will not do.

        Unless it is dust that H I can set, it keeps the maps' own zero: no monopole has any of its
        spectrum. With `fits_varying` it has no rule, and the data set it.
        """
        is_varying = np.isin(sky.free, list(varying))
        self.sky, self.pixels, self._is_fitted = sky, pixels, is_varying & fits_varying
        self.hi_row = map_names.index(HI) if HI in map_names else None
        polar = np.count_nonzero(pixels.flags & POLAR)
        mean = _Rule(POLAR, 1 / polar, 0.0) if polar >= _MIN_PIXELS else None
        intercept = None
        if self.hi_row is not None:
            intercept = _intercept_rule(pixels.maps[self.hi_row][pixels.flags & DIFFUSE > 0])
        rules = [
            None
            if fitted
            else intercept
            if sky.components[name].is_dust
            else None
            if varies
            else mean
            for name, varies, fitted in zip(sky.free, is_varying, self._is_fitted, strict=True)
        ]
        self.rules = {index: rule for index, rule in enumerate(rules) if rule}
        self.has_rule = np.array([rule is not None for rule in rules], bool)
        self._keeps_zero = is_varying & ~self._is_fitted & ~self.has_rule
        self.has_rule |= self._keeps_zero
        # Errors need only how the levels change, which a sample of a large sky tells well enough.
        starts = np.arange(0, len(pixels.flags), _PIECE)
        self._starts = starts[np.maximum.reduceat(pixels.flags & (DIFFUSE | POLAR), starts) > 0]
        self.sampled = self.rule_sums((len(self._starts) // _SAMPLED_PIECES) | 1)

    def comparisons(self) -> list[tuple[int, int, int]]:
        """The sums that `measure` needs from the pixel pass."""
        hi = 2 * len(self.has_rule) + (self.hi_row or 0)
        return [(row, hi if rule.slope else row, rule.bits) for row, rule in self.rules.items()]

    def measure(self, sums: Array) -> Array:
        """How far each map lies above its rule, from the pixel pass's comparisons."""
        levels = np.zeros(len(self.has_rule))
        for (row, rule), (_, x, _, _, xy, _) in zip(self.rules.items(), sums, strict=False):
            levels[row] = rule.constant * x + rule.slope * xy
        return levels

    def from_sums(self, sums: Array, matrix: Array) -> Array:
        """The same, from each map's sum with its `weights`."""
        return np.where(
            self._keeps_zero, -self.sky.estimators(matrix) @ matrix[-1, : self.sky.main_count], sums
        )

    def weights(self, part: slice) -> Array:
        """The weights, over (free component, pixel), with which each map sums to its level."""
        weights = np.zeros((len(self.has_rule), part.stop - part.start))
        for row, rule in self.rules.items():
            hi = self.pixels.maps[self.hi_row, part].astype(float) if rule.slope else 0.0
            members = self.pixels.flags[part] & rule.bits > 0
            weights[row] = np.where(members, rule.constant + rule.slope * hi, 0)
        return weights

    def rule_sums(self, stride: int = 1) -> RuleSums:
        """The sums over every `stride`th piece of the sky. Only pixels with all bands have data."""
        free, bands, rows = len(self.has_rule), self.sky.main_count, self.sky.template_rows
        sums, noise = np.zeros((free, bands + len(rows) + 1)), np.zeros((free, free, bands))
        for start in self._starts[::stride]:
            part = slice(start, min(start + _PIECE, len(self.pixels.flags)))
            (data, weight), probes = band_rows(self.pixels, part), self.weights(part)
            inputs = np.vstack(
                [data, known_maps(self.pixels.maps, rows, part), np.ones(data.shape[1])]
            )
            sums += probes @ np.where((weight > 0).all(axis=0) & probes.any(axis=0), inputs, 0).T
            noise += (probes[:, None] * probes) @ np.divide(
                stride, weight, where=weight > 0, out=weight
            ).T
        sums /= np.where(np.abs(sums[:, -1:]) > 0.1 / stride, sums[:, -1:], np.inf)
        sums[:, -1] = self.has_rule
        return RuleSums(sums[:, :bands], sums[:, bands:], noise)

    def estimate(self, matrices: Array, estimators: Array, sums: RuleSums | None = None) -> Array:
        """The levels at each matrix, as they would be if every pixel had typical noise."""
        data, known, _ = sums or self.sampled
        cleaned = data - known @ matrices[:, len(data) :, : data.shape[1]]
        return (estimators * cleaned).sum(axis=-1)

    def noise_roots(self, estimators: Array) -> Array:
        """For each point, rows that are independent 1σ changes of the levels from noise alone."""
        covariance = np.einsum("nkb,nlb,klb->nkl", estimators, estimators, self.sampled.noise)
        scale = np.sqrt(np.diagonal(covariance, 0, 1, 2) + np.finfo(float).tiny)[:, None]
        correlation = np.nan_to_num(covariance / scale / scale.swapaxes(1, 2))
        return (
            np.linalg.cholesky(correlation + 1e-9 * np.eye(len(self.has_rule))).swapaxes(1, 2)
            * scale
        )

    def _open_levels(self, matrix: Array) -> tuple[Array, Array]:
        """The changes of level that no known monopole forbids, as columns; and the maps' scales."""
        white, scales = self.sky.whitened(matrix)
        if self.sky.has_free_monopole.all():
            return np.diag(1 / scales)[:, ~self._is_fitted], scales
        forbidden = np.vstack(
            [white.T[~self.sky.has_free_monopole], np.eye(len(white))[self._is_fitted]]
        )
        _, values, vectors = np.linalg.svd(np.nan_to_num(forbidden))
        return vectors[np.count_nonzero(values > _UNSEEN_LEVEL) :].T / scales[:, None], scales

    def constrained_monopoles(self, matrix: Array) -> Array:
        """The bands whose monopoles a fit moves. One more is held for each level that is open."""
        from scipy.linalg import qr

        bands, open_levels = (
            np.flatnonzero(self.sky.has_free_monopole),
            self._open_levels(matrix)[0],
        )
        moves = (open_levels.T @ matrix[: len(open_levels)] * np.sqrt(self.sky.band_weights))[
            :, bands
        ]
        return np.sort(bands[qr(moves, pivoting=True)[2][len(moves) :]]) if moves.size else bands

    def shifters(self, matrices: Iterable[Array]) -> Array:
        """For each point, the matrix from its levels to the constants that are taken from its maps.

        Known monopoles leave fewer open levels than rules; the rules are then met by least squares.
        """
        if self.sky.has_free_monopole.all():
            return np.diag(self.has_rule)[None] * 1.0
        found = []
        for open_levels, scales in map(self._open_levels, matrices):
            weights = scales * self.has_rule
            found.append(
                open_levels @ np.linalg.pinv(open_levels * weights[:, None], rcond=1e-6) * weights
            )
        return np.array(found)

    def apply(self, vectors: Array, matrices: Array, levels: Array) -> tuple[Array, Array]:
        """The vectors whose maps meet the rules, and the constants that were taken from the maps."""
        shifts, levelled = (self.shifters(matrices) @ levels[..., None])[..., 0], vectors.copy()
        moved = (shifts[:, None] @ matrices[:, : levels.shape[1]])[:, 0]
        levelled[:, self.sky.parameters.monopole] += moved * self.sky.has_free_monopole
        return levelled, shifts

    def follow(self, vectors: Array, levelled: Array) -> Array:
        """Level some vectors that lie about one whose levels are exact."""
        both = np.vstack([levelled, vectors])
        matrices = self.sky.matrix(both)
        levels = self.estimate(matrices, self.sky.estimators(matrices))
        return self.apply(vectors, matrices[1:], levels[1:] - levels[0])[0]

    def is_fixed(self, matrix: Array) -> Array:
        """For each map, whether rules and known monopoles settle its level."""
        open_levels, scales = self._open_levels(matrix)
        left = (open_levels - self.shifters([matrix])[0] @ open_levels) * scales[:, None]
        return np.asarray(np.abs(left).max(axis=1, initial=0) < 1e-4)
