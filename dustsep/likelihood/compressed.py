"""The likelihood of the compressed sky, whose cost does not depend on nside."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dustsep.kernels.algebra import invert_root
from dustsep.kernels.jit import inline, kernel
from dustsep.likelihood.design import REGION
from dustsep.likelihood.protocol import Derivatives
from dustsep.model.sky_model import Mixing
from dustsep.settings import Array

_ANCHOR_ROUNDS = 4


class Groups(NamedTuple):
    """Each group of pixels as a few points, which all have the same weight in a band."""

    data: Array  # (group, band, point)
    known: Array  # (group, template and then the constant, point)
    weight: Array  # (group, band)
    sign: Array  # -1 for a group whose χ² is taken away
    flags: Array
    sky: Array  # 0 at full resolution, and 1 at the low one


@inline
def _weigh(rows: Array, weight: Array, out: Array) -> None:
    for i in range(len(rows)):
        for band in range(len(weight)):
            out[i, band] = rows[i, band] * weight[band]


@inline
def _take_from(whole: Array, part: Array) -> None:
    """Replace `part` by `whole - part`."""
    for i in range(len(part)):
        for j in range(part.shape[1]):
            part[i, j] = whole[i, j] - part[i, j]


@kernel
def solve_group(matrix: Array, data: Array, known: Array, weight: Array) -> tuple[Array, ...]:
    """Solve for the amplitudes of a group's points.

    With A the free components' responses and AᵀWA = LLᵀ, this returns L⁻¹ and L⁻¹AᵀW; the
    sources, which are the amplitudes and then `known`; and the residuals, over (band, point).
    """
    free = len(matrix) - len(known)
    weighted, root = np.empty((free, len(weight))), np.empty((free, free))
    _weigh(matrix[:free], weight, weighted)
    invert_root(np.dot(weighted, matrix[:free].T), root)
    projector, sources = np.dot(root, weighted), np.empty((len(matrix), data.shape[1]))
    cleaned = np.dot(matrix[free:].T, known)
    _take_from(data, cleaned)
    amplitudes = np.dot(root.T, np.dot(projector, cleaned))
    for k in range(len(matrix)):
        for point in range(data.shape[1]):
            sources[k, point] = amplitudes[k, point] if k < free else known[k - free, point]
    residuals = np.dot(matrix[:free].T, amplitudes)
    _take_from(cleaned, residuals)
    return root, projector, sources, residuals


@inline
def _add_products(sums: Array, factor: float, first: Array, second: Array) -> None:
    for i in range(len(first)):
        for j in range(first.shape[1]):
            sums[i, j] += factor * first[i, j] * second[i, j]


@kernel
def _evaluate(
    groups: Groups, mixing: Mixing, coupled: int, chi2: Array, gradient: Array, curvature: Array
) -> None:
    """Only the first `coupled` parameters change a free component's response."""
    free, size = mixing.matrix.shape[1] - groups.known.shape[1], gradient.shape[1]
    weighted = np.empty((size, groups.weight.shape[1]))
    by_free = np.empty((coupled, free))
    for item in range(len(chi2)):
        matrix, by_component, by_band = (
            mixing.matrix[item],
            mixing.by_component[item],
            mixing.by_band[item],
        )
        for i in range(coupled):
            for k in range(free):
                by_free[i, k] = by_component[i, k]
        for group in range(len(groups.sign)):
            weight, sign = groups.weight[group], groups.sign[group]
            root, projector, sources, pulls = solve_group(
                matrix, groups.data[group], groups.known[group], weight
            )
            for band in range(len(weight)):
                squares = 0.0
                for point in range(pulls.shape[1]):
                    squares += pulls[band, point] ** 2
                    pulls[band, point] *= weight[band]
                chi2[item] += sign * weight[band] * squares
            if size == 0:
                continue
            by_pull = np.dot(by_component, np.dot(sources, pulls.T))
            for i in range(size):
                for band in range(len(weight)):
                    gradient[item, i] -= sign * by_pull[i, band] * by_band[i, band]
            # What the amplitudes cannot absorb of each derivative, times the sky that it multiplies.
            absorbed = np.dot(by_band, projector.T)
            left = np.dot(absorbed, np.dot(root, matrix[:free]))
            _take_from(by_band, left)
            _weigh(left, weight, weighted)
            levers = np.dot(np.dot(by_component, np.dot(sources, sources.T)), by_component.T)
            _add_products(curvature[item], sign, np.dot(weighted, left.T), levers)
            # Noise in the fitted amplitudes is no information, and this takes it out again.
            noise, pulled = np.dot(by_free, root.T), np.dot(by_band[:coupled], pulls)
            _add_products(curvature[item], -sign, np.dot(noise, noise.T), np.dot(pulled, pulled.T))
            if mixing.is_linear:
                first, second = np.dot(noise, absorbed.T), np.dot(by_band[:coupled], by_pull.T)
                for i in range(coupled):
                    for j in range(size):
                        curvature[item, i, j] += sign * first[i, j] * second[i, j]
                        curvature[item, j, i] += sign * first[i, j] * second[i, j]


@dataclass(frozen=True, eq=False)
class CompressedSky:
    """A likelihood that is exact if all bands share one pattern of noise, and otherwise close."""

    all_groups: Groups
    mask: int = REGION
    offset: float = 0.0  # added to χ²

    @cached_property
    def groups(self) -> Groups:
        """The groups inside the mask."""
        inside = self.all_groups.flags & self.mask == self.mask
        return Groups(*(each[inside] for each in self.all_groups))

    def on(self, mask: int) -> "CompressedSky":
        """The same sum over the pixels that have these flag bits."""
        return replace(self, mask=mask)

    def derivatives(self, mixing: Mixing) -> Derivatives:
        """χ² and its derivatives in the parameters that `mixing` describes."""
        count, size, rows = mixing.by_component.shape
        found = Derivatives(
            np.full(count, self.offset), np.zeros((count, size)), np.zeros((count, size, size))
        )
        moves_free = mixing.by_component[..., : rows - self.groups.known.shape[1]].any(axis=(0, 2))
        _evaluate(self.groups, mixing, np.flatnonzero(moves_free).max(initial=-1) + 1, *found)
        return found

    def chi2(self, matrices: Array) -> Array:
        """χ² of each matrix in a stack."""
        nothing = (np.zeros((len(matrices), 0, size)) for size in matrices.shape[1:])
        return self.derivatives(Mixing(matrices, next(nothing), next(nothing), False)).value

    def anchored(self, matrix: Array, chi2: float, pulls: Array) -> "CompressedSky":
        """A copy with the real sky's χ² and gradient at one matrix; see `PixelLikelihood.pulls`.

        The data move by what mends the gradient, so the result is still a sum of squares. It has
        the same degeneracies as the real sky's χ², and differs from it only in second order.
        """
        groups = self.groups._replace(data=self.groups.data.copy())
        for number, wanted in enumerate(pulls):
            members = np.flatnonzero(groups.sky == number)
            moved = members[groups.sign[members] > 0]
            total_weight = np.maximum(groups.weight[moved].sum(axis=0), np.finfo(float).tiny)
            for _ in range(_ANCHOR_ROUNDS if len(moved) > 1 else 1):
                fits = {
                    g: solve_group(matrix, *(each[g] for each in groups[:3]))[2:] for g in members
                }
                lacking = wanted - sum(
                    sources @ residuals.T * (groups.sign[g] * groups.weight[g])
                    for g, (sources, residuals) in fits.items()
                )
                for g in moved:
                    lengths = np.linalg.norm(fits[g][0], axis=1, keepdims=True) + 1e-300
                    inverse = np.linalg.pinv(np.nan_to_num(fits[g][0] / lengths), rcond=1e-7)
                    change = inverse @ (lacking / lengths / total_weight * (groups.weight[g] > 0))
                    groups.data[g] += change.T
        moved_sky = CompressedSky(groups, self.mask)
        return replace(moved_sky, offset=chi2 - moved_sky.chi2(matrix[None])[0])

    def plus(self, signals: Array, known: Array) -> "CompressedSky":
        """A copy with some more unmodelled emission that is independent of the rest of the sky.

        `signals` is its rms over (band, part), and `known` what each part adds to the templates.
        """
        groups, parts = self.groups, signals.shape[1]
        data, added = np.zeros_like(groups.data[:1]), np.zeros_like(groups.known[:1])
        data[0, : len(signals), :parts], added[0, :, :parts] = signals, known
        weight = groups.weight[groups.sky == 0].sum(axis=0, keepdims=True)
        extra = Groups(data, added, weight, np.ones(1), groups.flags[:1], groups.sky[:1])
        return replace(
            self, all_groups=Groups(*map(np.concatenate, zip(groups, extra, strict=True)))
        )
