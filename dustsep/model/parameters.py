"""One vector of all parameters: the laws', the bands' shifts and line responses, gains, monopoles."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Literal, get_args

import numpy as np

from dustsep.errors import UserError
from dustsep.model.laws import PLANE_MONOPOLES, SCALE, Law, Line
from dustsep.physics.bands import MAX_SHIFT, Band
from dustsep.settings import Array, Prior

Role = Literal["spectral", "shift", "line", "gain", "monopole"]
Bounds = tuple[float, float]

_ROLES = get_args(Role)
SHIFT_SIGMA = 0.005  # the prior's width for a shift that is given none
_WIDE = 4.0  # without other limits, a parameter may change by this factor
_PRIOR_SIGMAS = 5.0  # that default limits leave about a Gaussian prior
_LEAST_LINE_SIGMA = 0.01  # of a line's response
_REACH = {"shift": 0.01, "gain": 0.3, "monopole": np.inf}
_OFFSET_REACH = 1e3  # a monopole of Q or U can lie far outside its prior
_SPECTRAL_REACH = 0.25  # of the range between the bounds


@dataclass(frozen=True)
class Parameter:
    """One entry of the vector, with its starting value and its prior."""

    role: Role
    owner: str  # a component or a band; a line's `key` is the band
    key: str
    unit: str
    value: float
    bounds: Bounds
    prior: Prior
    is_fitted: bool | None  # None leaves that to the run
    is_reciprocal: bool = False
    of_free_dust: bool = False  # whether its component is dust that is free in each pixel

    @property
    def name(self) -> str:
        """The name in results and settings, such as `cold_T`."""
        return f"{self.owner}_{self.key}"

    def inward_from(self, value: float) -> int:
        """The sign of the way inward if this value lies on a bound, and otherwise 0."""
        is_low, is_high = (abs(value - bound) < 1e-7 * (1 + abs(value)) for bound in self.bounds)
        return -1 if is_high else int(is_low)

    def covering(self, values: Iterable[float]) -> "Parameter":
        """With its bounds widened to hold these values, unless the user set them."""
        ends = (*self.bounds, *values)
        return replace(self, bounds=self.prior.bounds or (min(ends), max(ends)))


def _wide_limits(law: Law, key: str, value: float) -> Bounds:
    if key == SCALE:  # a template does not change its sign
        return (_WIDE * value, 0.0) if value < 0 else (0.0, _WIDE * (value or 1))
    if (own := law.spectral[key].limits) and own[0] < value < own[1]:
        return own
    low, high = sorted((value / _WIDE, value * _WIDE)) if value else (-1.0, 1.0)
    return low, high


def _spectral(name: str, law: Law, key: str, dust_temperatures: Bounds | None) -> Parameter:
    quantity, value, entry = law.quantities[key], getattr(law, key), law.fit.get(key)
    limits, prior = _wide_limits(law, key, value), entry or Prior()
    is_dust_temperature = law.is_dust and key == "T"
    if is_dust_temperature and dust_temperatures:
        is_usual = dust_temperatures[0] <= value <= dust_temperatures[1]
        limits = dust_temperatures if is_usual else limits
    mean = value if prior.mean is None else prior.mean
    ends = [mean + sign * _PRIOR_SIGMAS * (prior.sigma or 0) for sign in (-1, 1)]
    is_fitted = None if entry is None else entry is not False
    return Parameter(
        "spectral",
        name,
        key,
        quantity.unit,
        value,
        limits,
        prior,
        is_fitted,
        quantity.is_reciprocal,
        law.is_dust and not law.template,
    ).covering(end for end in ends if end * mean > 0 and not law.fault_in(key, end))


def spectral_parameters(
    components: Mapping[str, Law], dust_temperatures: Bounds | None = None
) -> dict[str, Parameter]:
    """The components' parameters by name. `dust_temperatures` are the default bounds of dust's T."""
    found: dict[str, Parameter] = {}
    for name, law in components.items():
        for key in law.quantities:
            parameter = _spectral(name, law, key, dust_temperatures)
            if parameter.name in found:
                raise UserError(f"two parameters are both called {parameter.name}. Rename {name}.")
            found[parameter.name] = parameter
    return found


def with_parameters(components: Mapping[str, Law], values: Mapping[str, float]) -> dict[str, Law]:
    """The components with some parameters, which are named like `cold_T`, replaced."""
    return {
        name: law.model_copy(
            update={
                k: float(values[f"{name}_{k}"]) for k in law.quantities if f"{name}_{k}" in values
            }
        )
        for name, law in components.items()
    }


def _of_band(
    band: Band, role: Role, setting: float | Prior | None, start: float, limits: Bounds
) -> Parameter:
    prior = setting if isinstance(setting, Prior) else Prior()
    if role == "shift" and prior == Prior():
        prior = Prior(sigma=SHIFT_SIGMA)
    low, high = prior.bounds or limits
    value = setting if isinstance(setting, int | float) else np.clip(prior.mean or start, low, high)
    if not (limits[0] <= low <= value <= high <= limits[1]):
        raise UserError(
            f"dataset.bands.{band.name}.{role}: it must lie between {limits[0]:g} and {limits[1]:g}."
        )
    unit = band.unit.name if role == "monopole" else "1"
    is_fitted = None if setting is None else isinstance(setting, Prior)
    return Parameter(role, band.name, role, unit, float(value), (low, high), prior, is_fitted)


def line_parameter(name: str, line: Line, band: Band, shift: Parameter) -> Parameter:
    """A band's response to a line, which is fitted whenever the band's shift is.

    Ripples in a real bandpass make that response jump about as the band shifts, and would give χ²
    many false minima. So it is a parameter of its own, whose prior has the size of those jumps.
    """
    value, sigma = band.line_response(name, line.frequency_ghz), 0.0
    if band.bandpass and name not in band.line_responses:
        offsets = (shift.prior.sigma or SHIFT_SIGMA) * np.linspace(-2, 2, 9)
        passed = band.bandpass.at(line.frequency_ghz / (1 + shift.value + offsets))
        sigma = float(np.abs(passed - passed[4]).max()) * band.line_scale(line.frequency_ghz)
        if shift.value:
            value = band.shifted(shift.value).line_response(name, line.frequency_ghz)
    prior = Prior(sigma=max(sigma, _LEAST_LINE_SIGMA * abs(value)) if sigma else None)
    is_fitted = shift.is_fitted if sigma else False
    return Parameter(
        "line", name, band.name, band.unit.name, value, (-np.inf, np.inf), prior, is_fitted
    )


def plane_monopole_parameter(name: str, plane: str, band: Band, rms: float) -> Parameter:
    """A band's monopole in Q or U, at unit gain. `rms` is the noise of its typical pixel.

    No data can tell a constant in a component's Q from monopoles with its spectrum. So a fitted one has
    a prior as wide as that noise, which leaves such constants in the components and holds nothing else.
    """
    held = band.polarised_monopoles["QU".index(plane)]
    if held and band.gain is None:  # the gain would multiply it
        raise UserError(
            f"dataset.bands.{band.name}.{name}: beside a fitted gain, it must be 0 or `fit`."
        )
    value, prior = (held or 0.0) / (band.gain or 1), Prior(sigma=rms if held is None else None)
    bounds = (-np.inf, np.inf)
    return Parameter("line", name, band.name, band.unit.name, value, bounds, prior, held is None)


def band_parameters(bands: Sequence[Band]) -> list[Parameter]:
    """Every band's shift, then every band's gain, and then every band's monopole."""
    shifts, gains, monopoles = [], [], []
    for band in bands:
        shift = 0.0 if band.shift is None and band.bandpass is None else band.shift
        monopole = Prior() if band.monopole is None else band.monopole
        gain = band.gain or band.gain_prior or Prior()
        shifts.append(_of_band(band, "shift", shift, 0.0, (-MAX_SHIFT, MAX_SHIFT)))
        gains.append(_of_band(band, "gain", gain, 1.0, (0.0, np.inf)))
        monopoles.append(_of_band(band, "monopole", monopole, 0.0, (-np.inf, np.inf)))
    return shifts + gains + monopoles


class Parameters:
    """The vector's layout. It has a slice for each role, and `names` for the spectral part."""

    def __init__(self, entries: Sequence[Parameter]) -> None:
        self.entries = tuple(sorted(entries, key=lambda each: _ROLES.index(each.role)))
        self.start = np.array([each.value for each in self.entries])
        ends = accumulate(
            (sum(each.role == role for each in entries) for role in _ROLES), initial=0
        )
        self.spectral, self.shift, self.line, self.gain, self.monopole = starmap(
            slice, pairwise(ends)
        )
        self.names = [each.name for each in self.entries[self.spectral]]

    def places(self, role: Role, is_fitted: bool | None = True) -> list[int]:
        """Where the parameters of a role are that are fitted, held, or left to the run."""
        return [
            place
            for place, each in enumerate(self.entries)
            if each.role == role and each.is_fitted is is_fitted
        ]

    def vector(self, values: Mapping[str, float]) -> Array:
        """The starting vector, with the named spectral parameters replaced."""
        vector = self.start.copy()
        vector[[self.names.index(name) for name in values]] = list(values.values())
        return vector

    def places_of(self, other: "Parameters", places: Iterable[int]) -> dict[int, int]:
        """For those of another layout's places whose parameter is in this one too, where it is."""
        own = {(e.role, e.owner, e.key): place for place, e in enumerate(self.entries)}
        keys = {place: (e.role, e.owner, e.key) for place in places for e in [other.entries[place]]}
        return {place: own[key] for place, key in keys.items() if key in own}

    def carried(self, other: "Parameters", vector: Array) -> Array:
        """The starting vector, with the values of another layout's vector wherever they apply."""
        places, own = self.places_of(other, range(len(vector))), self.start.copy()
        own[list(places.values())] = vector[list(places)]
        return own

    def named(self, vector: Array) -> dict[str, float]:
        """The spectral parameters of a vector, by name."""
        return dict(zip(self.names, vector[self.spectral].tolist(), strict=True))


class Space:
    """The parameters that one fit moves. A position in it has 1/T in place of a dust's T.

    Its coordinates are in the vector's order, so the monopoles come last.
    """

    def __init__(self, parameters: Parameters, places: Iterable[int]) -> None:
        self.parameters, self.places = parameters, np.array(sorted({*places}), int)
        self.entries = entries = [parameters.entries[place] for place in self.places]
        self.is_spectral = np.array([each.role == "spectral" for each in entries], bool)
        self.is_shape = self.is_spectral & np.array([each.key != SCALE for each in entries], bool)
        # Whether the mixing matrix is linear in all of them.
        self.is_linear = all(each.role in ("gain", "monopole") for each in entries)
        self._is_reciprocal = np.array([each.is_reciprocal for each in entries], bool)
        ends = self._inverted(np.reshape([each.bounds for each in entries], (-1, 2)).T)
        self.low, self.high = ends.min(axis=0), ends.max(axis=0)
        # How far an optimiser may move each coordinate in one step.
        self.reach = np.array(
            [_REACH.get(e.role, 2 * (e.prior.sigma or 0)) for e in entries], float
        )
        self.reach[[each.owner in PLANE_MONOPOLES for each in entries]] *= _OFFSET_REACH
        self.reach[self.is_spectral] = _SPECTRAL_REACH * (self.high - self.low)[self.is_spectral]
        self.mean = np.array([e.value if e.prior.mean is None else e.prior.mean for e in entries])
        self.precision = np.array([(each.prior.sigma or np.inf) ** -2 for each in entries])

    @cached_property
    def _exchangeable(self) -> Array:
        """The coordinates of T and β, over (component, 2), of free dusts that could trade places."""
        rows: dict[str, list[int]] = {}
        for index, each in enumerate(self.entries):
            if each.of_free_dust and not each.prior.sigma:
                rows.setdefault(each.owner, []).append(index)
        ranks = {
            name: ({"cold": -1, "hot": 1}.get(name, 0), self.entries[own[0]].value)
            for name, own in rows.items()
            if len(own) == 2
        }
        return np.array([rows[name] for name in sorted(ranks, key=ranks.__getitem__)], int).reshape(
            -1, 2
        )

    def ordered(self, positions: Array) -> Array:
        """With exchangeable dusts in the order of their temperatures, where the bounds allow that."""
        places, swapped = self._exchangeable, positions.copy()
        order = np.argsort(self.values(positions)[:, places[:, 0]], axis=1, kind="stable")
        swapped[:, places] = np.take_along_axis(positions[:, places], order[..., None], axis=1)
        is_allowed = ((self.low <= swapped) & (swapped <= self.high)).all(axis=1)
        return np.where(is_allowed[:, None], swapped, positions)

    def __len__(self) -> int:
        return len(self.places)

    def among(self, part: slice) -> tuple[Array, Array]:
        """Which coordinates lie in a part of the vector, and their places within that part."""
        inside = np.flatnonzero((part.start <= self.places) & (self.places < part.stop))
        return inside, self.places[inside] - part.start

    def _inverted(self, values: Array) -> Array:
        return np.divide(1, values, out=np.array(values, float), where=self._is_reciprocal)

    def position(self, vectors: Array) -> Array:
        """The coordinates of whole vectors, moved inside the bounds."""
        return np.clip(self._inverted(vectors[..., self.places]), self.low, self.high)

    def values(self, positions: Array) -> Array:
        """The parameters' own values at these coordinates."""
        return self._inverted(positions)

    def vectors(self, positions: Array, held: Array) -> Array:
        """Whole vectors, which take what is not in this space from `held`."""
        vectors = np.array(np.broadcast_to(held, (*positions.shape[:-1], held.shape[-1])))
        vectors[..., self.places] = self.values(positions)
        return vectors

    def slopes(self, positions: Array) -> Array:
        """d(value) / d(coordinate)."""
        return np.where(self._is_reciprocal, -(self.values(positions) ** 2), 1.0)

    def penalty(self, positions: Array) -> Array:
        """What the Gaussian priors add to χ²."""
        return (self.precision * (self.values(positions) - self.mean) ** 2).sum(axis=-1)
