"""The best fit at native resolution, in steps that can each be saved; and draws about it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.optimiser import minimise
from dustsep.likelihood.harmonic.equations import Equations
from dustsep.likelihood.harmonic.leftovers import Calibration, Leftovers
from dustsep.likelihood.harmonic.settings import Native
from dustsep.likelihood.harmonic.system import System
from dustsep.likelihood.protocol import Derivatives
from dustsep.sampling.conjugate import conjugate_gradients
from dustsep.settings import Array

_CYCLE = 100  # iterations between restarts, each of which takes the true residual and is saved
_SETTLED_CHI2 = 0.01  # of a step in θ
_NEWTON_STEPS = 8
_MAX_ROUNDS = 10

Progress = Callable[[str, int, float], None]  # what is solved, the iteration, the rms error in σ


class NotConvergedError(UserError):
    """A solve that ran out of iterations."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}. /native keeps the partial result. Raise sampler.max_iterations, which resumes; "
            "or, under sampler.components, lower a component's `lmax` or give it a `prior`."
        )


@dataclass(frozen=True, eq=False)
class State:
    """How far a native fit has come. It is saved after each step."""

    coefficients: Array
    calibration: Calibration
    error: float = np.inf  # the rms error of a mode, in σ
    iterations: int = 0  # of the first amplitudes
    rounds: int = 0  # of the gains and monopoles
    spread: Array | None = None  # once θ has settled: rows that are its independent 1σ shifts


@dataclass
class _Unbounded:
    low: Array
    high: Array
    reach: Array

    @classmethod
    def of(cls, size: int) -> "_Unbounded":
        return cls(*np.outer([-1, 1, 1], np.full(size, np.inf)))


class NativeFit:
    """Solves for the amplitudes by conjugate gradients, and for the gains and monopoles about them."""

    def __init__(
        self, system: System, settings: Native, progress: Progress = lambda *_: None
    ) -> None:
        self.system, self.settings, self.progress = system, settings, progress
        self.goal = settings.tolerance**2 * system.mode_count

    def _iterate(
        self, equations: Equations, right: Array, goal: float, limit: int, label: str
    ) -> tuple[Array, int, float]:
        """The solution, the iterations taken, and the χ² that is left to gain."""
        for count, now in enumerate(
            conjugate_gradients(equations.apply, equations.precondition, right)
        ):
            self.progress(label, count, np.sqrt(abs(now.error) / self.system.mode_count))
            if not now.error > goal or count >= limit:
                break
        return equations.unpack(now.solution), count, now.error

    def _solve(
        self, equations: Equations, right: Array, goal: float, label: str = "gains and monopoles"
    ) -> Array:
        solution, count, error = self._iterate(
            equations, right, goal, self.settings.max_iterations, label
        )
        if not error <= goal:
            raise NotConvergedError(
                f"a native solve for {label} has not converged in {count} iterations"
            )
        return solution

    def _amplitudes(self, state: State) -> State:
        if (limit := min(_CYCLE, self.settings.max_iterations - state.iterations)) <= 0:
            raise NotConvergedError(
                f"the native solve has not converged in {state.iterations} iterations: "
                f"its residual is {state.error:.2g}σ"
            )
        equations = Equations(self.system, state.calibration.gain)
        right = equations.downhill(state.calibration.theta, state.coefficients)
        step, count, error = self._iterate(equations, right, self.goal, limit, "amplitudes")
        rms = float(np.sqrt(abs(error) / self.system.mode_count))
        return replace(
            state,
            coefficients=state.coefficients + step,
            error=rms,
            iterations=state.iterations + max(count, 1),
        )

    def _calibrate(self, state: State) -> State:
        """Newton's steps with one set of leftovers, which are renewed if the gains move far."""
        if state.rounds >= _MAX_ROUNDS:
            raise NotConvergedError(
                "the gains and monopoles have not settled, so try sampler.calibrate=false"
            )
        calibration, coefficients = state.calibration, state.coefficients
        equations = Equations(self.system, calibration.gain)
        leftovers = Leftovers(equations, calibration, coefficients, self._solve)
        root = np.linalg.inv(np.linalg.cholesky(leftovers.curvature + calibration.prior_curvature))
        reached = np.zeros(len(root))  # in σ

        def move_to(offset: Array) -> None:
            nonlocal calibration, coefficients, equations
            if (step := (offset - reached) @ root).any():
                calibration = replace(
                    calibration, theta=calibration.theta + calibration.basis @ step
                )
                coefficients = coefficients - np.tensordot(step, leftovers.absorbed, 1)
                equations = Equations(self.system, calibration.gain)
                coefficients += self._solve(
                    equations, equations.downhill(calibration.theta, coefficients), self.goal
                )
                reached[:] = offset

        def squares(offsets: Array, _: Array) -> Derivatives:
            move_to(offsets[0])
            pull = leftovers.pull(
                equations.residuals(calibration.theta, coefficients), coefficients
            )
            white = root @ (pull - calibration.prior_pull)
            return Derivatives(np.array([white @ white]), -white[None], np.eye(len(root))[None])

        found = minimise(
            squares,
            reached[None],
            _Unbounded.of(len(root)),
            tolerance=_SETTLED_CHI2,
            max_steps=_NEWTON_STEPS,
            extrapolates=True,
        )
        move_to(found.position[0])
        is_near = np.abs(calibration.gain / state.calibration.gain - 1).max() < 0.01
        spread = root @ calibration.basis.T if is_near and found.converged[0] else None
        return replace(
            state,
            coefficients=coefficients,
            calibration=calibration,
            rounds=state.rounds + 1,
            spread=spread,
        )

    def advance(self, state: State) -> State:
        """Call this until the state has a `spread`."""
        if not state.error <= self.settings.tolerance:
            return self._amplitudes(state)
        if self.settings.calibrate and state.calibration.basis.size:
            return self._calibrate(state)
        return replace(state, spread=np.zeros((0, len(state.calibration.theta))))

    def draw(self, best: State, random: np.random.Generator) -> tuple[Array, Array]:
        """Coefficients and θ, with the model taken as linear in the gains."""
        assert best.spread is not None
        system = self.system
        step = random.standard_normal(len(best.spread)) @ best.spread
        equations = Equations(system, best.calibration.gain)
        shifts = best.calibration.shifts(step, system, system.signals(best.coefficients))
        noise = (
            group.noise.draw(random) - shift
            for group, shift in zip(system.groups, shifts, strict=True)
        )
        right = equations.right_side(noise, np.sqrt(system.prior) * system.white_noise(random))
        return best.coefficients + self._solve(
            equations, right, self.goal, "a draw"
        ), best.calibration.theta + step
