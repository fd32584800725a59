"""Fit one modified blackbody (amplitude, T, β) in each pixel, as in §8 of the hot/cold paper.

The log of each band's response is a Chebyshev series in 1/T and β, so the kernel needs no bandpass.
The series' variables u and v are 1/T and β, each mapped onto [-1, 1].
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from dustsep.cluster.team import SERIAL, Team
from dustsep.kernels.functions import exp
from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import WIDTH, Lanes, Scratch, load, repeat, scratch, store, total, where
from dustsep.model.instrument import Instrument
from dustsep.settings import Array
from dustsep.sky import sphere

T_RANGE, BETA_RANGE, REFERENCE_GHZ = (6.0, 60.0), (0.0, 4.0), 545.0
_START = (19.0, 1.6)
_T_TERMS, _BETA_TERMS = 14, 7
_MAX_STEPS = 60
_PIECE = 1 << 12


class SingleDust(NamedTuple):
    """This holds the best modified blackbody, its 1σ errors and its χ², each of shape (pixel,).

    `T` is in K, and `amplitude` is in µK_RJ at 545 GHz. All are NaN where fewer than three
    frequencies are present, or where the best fit is at a limit of `T_RANGE` or `BETA_RANGE`.
    """

    amplitude: Array  # µK_RJ at REFERENCE_GHZ
    T: Array
    beta: Array
    amplitude_rms: Array
    T_rms: Array
    beta_rms: Array
    chi2: Array


@inline
def _chebyshev(x: Lanes, count: int, values: Scratch, slopes: Scratch) -> None:
    values[0] = repeat(1.0)
    values[1] = x
    slopes[0] = repeat(0.0)
    slopes[1] = repeat(1.0)
    for n in range(2, count):
        values[n] = 2.0 * x * values[n - 1] - values[n - 2]
        slopes[n] = 2.0 * (values[n - 1] + x * slopes[n - 1]) - slopes[n - 2]


@inline
def _sums(
    series: Array,
    data: Array,
    weight: Array,
    start: int,
    u: Lanes,
    v: Lanes,
    work: Scratch,
    out: Scratch,
) -> None:
    """Evaluate the fit at (u, v) with the amplitude at its best, and put 12 values in `out`.

    They are u, v, the amplitude and χ²; the Gauss-Newton matrix (uu, uv, vv) and right side (u, v)
    with the amplitude eliminated; and the amplitude's own part, which is its inverse variance at
    fixed (u, v) and the weighted mean slopes of the log response in u and v.
    """
    us = scratch(_T_TERMS)
    u_slopes = scratch(_T_TERMS)
    vs = scratch(_BETA_TERMS)
    v_slopes = scratch(_BETA_TERMS)
    _chebyshev(u, _T_TERMS, us, u_slopes)
    _chebyshev(v, _BETA_TERMS, vs, v_slopes)
    norm = projected = mean_u = mean_v = repeat(0.0)
    for band in range(len(series)):
        value = by_u = by_v = repeat(0.0)
        for j in range(_BETA_TERMS):
            row = row_slope = repeat(0.0)
            for i in range(_T_TERMS):
                row = row + us[i] * series[band, j, i]
                row_slope = row_slope + u_slopes[i] * series[band, j, i]
            value = value + row * vs[j]
            by_u = by_u + row_slope * vs[j]
            by_v = by_v + row * v_slopes[j]
        response, w = exp(value), load(weight, band * data.shape[1] + start)
        work[3 * band], work[3 * band + 1], work[3 * band + 2] = response, by_u, by_v
        norm = norm + w * response * response
        projected = projected + w * response * load(data, band * data.shape[1] + start)
        mean_u = mean_u + w * response * response * by_u
        mean_v = mean_v + w * response * response * by_v
    amplitude, mean_u, mean_v = projected / norm, mean_u / norm, mean_v / norm
    chi2 = uu = uv = vv = pull_u = pull_v = repeat(0.0)
    for band in range(len(series)):
        model = amplitude * work[3 * band]
        w = load(weight, band * data.shape[1] + start)
        r = load(data, band * data.shape[1] + start) - model
        by_u, by_v = model * (work[3 * band + 1] - mean_u), model * (work[3 * band + 2] - mean_v)
        chi2, pull_u, pull_v = chi2 + w * r * r, pull_u + w * r * by_u, pull_v + w * r * by_v
        uu, uv, vv = uu + w * by_u * by_u, uv + w * by_u * by_v, vv + w * by_v * by_v
    out[0], out[1], out[2], out[3], out[4], out[5] = u, v, amplitude, chi2, uu, uv
    out[6], out[7], out[8], out[9], out[10], out[11] = vv, pull_u, pull_v, norm, mean_u, mean_v


@inline
def _clipped(x: Lanes) -> Lanes:
    return where(x > 1.0, 1.0, where(x < -1.0, -1.0, x))


@kernel
def _fit(
    series: Array, data: Array, weight: Array, start_u: float, start_v: float, out: Array
) -> None:
    work, best, trial = scratch(3 * len(series)), scratch(12), scratch(12)
    for start in range(0, data.shape[1], WIDTH):
        _sums(series, data, weight, start, repeat(start_u), repeat(start_v), work, best)
        stride = repeat(1.0)
        for _ in range(_MAX_STEPS):
            inverse = 1.0 / (best[4] * best[6] - best[5] * best[5])
            du = (best[6] * best[7] - best[5] * best[8]) * inverse
            dv = (best[4] * best[8] - best[5] * best[7]) * inverse
            is_moving = (du * best[7] + dv * best[8] > 1e-9 * best[3] + 1e-12) & (stride > 1e-3)
            if total(where(is_moving, 1.0, 0.0)) == 0:
                break
            _sums(
                series,
                data,
                weight,
                start,
                _clipped(best[0] + stride * du),
                _clipped(best[1] + stride * dv),
                work,
                trial,
            )
            is_better = is_moving & (trial[3] < best[3])
            stride = where(is_better, _clipped(2.0 * stride), 0.3 * stride)
            for index in range(12):
                best[index] = where(is_better, trial[index], best[index])
        for index in range(12):
            store(out, index * data.shape[1] + start, best[index])


def _across(ends: tuple[float, float], x: Array) -> Array:
    return ends[0] + (ends[1] - ends[0]) * (x + 1) / 2


def fit_single_dust(
    instrument: Instrument, data: Array, variance: Array, team: Team = SERIAL
) -> SingleDust:
    """Fit the amplitude, T and β of one modified blackbody in each pixel, by least squares.

    `data` and `variance` have shape (band, pixel), and are NaN where missing. They are in each
    band's unit and its square, at unit gain.
    """
    inverse_range = (1 / T_RANGE[0], 1 / T_RANGE[1])
    u_nodes = chebyshev.chebpts1(_T_TERMS)
    v_nodes = chebyshev.chebpts1(_BETA_TERMS)
    table = instrument.dust_responses(
        1 / _across(inverse_range, u_nodes), _across(BETA_RANGE, v_nodes), REFERENCE_GHZ
    )
    # A near-infrared band's response to cold dust underflows, so it is left out.
    is_blind = ~(table.min(axis=(1, 2)) > 0)
    table[is_blind], variance = 1.0, np.where(is_blind[:, None], np.nan, variance)
    u_basis, v_basis = (
        np.linalg.inv(chebyshev.chebvander(nodes, len(nodes) - 1)) for nodes in (u_nodes, v_nodes)
    )
    series = np.ascontiguousarray(np.einsum("it,jv,btv->bji", u_basis, v_basis, np.log(table)))
    start = (
        np.interp(1 / _START[0], inverse_range[::-1], (1, -1)),
        np.interp(_START[1], BETA_RANGE, (-1, 1)),
    )
    frequencies = np.array([band.frequency_ghz for band in instrument.bands])
    of_frequency = (frequencies == np.unique(frequencies)[:, None]).astype(float)

    def piece(part: slice) -> Array:
        count = part.stop - part.start
        present = np.isfinite(data[:, part] + variance[:, part])
        both = np.zeros((2, len(data), -(-count // WIDTH) * WIDTH))
        both[:, :, :count] = (
            np.where(present, data[:, part], 0),
            present / np.where(present, variance[:, part], 1),
        )
        out = np.empty((12, both.shape[2]))
        _fit(series, both[0], both[1], float(start[0]), float(start[1]), out)
        return np.where(
            np.count_nonzero(of_frequency @ present, axis=0) >= 3, out[:, :count], np.nan
        )

    out = np.hstack(team.map(piece, sphere.chunks(data.shape[1], _PIECE)))
    out[:, ~(np.abs(out[:2]) < 1).all(axis=0)] = np.nan
    u, v, amplitude, chi2, uu, uv, vv, _, _, norm, mean_u, mean_v = out
    temperature = 1 / _across(inverse_range, u)
    determinant = np.where(uu * vv > uv**2, uu * vv - uv**2, np.nan)
    carried = (mean_u**2 * vv - 2 * mean_u * mean_v * uv + mean_v**2 * uu) / determinant
    return SingleDust(
        amplitude,
        temperature,
        _across(BETA_RANGE, v),
        np.sqrt(1 / norm + amplitude**2 * carried),
        np.sqrt(vv / determinant) * temperature**2 * abs(inverse_range[1] - inverse_range[0]) / 2,
        np.sqrt(uu / determinant) * (BETA_RANGE[1] - BETA_RANGE[0]) / 2,
        chi2,
    )
