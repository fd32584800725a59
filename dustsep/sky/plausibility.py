"""Check whether a map's values could be in the unit, and at the frequency, that it claims."""

from collections.abc import Sequence

import numpy as np

from dustsep.errors import SeveralErrors, UserError
from dustsep.physics.bands import Band
from dustsep.physics.emission import cmb_to_rj, modified_blackbody
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.resampling import Reader

# Real skies, from a clean patch to the plane alone, lie within the first factor of a typical one.
_DOUBTFUL, _IMPLAUSIBLE = 30.0, 150.0
_DUSTY_GHZ = 6000.0  # beyond this, stars and zodiacal light outshine the dust
_STARLIGHT_MJY, _STARLIGHT_FACTOR = 0.5, 3000.0  # their spread, and how far off that may be
MIN_GHZ, MAX_GHZ = 0.001, 300_000.0  # 1 MHz and 1 µm
_FAINTEST_NOISE = 1e-6  # as a share of the map's spread; below it, float32's rounding is the noise
_FAINTEST_TERM = 2e-6  # of a template or a subtracted map, as a share of the typical sky
_FEWEST_VALUES = 20
_DEEPEST = 2e-5  # noise over a square degree, as a share of the typical sky
_USUAL_DEPTH = 0.03  # likewise; this is about Planck's in Q and U
CMB_SPREAD_KELVIN = 7e-5
# Of Q or U, as a share of the intensity's. The CMB's is 0.3% to 5%, by the beam.
_POLARISED_CMB, _POLARISED_DUST, _POLARISED_SYNCHROTRON = 0.015, 0.04, 0.15
_ADVICE = "Give the right `unit`; or, if it is right, `trust_unit: true`."


def sampled(read: Reader, nside: int) -> Array:
    """Return a map's finite values in small patches all over the sky, as a flat array."""
    values = np.concatenate([read(part) for part in sphere.sample_parts(nside)])
    return values[np.isfinite(values)]


def sample_size(nside: int) -> int:
    """Return how many values `sampled` gives for a map that has no missing pixel."""
    return sum(part.stop - part.start for part in sphere.sample_parts(nside))


def cmb_spread_kelvin(plane: str = "I") -> float:
    """Return the spread of the CMB in one Stokes parameter, in K_CMB."""
    return CMB_SPREAD_KELVIN * (1 if plane == "I" else _POLARISED_CMB)


def typical_spread(band: Band, plane: str = "I") -> float:
    """Return the spread of values that the whole sky should have in a band, in the band's unit.

    The spread is half the range from the 16th to the 84th percentile. Typical values for the CMB,
    dust and synchrotron are added in quadrature. Above 6000 GHz, one rough value serves.
    """
    dust, synchrotron = (1, 1) if plane == "I" else (_POLARISED_DUST, _POLARISED_SYNCHROTRON)
    if band.frequency_ghz > _DUSTY_GHZ:
        return dust * _STARLIGHT_MJY * band.conversion("MJy/sr", band.unit)
    ghz = np.array([band.frequency_ghz])
    kelvin = [
        cmb_spread_kelvin(plane) * cmb_to_rj(ghz),
        dust * 2e-4 * modified_blackbody(ghz, 19.6, 1.6, 545),
        synchrotron * 15 * (ghz / 0.408) ** -3,
    ]
    return float(np.linalg.norm(kelvin)) * band.conversion("K_RJ", band.unit)


def _spread(values: Array) -> float:
    if len(values) <= _FEWEST_VALUES:
        return 0.0
    return float(np.ptp(np.percentile(values, [16, 84]))) / 2


def _limit(band: Band) -> float:
    return _STARLIGHT_FACTOR if band.frequency_ghz > _DUSTY_GHZ else _IMPLAUSIBLE


def judge_frequency(ghz: float) -> None:
    """Raise `UserError` for a frequency that is too high or too low to be in GHz."""
    if ghz < MIN_GHZ:
        raise UserError(f"{ghz:g} GHz is below the limit of {MIN_GHZ:g} GHz. Give it in GHz.")
    if ghz > MAX_GHZ:
        unit, factor = ("Hz", 1e9) if ghz >= 1e7 else ("MHz", 1e3)
        raise UserError(
            f"{ghz:g} GHz is above the limit of {MAX_GHZ:,.0f} GHz (1 µm). "
            f"If it is in {unit}, write {ghz / factor:g}."
        )


def judge_spread(
    values: Array, expected: float, unit: str, limit: float = _IMPLAUSIBLE
) -> list[str]:
    """Compare the spread of `values` with the `expected` one, and return notes on any doubt.

    A spread that is off by the factor `limit` raises `UserError`, and a fifth of that gives a note.
    """
    spread, doubtful = _spread(values), limit * _DOUBTFUL / _IMPLAUSIBLE
    if spread == 0 or 1 / doubtful < spread / expected < doubtful:
        return []
    text = f"its values spread by {spread:.2g} {unit}, where the sky gives about {expected:.1g}."
    if not 1 / limit < spread / expected < limit:
        raise UserError(f"{text} {_ADVICE}")
    return [f"{text} Check its unit."]


def judge_values(band: Band, values: Array, plane: str = "I", rms: float = 0.0) -> list[str]:
    """Compare a sample of a band's values with a typical sky, as `judge_spread` does.

    The `rms` of any noise that is to be allowed for adds to the sky's spread.
    """
    nominal = Band(band.name, band.frequency_ghz, band.unit)
    expected = float(np.hypot(typical_spread(nominal, plane), rms))
    return judge_spread(values, expected, band.unit.name, _limit(band))


def judge_noise(values: Array, variances: Array, nside: int) -> None:
    """Raise `UserError` if a sample of a map's noise is far above or below the map's own scatter."""
    if len(values) <= _FEWEST_VALUES or not len(variances):
        return
    rms = float(np.sqrt(np.median(variances)))
    advice = (
        "Check the noise's `kind`, `unit` and `rms`; or, if they are right, set `trust_unit: true`."
    )
    if 0 < values.std() < rms / _DOUBTFUL:
        raise UserError(
            f"its noise, {rms:.2g}, is far above the map's own scatter of {values.std():.2g}. {advice}"
        )
    if 0 < rms * min(1, sphere.pixel_arcmin(nside) / 60) < _FAINTEST_NOISE * _spread(values):
        raise UserError(
            f"its noise, {rms:.2g}, is far below any survey's, for a map whose values spread by "
            f"{_spread(values):.2g}. {advice}"
        )


def judge_band(
    band: Band, read: Reader, variance: Reader, nside: int, plane: str = "I"
) -> list[str]:
    """Check a sample of a band's values and noise against a typical sky, and return any notes.

    An implausible spread raises `UserError`, and so does noise that does not suit the map's own
    scatter. A doubtful spread, or noise below any survey's, gives a note.
    """
    values, variances = sampled(read, nside), sampled(variance, nside)
    if not len(variances):
        return []
    rms, expected = float(np.sqrt(np.median(variances))), typical_spread(band, plane)
    depth = rms * sphere.pixel_arcmin(nside) / 60
    # Q and U are often mostly noise. More of it than a survey has would only hide a wrong unit.
    allowed = min(1, _USUAL_DEPTH * typical_spread(band) / depth) * rms if plane != "I" else 0.0
    try:
        notes = judge_values(band, values, plane, allowed)
    except UserError as error:
        # Noise that suits the sky is right, and noise that suits the values has their fault.
        try:
            if not _DEEPEST * expected < depth < _DOUBTFUL * expected:
                judge_noise(values, variances, nside)
        except UserError as other:
            raise SeveralErrors(str(error), str(other)) from None
        raise
    judge_noise(values, variances, nside)
    if depth < _DEEPEST * expected:
        notes.append(
            f"its noise, {rms:.2g} {band.unit.name}, is far below any survey's. Check its unit."
        )
    return notes


def judge_planes(values: Array, stokes: str) -> None:
    """Raise `UserError` if one of a polarised band's planes, over (plane, pixel), is only zeros."""
    for plane, row in zip(stokes, values, strict=True):
        if not np.nan_to_num(row).any():
            remedy = "dataset.stokes=QU" if plane == "I" else "`polarised: false`"
            raise UserError(f"its {plane} is 0 everywhere, so it was not measured. Set {remedy}.")


def judge_term(values: Array, bands: Sequence[Band], responses: Sequence[float]) -> None:
    """Raise `UserError` if a template or a subtracted map is far too bright or faint for the sky.

    `values` are a sample of the map, and `responses` are what each band reads for one unit of it.
    The map is judged in the band where it is the largest share of a typical sky.
    """
    if len(values) <= _FEWEST_VALUES or not values.std() or not np.any(responses):
        return
    shares = np.abs(responses) / [typical_spread(band) for band in bands]
    band, share = bands[int(shares.argmax())], shares.max()
    # A map of a few sources has no spread, so its faintness is judged by its rms.
    bright, faint = share * _spread(values), share * float(np.sqrt(np.mean(values**2)))
    if bright > _limit(band) or faint < _FAINTEST_TERM:
        raise UserError(
            f"it comes to {max(bright, faint):.1g} times a typical sky in the band {band.name}. "
            "Give the right `unit` and `factor`; or, if they are right, `trust_unit: true`."
        )
