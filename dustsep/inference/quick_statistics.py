"""`sampler=moments`: a point's statistics from sums that are taken once, whatever the nside.

With one weight for each band, a dust map is the same combination of the bands and templates in
every pixel. Its zero level, correlations and large-scale means then follow from theirs.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dustsep.errors import UserError
from dustsep.inference.gibbs import ComponentSampler
from dustsep.inference.problem import PointFit, Problem
from dustsep.inference.statistics import NEGATIVE_SIGMAS, POSITIVITY_NSIDE
from dustsep.likelihood.compression import band_rows
from dustsep.likelihood.design import REGION, SOLVABLE
from dustsep.model.laws import Dust
from dustsep.results.store import pair_name
from dustsep.settings import Array
from dustsep.sky import sphere

_PIECE = 1 << 12
_MAX_CONDITION = 1e5


class MomentSampler(ComponentSampler):
    kind: Literal["moments"] = "moments"
    recomputed: Annotated[int, Field(ge=1, le=1_000_000)] = 32  # best points, fitted again exactly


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
        rows = list(problem.sky.template_rows)
        size = problem.sky.main_count + len(rows)
        nside = min(group.nside, POSITIVITY_NSIDE)
        tracers = [name for name in group.map_info if name in statistics.tracers]
        binned = {REGION: nside} | {name: each.nside for name, each in statistics.blurred.items()}
        cells = {
            key: np.zeros(
                (2 * size + 1 if key == REGION else size + 1, sphere.pixel_count(n)),
                np.float32 if n > 64 else float,
            )
            for key, n in binned.items()
        }
        grams = {
            name: np.zeros((size + 2,) * 2)
            for name in ("", *tracers)
            if name not in statistics.blurred
        }
        levels = np.zeros((len(problem.sky.free), size))
        level_weights = np.zeros(len(problem.sky.free))
        for part in sphere.chunks(group.pixel_count, _PIECE):
            data, weight = band_rows(problem.pixels, part)
            flags = problem.pixels.flags[part]
            is_whole = (weight > 0).all(axis=0) & (flags & SOLVABLE > 0)
            inputs = np.where(is_whole, np.vstack([data, group.maps[rows, part]]), 0)
            in_region = is_whole & (flags & REGION > 0)
            probes = problem.levels.weights(part) * is_whole
            levels = levels + probes @ inputs.T
            level_weights = level_weights + probes.sum(axis=1)
            for name, gram in grams.items():
                tracer = group.map(name)[part] if name else np.zeros(len(flags))
                values = np.vstack([inputs, np.nan_to_num(tracer), is_whole]) * (
                    in_region & np.isfinite(tracer)
                )
                gram += values @ values.T
            for key, sums in cells.items():
                noise = np.vstack([1 / np.where(is_whole, weight, 1), 0 * inputs[len(data) :]])
                values = (
                    np.vstack([inputs, noise, is_whole]) * in_region
                    if key == REGION
                    else np.vstack([inputs, is_whole])
                )
                children = group.pixel_count // sums.shape[1]
                totals = values.reshape(len(values), -1, min(children, len(flags))).sum(axis=2)
                sums[:, part.start // children :][:, : totals.shape[1]] += totals
        if grams[""][-1, -1] < problem.survey.region_pixels / 2:
            raise UserError(
                "sampler=moments needs every band on most of the region. Use sampler=gibbs."
            )
        self.levels = levels / np.where(level_weights, level_weights, 1)[:, None]
        self.covariances = {name: _covariance(gram) for name, gram in grams.items()}
        for name, blurred in statistics.blurred.items():
            sums = cells[name].astype(float)
            smoothed = [
                blurred.smoother(row / np.maximum(sums[-1], 1))[blurred.used] for row in sums[:-1]
            ]
            values = np.vstack([*smoothed, blurred.values, np.ones(len(blurred.values))])
            self.covariances[name] = _covariance((values * blurred.weights) @ values.T)
        self.counts = (region := cells[REGION][:, cells[REGION][-1] > 0])[-1]
        self.means, self.noise = region[:size] / self.counts, region[size:-1] / self.counts**2


class QuickPoints:
    def __init__(self, problem: Problem, sums: LinearSums) -> None:
        self.problem, self.sums, self.sky = problem, sums, problem.sky
        calibrator = problem.calibrator({})
        self._is_judged = problem.levels.is_fixed(calibrator)[
            list(problem.statistics.dust.values())
        ]

    def _shifts(self, levels: Array, responses: Array) -> Array:
        """As `ZeroLevels.shifter`, for many points."""
        if self.sky.has_free_monopole.all():
            return levels * self.problem.levels.has_rule
        own = self.problem.calibrator({}).model
        calibrators = (
            self.problem.calibrator_of(own._replace(response=response)) for response in responses
        )
        return np.array(
            [
                self.problem.levels.shifter(each) @ level
                for each, level in zip(calibrators, levels, strict=True)
            ]
        )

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

    def _is_mild(self, names: Sequence[str], points: Array) -> Array:
        limits, is_mild = self.problem.physicality, np.ones(len(points), bool)
        for name, law in self.sky.components.items():
            if isinstance(law, Dust):
                values = points[:, names.index(f"{name}_T")] if f"{name}_T" in names else law.T
                is_mild &= (limits.min_T <= values) & (values <= limits.max_T)
        return is_mild

    def fit(self, names: Sequence[str], points: Array) -> list[PointFit]:
        problem, sky, sums, count = self.problem, self.sky, self.sums, self.sky.main_count
        found = problem.quick.fit(names, points)
        theta = np.where(np.isfinite(found.chi2)[:, None], found.theta, sky.start_theta)
        gain = sky.gains(theta)
        monopole = theta[:, : len(sky.bands)]
        root = np.sqrt(sky.band_weights[:count])
        white = (found.responses * gain[..., None])[:, :count] * root[:, None]
        lengths = np.linalg.norm(white, axis=1, keepdims=True)
        normal = (white / lengths).transpose(0, 2, 1) @ (white / lengths)
        is_fitted = np.isfinite(found.chi2) & (
            np.linalg.eigvalsh(normal).min(axis=1, initial=1) * _MAX_CONDITION**2 > 1
        )
        normal[~is_fitted] = np.eye(len(sky.free))
        by_band = (
            np.linalg.solve(normal, (white / lengths).transpose(0, 2, 1))
            / lengths.transpose(0, 2, 1)
            * root
        )
        by_input = np.concatenate(
            [by_band, -by_band @ (found.template_responses * gain[..., None])[:, :count]], axis=2
        )
        constant = -(by_band @ monopole[:, :count, None])[..., 0]
        shifts = self._shifts((by_input * sums.levels).sum(axis=2) + constant, found.responses)
        monopole = (
            monopole + gain * (found.responses @ shifts[..., None])[..., 0] * sky.has_free_monopole
        )
        rows = list(problem.statistics.dust.values())
        dust = by_input[:, rows]
        flat = dust.reshape(-1, dust.shape[2])
        means = flat @ sums.means + (constant - shifts)[:, rows].reshape(-1, 1)
        limit = NEGATIVE_SIGMAS**2 * problem.group.noise_oversampling * (flat**2 @ sums.noise)
        negative = ((means * np.abs(means) < -limit) @ (sums.counts / sums.counts.sum())).reshape(
            len(points), -1
        )
        negative[:, ~self._is_judged] = np.nan
        physical = self._is_mild(names, points) & ~(
            negative > problem.physicality.max_negative_fraction
        ).any(axis=1)
        columns = zip(
            found.chi2, physical, gain, monopole, self._correlations(dust), negative, strict=True
        )
        return [
            PointFit(chi2, problem.dof, True, bool(is_physical), *arrays)
            if has_fit
            else problem.unfitted()
            for has_fit, (chi2, is_physical, *arrays) in zip(is_fitted, columns, strict=True)
        ]
