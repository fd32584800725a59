"""Errors that hold where the model does not: a jackknife over the sky, and shifted assumptions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dustsep.inference.problem import Problem
from dustsep.inference.quick import QuickFitter
from dustsep.inference.spectral import Profile, Space
from dustsep.likelihood.compression import REGIONS
from dustsep.model.laws import Dust, Line
from dustsep.physics.bands import Band, Bandpass
from dustsep.sampling.density import Gaussian
from dustsep.settings import Array, Nside, Settings

_MIN_REGIONS = 8
_MAX_STEPS = 40


class Systematics(Settings):
    """How far each assumption is shifted. 0 leaves one out."""

    gain_545: float = 0.006  # of the held gains of the bands near 545 GHz
    bandpass_centre: float = 0.002  # of every measured bandpass, as a share of its frequency
    co_response: float = 0.05  # up and down in turn, as a common factor changes nothing
    zero_level: float = 2.0  # taken from each free dust map, in its own unit


class Products(Settings):
    """What is made at the best point, beyond its maps."""

    # Of residuals, comparisons and the single spectrum; or the dataset's, if lower.
    nside: Nside = 128
    single_dust: tuple[Literal["model", "data"], ...] = ("model", "data")
    jackknife: bool = True
    systematics: Systematics | None = Systematics()


@dataclass(frozen=True, eq=False)
class Refit:
    values: Array  # of the freed parameters
    gain: Array


class Refitter:
    """Fits again on a stand-in sky from the best point. Only differences between its fits mean much."""

    def __init__(self, problem: Problem, best: Mapping[str, float], names: list[str]) -> None:
        self.problem, self.names = problem.variation(best), names
        self.space = Space(self.problem, names) if names else None
        self.shape: Gaussian | None = None
        if self.space:
            start = np.clip(self.space.position(self.space.own), 0, 1)
            self.shape = Profile(self.problem.quick, self.space).climb(start).shape
        self.reference = self._refit(self.problem.quick)

    def _refit(self, quick: QuickFitter) -> Refit:
        if self.space is None or self.shape is None:
            return Refit(
                np.empty(0), quick.sky.gains(quick.fit([], np.empty((1, 0)), 1e-6).theta[0])
            )
        profile = Profile(quick, self.space)
        z = profile.climb(self.shape.centre, self.shape.root, max_steps=_MAX_STEPS).position
        return Refit(self.space.values(z), quick.sky.gains(profile.solution(z)[1]))

    def jackknife(self) -> Refit | None:
        """The rms of the parameters and gains, from leaving out each region of the sky in turn."""
        problem = self.problem
        regions = [r for r in range(REGIONS) if problem.survey.moments.sums[r].any()]
        if len(regions) < _MIN_REGIONS:
            return None
        quicks = (
            QuickFitter(
                problem.sky,
                problem.survey.stand_in(r),
                problem.basis,
                problem.dof,
                problem.quick.start,
            )
            for r in regions
        )
        refits = [self._refit(quick) for quick in quicks]
        factor = np.sqrt(len(regions) - 1)
        return Refit(
            factor * np.std([r.values for r in refits], axis=0),
            factor * np.std([r.gain for r in refits], axis=0),
        )

    def _changes(self, settings: Systematics) -> dict[str, Callable[[Band], Band]]:
        sky = self.problem.sky
        lines = {name: law for name, law in sky.components.items() if isinstance(law, Line)}
        numbers = {band.name: number for number, band in enumerate(sky.bands)}
        dust = (
            self.problem.sky.at({})
            .response[:, [isinstance(sky.components[name], Dust) for name in sky.free]]
            .sum(axis=1)
        )

        def gain(band: Band) -> Band:
            is_chosen = band.gain is not None and abs(band.frequency_ghz / 545 - 1) < 0.1
            return (
                replace(band, gain=(band.gain or 1) * (1 + settings.gain_545))
                if is_chosen
                else band
            )

        def centre(band: Band) -> Band:
            shifted = band.bandpass and Bandpass(
                band.bandpass.ghz * (1 + settings.bandpass_centre), band.bandpass.transmission
            )
            return replace(band, bandpass=shifted)

        def co(band: Band) -> Band:
            factor = 1 + settings.co_response * (-1) ** numbers[band.name]
            return replace(
                band,
                line_responses={
                    name: factor * band.line_response(name, law.frequency_ghz)
                    for name, law in lines.items()
                },
            )

        def level(band: Band) -> Band:
            return (
                band
                if band.monopole is None
                else replace(
                    band, monopole=band.monopole + settings.zero_level * dust[numbers[band.name]]
                )
            )

        applies = {
            "gain_545": any(gain(band) is not band for band in sky.bands),
            "co_response": bool(lines),
        }
        changes = {
            "gain_545": gain,
            "bandpass_centre": centre,
            "co_response": co,
            "zero_level": level,
        }
        return {
            name: change
            for name, change in changes.items()
            if getattr(settings, name) and applies.get(name, True)
        }

    def systematics(self, settings: Systematics) -> Iterator[tuple[str, Refit, float, bool]]:
        """For each shift: how far the fit moves, the change in χ², and whether it is still physical."""
        before = self.problem.fit(dict(zip(self.names, self.reference.values, strict=True)))
        for name, change in self._changes(settings).items():
            problem = self.problem.variation({}, change)
            refit = self._refit(problem.quick)
            fit = problem.fit(
                dict(zip(self.names, refit.values, strict=True)),
                settings.zero_level * (name == "zero_level"),
            )
            yield (
                name,
                Refit(refit.values - self.reference.values, refit.gain - self.reference.gain),
                fit.chi2 - before.chi2,
                fit.physical,
            )
