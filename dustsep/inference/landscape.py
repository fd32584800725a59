"""The posterior about the minima that a search found, and its lowest physical point."""

from functools import cached_property

import numpy as np

from dustsep.inference.objective import Objective
from dustsep.inference.positivity import CoarseSky
from dustsep.inference.problem import Problem
from dustsep.inference.ridges import Draws, RidgeSampler
from dustsep.inference.search import DELTA_CHI2, NEAR_CHI2, Found, Minimum
from dustsep.sampling.streams import stream
from dustsep.settings import Array

_ROUNDS, _ROUND_DRAWS, _NODES = 5, 300, 80
_WELL_LEARNED = 0.6  # effective draws for each one made
_SLIDING_STARTS = 6
_SLIDING_TETHERS = np.geomspace(0.002, 0.5, 9)
_MARGINS = (
    1.3,
    3.0,
)  # on the coarse sky's negative fractions, which are a little off the exact ones


class Landscape:
    """Weighted draws of the posterior at one temperature, on the compressed sky."""

    def __init__(self, problem: Problem, found: Found, temperature: float, seed: int) -> None:
        self.problem, self.found, self.lowest = problem, found, found.minima[0]
        self.objective = Objective(
            problem.sky, self.lowest.guide, found.space, self.lowest.vector, temperature
        )
        values = self.objective.value(found.candidates)
        self.minima = found.candidates[values < np.nanmin(values) + NEAR_CHI2]
        self.sampler = RidgeSampler(self.objective, self.minima[0], problem.team)
        random, self.mixture = stream(seed, "landscape"), self.sampler.about_minima(self.minima)
        rounds, physical = list[Draws](), list[Array]()
        for _ in range(_ROUNDS):
            rounds.append(self.sampler.draw(self.mixture, _ROUND_DRAWS, random))
            physical.append(self.is_physical(rounds[-1].position))
            pool = Draws.joined(rounds)
            is_learned = [each.effective > _WELL_LEARNED * _ROUND_DRAWS for each in rounds[-2:]]
            if is_learned == [True, True] or not pool.effective:
                break
            # The physical part gets nodes of its own, as it may hold little of the posterior.
            weights = pool.weights + pool.where(np.concatenate(physical)).weights
            self.mixture = self.sampler.learn(pool, weights, self.minima, _NODES, random)
        self.efficiency = rounds[-1].effective / _ROUND_DRAWS
        # A round counts as much as it is worth, so that one lucky draw cannot outweigh the rest.
        self.draws = Draws.joined(
            [
                each._replace(log_weight=each.log_weight + np.log(each.effective + 1e-9))
                for each in rounds
            ]
        ).tamed()
        self.physical = np.concatenate(physical)

    @cached_property
    def _coarse(self) -> CoarseSky:
        return CoarseSky(self.problem)

    def is_physical(self, positions: Array, margin: float = 1.0) -> Array:
        """Whether each position is physical, as far as the coarse sky tells."""
        return self._coarse.is_physical(
            self.problem, self.objective.vectors(positions), self.lowest.fit.vector, margin
        )

    def _slide(self, positions: Array, values: Array, margin: float) -> tuple[Array, Array]:
        """Let the lowest of some positions down on tethers of many lengths; keep what is physical."""
        starts = np.repeat(
            positions[np.argsort(values, kind="stable")[:_SLIDING_STARTS]],
            len(_SLIDING_TETHERS),
            axis=0,
        )
        lengths = np.resize(_SLIDING_TETHERS, len(starts))
        ends = self.sampler.tethered(starts, self.sampler.scaled(starts), lengths, 0.05).position
        ends = self.found.space.ordered(ends)
        ends = ends[self.is_physical(ends, margin)]
        return ends, self.objective.value(ends) if len(ends) else np.empty(0)

    def best(self) -> Minimum:
        """The lowest physical point, if that fits as well as the lowest of all; or else the latter.

        It need not be a minimum: a valley may leave the physical part before it reaches its floor.
        """
        problem, lowest, space = self.problem, self.lowest, self.found.space
        choices = [each for each in self.found.minima if each.fit.physical]
        is_start = self.physical & np.isfinite(self.draws.log_weight)
        for margin in _MARGINS if not lowest.fit.physical and is_start.any() else ():
            positions, values = self.draws.position[is_start], self.draws.value[is_start]
            for _ in range(2):
                positions, values = (
                    self._slide(positions, values, margin) if len(values) else (positions, values)
                )
            if len(values):
                fit = problem.fit_points(
                    vectors := self.objective.vectors(positions[[values.argmin()]])
                )[0]
                if fit.physical:
                    value = fit.chi2 / problem.oversampling + space.penalty(
                        space.position(fit.vector)
                    )
                    choices.append(
                        Minimum(vectors[0], float(value), fit, True, lowest.guide, False)
                    )
                    break
        best = min(
            choices, key=lambda each: each.value + 0.1 * (not each.is_stationary), default=lowest
        )
        return best if self.excess(best) < DELTA_CHI2 else lowest

    def excess(self, point: Minimum) -> float:
        """How far a point lies above the lowest minimum, as a Δχ² at this temperature."""
        space = self.found.space
        penalties = space.penalty(space.position(np.array([point.vector, self.lowest.vector])))
        chi2 = point.fit.chi2 - self.lowest.fit.chi2
        return float(chi2 / self.objective.temperature + penalties[0] - penalties[1])
