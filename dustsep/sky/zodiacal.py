"""Model the zodiacal light in a survey's map, as zodipy's emission averaged over the mission.

A survey that scans at one angle from the Sun sees each direction twice a year: once ahead of the
Sun and once behind it. The emission is computed along the scan on a few days of the year, and
interpolated between them. A "table" is an array over ecliptic colatitude and longitude.
"""

import warnings
from datetime import date
from functools import lru_cache
from typing import Any

import ducc0
import numpy as np

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.physics.constants import LIGHT_SPEED
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.settings import Survey

LMAX = 256

_LATITUDES = np.linspace(np.pi / 2, -np.pi / 2, LMAX + 2)
_LONGITUDES = np.arange(720) * 2 * np.pi / 720
_DAYS = 16  # on which the emission is computed
_YEAR = 365.2422
_ANY_DAY = date(2010, 1, 1)
_POLAR_CAP = np.radians(10)  # within this, a survey sees a direction in every season
_AVERAGED_NSIDE = 128  # coarser pixels are averages of these

_MICRON_GHZ = LIGHT_SPEED * 1e-3
_PLANCK_GHZ = (100.0, 857.0)  # the range of each model's fitted emissivities
_DIRBE_GHZ = (_MICRON_GHZ / 240, _MICRON_GHZ / 1.25)
_LONG_WAVE_INDEX = (
    4  # of the intensity below Planck's range: emissivity ν², on a Rayleigh-Jeans tail
)


def check_range(band: Band) -> None:
    """Raise `UserError` if the band lies above the frequencies that the models cover."""
    if band.frequency_ghz > 1.01 * _DIRBE_GHZ[1]:
        raise UserError(
            "zodiacal light is modelled only at wavelengths from 1.25 µm. Leave out "
            "`zodiacal_light`, and `subtract` a map of your own."
        )


def _times(start: date, days: Array) -> Any:
    from astropy.time import Time

    # Unlike UTC, this scale needs no table of leap seconds, which astropy would try to download.
    return Time(Time(start.isoformat(), scale="tdb").mjd + days, format="mjd", scale="tdb")


@lru_cache(maxsize=4)
def _sun_longitudes(start: date) -> tuple[Array, Array]:
    """Return days that span the year from `start`, and the Sun's rising longitude on each."""
    from astropy.coordinates import get_body_barycentric

    days = np.linspace(0, _YEAR, _DAYS + 1)
    sun, earth = (
        get_body_barycentric(body, _times(start, days), ephemeris="builtin").xyz.value
        for body in ("sun", "earth")
    )
    x, y, _ = (
        sphere.FROM_GALACTIC["ecliptic"] @ sphere.FROM_GALACTIC["equatorial"].T @ (sun - earth)
    )
    longitudes = np.unwrap(np.arctan2(y, x))
    longitudes[-1] = longitudes[0] + 2 * np.pi
    return days, longitudes


def _along_scans(model: Any, survey: Survey, start: date, offsets: Array) -> Array:
    """Return the emission in MJy/sr on each day of `_sun_longitudes`, as (day, side, latitude)."""
    from astropy.coordinates import SkyCoord

    days, sun = _sun_longitudes(start)
    latitudes = np.broadcast_to(_LATITUDES, offsets.shape).ravel()
    scans = []
    for time, longitude in zip(_times(start, days[:-1]), sun, strict=False):
        scan = SkyCoord(
            (longitude + offsets).ravel(),
            latitudes,
            unit="rad",
            frame="barycentricmeanecliptic",
            obstime=time,
        )
        emission = model.evaluate(scan, obspos="semb-l2" if survey.observer == "l2" else "earth")
        scans.append(emission.to_value("MJy/sr").reshape(offsets.shape))
    return np.array([*scans, scans[0]])


def _averaged_table(model: Any, survey: Survey) -> Array:
    """Return a zodipy model's table in MJy/sr, averaged over the survey's visits."""
    from scipy.interpolate import CubicSpline

    start = survey.dates[0] if survey.dates else _ANY_DAY
    days, sun = _sun_longitudes(start)
    cosine = np.cos(np.radians(survey.elongation_deg)) / np.cos(_LATITUDES)
    offsets = np.arccos(np.clip(cosine, -1, 1)) * [
        [1],
        [-1],
    ]  # of the scan's longitude from the Sun's
    scans = CubicSpline(sun, _along_scans(model, survey, start, offsets), bc_type="periodic")
    # These are the steps of the year at which each side of the scan crosses each direction.
    steps = np.rint((_LONGITUDES - offsets[..., None] - sun[0]) / _LONGITUDES[1]).astype(int)
    steps %= len(_LONGITUDES)
    seen = np.take_along_axis(np.moveaxis(scans(sun[0] + _LONGITUDES), 0, -1), steps, axis=-1)
    visits = np.ones(seen.shape)
    if survey.dates:
        first_visit = np.interp(sun[0] + _LONGITUDES, sun, days)[steps]
        visits = np.ceil(((survey.dates[1] - start).days - first_visit) / _YEAR)
        visits[:, visits.sum(axis=0) == 0] = 1
    table = np.average(seen, axis=0, weights=visits)
    all_year = table.mean(axis=1, keepdims=True)
    return all_year + (table - all_year) * np.minimum(np.cos(_LATITUDES) / _POLAR_CAP, 1)[:, None]


def _zodipy_table(
    survey: Survey, name: str, ghz: Array | float, weights: Array | None = None
) -> Array:
    import zodipy
    from astropy import units
    from erfa import ErfaWarning

    model = zodipy.Model(
        _MICRON_GHZ / ghz * units.micron,
        weights=weights,
        name=name,
        extrapolate=True,  # for rounding at the ends of the range, and a bandpass's wings
        ephemeris="builtin",
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ErfaWarning)  # it doubts the leap seconds of future years
        return _averaged_table(model, survey)


@lru_cache(maxsize=16)
def _table_at(survey: Survey, ghz: float) -> Array:
    """Return the table at one frequency. Beyond and between the models, it follows power laws."""
    if ghz < _PLANCK_GHZ[0]:
        return _table_at(survey, _PLANCK_GHZ[0]) * (ghz / _PLANCK_GHZ[0]) ** _LONG_WAVE_INDEX
    below, above = _PLANCK_GHZ[1], _DIRBE_GHZ[0]
    if below < ghz < above:
        share = np.log(ghz / below) / np.log(above / below)
        return _table_at(survey, below) ** (1 - share) * _table_at(survey, above) ** share
    return _zodipy_table(survey, "planck15" if ghz <= below else "dirbe", ghz)


def _band_table(band: Band, survey: Survey) -> Array:
    """Return the table that a band reads, in MJy/sr."""
    # Planck fitted its emissivities to maps in MJy/sr, so they hold a colour correction already.
    if band.bandpass is None or band.frequency_ghz < 0.99 * _DIRBE_GHZ[0]:
        return _table_at(survey, band.frequency_ghz)
    ghz, weights = band.bandpass.ghz, band.bandpass.weights
    # zodipy averages over wavelength, where a map's MJy/sr assumes that ν I is constant.
    mean = _zodipy_table(survey, "dirbe", ghz[::-1], (band.bandpass.transmission * ghz**2)[::-1])
    return mean * weights.sum() / (weights @ (band.frequency_ghz / ghz))


def mission_average(band: Band, survey: Survey, beam: Array, nside: int, threads: int = 1) -> Array:
    """Return the zodiacal light in a band's own unit, as a NESTED Galactic map at `nside`.

    `beam` is the B_ℓ through which it is seen, for ℓ = 0 to `LMAX`.
    """
    table = _band_table(band, survey) * band.conversion("MJy/sr", band.unit)
    alm = ducc0.sht.analysis_2d(
        map=table[None].astype(np.float32), spin=0, lmax=LMAX, geometry="CC", nthreads=threads
    )[0]
    alm *= beam[harmonics.multipoles(LMAX)]
    alm = harmonics.rotated_to_galactic(alm, LMAX, "ecliptic", threads)
    fine = harmonics.synthesise(alm, LMAX, max(nside, _AVERAGED_NSIDE), threads)
    return sphere.degrade(fine, nside)
