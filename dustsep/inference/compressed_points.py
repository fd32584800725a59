"""Grid points fitted to the compressed sky alone, with statistics from sums that are taken once.

With one weight for each band, a dust map is the same combination of the bands and templates in
every pixel. Its zero level, correlations and large-scale means then follow from theirs.
"""

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.calibration import Calibrated
from dustsep.inference.gibbs import Gibbs
from dustsep.inference.positivity import CoarseSky, add_to_cells, dust_weights
from dustsep.inference.problem import PointFit, Problem
from dustsep.likelihood.design import REGION, SOLVABLE, band_rows
from dustsep.model.planes import known_maps
from dustsep.results.store import pair_name
from dustsep.settings import Array
from dustsep.sky import sphere

_PIECE = 1 << 12


def _covariance(gram: Array) -> Array:
    """From sums of products whose last row is that of a constant."""
    mean = gram[-1, :-1] / max(gram[-1, -1], 1e-300)
    return gram[:-1, :-1] / max(gram[-1, -1], 1e-300) - np.outer(mean, mean)


class LinearSums:
    """Sums of the inputs, which are the full-resolution bands and then the templates, over the
    pixels that have them all."""

    def __init__(self, problem: Problem) -> None:
        group = problem.group
        statistics = problem.statistics
        rows = problem.sky.template_rows
        size = problem.sky.main_count + len(rows)
        tracers = [name for name in group.map_info if name in statistics.tracers]
        cells = {
            name: np.zeros(
                (size + 1, sphere.pixel_count(each.nside)), np.float32 if each.nside > 64 else float
            )
            for name, each in statistics.blurred.items()
        }
        grams = {
            name: np.zeros((size + 2,) * 2)
            for name in ("", *tracers)
            if name not in statistics.blurred
        }
        for part in sphere.chunks(group.pixel_count, _PIECE):
            data, weight = band_rows(problem.pixels, part)
            flags = problem.pixels.flags[part]
            is_whole = (weight > 0).all(axis=0) & (flags & SOLVABLE > 0)
            inputs = np.where(is_whole, np.vstack([data, known_maps(group.maps, rows, part)]), 0)
            in_region = is_whole & (flags & REGION > 0)
            for name, gram in grams.items():
                tracer = group.map(name)[part] if name else np.zeros(len(flags))
                values = np.vstack([inputs, np.nan_to_num(tracer), is_whole]) * (
                    in_region & np.isfinite(tracer)
                )
                gram += values @ values.T
            for sums in cells.values():
                add_to_cells(sums, np.vstack([inputs, is_whole]), part, group.pixel_count)
        if grams[""][-1, -1] < problem.coverage.region_pixels / 2:
            raise UserError(
                "scans of the compressed sky need every band on most of the region. Use sampler=gibbs."
            )
        self.levels = problem.levels.rule_sums()
        self.covariances = {name: _covariance(gram) for name, gram in grams.items()}
        for name, blurred in statistics.blurred.items():
            sums = cells[name].astype(float)
            smoothed = [
                blurred.smoother(row / np.maximum(sums[-1], 1))[blurred.used] for row in sums[:-1]
            ]
            values = np.vstack([*smoothed, blurred.values, np.ones(len(blurred.values))])
            self.covariances[name] = _covariance((values * blurred.weights) @ values.T)
        self.coarse = CoarseSky(problem)


class CompressedPoints:
    """Fits points at a cost that does not depend on nside. Their χ² has an offset of its own."""

    def __init__(self, problem: Problem, sums: LinearSums) -> None:
        self.problem, self.sums = problem, sums

    def _correlations(self, dust: Array) -> Array:
        """`dust` is (point, dust map, input)."""
        names, found = list(self.problem.statistics.dust), {}
        for tracer, covariance in self.sums.covariances.items():
            among = dust @ covariance[:-1, :-1] @ dust.transpose(0, 2, 1)
            spread = np.sqrt(np.einsum("pii->pi", among))
            for i, name in enumerate(names):
                with np.errstate(divide="ignore", invalid="ignore"):
                    found[pair_name(name, tracer)] = (
                        dust[:, i]
                        @ covariance[-1, :-1]
                        / (spread[:, i] * np.sqrt(covariance[-1, -1]))
                    )
                for j, other in enumerate(names if not tracer else ()):
                    found[pair_name(name, other)] = among[:, i, j] / (spread[:, i] * spread[:, j])
        return (
            np.array([found[pair] for pair in self.problem.statistics.pairs])
            .reshape(-1, len(dust))
            .T
        )

    def fit_points(self, vectors: Array, gibbs: Gibbs) -> PointFit:
        """As `Problem.fit_points`."""
        problem, sky, sums = self.problem, self.problem.sky, self.sums
        responses, fits = sky.responses(vectors), problem.unfitted(len(vectors))
        found = problem.calibrator.settle(problem.guide, vectors, responses=responses)
        matrices = sky.matrix(found.vectors, responses)
        if not (good := sky.is_separable(matrices) & np.isfinite(found.chi2)).any():
            return fits
        found, matrices = Calibrated(*(each[good] for each in found)), matrices[good]
        estimators = sky.estimators(matrices)
        levels = problem.levels.estimate(matrices, estimators, sums.levels)
        levelled = problem.levels.apply(found.vectors, matrices, levels)[0]
        dust = dust_weights(problem, sky.matrix(levelled, responses[good]), estimators)
        negative = sums.coarse.negative_fractions(dust)
        own = problem.assemble(found, matrices, levelled, negative, gibbs)
        own.correlation[:] = self._correlations(dust[..., :-1])
        fits[good] = own
        return fits
