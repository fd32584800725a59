"""What a band sees: bandpass integrals, unit conversions and colour corrections."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.polynomial import chebyshev

from dustsep.errors import UserError
from dustsep.physics.constants import BOLTZMANN, LIGHT_SPEED
from dustsep.physics.emission import cmb_to_rj, modified_blackbody
from dustsep.physics.units import MJY_PER_SR, Unit, parse_unit
from dustsep.settings import Array, Prior

Convention = Literal["intensity", "rayleigh_jeans", "photon"]
RayleighJeans = Literal["nominal", "flat"]

MAX_SHIFT = 0.05  # of a band's frequency

_CONVENTION_POWER = {"intensity": 0, "rayleigh_jeans": -2, "photon": -1}
_MJY_PER_K_RJ_AT_1_GHZ = 2 * BOLTZMANN * 1e18 / LIGHT_SPEED**2 * 1e20

# Smooth spectra are interpolated between nodes that all bands share: this many in each panel of
# ln ν. That reproduces the trapezoid rule on a bandpass's own samples to 1e-9.
_PANEL_WIDTH = 0.2
_PANEL_NODES = chebyshev.chebpts1(16)
_NODE_BASIS = np.linalg.inv(chebyshev.chebvander(_PANEL_NODES, len(_PANEL_NODES) - 1))


@dataclass(frozen=True, eq=False)
class Bandpass:
    """This is a band's transmission of intensity, at rising positive frequencies.

    `k_rj` says what 1 K_RJ means in the band. With "nominal" it is the band's MJy/sr, converted at
    the nominal frequency. With "flat" it is a sky of 1 K_RJ at every frequency, as in PySM.
    """

    ghz: Array
    transmission: Array
    k_rj: RayleighJeans = "nominal"

    @classmethod
    def from_samples(
        cls,
        ghz: Array,
        transmission: Array,
        convention: Convention = "intensity",
        *,
        k_rj: RayleighJeans = "nominal",
    ) -> "Bandpass":
        """Take samples in either order, less any at zero frequency."""
        ghz = np.asarray(ghz, float)
        transmission = np.asarray(transmission, float)
        if ghz.ndim != 1 or ghz.shape != transmission.shape:
            raise UserError("a bandpass needs one transmission for each frequency.")
        if np.isnan(ghz).any() or (ghz < 0).any() or not np.isfinite(transmission).all():
            raise UserError("the bandpass has a negative frequency or a value that is missing.")
        rows = np.flatnonzero((ghz > 0) & np.isfinite(ghz))
        if len(rows) > 1 and ghz[rows[0]] > ghz[rows[-1]]:
            rows = rows[::-1]  # so that a repeated frequency keeps the sides of its step
        rows = rows[np.argsort(ghz[rows], kind="stable")]
        ghz = ghz[rows]
        transmission = transmission[rows] * ghz ** _CONVENTION_POWER[convention]
        if len(rows) < 2 or not 0 < np.trapezoid(transmission, ghz) < np.inf:
            raise UserError("the bandpass transmits nothing. It needs two or more rows.")
        return cls(ghz, transmission, k_rj)

    def at(self, ghz: Array | float) -> Array:
        """The transmission, interpolated linearly between the samples and zero beyond them."""
        return np.asarray(np.interp(ghz, self.ghz, self.transmission, left=0, right=0))

    @cached_property
    def weights(self) -> Array:
        """∫τ f dν = weights · f(ghz), by trapezoids."""
        steps = np.diff(self.ghz, prepend=self.ghz[0], append=self.ghz[-1])
        return np.asarray(self.transmission * (steps[:-1] + steps[1:]) / 2)

    @cached_property
    def centre_ghz(self) -> float:
        """Return the frequency that has half of the transmission's area on each side."""
        strips = np.diff(self.ghz) * (self.transmission[:-1] + self.transmission[1:]) / 2
        area = np.append(0, np.cumsum(strips))
        above = max(1, int(np.argmax(area >= area[-1] / 2)))
        around = slice(above - 1, above + 1)
        return float(np.interp(area[-1] / 2, area[around], self.ghz[around]))

    @cached_property
    def quadrature(self) -> tuple[Array, Array]:
        """A few nodes and weights that do the work of `ghz` and `weights` on a smooth spectrum."""
        position = np.log(self.ghz) / _PANEL_WIDTH
        panels, starts, panel_of = np.unique(
            np.floor(position), return_index=True, return_inverse=True
        )
        basis = chebyshev.chebvander(2 * (position - panels[panel_of]) - 1, len(_PANEL_NODES) - 1)
        weights = np.add.reduceat(basis * self.weights[:, None], starts) @ _NODE_BASIS
        nodes = np.exp((panels[:, None] + (_PANEL_NODES + 1) / 2) * _PANEL_WIDTH)
        return nodes.ravel(), weights.ravel()


@dataclass(frozen=True, eq=False)
class Band:
    """One detector or channel. Without a bandpass it sees its nominal frequency alone.

    A `gain` or `monopole` of None is fitted, the gain under `gain_prior`. `shift` is the fraction
    by which the true frequencies lie above the stated ones. A number holds it and a prior fits it.
    With None, it is fitted if the band has a bandpass and the data ask for that.

    `has_cmb` is false if the CMB's fluctuations have been taken off the map. That changes no unit.
    """

    name: str
    frequency_ghz: float
    unit: Unit = MJY_PER_SR
    bandpass: Bandpass | None = None
    gain: float | None = 1.0
    monopole: float | None = None
    line_responses: Mapping[str, float] = field(default_factory=dict)
    gain_prior: Prior | None = None
    shift: float | Prior | None = None
    polarised_monopoles: tuple[float | None, ...] = (0.0, 0.0)  # of Q and U; None is fitted
    has_cmb: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.unit, str):  # as a caller may well give it
            object.__setattr__(self, "unit", parse_unit(self.unit))

    def shifted(self, fraction: float) -> "Band":
        """The band with every frequency that it sees raised by `fraction`.

        Its calibration follows, so a band in K_CMB still reads the CMB correctly.
        """
        if self.bandpass is None:
            return replace(self, frequency_ghz=self.frequency_ghz * (1 + fraction))
        moved = replace(self.bandpass, ghz=self.bandpass.ghz * (1 + fraction))
        return replace(self, bandpass=moved)

    @property
    def _samples(self) -> tuple[Array, Array]:
        if self.bandpass is None:
            return np.array([self.frequency_ghz]), np.ones(1)
        return self.bandpass.ghz, self.bandpass.weights

    def _power_of(self, unit: Unit) -> float:
        """∫τ I dν of a sky that reads 1 in `unit`, with I in MJy/sr."""
        ghz, weights = self._samples
        if unit.kind == "K_CMB":
            intensity = _MJY_PER_K_RJ_AT_1_GHZ * ghz**2 * cmb_to_rj(ghz)
        elif unit.kind == "K_RJ" and self.bandpass and self.bandpass.k_rj == "flat":
            intensity = _MJY_PER_K_RJ_AT_1_GHZ * ghz**2
        else:
            intensity = self.frequency_ghz / ghz
            if unit.kind == "K_RJ":
                intensity *= _MJY_PER_K_RJ_AT_1_GHZ * self.frequency_ghz**2
        power = unit.scale * float(weights @ intensity)
        if not power > 0:
            raise UserError(f"band {self.name} sees no CMB, so {unit.name} has no meaning in it.")
        return power

    @cached_property
    def _own_power(self) -> float:
        return self._power_of(self.unit)

    def conversion(self, source: Unit | str, target: Unit | str) -> float:
        """The factor that takes this band's map from one unit to another."""
        source, target = (parse_unit(u) if isinstance(u, str) else u for u in (source, target))
        if source.kind == target.kind:
            return source.scale / target.scale
        return self._power_of(source) / self._power_of(target)

    def colour_correction(self, *, temperature: float, beta: float) -> float:
        """The factor from the map's MJy/sr to dust's true intensity at the nominal frequency."""
        ghz, weights = self._samples
        shape = modified_blackbody(ghz, temperature, beta, self.frequency_ghz)
        return self._power_of(MJY_PER_SR) / float(
            weights @ (shape * (ghz / self.frequency_ghz) ** 2)
        )

    @cached_property
    def quadrature(self) -> tuple[Array, Array]:
        """Nodes and weights such that the band reads weights · K_RJ(nodes), in its own unit."""
        return self._in_own_unit(*self.bandpass.quadrature if self.bandpass else self._samples)

    @cached_property
    def full_quadrature(self) -> tuple[Array, Array]:
        """As `quadrature`, at every sample of the bandpass, for a spectrum that has corners."""
        return self._in_own_unit(*self._samples)

    def _in_own_unit(self, nodes: Array, weights: Array) -> tuple[Array, Array]:
        return nodes, weights * _MJY_PER_K_RJ_AT_1_GHZ * nodes**2 / self._own_power

    def response(self, spectrum: Callable[[Array], Array]) -> float:
        """What the band reads for a spectrum in K_RJ, by every sample of its bandpass."""
        ghz, weights = self.full_quadrature
        return float(weights @ spectrum(ghz))

    def line_response(self, name: str, ghz: float) -> float:
        """What the band reads for a line of 1 K km/s."""
        if name in self.line_responses:
            return self.line_responses[name]
        if self.bandpass is None:
            return 0.0
        return float(self.bandpass.at(ghz)) * self.line_scale(ghz)

    def line_scale(self, ghz: float) -> float:
        """What the band reads for a line of 1 K km/s, for each unit of transmission there."""
        width_ghz = ghz * 1e3 / LIGHT_SPEED
        return _MJY_PER_K_RJ_AT_1_GHZ * ghz**2 * width_ghz / self._own_power
