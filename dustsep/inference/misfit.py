"""What a fit's residuals say of the emission that its model lacks.

Such emission hides mostly in the maps, and leaves only a trace in the residuals. So the residuals'
covariance is fitted with likely causes, each a spectrum with a pattern on the sky: extra noise, an
error in a template, a spectrum that varies, and the infrared background. What the causes that are
found would do to the maps and the parameters then joins the errors.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dustsep.inference.background import BACKGROUNDS, REFERENCE_GHZ, background_variance
from dustsep.inference.problem import Problem
from dustsep.likelihood.design import DIFFUSE, REGION, unblock
from dustsep.model.laws import Dust
from dustsep.model.parameters import Space, with_parameters
from dustsep.model.planes import known_maps
from dustsep.physics.emission import MICRO
from dustsep.settings import Array
from dustsep.sky.prepared import BLOCK

_BACKGROUND = "a background like the CIB"
_SAMPLED_BLOCKS, _MIN_PIXELS = 96, 100
_MAX_DIRECTIONS = 5
_DETECTED, _KEPT = 5.0, 3.0  # in σ
_STEPS = 8


class Cause(NamedTuple):
    """Emission with one spectrum, whose rms in a pixel is `size` times one of the model's maps."""

    label: str
    spectrum: Array  # over the full-resolution bands
    source: int  # that map's row in the mixing matrix; the last is the constant
    is_template: bool = False
    size: float = 0.0
    rms: float = 0.0  # over the region


@dataclass(frozen=True, eq=False)
class Misfit:
    """The causes that were found, and the factor by which the noise's variance is too low."""

    sources: (
        Array  # (source, pixel): the amplitudes, templates and constant in a few typical pixels
    )
    noise_factor: float = 1.0
    causes: list[Cause] = field(default_factory=list)


def _candidates(problem: Problem, vector: Array) -> list[Cause]:
    sky, layout, main = problem.sky, problem.sky.parameters, problem.sky.main_count
    space = Space(layout, range(layout.spectral.stop))
    mixing, found = sky.mixing(vector[None], space), []
    for each, slope in zip(space.entries, mixing.by_band[0, :, :main], strict=True):
        row = sky.order.index(each.owner)
        if each.owner in sky.free:
            found.append(Cause(f"a varying {each.name}", slope, row))
    for row, name in enumerate(sky.order):
        if sky.components[name].quantities and name in sky.templated:
            found.append(
                Cause(f"errors in the template of {name}", mixing.matrix[0, row, :main], row, True)
            )
    return found + _backgrounds(problem, vector) * ("I" in sky.holdings.stokes)


def _backgrounds(problem: Problem, vector: Array) -> list[Cause]:
    sky = problem.sky
    laws = (
        Dust(T=temperature, beta=beta, reference_ghz=REFERENCE_GHZ)
        for temperature, beta in BACKGROUNDS
    )
    spectra = (sky.instrument.column("", law) * vector[sky.parameters.gain] for law in laws)
    return [Cause(_BACKGROUND, each[: sky.main_count], len(sky.order)) for each in spectra]


class _Residuals:
    """A sample of the residuals, in the few directions where the causes can show.

    The covariance in a pixel is variance[0] × noise + Σ variance[1 + j] × pattern_j × y_j y_jᵀ.
    """

    def __init__(self, white: Array, noise: Array, directions: Array, patterns: Array) -> None:
        """`white` is (direction, pixel), with the covariance `noise` over (pixel, direction, direction)."""
        count = len(directions)
        self.white, self.noise = white[:count].T, noise[:, :count, :count]
        self.directions, self.patterns = directions, patterns
        # All other directions tell of the noise alone.
        others = np.diagonal(noise, 0, 1, 2)[:, count:]
        self._other_count, self._other_chi2 = (
            others.size,
            float((white[count:].T ** 2 / others).sum()),
        )

    def scoring(self, variances: Array) -> tuple[Array, Array]:
        """The normal equations of Fisher's scoring method, for the next variances."""
        y, patterns = self.directions, self.patterns
        covariance = variances[0] * self.noise + (y * (variances[1:] * patterns.T)[:, None]) @ y.T
        inverse = np.linalg.inv(covariance)
        solved, whitened, of_noise = (
            inverse @ y,
            (inverse @ self.white[..., None])[..., 0],
            inverse @ self.noise,
        )
        fisher, right = np.empty((len(variances),) * 2), np.empty(len(variances))
        fisher[1:, 1:] = np.einsum("pij,ip,jp->ij", (y.T @ solved) ** 2, patterns, patterns)
        fisher[0, 1:] = fisher[1:, 0] = (
            (solved * (self.noise @ solved)).sum(axis=1).T * patterns
        ).sum(axis=1)
        fisher[0, 0] = (
            np.einsum("pij,pji", of_noise, of_noise) + self._other_count / variances[0] ** 2
        )
        right[0] = (
            np.einsum("pi,pij,pj", whitened, self.noise, whitened)
            + self._other_chi2 / variances[0] ** 2
        )
        right[1:] = (((whitened @ y) ** 2).T * patterns).sum(axis=1)
        return fisher / 2, right / 2

    def refit(self, variances: Array, kept: Array, steps: int) -> tuple[Array, Array]:
        """The variances of the `kept` causes at the highest likelihood, and their significance."""
        from scipy.optimize import nnls

        for _ in range(steps):
            fisher, right = self.scoring(variances)
            scale = np.sqrt(np.diag(fisher))[kept]
            scaled = fisher[np.ix_(kept, kept)] / scale / scale[:, None] + 1e-9 * np.eye(len(scale))
            root, last, variances = (
                np.linalg.cholesky(scaled),
                variances[0],
                np.zeros(len(variances)),
            )
            variances[kept] = nnls(root.T, np.linalg.solve(root, right[kept] / scale))[0] / scale
            variances[0] = max(variances[0], last / 10)
        active, sigmas = variances[kept] > 0, np.zeros(len(variances))
        errors = np.sqrt(np.diag(np.linalg.inv(scaled[np.ix_(active, active)]))) / scale[active]
        sigmas[variances > 0] = variances[variances > 0] / errors
        return variances, sigmas


class _Sample(NamedTuple):
    """Some pixels of the region that have every band."""

    numbers: Array
    weight: Array  # (band, pixel)
    cleaned: Array  # the data less the templates and monopoles
    sources: Array  # the amplitudes, the templates and the constant


def _sample(problem: Problem, matrix: Array) -> _Sample:
    pixels, sky = problem.pixels, problem.sky
    in_region = pixels.flags.reshape(-1, BLOCK) & REGION > 0
    blocks = np.flatnonzero(in_region.any(axis=1))
    blocks = blocks[np.unique(np.linspace(0, len(blocks) - 1, _SAMPLED_BLOCKS).astype(int))]
    data, weight = (unblock(pixels.blocks[blocks], row) for row in (0, 1))
    used = in_region[blocks].ravel() & (weight > 0).all(axis=0)
    numbers = (blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel()[used]
    known = known_maps(pixels.maps, sky.holdings.known[0], numbers)
    cleaned = data[:, used] - matrix[len(sky.free) :].T @ known
    return _Sample(
        numbers, weight[:, used], cleaned, np.vstack([sky.estimators(matrix) @ cleaned, known])
    )


def _hidden_background(
    problem: Problem, vector: Array, matrix: Array, sample: _Sample
) -> list[Cause]:
    """The background that the dust maps show, shared equally among the spectra that it may have."""
    sky, hi_row = problem.sky, problem.levels.hi_row
    if hi_row is None or not problem.statistics.dust:
        return []
    laws, reference = (
        with_parameters(sky.components, sky.parameters.named(vector)),
        np.array([REFERENCE_GHZ]),
    )
    in_total = np.array(
        [
            laws[name].spectrum(reference)[0] / MICRO if laws[name].is_dust else 0
            for name in sky.free
        ]
    )
    by_band, diffuse = (
        in_total @ sky.estimators(matrix),
        problem.pixels.flags[sample.numbers] & DIFFUSE > 0,
    )
    variance = background_variance(
        by_band @ sample.cleaned[:, diffuse],
        by_band**2 @ (1 / sample.weight[:, diffuse]),
        problem.pixels.maps[hi_row, sample.numbers[diffuse]].astype(float),
        sample.sources[len(sky.free) :, diffuse],
        problem.group,
    )
    size = np.sqrt(variance / len(BACKGROUNDS))
    return [each._replace(size=size) for each in _backgrounds(problem, vector) if size]


def find_misfit(problem: Problem, vector: Array) -> Misfit:
    """The causes that the residuals of a fit show beyond doubt. Its zero levels must be applied."""
    sky, matrix = problem.sky, problem.sky.matrix(vector)[:, : problem.sky.main_count]
    _, weight, cleaned, sources = sample = _sample(problem, matrix)
    typical = sources[:, :: 1 + sources.shape[1] // _MIN_PIXELS]
    causes = _candidates(problem, vector)
    if sources.shape[1] < _MIN_PIXELS or not causes:
        return Misfit(typical)
    free, root = len(sky.free), np.sqrt(sky.band_weights[: sky.main_count])
    patterns = sources[[each.source for each in causes]] ** 2
    unabsorbed = np.linalg.qr(sky.whitened(matrix)[0].T, mode="complete")[0][:, free:].T * root
    traces = unabsorbed @ np.transpose([each.spectrum for each in causes])
    axes = np.linalg.svd(traces / (np.linalg.norm(traces, axis=0) + 1e-300))[0].T
    basis = axes @ unabsorbed
    noise = (1 / weight).T @ (basis[:, None] * basis).reshape(-1, len(root)).T
    residuals = _Residuals(
        basis @ cleaned,
        noise.reshape(-1, len(basis), len(basis)),
        (axes @ traces)[:_MAX_DIRECTIONS],
        patterns,
    )
    # After smoothing, fewer pixels are independent, and every significance is lower.
    unit, alone = np.sqrt(problem.oversampling), np.arange(1 + len(causes)) == 0
    variances = residuals.refit(alone * 1.0, alone, 1)[0]
    fisher, right = residuals.scoring(variances)
    kept = np.diag(fisher) > 0
    if not (
        (right - fisher @ variances)[kept] > _DETECTED * unit * np.sqrt(np.diag(fisher)[kept])
    ).any():
        kept = alone
    variances, sigmas = residuals.refit(variances, kept, _STEPS if kept[1:].any() else 1)
    while (doubts := np.where((variances > 0) & ~alone, sigmas, np.inf)).min() < _KEPT * unit:
        kept = (variances > 0) & (doubts > doubts.min())
        variances, sigmas = residuals.refit(variances, kept, 2)
    is_noisier = variances[0] - 1 > _KEPT * unit * variances[0] / sigmas[0]
    factors = (weight / root[:, None] ** 2).sum(axis=0)
    found = [
        each._replace(
            size=np.sqrt(variance), rms=np.sqrt(variance * np.average(pattern, weights=factors))
        )
        for each, variance, pattern in zip(causes, variances[1:], patterns, strict=True)
        if variance > 0
    ]
    if all(each.label != _BACKGROUND for each in found):
        found += _hidden_background(problem, vector, matrix, sample)
    return Misfit(typical, float(variances[0]) if is_noisier else 1.0, found)
