"""The likelihood of the compressed sky, whose cost does not depend on nside."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from dustsep.kernels.algebra import (
    add_to_triangle,
    invert_root,
    multiply,
    pad,
    padded_zeros,
    scale_rows,
    take_product,
    transpose,
)
from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import WIDTH, load, repeat, total
from dustsep.likelihood.design import REGION
from dustsep.likelihood.protocol import Derivatives
from dustsep.model.sky_model import Mixing
from dustsep.sampling.conjugate import conjugate_gradients
from dustsep.settings import Array

_ANCHOR_STEPS, _ANCHOR_TOLERANCE, _ANCHOR_SOFTNESS = 60, 1e-10, 1e-7


class Groups(NamedTuple):
    """Each group of pixels as a few points, which all have the same weight in a band."""

    data: Array  # (group, band, point)
    known: Array  # (group, template and then the constant, point)
    weight: Array  # (group, band)
    sign: Array  # -1 for a group whose χ² is taken away
    flags: Array
    sky: Array  # 0 at full resolution, and 1 at the low one
    is_held: Array  # (group, component): 1 if its plane holds the component, and otherwise 0


class Solution(NamedTuple):
    """One group's fit, in padded matrices. A has the free components' responses, and AᵀWA = LLᵀ."""

    root: Array  # L⁻¹
    projector: Array  # L⁻¹AᵀW
    sources: Array  # (component, point): the amplitudes, and then what is known
    residuals: Array  # (band, point)
    work: tuple[Array, Array, Array, Array]


@kernel
def empty_solution(groups: Groups, components: int) -> Solution:
    """Room for `solve_group` to fill."""
    free, (_, bands, points) = components - groups.known.shape[1], groups.data.shape
    work = (
        padded_zeros(bands, free),
        padded_zeros(free, bands),
        padded_zeros(free, free),
        padded_zeros(free, points),
    )
    return Solution(
        padded_zeros(free, free),
        padded_zeros(free, bands),
        padded_zeros(components, points),
        padded_zeros(bands, points),
        work,
    )


@inline
def solve_group(matrix: Array, groups: Groups, group: int, out: Solution) -> None:
    """Solve for the amplitudes of a group's points, which must be padded."""
    data, known, weight = groups.data[group], groups.known[group], groups.weight[group]
    root, projector, sources, residuals, (responses, weighted, normal, whitened) = out
    free, is_held = len(root), groups.is_held[group]
    for k in range(free):
        for band in range(len(weight)):
            weighted[k, band] = matrix[k, band] * weight[band] * is_held[k]
    transpose(matrix[:free], responses)
    multiply(weighted, responses, normal)
    for k in range(free):  # a component that is not held gets no amplitude, and no variance
        for j in range(free):
            normal[j, k] = normal[j, k] * is_held[k] + (j == k) * (1 - is_held[k])
    invert_root(normal, root)
    for k in range(free):
        root[k, k] *= is_held[k]
    multiply(root, weighted, projector)
    take_product(data, matrix[free:].T, known, residuals)
    multiply(projector, residuals, whitened)
    multiply(root.T, whitened, sources[:free])
    take_product(residuals, responses, sources[:free], residuals)
    for k in range(len(known)):
        for point in range(known.shape[1]):
            sources[free + k, point] = known[k, point]


@kernel
def _solved(matrix: Array, groups: Groups, group: int) -> Solution:
    found = empty_solution(groups, len(matrix))
    solve_group(matrix, groups, group, found)
    return found


@inline
def _sum_of_products(first: Array, second: Array) -> float:
    sums = repeat(0.0)
    for start in range(0, first.size, WIDTH):
        sums += load(first, start) * load(second, start)
    return total(sums)


@kernel
def _evaluate(
    groups: Groups, mixing: Mixing, coupled: int, chi2: Array, gradient: Array, curvature: Array
) -> None:
    """Only the first `coupled` parameters change a free component's response."""
    size, components = mixing.by_component.shape[1:]
    found, (_, bands, points) = empty_solution(groups, components), groups.data.shape
    root, projector, sources, residuals, _ = found
    free, pulls, by_point = len(root), padded_zeros(bands, points), padded_zeros(points, components)
    gram, source_pulls = padded_zeros(components, components), padded_zeros(bands, components)
    pulled, pulled_by_point = padded_zeros(coupled, points), padded_zeros(points, coupled)
    # These have a column for each parameter.
    by_component, by_band = padded_zeros(components, size), padded_zeros(bands, size)
    by_pull, levers = padded_zeros(components, size), padded_zeros(components, size)
    absorbed, amplitudes = padded_zeros(free, size), padded_zeros(free, size)
    left, weighted = padded_zeros(bands, size), padded_zeros(bands, size)
    noise, triangle = padded_zeros(free, coupled), padded_zeros(size, size)
    for item in range(len(chi2)):
        matrix = mixing.matrix[item]
        transpose(mixing.by_component[item], by_component)
        transpose(mixing.by_band[item], by_band)
        triangle.fill(0)
        for group in range(len(groups.sign)):
            weight, sign = groups.weight[group], groups.sign[group]
            solve_group(matrix, groups, group, found)
            scale_rows(residuals, weight, pulls)
            chi2[item] += sign * _sum_of_products(residuals, pulls)
            if size == 0:
                continue
            transpose(sources, by_point)
            multiply(pulls, by_point, source_pulls)
            multiply(source_pulls.T, by_band, by_pull)
            for k in range(components):
                for i in range(size):
                    gradient[item, i] -= sign * by_pull[k, i] * by_component[k, i]
            # What the amplitudes cannot absorb of each derivative, times the sky that it multiplies.
            multiply(projector, by_band, absorbed)
            multiply(root.T, absorbed, amplitudes)
            take_product(by_band, matrix.T, amplitudes, left)
            scale_rows(left, weight, weighted)
            multiply(sources, by_point, gram)
            multiply(gram, by_component, levers)
            add_to_triangle(triangle, sign, left.T, weighted, by_component.T, levers)
            # Noise in the fitted amplitudes is no information, and this takes it out again.
            multiply(root, by_component[:free], noise)
            multiply(by_band.T, pulls, pulled)
            transpose(pulled, pulled_by_point)
            add_to_triangle(triangle[:coupled], -sign, noise.T, noise, pulled, pulled_by_point)
            if mixing.is_linear:
                add_to_triangle(triangle, sign, absorbed.T, noise, by_component.T, by_pull)
                add_to_triangle(
                    triangle[:coupled], sign, noise.T, absorbed, by_pull.T, by_component
                )
        for i in range(size):
            for j in range(i + 1):
                curvature[item, i, j] = curvature[item, j, i] = triangle[i, j]


def _mending(fits: list[Solution], weights: Array, lacking: Array) -> Array:
    """The least changes of some groups' data that add `lacking` to their pulls and move no amplitude.

    Each is (the group's residual projector) Λᵀ (its sources), for one matrix Λ of multipliers. That is
    found by conjugate gradients, in units in which a lone group needs one step.
    """
    total_weight = weights.sum(axis=0)
    scales = np.divide(
        1, np.sqrt(total_weight), np.zeros(len(total_weight)), where=total_weight > 0
    )
    shares = (weights * scales**2).max(axis=1)[:, None, None]
    sources = np.array([fit.sources for fit in fits])
    stacked = np.hstack(list(sources * np.sqrt(shares)))
    lengths = np.linalg.norm(stacked, axis=1) + 1e-300
    axes, sizes, _ = np.linalg.svd(stacked / lengths[:, None], full_matrices=False)
    is_spanned = sizes > 1e-7 * sizes[0]
    whitener = (axes[:, is_spanned] / sizes[is_spanned]).T / np.where(
        lengths > 1e-300, lengths, np.inf
    )
    sources = whitener @ sources
    projectors = np.array([fit.projector[:, : len(scales)] for fit in fits])
    left = weights[:, None] * np.eye(len(scales)) - projectors.swapaxes(1, 2) @ projectors
    grams, white = sources @ sources.swapaxes(1, 2), left * scales * scales[:, None]

    def apply(flat: Array) -> Array:
        pulls = grams @ flat.reshape(len(whitener), -1) @ white
        return pulls.sum(axis=0).ravel() + _ANCHOR_SOFTNESS * flat

    right = (whitener @ lacking * scales).ravel()
    for now in islice(conjugate_gradients(apply, np.copy, right), _ANCHOR_STEPS):
        if not now.error > _ANCHOR_TOLERANCE * (right @ right):
            break
    multipliers = now.solution.reshape(len(whitener), -1) * scales
    return left @ multipliers.T @ sources / np.where(weights > 0, weights, np.inf)[..., None]


@dataclass(frozen=True, eq=False)
class CompressedSky:
    """A likelihood that is exact if all bands share one pattern of noise, and otherwise close."""

    all_groups: Groups
    mask: int = REGION
    offset: float = 0.0  # added to χ²

    @cached_property
    def groups(self) -> Groups:
        """The groups inside the mask, padded with points that are zero and so add nothing."""
        inside = self.all_groups.flags & self.mask == self.mask
        data, known, *others = (each[inside] for each in self.all_groups)
        return Groups(pad(data), pad(known), *others)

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
            fits = {g: _solved(matrix, groups, g) for g in members}
            lacking = wanted - sum(
                fit.sources @ fit.residuals.T * (groups.sign[g] * groups.weight[g])
                for g, fit in fits.items()
            )
            moved = members[groups.sign[members] > 0]
            if len(moved) and np.isfinite(lacking).all():
                groups.data[moved] += _mending(
                    [fits[g] for g in moved], groups.weight[moved], lacking
                )
        moved_sky = CompressedSky(groups, self.mask)
        return replace(moved_sky, offset=chi2 - moved_sky.chi2(matrix[None])[0])

    def plus(self, signals: Array, known: Array) -> "CompressedSky":
        """A copy with some more unmodelled emission that is independent of the rest of the sky.

        `signals` is its rms over (band, part), and `known` what each part adds to the templates.
        """
        groups, parts = self.groups, signals.shape[1]
        data, added = np.zeros_like(groups.data[:1]), np.zeros_like(groups.known[:1])
        data[0, : len(signals), :parts], added[0, :, :parts] = signals, known
        is_alike = (groups.sky == 0) & (groups.is_held == groups.is_held[0]).all(axis=1)
        weight = groups.weight[is_alike].sum(axis=0, keepdims=True)
        extra = Groups(data, added, weight, np.ones(1), *(each[:1] for each in groups[4:]))
        return replace(
            self, all_groups=Groups(*map(np.concatenate, zip(groups, extra, strict=True)))
        )
