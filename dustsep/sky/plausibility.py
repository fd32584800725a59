"""Check whether a map's values could be in the unit that it claims."""

import numpy as np

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.physics.emission import cmb_to_rj, modified_blackbody
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.resampling import Reader

# Real skies, from a clean patch to the plane alone, lie within the first factor of a typical one.
_DOUBTFUL, _IMPLAUSIBLE = 30.0, 150.0
_HIGHEST_GHZ = 6000.0  # beyond this, stars and zodiacal light outshine the dust
_DEEPEST = 2e-5  # noise over a square degree, as a share of the typical sky
CMB_SPREAD_KELVIN = 7e-5
_ADVICE = "Give the right `unit`; or, if it is right, `trust_unit: true`."


def sampled(read: Reader, nside: int) -> Array:
    """Return a map's finite values in small patches all over the sky, as a flat array."""
    values = np.concatenate([read(part) for part in sphere.sample_parts(nside)])
    return values[np.isfinite(values)]


def typical_spread(band: Band) -> float:
    """Return the spread of values that the whole sky should have in a band, in the band's unit.

    The spread is half the range from the 16th to the 84th percentile. Typical values for the CMB,
    dust and synchrotron are added in quadrature.
    """
    ghz = np.array([band.frequency_ghz])
    kelvin = [
        CMB_SPREAD_KELVIN * cmb_to_rj(ghz),
        2e-4 * modified_blackbody(ghz, 19.6, 1.6, 545),
        15 * (ghz / 0.408) ** -3,
    ]
    return float(np.linalg.norm(kelvin)) * band.conversion("K_RJ", band.unit)


def judge_spread(values: Array, expected: float, unit: str) -> list[str]:
    """Compare the spread of `values` with the `expected` one, and return notes on any doubt.

    A spread that is off by a factor of 30 gives a note, and one off by 150 raises `UserError`.
    """
    spread = float(np.ptp(np.percentile(values, [16, 84]))) / 2 if len(values) > 20 else 0.0
    if spread == 0 or 1 / _DOUBTFUL < spread / expected < _DOUBTFUL:
        return []
    text = f"its values spread by {spread:.2g} {unit}, where the sky gives about {expected:.1g}."
    if not 1 / _IMPLAUSIBLE < spread / expected < _IMPLAUSIBLE:
        raise UserError(f"{text} {_ADVICE}")
    return [f"{text} Check its unit."]


def judge_band(band: Band, read: Reader, variance: Reader, nside: int) -> list[str]:
    """Check a sample of a band's values and noise against a typical sky, and return any notes.

    An implausible spread raises `UserError`, and so does noise far above the map's own scatter. A
    doubtful spread, or noise far below any survey's, gives a note. Bands above 6000 GHz are not
    checked.
    """
    values, variances = sampled(read, nside), sampled(variance, nside)
    if band.frequency_ghz > _HIGHEST_GHZ or not len(variances):
        return []
    expected = typical_spread(band)
    rms = float(np.sqrt(np.median(variances)))
    if len(values) > 20 and 0 < values.std() < rms / _DOUBTFUL:
        raise UserError(
            f"its noise, {rms:.2g} {band.unit.name}, is far above the map's own scatter of "
            f"{values.std():.2g}. Check the noise's `kind`, `unit` and `rms`."
        )
    notes = judge_spread(values, expected, band.unit.name)
    if rms * sphere.pixel_arcmin(nside) / 60 < _DEEPEST * expected:
        notes.append(
            f"its noise, {rms:.2g} {band.unit.name}, is far below any survey's. Check its unit."
        )
    return notes
