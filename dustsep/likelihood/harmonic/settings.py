"""Set each component's band limit, output beam and prior for the solve at native resolution."""

import math
from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import Field

from dustsep.errors import UserError
from dustsep.settings import Array, Count, Name, NonNegative, Nside, Positive, Settings
from dustsep.sky import sphere

FAINTEST_BEAM = 0.02  # a component is followed until the bands resolve it this poorly
_BEAM_AT_LIMIT = 0.005  # a point source rings at about this share of its peak
_PRIOR_KEYS = {"I": "prior", "Q": "prior_e", "U": "prior_b"}


class PowerPrior(Settings):
    """A component's amplitude has a Gaussian prior with a power-law angular spectrum.

    The spectrum is C_ℓ = power × (ℓ / pivot)^slope from ℓ = 2, in the amplitude's unit squared. The
    monopole and dipole have no prior.
    """

    power: Positive
    slope: Annotated[float, Field(ge=-6, le=2)] = -2.5
    pivot: Positive = 80.0

    def precision(self, lmax: int) -> Array:
        """Return 1 / C_ℓ for ℓ = 0 to `lmax`, with zeros at ℓ = 0 and 1."""
        ell = np.arange(lmax + 1)
        return (ell > 1) / (self.power * (np.maximum(ell, 1) / self.pivot) ** self.slope)


class Resolution(Settings):
    """These settings give one component's band limit, output beam and prior.

    By default `band_limits` chooses `lmax`, `output_fwhm` chooses the beam, and there is no prior.
    An `lmax` or beam that is given holds for every plane. `prior` is that of the intensity, and
    `prior_e` and `prior_b` are those of the E and B modes.
    """

    lmax: Count | None = None
    fwhm_arcmin: NonNegative | None = None
    prior: PowerPrior | None = None
    prior_e: PowerPrior | None = None
    prior_b: PowerPrior | None = None

    def precision(self, plane: str, lmax: int) -> Array:
        """Return 1 / C_ℓ for ℓ = 0 to `lmax`, of the coefficients in the place of I, Q or U."""
        prior: PowerPrior | None = getattr(self, _PRIOR_KEYS[plane])
        return prior.precision(lmax) if prior else np.zeros(lmax + 1)

    def output_fwhm(self, lmax: int) -> float:
        """Return the FWHM of the Gaussian beam of the component's output map, in arcmin.

        Unless `fwhm_arcmin` is set, it is the beam that has fallen to 0.005 at the band limit
        `lmax`.
        """
        sigma = math.sqrt(-2 * math.log(_BEAM_AT_LIMIT) / max(lmax * (lmax + 1), 1))
        return (
            math.degrees(sigma) * 60 / sphere.SIGMA_PER_FWHM
            if self.fwhm_arcmin is None
            else self.fwhm_arcmin
        )


class Native(Settings):
    """These settings control the conjugate-gradient solve with each band at its own resolution.

    With `calibrate`, the gains and monopoles are fitted again at that resolution.
    """

    nside: Nside | None = None  # finer files are averaged down to this
    components: dict[Name, Resolution] = {}
    calibrate: bool = True
    tolerance: Annotated[float, Field(gt=0, le=0.3)] = 0.02  # the rms error of a mode, in σ
    max_iterations: Count = 1000  # of each solve

    def check_priors(self, stokes: str, is_polarised: Mapping[str, bool]) -> None:
        """Refuse a prior on a plane that the dataset or its component does not have."""
        for name, own in self.components.items():
            planes = stokes if is_polarised[name] else stokes.removesuffix("QU")
            for plane, key in _PRIOR_KEYS.items():
                if getattr(own, key) and plane not in planes:
                    usable = " and ".join(f"`{_PRIOR_KEYS[each]}`" for each in planes)
                    raise UserError(
                        f"sampler.components.{name}.{key} has no effect, as {name} has no {plane} "
                        f"in this fit. It can take {usable or 'no prior'}."
                    )


def band_limits(white: Array, asked: list[int | None]) -> Array:
    """Return each component's band limit, the highest ℓ at which it is solved for.

    It is the last ℓ before the component's rms noise, with the other components free, has grown to
    1 / FAINTEST_BEAM times that at ℓ = 0. An entry of `asked` that is not None is used as given.
    `white` is the response in units of the noise, of shape (ℓ, band, component).
    """
    white = white / np.linalg.norm(white[0], axis=0)
    limits = np.array([len(white) - 1 if each is None else each for each in asked])
    is_open = np.array([each is None for each in asked])

    def noise(rows: Array) -> Array:
        return np.diag(np.linalg.inv(rows.T @ rows + 1e-15 * np.eye(rows.shape[1])))

    first = noise(white[0])
    for ell in range(1, len(white)):
        while (active := np.flatnonzero(limits >= ell)).size:
            growth = noise(white[ell][:, active]) / first[active] * is_open[active]
            if growth.max() < FAINTEST_BEAM**-2:
                break
            limits[active[growth.argmax()]] = ell - 1
    return limits
