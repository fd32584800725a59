"""A dataset, its masks and a model; and their fit at given spectral parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dustsep.cluster.team import SERIAL, Team
from dustsep.errors import UserError
from dustsep.inference.calibration import TOLERANCE, Calibrated, Calibrator, Guide
from dustsep.inference.gibbs import Gibbs
from dustsep.inference.objective import Objective
from dustsep.inference.settings import Physicality
from dustsep.inference.statistics import DustStatistics
from dustsep.inference.zero_levels import ZeroLevels
from dustsep.likelihood.compression import compress, compress_finely
from dustsep.likelihood.coverage import Coverage, pixels_of
from dustsep.likelihood.design import GAIN, MONOPOLE
from dustsep.likelihood.low_resolution import with_negative_copy
from dustsep.likelihood.pixel_pass import PassSums
from dustsep.likelihood.pixels import PixelLikelihood, layout_of
from dustsep.likelihood.protocol import Likelihood
from dustsep.model.laws import SCALE
from dustsep.model.parameters import Space
from dustsep.model.sky_model import SkyModel
from dustsep.settings import Array
from dustsep.sky.prepared import ResolutionGroup

_UNCONSTRAINED = 1e-11
_ENOUGH_GROUPED = 1000  # pixels, or half of the region, that make a compressed sky worth using


@dataclass(frozen=True, eq=False)
class PointFit:
    """The fit at one point; or at several, with a first axis over them in every field."""

    vector: Array  # of all parameters, with the zero levels applied
    chi2: Any  # NaN where the components cannot be told apart
    dof: Any
    converged: Any
    physical: Any
    gain: Array
    monopole: Array
    gain_rms: Array  # from the point's chain
    monopole_rms: Array
    r_hat: Any
    correlation: Array
    negative_fraction: Array  # for each free dust map; NaN where its zero level is unknown
    passes: Any

    def __getitem__(self, points: Any) -> "PointFit":
        return PointFit(*(getattr(self, each.name)[points] for each in fields(self)))

    def __setitem__(self, points: Any, fits: "PointFit") -> None:
        for each in fields(self):
            getattr(self, each.name)[points] = getattr(fits, each.name)


class Problem:
    """All that the fits of one run share. A point's fit depends on no other point's."""

    def __init__(
        self,
        group: ResolutionGroup,
        sky: SkyModel,
        coverage: Coverage,
        physicality: Physicality,
        team: Team = SERIAL,
        low: ResolutionGroup | None = None,
    ) -> None:
        self.group, self.low, self.sky, self.coverage = group, low, sky, coverage
        self.physicality, self.team, self.oversampling = physicality, team, group.noise_oversampling
        self.pixels = pixels_of(group, coverage.flags)
        skies = [self.pixels]
        skies += [with_negative_copy(coverage.low, sky.main_count)] if coverage.low else []
        self.exact = PixelLikelihood(
            skies, [layout_of(sky, s.blocks.shape[1]) for s in skies], team, sky.holdings
        )
        self.levels = ZeroLevels(sky, self.pixels, list(group.map_info))
        self.statistics = DustStatistics(sky, group, self.pixels, self.levels.comparisons())
        layout, matrix = sky.parameters, sky.matrix(sky.parameters.start)
        monopoles = layout.monopole.start + self.levels.constrained_monopoles(matrix)
        self.space = Space(layout, [*layout.places("gain"), *monopoles])
        self.dof = coverage.pixel_dof - len(self.space)
        self.calibrator = Calibrator(
            sky, self.space, self.oversampling, self.dof, coverage.is_split
        )
        self.is_judged = self.levels.is_fixed(matrix)[list(self.statistics.dust.values())]
        compressed = compress(coverage.sums)
        is_enough = coverage.sums[0].grouped_pixels >= min(
            _ENOUGH_GROUPED, coverage.region_pixels / 2
        )
        self.compressed = compressed if is_enough and not self._unconstrained(compressed) else None
        # What searches run on: the compressed sky, unless too few pixels share their bands for one.
        self.guide: Likelihood = self.compressed or self.exact
        self.start = layout.start
        for space in (Space(layout, monopoles), self.space):  # the monopoles can be far off
            objective = Objective(sky, self.guide, space, self.start, self.oversampling)
            found = objective.minimise(space.position(self.start[None]), TOLERANCE, self.dof)
            self.start = objective.vectors(found.position)[0]

    def _unconstrained(self, likelihood: Likelihood) -> list[str]:
        """The gains and monopoles that a likelihood leaves open."""
        sky, space, gains = self.sky, self.space, len(self.sky.gain_bands)
        sample = self.group.blocks[:: (len(self.group.blocks) // 64) | 1, sky.gain_bands, 0]
        # The curvatures as they would be if no amplitude were fitted.
        plain = sky.band_weights[np.append(sky.gain_bands, self.calibrator.monopole_bands)]
        plain[:gains] *= (
            np.square(sample, dtype=float).mean(axis=(0, 2)) + np.finfo(float).tiny ** 0.5
        )
        scale, start, found = np.sqrt(plain * self.coverage.region_pixels), sky.parameters.start, []
        for mask, part in ((MONOPOLE, slice(gains, None)), (GAIN, slice(gains))):
            objective = self.calibrator.objective(likelihood.on(mask), start)
            curvature = objective(space.position(start[None])).curvature[0] / scale / scale[:, None]
            values, vectors = np.linalg.eigh(np.nan_to_num(curvature[part, part]))
            for vector in np.abs(vectors[:, np.abs(values) < _UNCONSTRAINED]).T:
                found += [
                    space.entries[part][i] for i in np.flatnonzero(vector > 0.3 * vector.max())
                ]
        return list(dict.fromkeys(f"{each.owner}.{each.key}" for each in found))

    def check_constrained(self) -> None:
        """Refuse a fit whose gains or monopoles the data cannot settle."""
        if not self.compressed and (names := self._unconstrained(self.exact)):
            raise UserError(
                f"inside the mask, the data cannot constrain {', '.join(names)}. "
                "Give a number in place of `fit` under dataset.bands, or widen the mask."
            )
        if self.dof <= 0:
            raise UserError(
                "the mask leaves no more values than parameters. Widen it, or add bands."
            )

    def vectors(self, points: Array) -> Array:
        """Whole vectors for (point, spectral parameter) values, with a common starting calibration."""
        vectors = np.tile(self.start, (len(points), 1))
        vectors[:, self.sky.parameters.spectral] = points
        return vectors

    def scan_guide(self) -> Guide:
        """A guide with which a point often needs just one pass. It costs three passes to make."""
        if not self.compressed:
            return Guide(self.guide)
        return self.calibrator.measure(compress_finely(self.coverage.sums), self.exact, self.start)

    def gibbs(self, chains: int, draws: int, seed: int) -> Gibbs:
        """The Gibbs sampler of this problem's gains and monopoles."""
        compressed = None if self.coverage.is_split else self.compressed
        return Gibbs(self.space, self.levels, compressed, self.oversampling, (chains, draws), seed)

    def is_physical(self, vectors: Array, negative_fraction: Array) -> Array:
        """Whether each point has mild dust temperatures, no template reversed, and positive dust."""
        limits, is_physical = self.physicality, np.ones(len(vectors), bool)
        for each, values in zip(self.sky.parameters.entries, vectors.T, strict=True):
            if each.role == "spectral" and each.key == SCALE:
                is_physical &= values * (each.value or 1) >= 0
            elif (
                each.role == "spectral"
                and each.key == "T"
                and self.sky.components[each.owner].is_dust
            ):
                # With a margin, as a fit at its bound has been through 1/T.
                is_physical &= (limits.min_T - 1e-9 <= values) & (values <= limits.max_T + 1e-9)
        return is_physical & ~(negative_fraction > limits.max_negative_fraction).any(axis=1)

    def unfitted(self, count: int) -> PointFit:
        """The results of points that have none."""
        bands, statistics = len(self.sky.bands), self.statistics

        def blank(*shape: int) -> Array:
            return np.full((count, *shape), np.nan)

        return PointFit(
            vector=blank(len(self.start)),
            chi2=blank(),
            dof=np.zeros(count, int),
            converged=np.zeros(count, bool),
            physical=np.zeros(count, bool),
            gain=blank(bands),
            monopole=blank(bands),
            gain_rms=blank(bands),
            monopole_rms=blank(bands),
            r_hat=blank(),
            correlation=blank(len(statistics.pairs)),
            negative_fraction=blank(len(statistics.dust)),
            passes=np.zeros(count, int),
        )

    def assemble(
        self,
        found: Calibrated,
        matrices: Array,
        levelled: Array,
        negative: Array,
        gibbs: Gibbs | None,
    ) -> PointFit:
        """The results of solved points, less their correlations. `gibbs` runs a chain at each."""
        layout, fits = self.sky.parameters, self.unfitted(len(levelled))
        fits.vector[:], fits.chi2[:], fits.dof[:] = levelled, found.chi2, self.dof
        fits.gain[:], fits.monopole[:] = levelled[:, layout.gain], levelled[:, layout.monopole]
        fits.converged[:], fits.passes[:] = found.converged, found.passes
        fits.negative_fraction[:] = np.where(self.is_judged, negative, np.nan)
        fits.physical[:] = self.is_physical(levelled, fits.negative_fraction)
        if gibbs:
            chains = gibbs.run(
                found.vectors, matrices, levelled, self.calibrator.spread(self.guide, found)
            )
            rms = np.zeros_like(levelled)
            rms[:, gibbs.places], fits.r_hat[:] = chains.rms, chains.r_hat
            fits.gain_rms[:], fits.monopole_rms[:] = rms[:, layout.gain], rms[:, layout.monopole]
        return fits

    def _level_variances(self, found: Calibrated, matrices: Array) -> Array:
        """Where known monopoles set the zero levels, they do so with an error."""
        sky, gains = self.sky, len(self.sky.gain_bands)
        if sky.has_free_monopole.all():
            return np.zeros((len(matrices), len(sky.free)))
        moves = np.zeros((len(matrices), len(sky.bands), len(self.space)))
        moves[:, self.calibrator.monopole_bands] = self.calibrator.spread(
            self.guide, found
        ).swapaxes(1, 2)[:, gains:]
        levels = sky.estimators(matrices) @ moves[:, : sky.main_count]
        return ((levels - self.levels.shifters(matrices) @ levels) ** 2).sum(
            axis=2
        ) / self.oversampling

    def describe(
        self,
        found: Calibrated,
        sums: list[PassSums],
        gibbs: Gibbs | None = None,
        lowered: float = 0.0,
        matrices: Array | None = None,
        swept: Array | None = None,
    ) -> PointFit:
        """Apply the zero levels to solutions, and take their statistics from their last passes.

        The dust maps are `lowered` by that much more, where their levels are open. The solutions'
        `matrices` may be given, and those at which the sky was `swept` if they differ.
        """
        matrices = self.sky.matrix(found.vectors) if matrices is None else matrices
        levels = np.array([self.levels.measure(each.comparisons) for each in sums])
        levels[:, list(self.statistics.dust.values())] += lowered
        risen = np.zeros_like(levels)
        if swept is not None:
            before, after = (
                self.levels.estimate(each, self.sky.estimators(each)) for each in (swept, matrices)
            )
            risen = np.nan_to_num(after - before)
        levelled, shifts = self.levels.apply(found.vectors, matrices, levels + risen)
        inputs = zip(sums, shifts - risen, self._level_variances(found, matrices), strict=True)
        negative = np.array([self.statistics.negative_fractions(*each) for each in inputs])
        return self.assemble(found, matrices, levelled, negative, gibbs)

    def fit_points(
        self,
        vectors: Array,
        gibbs: Gibbs | None = None,
        tolerance: float = TOLERANCE,
        lowered: float = 0.0,
        guide: Guide | None = None,
    ) -> PointFit:
        """The converged gains and monopoles, χ² and statistics, from each of some vectors."""
        fits, requests = self.unfitted(len(vectors)), self.statistics.requests
        responses = self.sky.responses(vectors)
        points = np.flatnonzero(self.sky.is_separable(self.sky.matrix(vectors, responses)))
        if not len(points):
            return fits
        guide, responses = guide or Guide(self.guide), responses[points]
        found, last = self.calibrator.solve(
            guide, self.exact, vectors[points], responses, requests, tolerance
        )
        if good := [
            i for i in sorted(last) if np.isfinite(found.chi2[i]) and not last[i].sums.undetermined
        ]:
            found, sums = Calibrated(*(each[good] for each in found)), [last[i].sums for i in good]
            matrices = self.sky.matrix(found.vectors, responses[good])
            swept = np.array([last[i].matrix for i in good])
            own = self.describe(found, sums, gibbs, lowered, matrices, swept)
            own.correlation[:] = [self.statistics.correlations(each) for each in sums]
            fits[points[good]] = own
        return fits

    def fit(self, parameters: Mapping[str, float]) -> PointFit:
        """The fit at the model's values, with the named spectral parameters replaced."""
        layout = self.sky.parameters
        return self.fit_points(self.vectors(layout.vector(parameters)[None, layout.spectral]))[0]
