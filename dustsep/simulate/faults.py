"""The ways in which a simulated Galaxy and its observation can break the fit's assumptions."""

from collections.abc import Mapping

import numpy as np

from dustsep.model.laws import Dust, Law
from dustsep.model.parameters import spectral_parameters, with_parameters
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.simulate.fields import gaussian_field, striped_field
from dustsep.simulate.settings import Faults
from dustsep.sky import harmonics, sphere

_DRIFT_SLOPE = 1.5
_TEMPLATE_ERROR_FWHM_ARCMIN = 300.0


def moved_components(components: Mapping[str, Law], faults: Faults, seed: int) -> dict[str, Law]:
    """The components, with their dust parameters moved from the stated values."""
    dust = {name: law for name, law in components.items() if isinstance(law, Dust)}
    values = {
        name: each.value * (1 + faults.parameter_scatter * stream(seed, "parameter", name).normal())
        for name, each in spectral_parameters(dust).items()
    }
    if faults.template_scale:
        sign = stream(seed, "template scale").choice([-1, 1])
        values["near_scale"] *= 1 + sign * faults.template_scale
    return with_parameters(components, values)


def correlated_noise(knee: float, nside: int, random: np.random.Generator, threads: int) -> Array:
    """A map of 1/f noise, in units of the white noise's rms, whose power it equals at the knee.

    Its stripes follow the ecliptic meridians, as the scans of a spinning satellite do.
    """
    white_power = 4 * np.pi / sphere.pixel_count(nside)
    power = np.append(0, white_power * (knee / np.arange(1, 3 * nside)) ** _DRIFT_SLOPE)
    return sphere.nearest_from("ecliptic", striped_field(power, nside, random, threads))


def wrong_template(template: Array, error: float, seed: int, threads: int) -> Array:
    """The template with a fractional error of this rms, which is smooth over several degrees."""
    nside = sphere.nside_of(template)
    beam = harmonics.trimmed(harmonics.gaussian_beam(_TEMPLATE_ERROR_FWHM_ARCMIN, 3 * nside - 1))
    power = np.append(0, beam[1:] ** 2)
    power /= (2 * np.arange(len(power)) + 1) @ power / (4 * np.pi)
    field = gaussian_field(power, nside, stream(seed, "template error"), threads)
    return template * (1 + error * field)
