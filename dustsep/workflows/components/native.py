"""`sampler=cg`: the best point again at native resolution, into `/native`."""

import time
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from dustsep.cluster.world import AgreedError, World
from dustsep.inference.native import NativeFit, NotConvergedError, State
from dustsep.inference.problem import Problem
from dustsep.kernels.algebra import inverse_roots
from dustsep.likelihood.harmonic.leftovers import Calibration
from dustsep.likelihood.harmonic.settings import Resolution
from dustsep.results.layout import BAND_UNIT
from dustsep.results.store import MAP_CHUNK, Group, Store, Variable, labels, map_attributes
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.stokes import plane_name
from dustsep.workflows import checkpoints
from dustsep.workflows.components.native_inputs import native_system, unknowns_of
from dustsep.workflows.components.nodes import band_labels
from dustsep.workflows.components.posteriors import BestPoint
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.run_store import Run

_PROGRESS_SECONDS = 5.0
_BY_BAND, _BY_COMPONENT = ("band",), ("component",)


class NativeRun:
    """Every rank makes the same calls. The bands' maps and the finished steps are kept in `folder`."""

    def __init__(
        self, config: RunConfig, problem: Problem, vector: Array, context: Context, folder: Path
    ) -> None:
        self.config, self.settings, self.problem = config, config.component_sampler, problem
        self.vector, self.folder = vector, folder
        self.context, self._spoken = context, time.monotonic()
        system = native_system(config, self.settings, problem, vector, (context, folder))
        self.fit = NativeFit(system, self.settings, self._progress, folder)

    def _progress(self, label: str, iteration: int, error: float) -> None:
        if time.monotonic() > self._spoken + _PROGRESS_SECONDS:
            self._spoken = time.monotonic()
            self.context.say(f"Native beams, {label}: iteration {iteration}, residual {error:.2g}σ")

    def _first_calibration(self) -> Calibration:
        problem, sky, vector = self.problem, self.problem.sky, self.vector
        layout, space = sky.parameters, problem.space
        places = np.append(np.r_[layout.monopole], layout.places("gain")).astype(int)
        curvature = problem.calibrator.equations(problem.guide, vector[None])[1]
        # Directions that are independent at the common resolution, with the gains in the last few alone.
        steps = np.zeros((len(space), len(vector)))
        steps[:, space.places[::-1]] = inverse_roots(
            (curvature + curvature.swapaxes(1, 2))[:, ::-1, ::-1] / 2
        )[0]
        mean, precision = np.zeros((2, len(vector)))
        mean[space.places], precision[space.places] = space.mean, space.precision
        # The steps keep the zero levels of the common resolution.
        moves = problem.levels.follow(vector + steps, vector) - vector if len(space) else steps
        return Calibration(
            vector[places],
            vector[layout.gain],
            sky.gain_bands,
            moves[:, places].T,
            mean[places],
            precision[places],
        )

    def solve(self, store: Store) -> State:
        """Find the best fit, from where an earlier run stopped, and write it."""
        from_root, saved = self.context.world.from_root, self.folder / "native"
        resumed: State | None = from_root(
            lambda: checkpoints.load(saved) if saved.exists() else None
        )
        state = resumed or State(self.fit.system.zeros(), from_root(self._first_calibration))
        failure = None
        try:
            while state.spread is None:
                state = self.fit.advance(state)
                from_root(partial(checkpoints.save, saved, state))
        except (NotConvergedError, AgreedError) as error:  # the second, if one rank alone met it
            failure = error.with_traceback(None)
        node = self.node(state)

        def write() -> None:
            store.write_group("native", node)
            if failure:
                raise failure

        from_root(write)
        return state

    @cached_property
    def owners(self) -> dict[str, str]:
        """The component of each map, by the maps' names and in their order."""
        unknowns = unknowns_of(self.fit.system.fields, self.problem.sky.free)
        return {plane_name(name, plane): name for name, plane in unknowns}

    @cached_property
    def widths(self) -> Array:
        asked = [self.settings.components.get(name, Resolution()) for name in self.owners.values()]
        pairs = zip(asked, self.fit.system.limits, strict=True)
        return np.array([each.output_fwhm(int(lmax)) for each, lmax in pairs], float)

    @cached_property
    def _spoiled(self) -> list[Array]:
        """For each field, the pixels that owe more than 1% to a hole, in its widest output beam."""
        system, spoiled = self.fit.system, []
        for sensitivity in system.sensitivities:
            holes, width = system.holes(sensitivity), self.widths[sensitivity.field.rows].max()
            near = (
                harmonics.smooth(holes.astype(float), width, system.threads) if holes.any() else 0
            )
            spoiled.append(holes | (np.abs(near) > 0.01))
        return spoiled

    def _blanked(self, maps: Array) -> Array:
        for field, spoiled in zip(self.fit.system.fields, self._spoiled, strict=True):
            maps[field.rows, spoiled] = np.nan
        return maps

    def maps(self, coefficients: Array) -> Array:
        return self._blanked(self.fit.system.maps(coefficients, self.widths))

    def node(self, state: State) -> Group:
        sky = self.problem.sky
        system = self.fit.system
        equations = self.fit.equations(state)
        data = equations.data(state.calibration.theta)
        _, chi2, _, _, values = equations.sweep(data, state.coefficients, in_region=True)
        rms, maps = self._blanked(self.fit.rms(state, self.widths)), self.maps(state.coefficients)
        node = {
            name + suffix: Variable(("pixel",), each, sky.components[owner].unit)
            for suffix, rows in (("", maps), ("_rms", rms))
            for (name, owner), each in zip(self.owners.items(), rows, strict=True)
        }
        node |= band_labels(self.problem) | labels("component", list(self.owners))
        node |= {
            "lmax": Variable(_BY_COMPONENT, system.limits),
            "fwhm": Variable(_BY_COMPONENT, self.widths, "arcmin", "of each map's Gaussian beam"),
            "gain": Variable(_BY_BAND, state.calibration.gain),
            "monopole": Variable(_BY_BAND, state.calibration.theta[: len(chi2)], BAND_UNIT),
            "chi2": Variable(_BY_BAND, chi2, "1", "on the region"),
            "band_pixels": Variable(_BY_BAND, values, "1", "in the region, in all planes"),
            "converged": Variable((), state.spread is not None),
            "iterations": Variable((), state.iterations),
            "residual": Variable((), state.error, "1", "the rms error of a mode, in σ"),
        }
        if state.spread is not None and len(state.spread):
            monopole_rms, gain_rms = state.calibration.split(np.linalg.norm(state.spread, axis=0))
            node["gain_rms"] = Variable(_BY_BAND, gain_rms)
            node["monopole_rms"] = Variable(
                _BY_BAND, monopole_rms, BAND_UNIT, "at fixed zero levels"
            )
        widths = dict(zip(self.owners, self.widths.tolist(), strict=True))
        widths |= {f"{name}_rms": width for name, width in widths.items()}
        about = {"fwhm_by_map": widths, "stokes": self.problem.group.stokes}
        return Group(node, map_attributes(system.nside) | about)

    def store_draws(self, store: Store, state: State) -> None:
        """Each is an independent solve, on whichever rank is free."""
        self.fit.system.ranks = World()
        sky = self.problem.sky
        jobs = [f"draw-{n}" for n in range(self.config.component_sampler.map_draws)]

        def work(job: str) -> list[Array]:
            coefficients, theta = self.fit.draw(state, stream(self.config.seed, "native", job))
            return [
                *self.maps(coefficients),
                state.calibration.split(theta, state.calibration.held_gain)[1],
            ]

        paths = checkpoints.fill("Drawing native maps", jobs, work, self.folder, self.context)
        if not self.context.world.is_root:
            return
        store.write("native/draws", {}, store.attributes("native"))
        count, arrays = sphere.pixel_count(self.fit.system.nside), []
        for name, owner in self.owners.items():
            like = Variable(("draw", "pixel"), np.float32(0), sky.components[owner].unit)
            arrays.append(
                store.create(
                    f"native/draws/{name}", like, (len(jobs), count), (1, min(MAP_CHUNK, count))
                )
            )
        arrays.append(
            store.create(
                "native/draws/gain", Variable(("draw", "band"), 0.0), (len(jobs), len(sky.bands))
            )
        )
        for index, job in enumerate(jobs):
            for array, values in zip(arrays, checkpoints.load(paths[job]), strict=True):
                array[index] = values


def solve_native(
    run: Run, config: RunConfig, problem: Problem, best: BestPoint, context: Context
) -> None:
    """Every rank calls this, and shares the work."""
    native = NativeRun(config, problem, best.fit.vector, context, run.checkpoints)
    native.store_draws(run.store, native.solve(run.store))
