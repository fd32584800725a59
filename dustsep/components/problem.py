"""The component fit at one point of a grid."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dustsep.cluster.team import SERIAL, Team
from dustsep.components.calibration import TOLERANCE, Calibrator, Solved
from dustsep.components.curvature import curvature
from dustsep.components.design import GAIN, MONOPOLE, Pixels, read_only
from dustsep.components.first_guess import FirstGuess
from dustsep.components.sky_model import SkyModel
from dustsep.components.statistics import DustStatistics
from dustsep.components.survey import Survey
from dustsep.components.zero_levels import ZeroLevels
from dustsep.errors import UserError
from dustsep.physics.emission import Dust, with_parameters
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
    ) -> None:
        self.group, self.sky, self.survey, self.team = group, sky, survey, team
        self.physicality = physicality
        self.pixels = read_only(Pixels(group.blocks, group.maps, survey.flags))
        self.stand_in = read_only(survey.stand_in)
        self.levels = ZeroLevels(sky, self.pixels, list(group.map_info))
        self.statistics = DustStatistics(sky, group, self.pixels, self.levels.comparisons())
        self.first_guess = FirstGuess(sky, self.stand_in)
        self._has_stand_in = not self._unconstrained(self.stand_in)

    def calibrator(self, parameters: Mapping[str, float]) -> Calibrator:
        return Calibrator(self.sky, self.sky.at(parameters), self.survey.pixel_dof)

    def _unconstrained(self, pixels: Pixels) -> list[str]:
        """The gains and monopoles that these pixels leave open."""
        calibrator, names = self.calibrator({}), [band.name for band in self.sky.bands]
        design, bands = calibrator.design(calibrator.start), len(names)
        count, gain_bands = calibrator.monopole_count, self.sky.gain_bands
        labels = [f"{n}.monopole" for n in names] + [f"{names[b]}.gain" for b in gain_bands]
        found = []
        for mask, part in ((MONOPOLE, slice(0, count)), (GAIN, slice(count, None))):
            hessian = curvature(pixels, design, mask, self.team).hessian
            basis = calibrator.basis[:, part]
            # Curvatures are compared with what they would be if no amplitude were fitted.
            members = (pixels.flags & mask > 0).reshape(len(pixels.blocks), -1)
            data, weight = pixels.blocks[:, :, 0], pixels.blocks[:, :, 1]
            squares = np.einsum("kbp,kbp,kbp,kp->b", weight, data, data, members, dtype=float)
            totals = np.einsum("kbp,kp->b", weight, members, dtype=float)
            plain = np.sqrt(np.concatenate([totals, squares[gain_bands]]) + np.finfo(float).tiny)
            basis = basis / np.linalg.norm(basis * plain[:, None], axis=0)
            values, vectors = np.linalg.eigh(basis.T @ hessian @ basis)
            units = np.concatenate([np.sqrt(self.sky.band_weights), plain[bands:]])
            for vector in (basis @ vectors[:, np.abs(values) < _UNCONSTRAINED]).T * units:
                found += [labels[i] for i in np.flatnonzero(abs(vector) > 0.3 * abs(vector).max())]
        return list(dict.fromkeys(found))

    def check_constrained(self) -> None:
        """Refuse a fit whose gains or monopoles the data cannot settle."""
        if not self._has_stand_in and (names := self._unconstrained(self.pixels)):
            raise UserError(
                f"inside the mask, the data cannot constrain {', '.join(names)}. "
                "Give a number in place of `fit` under dataset.bands, or widen the mask."
            )
        if self.survey.pixel_dof <= self.calibrator({}).basis.shape[1]:
            raise UserError(
                "the mask leaves no more values than parameters. Widen it, or add bands."
            )

    def calibrate(self, calibrator: Calibrator, tolerance: float = TOLERANCE) -> Solved:
        """Converge on the stand-in sky, and then by a few exact passes with its Hessian."""
        is_split, theta, jacobian = self.survey.is_split, calibrator.start, None
        if self._has_stand_in:
            theta = self.first_guess(calibrator)
        pixels, team = (self.stand_in, SERIAL) if self._has_stand_in else (self.pixels, self.team)
        rough = calibrator.solve(pixels, theta, team)
        if is_split:  # only one mask gives a χ² that can guard the early, long steps
            rough = calibrator.solve(pixels, rough.theta, team, is_split=True)
        if rough.converged:
            theta, jacobian = rough.theta, rough.jacobian
        return calibrator.solve(
            self.pixels,
            theta,
            self.team,
            is_split=is_split,
            jacobian=jacobian,
            requests=self.statistics.requests,
            tolerance=tolerance,
        )

    def level_shifts(self, calibrator: Calibrator, solved: Solved) -> Array:
        """The constants to take from the maps, and give to the monopoles."""
        sums = solved.sums.comparisons[: len(self.levels.rules)]
        return np.asarray(self.levels.shifter(calibrator) @ self.levels.measure(sums))

    def _level_variances(self, calibrator: Calibrator, solved: Solved) -> Array:
        """Where known monopoles set the zero levels, they do so with an error."""
        if self.sky.has_free_monopole.all():
            return np.zeros(len(self.sky.free))
        white, lengths = self.sky.whitened(calibrator.model.response)
        monopoles = calibrator.basis[: len(white)] * np.sqrt(self.sky.band_weights)[:, None]
        slopes = np.linalg.pinv(white) @ monopoles / lengths[:, None]
        return np.abs(np.diag(slopes @ np.linalg.solve(solved.jacobian, slopes.T)))

    def _is_physical(self, parameters: Mapping[str, float], negative_fraction: Array) -> bool:
        limits, laws = self.physicality, with_parameters(self.sky.components, parameters).values()
        is_mild = all(
            limits.min_T <= law.T <= limits.max_T for law in laws if isinstance(law, Dust)
        )
        return is_mild and not (negative_fraction > limits.max_negative_fraction).any()

    def describe(
        self, parameters: Mapping[str, float], calibrator: Calibrator, solved: Solved
    ) -> PointFit:
        """Apply the zero levels to a solution, and take its statistics."""
        shifts, gain = self.level_shifts(calibrator, solved), calibrator.gains(solved.theta)
        moved = gain * (calibrator.model.response @ shifts) * self.sky.has_free_monopole
        variances = self._level_variances(calibrator, solved)
        negative = self.statistics.negative_fractions(solved.sums, shifts, variances)
        negative[~self.levels.is_fixed(calibrator)[list(self.statistics.dust.values())]] = np.nan
        return PointFit(
            chi2=solved.chi2,
            dof=self.survey.pixel_dof - calibrator.basis.shape[1],
            converged=solved.converged,
            physical=self._is_physical(parameters, negative),
            gain=gain,
            monopole=solved.theta[: len(gain)] + moved,
            correlation=self.statistics.correlations(solved.sums),
            negative_fraction=negative,
            passes=solved.passes,
        )

    def fit(self, parameters: Mapping[str, float]) -> PointFit:
        """Converged gains and monopoles, χ² and statistics at these spectral parameters."""
        calibrator = self.calibrator(parameters)
        if not self.sky.confused(calibrator.model):
            solved = self.calibrate(calibrator)
            if np.isfinite(solved.chi2) and not solved.sums.undetermined:
                return self.describe(parameters, calibrator, solved)
        return self.unfitted()

    def unfitted(self) -> PointFit:
        """The result of a point that has none."""
        sizes = (len(self.sky.bands),) * 2 + (len(self.statistics.pairs), len(self.statistics.dust))
        gain, monopole, correlation, negative = (np.full(size, np.nan) for size in sizes)
        return PointFit(np.nan, 0, False, False, gain, monopole, correlation, negative)
