"""Refuse a curve that is not one whole bandpass. Each check raises `UserError`."""

import math

import numpy as np

from dustsep.errors import UserError
from dustsep.physics.bands import Bandpass
from dustsep.settings import Array

_REACH = 2.0  # a band lies within this factor of its nominal frequency
_MOST_STRAY = 0.05  # of the band's own response
_LEAST_BAND = 1e-3  # of the whole curve's area
_HIGH_END = 0.4  # of the peak


def check_values(axis: Array, response: Array) -> None:
    """Refuse missing values, a mark such as -999, and several curves listed one after another."""
    if len(missing := np.flatnonzero(np.isnan(axis) | ~np.isfinite(response))):
        raise UserError(f"row {missing[0] + 1} of its numbers lacks a value. Mend or remove it.")
    if response.max() <= 0:
        raise UserError("the bandpass transmits nothing. If it is in decibels, head it `dB`.")
    if response.min() < -0.5 * response.max():
        raise UserError(
            f"row {response.argmin() + 1} of its numbers has a transmission of {response.min():g}, "
            "which is far below zero. Mend or remove it."
        )
    # Sorting smooths one curve whose rows are shuffled, but makes a zigzag of two.
    in_order = response[np.argsort(axis, kind="stable")]
    is_ordered = (np.diff(axis) >= 0).all() or (np.diff(axis) <= 0).all()
    if not is_ordered and np.abs(np.diff(in_order)).sum() > 1.2 * np.abs(np.diff(response)).sum():
        raise UserError(
            "its frequencies start again part of the way down, as if it held several curves. "
            "Give each its own file or column."
        )


def _rounded(ghz: float, *, up: bool) -> float:
    """Round a frequency to one significant figure."""
    step = 10.0 ** math.floor(math.log10(ghz))
    return (math.ceil if up else math.floor)(ghz / step) * step


def check_strays(bandpass: Bandpass, nominal_ghz: float) -> None:
    """Refuse a band that has much response far from it, as a spectrometer's 1/f noise gives.

    A curve with no band of its own near `nominal_ghz` passes, since its fault is another.
    """
    ghz, low, high = bandpass.ghz, nominal_ghz / _REACH, nominal_ghz * _REACH
    is_near = (ghz >= low) & (ghz <= high)
    # A map in MJy/sr is calibrated on a spectrum of 1/ν, which favours low frequencies.
    weights = bandpass.weights * np.maximum(1, nominal_ghz / ghz)
    if not bandpass.weights[is_near].sum() > _LEAST_BAND * np.abs(bandpass.weights).sum():
        return
    peak = bandpass.transmission[is_near].max()
    for side, limit, is_far in (("below", low, ghz < low), ("above", high, ghz > high)):
        share = abs(weights[is_far].sum() / weights[is_near].sum())
        is_apart = (np.abs(bandpass.at(limit)) < _HIGH_END * peak).all()
        if share > _MOST_STRAY and is_apart:
            inward = slice(None, None, 1 if side == "below" else -1)
            area = np.cumsum(np.abs(bandpass.weights[is_far][inward]))
            edge = ghz[is_far][inward][np.argmax(area >= 0.999 * area[-1])]
            edge = _rounded(edge, up=side == "below")
            edge = min(edge, limit) if side == "below" else max(edge, limit)
            raise UserError(
                f"it has junk or a leak {side} {edge:g} GHz, with {share:.2g} times the weight of "
                f"the band at {nominal_ghz:g} GHz. Trim it with `range_ghz`, such as "
                f"[{low:.0f}, {high:.0f}]. If it is real, give a `range_ghz` that holds it."
            )


def check_ends(curve: Bandpass, ends_in_use: tuple[bool, bool]) -> None:
    """Refuse a curve that rises gradually from one end, and is still high at the other.

    A top hat is high at both ends, or rises in one step. `ends_in_use` says whether the file's
    lowest and highest frequencies are those of `curve`, and were not trimmed away.
    """
    level = curve.transmission / curve.transmission.max()
    is_gradual = ((level > 0.01) & (level < 0.6)).any()
    for end, other in ((0, -1), (-1, 0)):
        if ends_in_use[end] and is_gradual and level[end] > max(_HIGH_END, 4 * level[other]):
            raise UserError(
                f"it is cut short: it ends at {curve.ghz[end]:.4g} GHz, where it still has "
                f"{level[end]:.0%} of its peak. Copy the whole curve. If the band does end there, "
                "add a row of zero transmission."
            )
