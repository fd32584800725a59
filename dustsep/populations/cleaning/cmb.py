"""Measure how much of the CMB map each band holds, and compare that with what its settings say."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dustsep.errors import UserError
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb
from dustsep.physics.bands import Band
from dustsep.populations.cleaning.priors import Gain
from dustsep.populations.cleaning.sample import SkySample, differences, regress, robust_rms
from dustsep.settings import Array
from dustsep.sky.prepared import CMB_MAP

_FAINT_SHARE = 0.5
_SIGMAS, _GAIN_SIGMAS = 5.0, 3.0
# A real CMB map has traces of the foregrounds and of the bands' noise, and so correlates with them.
_RESIDUAL_CORRELATION = 0.15
# Beams that differ somewhat move the coefficient by up to these factors.
_FINE_BEAM_FACTOR, _COARSE_BEAM_FACTOR = 2.0, 1.15
_NEAR_ZERO = 0.15  # a coefficient that no such difference in beams explains
_LEFTOVER = 0.05  # of the CMB, after another map of it has been taken off
_TRACER_GHZ, _TRACER_STEP = 857.0, 1.2
_FAINTEST_CMB = 1e-6  # of a band's scatter; below this there is nothing to measure


class CmbContent(NamedTuple):
    """What to take off each band for one unit of the stored CMB map, and the notes on that.

    `confirmed` has the indices of the bands that plainly show the CMB.
    """

    responses: Array
    confirmed: list[int]
    notes: list[str]

    @classmethod
    def left_in(cls, bands: Sequence[Band]) -> "CmbContent":
        return cls(np.zeros(len(bands)), [], [])


class _Share(NamedTuple):
    """The CMB in a band on one angular scale, as a multiple of what the band should hold."""

    value: float
    error: float
    excludes_zero: bool
    excludes_one: bool

    def __str__(self) -> str:
        return f"{self.value:.3g} ± {self.error:.1g}"


class _Survey:
    """This goes through the bands from the highest frequency down, so a tracer is judged first."""

    def __init__(self, sample: SkySample, gains: Sequence[Gain]) -> None:
        self.sample, self.gains, self.bands = sample, gains, sample.group.bands
        instrument = Instrument([replace(band, has_cmb=True) for band in self.bands])
        factor = sample.group.map_info[CMB_MAP].template_factor(Cmb.unit)
        self.expected = instrument.column(CMB_MAP, Cmb()) * factor
        self.responses = np.where([band.has_cmb for band in self.bands], self.expected, 0.0)
        self.doubts = self.expected.copy()  # how wrong each of `responses` may be

    def _cells(self, index: int) -> Array:
        return self.sample.band(index) / self.gains[index].value

    def _tracer_of(self, band: Band) -> int | None:
        """Choose the band that stands for the dust. Its frequency is higher, so it has less CMB."""
        higher = {
            index: abs(np.log(other.frequency_ghz / _TRACER_GHZ))
            for index, other in enumerate(self.bands)
            if other.frequency_ghz > _TRACER_STEP * band.frequency_ghz
        }
        return min(higher, key=higher.__getitem__, default=None)

    def _share(
        self, index: int, tracer: int | None, nside: int, beam_factor: float
    ) -> _Share | None:
        sample, expected = self.sample, self.expected[index]
        cells = [self._cells(index), sample.cmb]
        if tracer is not None:
            cells.append(self._cells(tracer) - self.responses[tracer] * sample.cmb)
        brightness = cells[0 if tracer is None else -1]
        rows = differences(np.array(cells), brightness, nside, _FAINT_SHARE)
        if rows is None or not (fit := regress(rows[0], rows[1:])):
            return None
        cmb_rms = robust_rms(rows[1])
        if expected * cmb_rms <= _FAINTEST_CMB * fit.scatter:
            return None
        value, error = fit.coefficients[0] / expected, fit.errors[0] / expected
        scatter = fit.scatter / (expected * cmb_rms)
        margin = _SIGMAS * error + _RESIDUAL_CORRELATION * scatter
        margin += sample.cmb_noise(nside) / cmb_rms**2  # noise in a regressor lowers its slope
        if tracer is not None:
            margin += abs(fit.coefficients[1]) * self.doubts[tracer] / expected
        factor = 1 + _GAIN_SIGMAS * self.gains[index].relative_rms
        if abs(value) > _NEAR_ZERO:
            factor *= beam_factor
        return _Share(
            value,
            error,
            # A small share that still outshines all else in the band is no leftover, but a unit.
            excludes_zero=abs(value) > margin + min(_LEFTOVER, scatter),
            excludes_one=not 1 / factor - margin <= value <= factor + margin,
        )

    def shares(self, index: int) -> list[_Share]:
        """Measure a band on the coarse scale and then the fine one, as far as the sky allows."""
        sample, tracer = self.sample, self._tracer_of(self.bands[index])
        scales = (sample.coarse_nside, _COARSE_BEAM_FACTOR), (sample.fine_nside, _FINE_BEAM_FACTOR)
        for each in dict.fromkeys([tracer, None]):  # the tracer may cover another part of the sky
            if found := [share for scale in scales if (share := self._share(index, each, *scale))]:
                return found
        return []


def _mismatch(band: Band, share: _Share) -> UserError:
    return UserError(
        f"dataset.bands.{band.name} holds {share} times the CMB of dataset.maps.{CMB_MAP}, where 1 "
        "is expected, or 0 if the CMB has been taken off. Check the `unit` of both maps (K_CMB is "
        "not K_RJ), the band's `gain` and `frequency_ghz`, and that the two have the same beam. If "
        "the CMB has been taken off this band, give it `has_cmb: false`."
    )


def cmb_content(sample: SkySample, gains: Sequence[Gain]) -> CmbContent:
    """Regress each band on the CMB map and on a band that traces the dust, in faint sky.

    A band that plainly has no CMB loses none, and gets a note. One that plainly holds neither all
    of it nor none raises `UserError`. Where the data cannot tell, the band's `has_cmb` stands.
    """
    survey, bands = _Survey(sample, gains), sample.group.bands
    confirmed, absent, present = [], {}, {}
    for index in sorted(range(len(bands)), key=lambda each: -bands[each].frequency_ghz):
        band, shares = bands[index], survey.shares(index)
        not_zero = next((share for share in shares if share.excludes_zero), None)
        not_one = next((share for share in shares if share.excludes_one), None)
        if not band.has_cmb:
            if not_zero:
                present[index] = not_zero
            elif not_one:
                survey.doubts[index] = 0
        elif not_zero and not_one:
            raise _mismatch(band, not_one)
        elif not_one:
            absent[index] = not_one
            survey.responses[index] = survey.doubts[index] = 0
        elif not_zero:
            confirmed.append(index)
            survey.doubts[index] *= abs(not_zero.value - 1)

    def listed(shares: dict[int, _Share]) -> str:
        return ", ".join(f"{bands[index].name} ({shares[index]})" for index in sorted(shares))

    notes = []
    if absent:
        notes.append(
            "No CMB was found in these bands, so none was taken off them. Each is given with its "
            f"multiple of the CMB map: {listed(absent)}. Give `has_cmb: false` to them, and to any "
            "other CMB-subtracted band: where dust outshines the CMB, the data cannot tell."
        )
    if present:
        notes.append(
            "These bands have `has_cmb: false` and yet show the CMB, which was left in them. Each "
            f"is given with its multiple of the CMB map: {listed(present)}. Remove that key from "
            "any whose multiple is near 1."
        )
    return CmbContent(survey.responses, confirmed, notes)
