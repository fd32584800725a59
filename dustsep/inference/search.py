"""The search for the lowest minimum of χ², and for the rivals that come near it.

Descents from many starts run on the compressed sky. Each distinct minimum is then converged on the
real sky with everything free, and only then are they ranked.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.jackknife import local_errors
from dustsep.inference.objective import Objective
from dustsep.inference.optimiser import Minima
from dustsep.inference.problem import PointFit, Problem
from dustsep.likelihood.protocol import Likelihood
from dustsep.model.parameters import Space
from dustsep.settings import Array

DELTA_CHI2 = 10.0  # within this of the best, a point fits as well
NEAR_CHI2 = 25.0  # beyond this, a minimum holds too little of the posterior to matter

_STARTS_PER_PARAMETER = 3
_ROUGH_TOLERANCE, _TOLERANCE = 0.05, 1e-3
_ROUGH_STEPS, _MAX_STEPS = 60, 400
_MAX_ROUNDS = 6
_MAX_MINIMA, _MAX_CANDIDATES = 6, 16
_CROSSED_APART = 0.15
_RIVAL_CHI2 = 1000.0  # times the reduced χ²
_APART = 0.02  # of the range between a parameter's bounds
_CURED_SHARE = 0.2  # of the excess χ², that a cure may leave
_FALSE_ALARM = 3e-4  # of freeing what the data do not ask for


@dataclass(frozen=True, eq=False)
class Minimum:
    """A minimum of the real sky's χ², with the priors' penalty in `value`."""

    vector: Array
    value: float
    fit: PointFit
    converged: bool
    guide: Likelihood  # the compressed sky, anchored to the real one here
    is_stationary: bool = True  # or else it is as far as a valley stays physical


@dataclass(frozen=True, eq=False)
class Found:
    """The minima from the lowest, in the space of all that was fitted."""

    space: Space
    minima: list[Minimum]
    candidates: Array  # the positions of these minima, and of more that were not converged
    freed: list[int]  # the places in the vector of what was freed because the data asked for it


def filling_points(count: int, size: int) -> Array:
    """Points that fill the unit cube evenly, by the generalised golden ratio."""
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (size + 1))
    return (0.5 + np.outer(np.arange(1, count + 1), ratio ** -np.arange(1.0, size + 1))) % 1


def anchored(problem: Problem, vector: Array) -> Likelihood:
    """The compressed sky, given the real one's χ² and gradient at a vector by one read of it."""
    if problem.compressed is None:
        return problem.exact
    matrix = problem.sky.matrix(vector)
    return problem.compressed.anchored(matrix, *problem.exact.pulls(matrix))


class Search:
    """Looks for minima over the gains, the monopoles and the parameters of one space."""

    def __init__(self, problem: Problem, space: Space, held: Array) -> None:
        """`held` is a vector with the values of all that is not in the space."""
        self.problem, self.space, self.held = problem, space, held

    def objective(self, likelihood: Likelihood) -> Objective:
        """What the search minimises, on one of the problem's likelihoods."""
        return Objective(
            self.problem.sky, likelihood, self.space, self.held, self.problem.oversampling
        )

    def widening(self, value: float) -> float:
        """The reduced χ² of a value of the objective, or 1 if that is more."""
        return max(1.0, value * self.problem.oversampling / self.problem.dof)

    def descend(self, likelihood: Likelihood, starts: Array, *, is_rough: bool = False) -> Minima:
        """Minimise from each start, on as many threads as there are."""
        objective, team, dof = self.objective(likelihood), self.problem.team, self.problem.dof
        tolerance, steps = (
            (_ROUGH_TOLERANCE, _ROUGH_STEPS) if is_rough else (_TOLERANCE, _MAX_STEPS)
        )
        shares = np.array_split(starts, max(1, min(team.threads, len(starts) // 8)))
        parts = team.map(lambda share: objective.minimise(share, tolerance, dof, steps), shares)
        found = Minima(*map(np.concatenate, zip(*parts, strict=True)))
        return found._replace(position=self.space.ordered(found.position))

    def _spread(self, centre: Array, is_moved: Array) -> Array:
        """Starts that fill the bounds of some coordinates, with the others at `centre`."""
        size, low, high = is_moved.sum(), self.space.low[is_moved], self.space.high[is_moved]
        starts = np.tile(centre, (_STARTS_PER_PARAMETER * size, 1))
        starts[:, is_moved] = low + (high - low) * (0.05 + 0.9 * filling_points(len(starts), size))
        return starts

    def _distinct(
        self, positions: Array, values: Array, count: int, apart: float = _APART
    ) -> list[int]:
        """The lowest points that are apart from every lower one, and not hopelessly worse."""
        part, kept = self.space.is_spectral, list[int]()
        scaled = positions[:, part] / (self.space.high - self.space.low)[part]
        for index in np.argsort(values, kind="stable")[: np.isfinite(values).sum()]:
            lowest = values[kept[0] if kept else index]
            is_near = values[index] < lowest + _RIVAL_CHI2 * self.widening(lowest)
            if (
                is_near
                and (np.abs(scaled[kept] - scaled[index]).max(axis=1, initial=0) > apart).all()
            ):
                kept.append(int(index))
        return kept[:count]

    def candidates(self, vectors: Array) -> Array:
        """The distinct minima of the compressed sky, from these starts and from many others.

        All spectra are first spread at once. Then each component's is, with the others at their best.
        """
        starts, guide = self.space.position(vectors), self.problem.guide
        is_free = self.space.is_shape & [
            each.owner in self.problem.sky.free for each in self.space.entries
        ]
        starts = np.vstack([starts, self._spread(starts[0], is_free)])
        first = self.descend(guide, starts, is_rough=True)
        if not (lowest := self._distinct(first.position, first.value, _MAX_MINIMA)):
            raise UserError(
                "no start inside the prior gives a fit. Check the model's values and the bounds."
            )
        owners = np.array([each.owner for each in self.space.entries])
        hops = [
            self._spread(first.position[lowest[0]], self.space.is_shape & (owners == owner))
            for owner in dict.fromkeys(owners[self.space.is_shape])
        ]
        second = self.descend(guide, np.vstack([first.position[lowest], *hops]), is_rough=True)
        kept = self._distinct(second.position, second.value, _MAX_CANDIDATES)
        near = second.position[kept][
            second.value[kept]
            < second.value[kept[0]] + NEAR_CHI2 * self.widening(second.value[kept[0]])
        ]
        last = self.descend(guide, np.vstack([second.position[kept], *self._crossed(near)]))
        return last.position[self._distinct(last.position, last.value, _MAX_CANDIDATES)]

    def _crossed(self, positions: Array) -> Iterable[Array]:
        """Each position with one template's parameters from another, as their minima combine freely."""
        for name in self.problem.sky.templated:
            is_own = self.space.is_spectral & [each.owner == name for each in self.space.entries]
            if is_own.sum() > 1:
                crossed = np.where(is_own, positions[:, None], positions).reshape(
                    -1, len(self.space)
                )
                known = np.vstack([positions, crossed])
                new = self._distinct(
                    known, np.zeros(len(known)), _MAX_CANDIDATES + len(positions), _CROSSED_APART
                )
                yield known[[index for index in new if index >= len(positions)]]

    def converge(self, position: Array) -> Minimum:
        """Descend on the real sky. Each round reads it once, and goes on with the anchored guide."""
        problem, best = self.problem, (np.inf, position, self.problem.guide)
        for _ in range(_MAX_ROUNDS):
            guide = anchored(problem, self.space.vectors(position, self.held))
            if not (value := self.objective(guide).value(position[None])[0]) < best[0]:
                break
            best, found = (value, position, guide), self.descend(guide, position[None])
            position = found.position[0]
            if value - found.value[0] < 20 * _TOLERANCE * self.widening(value):
                return self._minimum(found, guide)
        found = self.descend(problem.exact, best[1][None], is_rough=True)  # the guide misleads here
        return self._minimum(
            found, anchored(problem, self.space.vectors(found.position[0], self.held))
        )

    def _minimum(self, found: Minima, guide: Likelihood) -> Minimum:
        vectors = self.space.vectors(found.position, self.held)
        fit = self.problem.fit_points(vectors)[0]
        value = found.value[0] if np.isfinite(fit.chi2) else np.nan
        return Minimum(vectors[0], float(value), fit, bool(found.converged[0]), guide)

    def run(self, vectors: Array) -> Found:
        """The minima from these starts and many others, from the lowest."""
        candidates = self.candidates(vectors)
        found = self.problem.team.map(self.converge, candidates[:_MAX_MINIMA])
        positions = self.space.position(np.array([each.vector for each in found]))
        if not (
            kept := self._distinct(positions, np.array([each.value for each in found]), len(found))
        ):
            raise UserError(
                "at every minimum of χ², two components have the same spectrum. Drop one, or give priors."
            )
        return Found(
            self.space,
            [found[index] for index in kept],
            np.vstack([positions[kept], candidates[_MAX_MINIMA:]]),
            [],
        )


def _threshold(count: int) -> float:
    """The χ² that `count` values of pure noise rarely exceed."""
    from scipy.special import chdtri

    return float(chdtri(count, _FALSE_ALARM))


class _Freeing:
    """Decides which groups of optional parameters the data ask for, by likelihood ratios."""

    def __init__(self, problem: Problem, space: Space, held: Array) -> None:
        self.problem, self.space, self.held = problem, space, held

    def search(self, groups: Iterable[Sequence[int]]) -> Search:
        places = [*self.space.places, *(place for group in groups for place in group)]
        return Search(self.problem, Space(self.space.parameters, places), self.held)

    def _lowest(self, groups: list[list[int]], minima: list[Minimum]) -> tuple[float, Array]:
        """The lowest value near some minima and its vector, with these groups free and the others held."""
        search = self.search(groups)
        starts = search.space.position(np.array([each.vector for each in minima]))
        found = search.descend(minima[0].guide, starts, is_rough=True)
        index = np.argsort(found.value)[0]
        return found.value[index], search.space.vectors(found.position[index], self.held)

    def _is_gain_enough(
        self, groups: list[list[int]], gain: float, value: float, excess: float = 1.0
    ) -> bool:
        """`excess` is how many times more than white noise the sky scatters."""
        return not gain < _threshold(sum(map(len, groups))) * max(
            excess, self.search([]).widening(value)
        )

    def _is_asked_for(self, groups: list[list[int]], minima: list[Minimum]) -> bool:
        value, vector = self._lowest(groups, minima)
        if not (
            np.isfinite(value) and self._is_gain_enough(groups, minima[0].value - value, value)
        ):
            return False
        if value < _CURED_SHARE * minima[0].value:  # no kind of noise could give that
            return True
        # Correlated noise lowers χ² by chance far more than white noise does.
        excess = local_errors(
            self.problem, self.search(groups).space, vector, with_jackknife=True
        ).excess
        return self._is_gain_enough(groups, minima[0].value - value, value, excess)

    def is_any_asked_for(self, groups: list[list[int]], minima: list[Minimum]) -> bool:
        """Whether one of the groups, or all together, lower these minima by more than chance would."""
        entries = self.space.parameters.entries
        # The lines stay held for this test, as one that is absent from the sky would fit the noise.
        tested = [[place for place in group if entries[place].role != "line"] for group in groups]
        trials = [[each] for each in tested] + [tested] * (len(tested) > 1)
        return any(self._is_asked_for(each, minima) for each in trials)

    def needed(self, groups: list[list[int]], minima: list[Minimum]) -> list[list[int]]:
        """The groups that a fit with all of them free cannot do without."""

        def is_missed(dropped: list[list[int]]) -> bool:
            without = self._lowest([each for each in groups if each not in dropped], minima)[0]
            return self._is_gain_enough(dropped, without - minima[0].value, minima[0].value)

        spare = [each for each in groups if len(groups) > 1 and not is_missed([each])]
        if len(spare) > 1 and is_missed(
            spare
        ):  # each can stand for another, so none is singled out
            return groups
        return [each for each in groups if each not in spare]


def _are_credible(problem: Problem, without: Found, freed: Found) -> bool:
    """Shifts far beyond their priors are believed only if they cure the fit.

    Otherwise they are soaking up some other fault of the model.
    """
    space, best = freed.space, freed.minima[0]
    is_shift = np.array([each.role == "shift" and each.is_fitted is None for each in space.entries])
    squares = (space.precision * (best.vector[space.places] - space.mean) ** 2)[is_shift]
    excess, before = (each.minima[0].fit.chi2 - problem.dof for each in (freed, without))
    return bool(squares.sum() <= _threshold(max(1, len(squares))) or excess < _CURED_SHARE * before)


def find_minima(problem: Problem, space: Space, starts: Array, optional: list[list[int]]) -> Found:
    """Search from some vectors, of which the first gives the values of all that is held.

    Each of the `optional` groups of places in the vector is freed too if the data ask for it.
    """
    freeing, entries = _Freeing(problem, space, starts[0]), space.parameters.entries
    first = freeing.search([]).run(starts)
    starts = np.vstack([starts, *(each.vector for each in first.minima)])
    while freeing.is_any_asked_for(optional, first.minima):
        found = freeing.search(optional).run(starts)
        if not _are_credible(problem, first, found):
            optional = [group for group in optional if entries[group[0]].role != "shift"]
            continue
        if (freed := freeing.needed(optional, found.minima)) != optional:
            found = freeing.search(freed).run(np.array([each.vector for each in found.minima]))
        return replace(found, freed=[place for group in freed for place in group])
    return first
