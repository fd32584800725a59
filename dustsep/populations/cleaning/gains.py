"""Settle the gains that a dataset leaves to be fitted, from other horns or from their priors."""

import math
from collections.abc import Sequence

import numpy as np

from dustsep.model.instrument import Instrument
from dustsep.model.laws import Dust, FreeFree, Law
from dustsep.model.parameters import SHIFT_SIGMA
from dustsep.physics.bands import Band
from dustsep.populations.cleaning.cmb import CmbContent
from dustsep.populations.cleaning.priors import UNKNOWN_GAIN_RMS, Gain
from dustsep.populations.cleaning.sample import SkySample, differences, regress
from dustsep.settings import Prior

_USED_SHARE = 0.8  # the rest is the Galactic plane, where lines and other colours are strong
_LEAST_RMS = 0.01  # of two horns' ratio, from lines and from the shapes of their bandpasses
_DUST_ALONE_GHZ = 300.0
_USUAL_DUST = Dust(T=19.6, beta=1.55)
_OTHER_DUST = (Dust(T=15, beta=1.2), Dust(T=25, beta=2.0))
_CONFLICT_SIGMAS = 3.0


def _references(sample: SkySample, band: Band) -> list[int]:
    """List the bands of the same nominal frequency whose gains are known, the deepest first."""
    group = sample.group
    known = [
        index
        for index, other in enumerate(group.bands)
        if other.gain is not None and round(other.frequency_ghz) == round(band.frequency_ghz)
    ]

    def depth(index: int) -> float:
        other = group.bands[index]
        return float(group.typical_weights[index] / other.conversion(other.unit, band.unit) ** 2)

    return sorted(known, key=depth, reverse=True)


def _relative_gain(sample: SkySample, index: int, reference: int, cmb: CmbContent) -> Gain | None:
    """Regress a band on what the reference says that it should read. None means no useful fit."""
    band, known = (sample.group.bands[each] for each in (index, reference))
    laws: list[Law] = [_USUAL_DUST, *_OTHER_DUST]
    if band.frequency_ghz < _DUST_ALONE_GHZ:
        laws.append(FreeFree())  # also near to the spectrum of any CMB that is left in
    stated = Instrument([band, known])
    # Either bandpass may lie off its stated frequencies.
    shifted = Instrument([band.shifted(math.sqrt(2) * SHIFT_SIGMA), known])
    readings = np.column_stack(
        [*(stated.column("", law) for law in laws), shifted.column("", _USUAL_DUST)]
    )
    responses = cmb.responses[[index, reference]]
    own_cmb, known_cmb = np.outer(responses, sample.cmb if responses.any() else 0.0)
    dust = sample.band(reference) / (known.gain or 1) - known_cmb
    cells = np.vstack([sample.band(index), np.outer(readings[0] / readings[1], dust) + own_cmb])
    for nside in (sample.coarse_nside, sample.fine_nside):
        if (rows := differences(cells, dust, nside, _USED_SHARE)) is not None:
            break
    else:
        return None
    fits = [regress(rows[0], row[None]) for row in rows[1:]] + [regress(rows[1], rows[:1])]
    slopes = [float(fit.coefficients[0]) if fit else 0.0 for fit in fits]
    if not fits[0] or min(slopes) <= 0:
        return None
    # Noise in a regressor lowers its slope, so the gain lies between `low` and 1 / `reverse`.
    low, *by_colour, by_shift, reverse = slopes
    value, colour = math.sqrt(low / reverse), max(abs(slope - low) for slope in by_colour)
    noise = math.hypot(fits[0].errors[0], (1 / reverse - low) / 2)
    rms = math.hypot(noise, colour, by_shift - low, _LEAST_RMS * value)
    return Gain(value, rms) if rms < UNKNOWN_GAIN_RMS * value else None


def _with_prior(fitted: Gain, prior: Prior) -> Gain | None:
    """Combine a fitted gain with its prior, or return None if the two disagree."""
    gain = fitted
    if prior.sigma:
        offset, spread = (prior.mean or 1) - fitted.value, math.hypot(prior.sigma, fitted.rms)
        if abs(offset) > _CONFLICT_SIGMAS * spread:
            return None
        share = fitted.rms / spread
        gain = Gain(fitted.value + share**2 * offset, share * prior.sigma)
    bounded = float(np.clip(gain.value, *prior.bounds)) if prior.bounds else gain.value
    if abs(bounded - gain.value) > _CONFLICT_SIGMAS * gain.rms:
        return None
    return Gain(bounded, gain.rms)


def settled_gains(
    sample: SkySample, assumed: Sequence[Gain], cmb: CmbContent
) -> tuple[list[Gain], list[str]]:
    """Return every band's gain, and notes on those that the dataset leaves to be fitted.

    Such a gain is fitted against a band of the same nominal frequency whose gain is known. If there
    is none, or the fit is no better than 10%, it stays as `assumed`.
    """
    bands, gains = sample.group.bands, list(assumed)
    fitted, unfitted = [], []
    for index, band in enumerate(bands):
        if band.gain is not None:
            continue
        for reference in _references(sample, band):
            if found := _relative_gain(sample, index, reference, cmb):
                combined = _with_prior(found, band.gain_prior or Prior())
                gains[index] = combined or found
                source = f"against {bands[reference].name}"
                if band.gain_prior:
                    source += ", with its prior" if combined else ", in conflict with its prior"
                fitted.append(_described(band, gains[index], source))
                break
        else:
            source = "its prior" if band.gain_prior not in (None, Prior()) else "no prior"
            if index in cmb.confirmed:
                source += "; a wrong gain also leaves some CMB in this band"
            unfitted.append(_described(band, gains[index], source))
    notes = []
    if fitted:
        notes.append(
            "These gains were fitted against a band of the same frequency, with errors that allow "
            f"for the two bands' colours: {', '.join(fitted)}. If you know a better value, give it "
            "as the band's `gain`."
        )
    if unfitted:
        notes.append(
            "These gains were assumed, as no band of the same frequency and a known gain could calibrate "
            "them: "
            f"{', '.join(unfitted)}. Slopes share these errors. For better ones, give each `gain` "
            "as a number or as a prior such as {mean: 1, sigma: 0.02}, or use "
            "model=hotcold_mixture, which fits them."
        )
    return gains, notes


def _described(band: Band, gain: Gain, source: str) -> str:
    return f"{band.name} {gain.value:.3f} ± {gain.rms:.3f} ({source})"
