"""χ² as a function of spectral parameters, with gains and monopoles at their best.

Temperatures are handled as 1/T. The log of a modified blackbody is nearly linear in 1/T and β, so
the curved T-β valley is nearly straight in them.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.problem import Problem
from dustsep.inference.quick import QuickFitter
from dustsep.likelihood.design import LinearModel
from dustsep.model.laws import Dust, Law, parameters_of
from dustsep.sampling.density import Gaussian
from dustsep.sampling.maxima import Maximum, climb, shape_at
from dustsep.settings import Array

Bounds = Mapping[str, tuple[float, float]]

_BETA_BOUNDS = (0.5, 3.5)
_WALL = 1e5  # the stiffness of the bounds on the stand-in sky, where a range has length 1
_MARGIN = 0.05  # beyond the bounds, in which it is still evaluated
_STEP = 1e-5
_REACH = 0.15


def default_parameters(components: Mapping[str, Law], *, templates: bool = False) -> list[str]:
    """T and β of the dust that is free in each pixel; with `templates`, every dust parameter."""
    dust = {
        name: law
        for name, law in components.items()
        if isinstance(law, Dust) and (templates or not law.template)
    }
    return list(parameters_of(dust))


def check_parameters(
    names: Sequence[str], bounds: Bounds, components: Mapping[str, Law], key: str
) -> None:
    known = parameters_of(components)
    for name in (*names, *bounds):
        if name not in known:
            raise UserError(
                f"{key}: the model has no parameter {name}. It has: {', '.join(known)}."
            )
    if not names or len(set(names)) < len(names):
        raise UserError(
            f"{key}: name each parameter to fit once. The model has: {', '.join(known)}."
        )


class Space:
    """Coordinates z in which each parameter's prior range runs from 0 to 1."""

    def __init__(
        self, problem: Problem, names: Sequence[str], bounds: Bounds | None = None
    ) -> None:
        self.names, laws = list(names), problem.sky.components
        self.own = np.array([parameters_of(laws)[name] for name in names])
        owners = [name.rpartition("_") for name in names]
        is_dust = np.array([isinstance(laws[owner], Dust) for owner, _, _ in owners])
        self.is_inverse = is_dust & np.array([key == "T" for _, _, key in owners])
        limits = []
        for name, (_, _, key), dust, value in zip(names, owners, is_dust, self.own, strict=True):
            of_dust = {
                "T": (problem.physicality.min_T, problem.physicality.max_T),
                "beta": _BETA_BOUNDS,
            }
            reach = {"beta": 2.0, "curvature": 1.0, "scale": 2 * abs(value or 1)}.get(
                key, abs(value) / 2
            )
            usual = of_dust[key] if dust and key in of_dust else (value - reach, value + reach)
            limits.append((bounds or {}).get(name, usual))
        self.limits = np.array(limits, float)
        if (self.limits[:, 0] >= self.limits[:, 1]).any() or (
            self.limits[self.is_inverse] <= 0
        ).any():
            raise UserError("each of `bounds` is [low, high], and temperatures are positive.")
        ends = self._inverted(self.limits.T)
        self._origin, self._span = ends[0], ends[1] - ends[0]
        # Free dust components can trade places, so those whose T and β are both fitted keep their order.
        ranks = {
            name: ({"cold": -1, "hot": 1}.get(name, 0), law.T)
            for name, law in laws.items()
            if isinstance(law, Dust)
            and not law.template
            and {f"{name}_T", f"{name}_beta"} <= {*names}
        }
        free = sorted(ranks, key=ranks.__getitem__)
        self._exchangeable = np.array(
            [[self.names.index(f"{name}_{key}") for key in ("T", "beta")] for name in free], int
        ).reshape(-1, 2)

    def _inverted(self, values: Array) -> Array:
        return np.where(self.is_inverse, 1 / np.where(self.is_inverse, values, 1), values)

    def values(self, z: Array) -> Array:
        return self._inverted(self._origin + self._span * z)

    def parameters(self, z: Array) -> dict[str, float]:
        return dict(zip(self.names, self.values(z).tolist(), strict=True))

    def position(self, values: Array) -> Array:
        return (self._inverted(values) - self._origin) / self._span

    def slopes(self, z: Array) -> Array:
        """d(value)/dz."""
        return self._span * np.where(self.is_inverse, -(self.values(z) ** 2), 1)

    def log_prior(self, z: Array) -> float:
        """Flat in the parameters themselves."""
        is_allowed = ((z >= 0) & (z <= 1)).all() and np.array_equal(self.ordered(z), z)
        return float(np.log(np.abs(self.slopes(z))).sum()) if is_allowed else -np.inf

    def ordered(self, z: Array) -> Array:
        """With the colder of two exchangeable components first."""
        values, places = self.values(z), self._exchangeable
        order = np.argsort(values[places[:, 0]], kind="stable")
        if (np.diff(order) > 0).all():
            return z
        values[places] = values[places[order]]
        return self.position(values)


class Profile:
    """-χ²/2 on a stand-in sky, per independent pixel, with its gradient in z."""

    def __init__(self, quick: QuickFitter, space: Space, oversampling: float = 1.0) -> None:
        self.quick, self.space, self.scale = quick, space, -0.5 / oversampling
        self.tilt = np.zeros(len(space.names))  # what the real sky's gradient has more
        self.walls = np.full(len(space.names), _WALL)
        self._offsets = _STEP * np.vstack([np.eye(len(space.names)), -np.eye(len(space.names))])
        self._last: tuple[bytes, float, Array, LinearModel] | None = None

    def solution(self, z: Array) -> tuple[float, Array, LinearModel]:
        """χ², θ and the linear model."""
        if self._last is None or self._last[0] != z.tobytes():
            found = self.quick.fit(self.space.names, self.space.values(z)[None], tolerance=1e-7)
            model = LinearModel(
                found.responses[0], found.template_responses[0], self.quick.sky.shapes
            )
            self._last = z.tobytes(), float(found.chi2[0]), found.theta[0], model
        return self._last[1:]

    def __call__(self, z: Array) -> tuple[float, Array]:
        outside, sky = z - np.clip(z, 0, 1), self.quick.sky
        is_near = (np.abs(outside) < _MARGIN + 5 / self.walls).all()
        chi2, theta, model = self.solution(z) if is_near else (np.nan, z, None)
        if model is None or not np.isfinite(chi2):
            return -np.inf, np.zeros(len(z))
        # θ is at its best, so only the responses' own change counts.
        by_response = self.quick.chi2_slopes(model.design(sky.gains(theta), theta, len(sky.bands)))
        ahead, behind = np.split(
            np.concatenate(
                sky.responses(self.space.names, self.space.values(z + self._offsets)), axis=2
            ),
            2,
        )
        gradient = ((ahead - behind) * by_response).sum(axis=(1, 2)) / (2 * _STEP)
        value = self.scale * chi2 + self.tilt @ z - self.walls**2 @ outside**2 / 2
        return value, self.scale * gradient + self.tilt - self.walls**2 * outside

    def climb(
        self,
        start: Array,
        widths: Array | float = 1e-4,
        tolerance: float = 1e-3,
        max_steps: int = 200,
    ) -> Maximum:
        return climb(self, start, widths, tolerance=tolerance, reach=_REACH, max_steps=max_steps)

    def shape_at(self, z: Array) -> Gaussian:
        return shape_at(self, z, 1e-4, _REACH)
