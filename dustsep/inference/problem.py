"""The component fit at one point of a grid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dustsep.cluster.team import SERIAL, Team
from dustsep.errors import UserError
from dustsep.inference.calibration import TOLERANCE, Calibrator, Solved
from dustsep.inference.quick import QuickFitter
from dustsep.inference.statistics import DustStatistics
from dustsep.inference.zero_levels import ZeroLevels
from dustsep.likelihood.coverage import Survey
from dustsep.likelihood.design import GAIN, MONOPOLE, LinearModel, Pixels, read_only
from dustsep.likelihood.low_resolution import with_negative_copy
from dustsep.likelihood.sky_model import SkyModel
from dustsep.model.laws import Dust, with_parameters
from dustsep.physics.bands import Band
from dustsep.settings import Array, Settings
from dustsep.sky.prepared import ResolutionGroup

_UNCONSTRAINED = 1e-11


class Physicality(Settings):
    """The hot/cold paper's two priors."""

    min_T: float = 10.0
    max_T: float = 35.0
    max_negative_fraction: float = 0.01


@dataclass(frozen=True, eq=False)
class PointFit:
    chi2: float  # NaN where the components cannot be told apart
    dof: int
    converged: bool
    physical: bool
    gain: Array
    monopole: Array
    correlation: Array
    negative_fraction: Array  # for each free dust map; NaN where its zero level is unknown
    passes: int = 0


class Problem:
    """A dataset, its masks and a model. A point's fit depends on no other point's."""

    def __init__(
        self,
        group: ResolutionGroup,
        sky: SkyModel,
        survey: Survey,
        physicality: Physicality,
        team: Team = SERIAL,
        low: ResolutionGroup | None = None,
    ) -> None:
        self.low = low
        self.group, self.sky, self.survey, self.team = group, sky, survey, team
        self.physicality = physicality
        self.pixels = read_only(Pixels(group.blocks, group.maps, survey.flags))
        self.skies = [self.pixels] + (
            [with_negative_copy(survey.low, sky.main_count)] if survey.low else []
        )
        self.stand_in = survey.stand_in()
        self.levels = ZeroLevels(sky, self.pixels, list(group.map_info))
        self.statistics = DustStatistics(sky, group, self.pixels, self.levels.comparisons())
        self.has_stand_in = not self._unconstrained([self.stand_in])
        self.basis = self.calibrator({}).basis
        self.dof = survey.pixel_dof - self.basis.shape[1]
        self.quick = QuickFitter(sky, self.stand_in, self.basis, self.dof)

    def variation(
        self, parameters: Mapping[str, float], change: Callable[[Band], Band] | None = None
    ) -> "Problem":
        """The same sky, with these as the model's own values, and each band changed."""
        group, low = (
            each and replace(each, bands=tuple(map(change, each.bands))) if change else each
            for each in (self.group, self.low)
        )
        assert group
        sky = SkyModel(group, with_parameters(self.sky.own_components, parameters), low)
        return Problem(group, sky, self.survey, self.physicality, self.team, low)

    def calibrator(self, parameters: Mapping[str, float]) -> Calibrator:
        return self.calibrator_of(self.sky.at(parameters))

    def calibrator_of(self, model: LinearModel) -> Calibrator:
        return Calibrator(self.sky, model, self.survey.pixel_dof)

    def _plain_curvatures(self, skies: Sequence[Pixels], mask: int) -> Array:
        """The Hessian's diagonal, as it would be if no amplitude were fitted."""
        totals, squares = np.zeros((2, len(self.sky.bands)))
        for pixels in skies:
            members = (pixels.flags & mask > 0).reshape(len(pixels.blocks), -1)
            data, weight = pixels.blocks[:, :, 0], pixels.blocks[:, :, 1]
            squares[: data.shape[1]] += np.einsum(
                "kbp,kbp,kbp,kp->b", weight, data, data, members, dtype=float
            )
            totals[: data.shape[1]] += np.einsum("kbp,kp->b", weight, members, dtype=float)
        return np.abs(np.append(totals, squares[self.sky.gain_bands])) + np.finfo(float).tiny

    def _unconstrained(self, skies: Sequence[Pixels]) -> list[str]:
        """The gains and monopoles that these pixels leave open."""
        calibrator = self.calibrator({})
        names = [band.name for band in self.sky.bands]
        labels = [f"{n}.monopole" for n in names] + [
            f"{names[b]}.gain" for b in self.sky.gain_bands
        ]
        count, found = calibrator.monopole_count, []
        for mask, part in ((MONOPOLE, slice(0, count)), (GAIN, slice(count, None))):
            hessian = calibrator.curvature(skies, self.sky.start_theta, mask, self.team).hessian
            plain = np.sqrt(self._plain_curvatures(skies, mask))
            basis = calibrator.basis[:, part] / np.linalg.norm(
                calibrator.basis[:, part] * plain[:, None], axis=0
            )
            values, vectors = np.linalg.eigh(basis.T @ hessian @ basis)
            units = np.append(np.sqrt(self.sky.band_weights), plain[len(names) :])
            for vector in (basis @ vectors[:, np.abs(values) < _UNCONSTRAINED]).T * units:
                found += [labels[i] for i in np.flatnonzero(abs(vector) > 0.3 * abs(vector).max())]
        return list(dict.fromkeys(found))

    def check_constrained(self) -> None:
        """Refuse a fit whose gains or monopoles the data cannot settle."""
        if not self.has_stand_in and (names := self._unconstrained(self.skies)):
            raise UserError(
                f"inside the mask, the data cannot constrain {', '.join(names)}. "
                "Give a number in place of `fit` under dataset.bands, or widen the mask."
            )
        if self.dof <= 0:
            raise UserError(
                "the mask leaves no more values than parameters. Widen it, or add bands."
            )

    def calibrate(
        self, parameters: Mapping[str, float], calibrator: Calibrator, tolerance: float = TOLERANCE
    ) -> Solved:
        """Converge on the stand-in sky, and then by a few exact passes with its Hessian."""
        is_split = self.survey.is_split
        rough = self.quick.fit(list(parameters), np.array([[*parameters.values()]]))
        theta, jacobian = rough.theta[0], None
        if not (self.has_stand_in and np.isfinite(rough.chi2[0])):
            # Only one mask gives a χ² that can guard the early, long steps.
            theta = calibrator.solve(self.skies, self.sky.start_theta, self.team).theta
        elif is_split:
            split = calibrator.solve([self.stand_in], theta, SERIAL, is_split=True)
            theta, jacobian = (split.theta, split.jacobian) if split.converged else (theta, None)
        else:
            jacobian = calibrator.jacobian([self.stand_in], theta, False, SERIAL)
        requests = self.statistics.requests
        return calibrator.solve(
            self.skies,
            theta,
            self.team,
            is_split=is_split,
            jacobian=jacobian,
            requests=requests,
            tolerance=tolerance,
        )

    def _level_variances(self, calibrator: Calibrator, solved: Solved) -> Array:
        """Where known monopoles set the zero levels, they do so with an error."""
        if self.sky.has_free_monopole.all():
            return np.zeros(len(self.sky.free))
        white, lengths = self.sky.whitened(calibrator.model.response)
        monopoles = calibrator.basis[: len(white)] * np.sqrt(self.sky.band_weights)[:, None]
        slopes = np.linalg.pinv(white) @ monopoles / lengths[:, None]
        return np.abs(np.diag(slopes @ np.linalg.solve(solved.jacobian, slopes.T)))

    def is_physical(self, parameters: Mapping[str, float], negative_fraction: Array) -> bool:
        limits = self.physicality
        laws = with_parameters(self.sky.components, parameters).values()
        is_mild = all(
            limits.min_T <= law.T <= limits.max_T for law in laws if isinstance(law, Dust)
        )
        return is_mild and not (negative_fraction > limits.max_negative_fraction).any()

    def describe(
        self,
        parameters: Mapping[str, float],
        calibrator: Calibrator,
        solved: Solved,
        *,
        level_offset: float = 0.0,
        correlate: bool = True,
    ) -> PointFit:
        """Apply the zero levels to a solution, and take its statistics.

        `level_offset` lowers the dust maps further, where their levels are free.
        """
        levels = self.levels.measure(solved.sums.comparisons[: len(self.levels.rules)])
        levels[list(self.statistics.dust.values())] += level_offset
        shifts = self.levels.shifter(calibrator) @ levels
        gain = self.sky.gains(solved.theta)
        moved = gain * (calibrator.model.response @ shifts) * self.sky.has_free_monopole
        variances = self._level_variances(calibrator, solved)
        negative = self.statistics.negative_fractions(solved.sums, shifts, variances)
        negative[~self.levels.is_fixed(calibrator)[list(self.statistics.dust.values())]] = np.nan
        return PointFit(
            chi2=solved.chi2,
            dof=self.dof,
            converged=solved.converged,
            physical=self.is_physical(parameters, negative),
            gain=gain,
            monopole=solved.theta[: len(gain)] + moved,
            correlation=self.statistics.correlations(solved.sums) if correlate else np.empty(0),
            negative_fraction=negative,
            passes=solved.passes,
        )

    def fit(self, parameters: Mapping[str, float], level_offset: float = 0.0) -> PointFit:
        """Converged gains and monopoles, χ² and statistics at these spectral parameters."""
        calibrator = self.calibrator(parameters)
        if not self.sky.confused(calibrator.model):
            solved = self.calibrate(parameters, calibrator)
            if np.isfinite(solved.chi2) and not solved.sums.undetermined:
                return self.describe(parameters, calibrator, solved, level_offset=level_offset)
        return self.unfitted()

    def unfitted(self) -> PointFit:
        """The result of a point that has none."""
        sizes = (len(self.sky.bands),) * 2 + (len(self.statistics.pairs), len(self.statistics.dust))
        gain, monopole, correlation, negative = (np.full(size, np.nan) for size in sizes)
        return PointFit(np.nan, 0, False, False, gain, monopole, correlation, negative)
