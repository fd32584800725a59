"""Solve `WIDTH` pixels at once, each with its own spectral parameters.

In units of the noise, a pixel's data are fitted by columns over the planes and bands: the amplitudes'
responses, and the model's derivatives in the fields. Gram and Schmidt's method takes the responses
out of all that follows. "Local" fields, which have a value in each pixel on its own, come first and
are fitted here. They are then taken out too, as the amplitudes were.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dustsep.kernels.functions import exp
from dustsep.kernels.jit import inline
from dustsep.kernels.lanes import Lanes, Scratch, load, repeat, scratch, sqrt, total, where
from dustsep.likelihood.design import Pixels
from dustsep.likelihood.varying.series import BANDS_AT_ONCE, NO_SERIES, Series
from dustsep.model.planes import ONE, Holdings
from dustsep.settings import Array

FLAT_PRECISION = 1.5708  # in a coordinate: 2π/2², which has the volume of the flat prior
CENTRE, HALF_RANGE, IS_RECIPROCAL, MEAN, PRECISION = range(5)

_MAX_STEPS = 80
_ENOUGH = 1e-3  # of χ² left in a pixel; the last step, which is not evaluated, takes most of it
_REACH = 0.6  # of one step, in a coordinate
_HELD = 1e30


class Model(NamedTuple):
    """What is the same in every pixel."""

    matrix: Array  # (component, band), as `SkyModel.matrix`; the rows in `series` are not used
    gain: Array
    free: int  # the number of amplitudes, in all planes
    amplitudes: Array  # this and the next are as in `Holdings`
    known: Array
    slots: Array  # each component's place among those in `series`, or -1
    series: Series
    degree: int  # one more than the highest order in the series
    priors: Array  # (local field, 5): its `SkyField.line`, and its Gaussian prior

    @classmethod
    def of(
        cls,
        matrix: Array,
        holdings: Holdings,
        series: Series = NO_SERIES,
        gain: Array | float = 1.0,
        priors: Sequence[tuple[float, ...]] = (),
    ) -> "Model":
        """Return the model of a mixing matrix. With no `series`, it is the same in every pixel."""
        slots = np.full(len(matrix), -1)
        slots[series.rows] = np.arange(len(series.rows))
        return cls(
            np.ascontiguousarray(matrix),
            gain * np.ones(matrix.shape[1]),
            len(holdings.amplitudes),
            holdings.amplitudes,
            holdings.known,
            slots,
            series,
            max(2, int(series.orders.max(initial=0)) + 1),
            np.array(priors, float).reshape(-1, 5),
        )


class Work(NamedTuple):
    """The room for one group of pixels. Columns are the amplitudes, the fields, and the data."""

    whitener: Scratch  # (plane, plane, band): the lower triangle that makes a band's noise white
    data: Scratch  # (plane, band), less what is known and has no field
    sources: Scratch  # (plane, component): amplitudes, templates and the constant
    amplitudes: Scratch
    coordinates: Scratch  # by field
    responses: Scratch  # (component in the series, band)
    slopes: Scratch  # by band
    polynomials: Scratch  # (field, order, value and slope)
    basis: Scratch  # by term
    columns: Scratch  # (column, plane, band)
    upper: Scratch  # (amplitude and then local field, `stride` columns): the triangular factor
    gram: Scratch  # (field and then data, the same): products of the projected columns
    steps: Scratch  # by local field: the Gauss-Newton step, or elsewhere any solution
    search: Scratch  # (whether it is held, its best value and its step; local field)
    stride: int
    is_coupled: bool  # whether the noise of one plane is correlated with another's


@inline
def dot(first: Scratch, at: int, second: Scratch, other: int, count: int) -> Lanes:
    """Return the sum of products of two runs of lanes."""
    even = odd = repeat(0.0)
    for i in range(0, count - 1, 2):
        even += first[at + i] * second[other + i]
        odd += first[at + i + 1] * second[other + i + 1]
    if count % 2:
        even += first[at + count - 1] * second[other + count - 1]
    return even + odd


@inline
def clipped(value: Lanes) -> Lanes:
    """Return each lane moved inside -1 to 1."""
    return where(value > 1.0, 1.0, where(value < -1.0, -1.0, value))


@inline
def _decorrelate(pixels: Pixels, start: int, band: int, whitener: Scratch) -> None:
    """Multiply a diagonal whitener by the inverse root of two or three planes' correlations."""
    planes, _, bands, _, block = pixels.planes.shape
    pairs = pixels.correlations.shape[2]
    at = ((start - start % block) * bands + block * band) * pairs + start % block
    first, second = whitener[band], whitener[(planes + 1) * bands + band]
    correlation = load(pixels.correlations, at)
    scale = 1.0 / sqrt(1.0 - correlation * correlation)
    whitener[planes * bands + band] = 0.0 - scale * correlation * first
    whitener[(planes + 1) * bands + band] = scale * second
    if planes == 3:
        on_first = load(pixels.correlations, at + block)
        on_second = (load(pixels.correlations, at + 2 * block) - on_first * correlation) * scale
        last = 1.0 / sqrt(1.0 - on_first * on_first - on_second * on_second)
        whitener[6 * bands + band] = last * (on_second * scale * correlation - on_first) * first
        whitener[7 * bands + band] = 0.0 - last * on_second * scale * second
        whitener[8 * bands + band] *= last


@inline
def read(pixels: Pixels, model: Model, start: int, work: Work) -> None:
    """Take a group's weights, templates and data."""
    (planes, blocks, bands, _, block), rows = pixels.planes.shape, len(model.matrix)
    first_known = rows - model.known.shape[1]
    for plane in range(planes):
        for index, row in enumerate(model.known[plane]):
            work.sources[plane * rows + first_known + index] = (
                repeat(1.0 * (row == ONE))
                if row < 0
                else load(pixels.maps, row * pixels.maps.shape[1] + start)
            )
        first = (plane * blocks * block + start - start % block) * 2 * bands + start % block
        for band in range(bands):
            value = load(pixels.planes, first + 2 * block * band)
            for row in range(first_known, rows):
                if model.slots[row] < 0:
                    value -= work.sources[plane * rows + row] * model.matrix[row, band]
            work.data[plane * bands + band] = value
            work.whitener[plane * (planes + 1) * bands + band] = sqrt(
                load(pixels.planes, first + (2 * band + 1) * block)
            )
    for band in range(bands if work.is_coupled else 0):
        _decorrelate(pixels, start, band, work.whitener)


@inline
def _polynomials(model: Model, work: Work) -> None:
    for field in range(len(model.series.owners)):
        x, at, table = work.coordinates[field], 2 * field * model.degree, work.polynomials
        table[at], table[at + 1], table[at + 2], table[at + 3] = (
            repeat(1.0),
            repeat(0.0),
            x,
            repeat(1.0),
        )
        for n in range(at + 4, at + 2 * model.degree, 2):
            table[n] = 2.0 * x * table[n - 2] - table[n - 4]
            table[n + 1] = 2.0 * (table[n - 2] + x * table[n - 1]) - table[n - 3]


@inline
def _sum_series(model: Model, slot: int, by: int, work: Work, out: Scratch, at: int) -> None:
    """Sum one component's series for each band; or, unless `by` is -1, its slope in that field."""
    series, bands, sums = model.series, len(model.gain), scratch(BANDS_AT_ONCE)
    terms = range(series.edges[slot], series.edges[slot + 1])
    for term in terms:
        product = repeat(1.0)
        for field in range(len(series.owners)):
            if series.owners[field] == slot:
                place = 2 * (field * model.degree + series.orders[term, field])
                product *= work.polynomials[place + (field == by)]
        work.basis[term] = product
    for first in range(0, bands, BANDS_AT_ONCE):
        for i in range(BANDS_AT_ONCE):
            sums[i] = repeat(0.0)
        for term in terms:
            for i in range(BANDS_AT_ONCE):
                sums[i] += work.basis[term] * series.coefficients[term, first + i]
        for i in range(BANDS_AT_ONCE):
            if first + i < bands:
                out[at + first + i] = sums[i]


@inline
def _whiten(model: Model, work: Work, at: int) -> None:
    """Bring the column that starts at a place into units of the noise."""
    planes, bands, columns = len(model.known), len(model.gain), work.columns
    for plane in range(planes - 1, -1, -1):
        own, factors = at + plane * bands, plane * planes * bands
        for band in range(bands):
            columns[own + band] *= work.whitener[factors + plane * bands + band]
        for other in range(plane if work.is_coupled else 0):
            for band in range(bands):
                columns[own + band] += (
                    columns[at + other * bands + band]
                    * work.whitener[factors + other * bands + band]
                )


@inline
def _fill_columns(model: Model, work: Work) -> None:
    """Fill the columns of the amplitudes and of the data."""
    series, planes, bands, columns = model.series, len(model.known), len(model.gain), work.columns
    rows, length = len(model.matrix), planes * bands
    data = (model.free + len(series.owners)) * length
    _polynomials(model, work)
    for i in range(length):
        columns[data + i] = work.data[i]
    for slot, row in enumerate(series.rows):
        _sum_series(model, slot, -1, work, work.responses, slot * bands)
        for band in range(bands):
            work.responses[slot * bands + band] = value = (
                exp(work.responses[slot * bands + band]) - series.offsets[slot, band]
            ) * model.gain[band]
            for plane in range(planes if row >= rows - model.known.shape[1] else 0):
                columns[data + plane * bands + band] -= value * work.sources[plane * rows + row]
    _whiten(model, work, data)
    for i in range(model.free):
        plane, row = model.amplitudes[i, 0], model.amplitudes[i, 1]
        slot = model.slots[row]
        for other in range(
            0 if work.is_coupled else plane, planes if work.is_coupled else plane + 1
        ):
            own, factors = i * length + other * bands, (other * planes + plane) * bands
            for band in range(bands):
                value = (
                    repeat(model.matrix[row, band])
                    if slot < 0
                    else work.responses[slot * bands + band]
                )
                columns[own + band] = value * work.whitener[factors + band]


@inline
def _fill_field(model: Model, work: Work, field: int) -> None:
    """Fill a field's column, once the amplitudes are known."""
    series, planes, bands = model.series, len(model.known), len(model.gain)
    slot, at = series.owners[field], (model.free + field) * planes * bands
    _sum_series(model, slot, field, work, work.slopes, 0)
    for band in range(bands):
        work.slopes[band] *= (
            work.responses[slot * bands + band] + series.offsets[slot, band] * model.gain[band]
        )
    for plane in range(planes):
        source = work.sources[plane * len(model.matrix) + series.rows[slot]]
        for band in range(bands):
            work.columns[at + plane * bands + band] = work.slopes[band] * source
    _whiten(model, work, at)


@inline
def substitute(work: Work, first: int, last: int, values: Scratch) -> None:
    """Solve the triangular system between two rows for `values`, which start at 0, in place."""
    for i in range(last - 1, first - 1, -1):
        value = values[i - first]
        for j in range(i + 1, last):
            value -= work.upper[i * work.stride + j] * values[j - first]
        values[i - first] = value / work.upper[i * work.stride + i]


@inline
def planes_of(model: Model, work: Work, amplitude: int) -> tuple[int, int]:
    """Return the first plane of an amplitude's column, and one past its last. It is 0 elsewhere."""
    plane = model.amplitudes[amplitude, 0]
    return (0, len(model.known)) if work.is_coupled else (plane, plane + 1)


@inline
def _take_out(model: Model, work: Work, amplitude: int, column: int) -> None:
    """Take an amplitude's column, which has length 1, out of a later one."""
    bands, columns = len(model.gain), work.columns
    (first, last), length = planes_of(model, work, amplitude), len(model.known) * bands
    own, other = amplitude * length + first * bands, column * length + first * bands
    share = dot(columns, own, columns, other, (last - first) * bands)
    work.upper[amplitude * work.stride + column] = share
    for i in range((last - first) * bands):
        columns[other + i] -= share * columns[own + i]


@inline
def _project(model: Model, work: Work) -> None:
    """Solve for the amplitudes, take the responses out of the other columns, and fill `gram`."""
    bands, free, columns, upper = len(model.gain), model.free, work.columns, work.upper
    size, length = len(model.series.owners) + 1, len(model.known) * bands
    for i in range(free):
        first, last = planes_of(model, work, i)
        own, count = i * length + first * bands, (last - first) * bands
        upper[i * work.stride + i] = norm = sqrt(dot(columns, own, columns, own, count))
        scale = 1.0 / norm
        for j in range(count):
            columns[own + j] *= scale
        for j in range(i + 1, free + 1):
            if j == free or model.amplitudes[j, 0] < last:
                _take_out(model, work, i, j if j < free else free + size - 1)
        work.amplitudes[i] = upper[i * work.stride + free + size - 1]
    substitute(work, 0, free, work.amplitudes)
    for i in range(free):
        work.sources[model.amplitudes[i, 0] * len(model.matrix) + model.amplitudes[i, 1]] = (
            work.amplitudes[i]
        )
    for field in range(size - 1):
        _fill_field(model, work, field)
        for i in range(free):
            _take_out(model, work, i, free + field)
    for i in range(size):
        for j in range(i, size):
            work.gram[i * size + j] = dot(
                columns, (free + i) * length, columns, (free + j) * length, length
            )


@inline
def prior_terms(model: Model, field: int, coordinate: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """A local field's Gaussian prior: its part of χ², its pull and its precision in the coordinate."""
    prior = model.priors[field]
    value, slope = prior[CENTRE] + prior[HALF_RANGE] * coordinate, repeat(prior[HALF_RANGE])
    if prior[IS_RECIPROCAL]:
        value = 1.0 / value
        slope = slope * (0.0 - value * value)
    gap = prior[MEAN] - value
    return (
        prior[PRECISION] * gap * gap,
        prior[PRECISION] * gap * slope,
        prior[PRECISION] * slope * slope,
    )


@inline
def factorise_locals(model: Model, work: Work, damping: Lanes) -> Lanes:
    """Extend the triangular factor by the local fields, fill `steps`, and return the saving in χ².

    Where `search` starts with a 1 for a field, it is held.
    """
    free, size, count = model.free, len(model.series.owners) + 1, len(model.priors)
    upper, stride, saving = work.upper, work.stride, repeat(0.0)
    for i in range(count):
        _, pull, precision = prior_terms(model, i, work.coordinates[i])
        scale = precision = (
            where(precision > 0.0, precision, FLAT_PRECISION) + work.search[i] * _HELD + damping
        )
        for j in range(i, size):
            value = work.gram[i * size + j] + (precision if j == i else repeat(0.0))
            value += pull if j == size - 1 else repeat(0.0)
            for k in range(free, free + i):
                value -= upper[k * stride + free + i] * upper[k * stride + free + j]
            scale = 1.0 / sqrt(value) if j == i else scale
            upper[(free + i) * stride + free + j] = value * scale
        work.steps[i] = upper[(free + i) * stride + free + size - 1]
        saving += work.steps[i] * work.steps[i]
    substitute(work, free, free + count, work.steps)
    return saving


@inline
def _bounded_step(model: Model, work: Work) -> Lanes:
    """As `factorise_locals`, holding each field that is on a bound and would go past it."""
    count, size, saving = len(model.priors), len(model.series.owners) + 1, repeat(0.0)
    for i in range(count):
        work.search[i] = repeat(0.0)
        work.steps[i] = (
            work.gram[i * size + size - 1] + prior_terms(model, i, work.coordinates[i])[1]
        )
    for attempt in range(count + 1):
        before = after = 0.0
        for i in range(count):
            x, before = work.coordinates[i], before + total(work.search[i])
            is_leaving = (x * x > 1 - 1e-12) & (x * work.steps[i] > 0.0)
            work.search[i] = where(is_leaving, 1.0, work.search[i])
            after += total(work.search[i])
        if attempt and after == before:
            break
        saving = factorise_locals(model, work, repeat(0.0))
    return saving


@inline
def _step_scale(model: Model, work: Work) -> Lanes:
    """The factor that brings `steps` within reach, and keeps it from crossing a bound."""
    scale = repeat(1.0)
    for i in range(len(model.priors)):
        length = where(work.steps[i] > 0.0, work.steps[i], 0.0 - work.steps[i])
        room = 1.0 - where(work.steps[i] > 0.0, work.coordinates[i], 0.0 - work.coordinates[i])
        room = where((room < _REACH) & (room > 1e-9), room, _REACH)
        scale = where(scale * length > room, room / length, scale)
    return scale


@inline
def solve(model: Model, work: Work, moving: Lanes, damping: float) -> tuple[Lanes, Lanes]:
    """Fit the amplitudes, and where `moving` is 1 the local fields, from their `coordinates`.

    This returns χ² with the local priors, and the saving that `steps` would still make. From a
    poor start, `damping` has the strongest fields move first, or a weak one would take their misfit.
    """
    count, size, search = len(model.priors), len(model.series.owners) + 1, work.search
    best, promise, stride, is_detour = repeat(1e300), repeat(0.0), repeat(1.0), repeat(0.0)
    value = saving = repeat(0.0)
    for i in range(count):
        search[count + i] = work.coordinates[i]
    for attempt in range(_MAX_STEPS + 1):
        _fill_columns(model, work)
        _project(model, work)
        value, saving = work.gram[size * size - 1], _bounded_step(model, work)
        for i in range(count):
            value += prior_terms(model, i, work.coordinates[i])[0]
        is_better = (value < best) & (moving > 0.0)
        is_astray = where(is_better, 0.0, moving)  # such a lane must be evaluated at its best again
        # A step along a curved valley climbs its side, and the next may bring it down again.
        is_detour = where(value < 1e300, is_astray * (1.0 - is_detour), 0.0)
        best, promise = where(is_better, value, best), where(is_better, saving, promise)
        stride = where(
            is_better, clipped(2.0 * stride), where(is_detour > 0.0, stride, 0.3 * stride)
        )
        moving = where((promise > _ENOUGH + 1e-9 * best) & (stride > 1e-4), moving, 0.0)
        moving *= 1.0 * (attempt < _MAX_STEPS - 1)
        if not count or total(moving + is_astray) == 0:
            break
        if damping:
            excess = value - 3.0 * len(model.gain) * len(model.known)
            factorise_locals(model, work, where(excess > 0.0, damping * excess, 0.0))
            damping *= 0.1 * (damping > 0.01)
        scale = _step_scale(model, work)
        for i in range(count):
            here, step, own = count + i, 2 * count + i, work.steps[i] * scale
            search[here] = where(is_better, work.coordinates[i], search[here])
            search[step] = where(is_better, own, search[step])
            trial = where(
                is_detour > 0.0, work.coordinates[i] + own, search[here] + stride * search[step]
            )
            work.coordinates[i] = where(moving > 0.0, clipped(trial), search[here])
    return value, where(saving < 10 * (_ENOUGH + 1e-9 * best), saving, 0.0)
