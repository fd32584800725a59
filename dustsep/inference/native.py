"""The best fit at native resolution, in steps that can each be saved; and draws about it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.optimiser import minimise
from dustsep.likelihood.harmonic.bands import Piece
from dustsep.likelihood.harmonic.equations import Equations, Signal
from dustsep.likelihood.harmonic.leftovers import Calibration, Leftovers
from dustsep.likelihood.harmonic.settings import Native
from dustsep.likelihood.harmonic.system import System
from dustsep.likelihood.harmonic.variance import noise_variance
from dustsep.likelihood.protocol import Derivatives
from dustsep.sampling.conjugate import conjugate_gradients
from dustsep.sampling.streams import stream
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
    """Solves for the amplitudes by conjugate gradients, and for the gains and monopoles about them.

    Large work arrays are kept in the folder `scratch`, if there is one.
    """

    def __init__(
        self,
        system: System,
        settings: Native,
        progress: Progress = lambda *_: None,
        scratch: Path | None = None,
    ) -> None:
        self.system, self.settings, self.progress = system, settings, progress
        self.goal, self._scratch = settings.tolerance**2 * system.mode_count, scratch
        self._last: Equations | None = None

    def equations(self, state: State) -> Equations:
        """The equations at a state's gains. The last are kept, for their preconditioner."""
        if self._last is None or not np.array_equal(self._last.gain, state.calibration.gain):
            self._last = None
            self._last = Equations(self.system, state.calibration.gain)
        return self._last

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
        equations = self.equations(state)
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
        equations = self.equations(state)
        leftovers = Leftovers(equations, calibration, coefficients, self._solve, self._scratch)
        root = np.linalg.inv(np.linalg.cholesky(leftovers.curvature + calibration.prior_curvature))
        reached = np.zeros(len(root))  # in σ

        def move_to(offset: Array) -> None:
            nonlocal calibration, coefficients, equations
            if (step := (offset - reached) @ root).any():
                calibration = replace(
                    calibration, theta=calibration.theta + calibration.basis @ step
                )
                coefficients = coefficients - leftovers.absorbed(step)
                equations = Equations(self.system, calibration.gain, equations.inverse)
                coefficients += self._solve(
                    equations, equations.downhill(calibration.theta, coefficients), self.goal
                )
                reached[:] = offset

        def squares(offsets: Array, _: Array) -> Derivatives:
            move_to(offsets[0])
            data = equations.data(calibration.theta)
            pull = leftovers.pull(
                equations.sweep(data, coefficients, leftovers.signal, in_region=True)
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
        equations, shift = self.equations(best), best.calibration.shift(step)
        seed = int(random.integers(1 << 63))

        def noise(piece: Piece, signal: Array) -> Array:
            own = stream(seed, piece.members[0], piece.part.start)
            return piece.noise.draw(own) - shift(piece, signal)

        signal = Signal(best.coefficients, best.calibration.gain_bands)
        right = equations.sweep(noise, system.zeros(), signal).downhill
        system.add_prior(equations.unpack(right), system.white_noise(random), 0.5)
        change = self._solve(equations, right, self.goal, "a draw")
        return best.coefficients + change, best.calibration.theta + step

    def rms(self, state: State, fwhm_arcmin: Array) -> Array:
        """The rms of `System.maps`, from the noise and from the errors of the gains and monopoles."""
        system, calibration = self.system, state.calibration
        variance = noise_variance(system, calibration.gain, fwhm_arcmin)
        inverse, offsets = self.equations(state).inverse, np.zeros(len(variance))
        for step in () if state.spread is None else state.spread:
            monopole, gain = calibration.split(step)
            if gain.any():
                maps = system.maps(
                    inverse.absorbed(monopole, gain, state.coefficients), fwhm_arcmin
                )
                variance += np.square(maps, out=maps)
                del maps
            else:
                offsets += inverse.offsets(monopole) ** 2
        variance += offsets[:, None]
        return np.sqrt(variance, out=variance)
