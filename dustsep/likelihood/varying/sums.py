"""The pixel pass for fields: χ² and its derivatives, or each pixel's solution and its sensitivities."""

from typing import NamedTuple

import numpy as np

from dustsep.kernels.functions import add_to
from dustsep.kernels.jit import inline, kernel
from dustsep.kernels.lanes import (
    WIDTH,
    Lanes,
    Scratch,
    has_bits,
    load,
    log,
    repeat,
    scratch,
    store,
    total,
    where,
    zeros,
)
from dustsep.likelihood.design import Pixels, band_spans
from dustsep.likelihood.varying.pixel import (
    FLAT_PRECISION,
    Model,
    Work,
    clipped,
    dot,
    factorise_locals,
    planes_of,
    prior_terms,
    read,
    solve,
    substitute,
)
from dustsep.settings import Array

# The first totals. The gradient and the curvature in the global parameters follow them.
VALUE, CHI2, USED_DOF, LOG_DETERMINANT, TOTALS = range(5)
# For each field in cells, an atom has these, and then its curvature with those fields and the globals.
GRADIENT, NOISE, CURVATURE = range(3)
# How far the globals' curvature is taken. The exact one is for a model that is linear in them.
NO_CURVATURE, GAUSS_NEWTON, EXACT = range(3)


class Globals(NamedTuple):
    """The mixing matrix's derivatives in the parameters that have one value, as in `Mixing`."""

    by_component: Array
    by_band: Array
    spans: Array  # (parameter, 3): its first and last band + 1, and where its column is kept
    per_response: Array  # (component in the series, band): one over its row of the matrix
    curvature: int

    @classmethod
    def of(
        cls, model: Model, by_component: Array, by_band: Array, curvature: int = GAUSS_NEWTON
    ) -> "Globals":
        """Return the kernel's view of the derivatives of a model's matrix."""
        (low, high), varying = band_spans(by_band).T, model.matrix[model.series.rows]
        spans = np.column_stack([low, high, np.cumsum(high - low) - (high - low)])
        per_response = 1 / np.where(varying, varying, np.inf)
        return cls(by_component.copy(), by_band.copy(), spans, per_response, curvature)


class Piece(NamedTuple):
    """A run of pixels. An atom is the part of it that lies in one cell of every field."""

    first: int
    mask: int  # the flag bits of the pixels that are solved
    damping: float  # as `solve` takes it
    atoms: Array  # by pixel
    atom_coordinates: Array  # (atom, field in cells)
    local: Array  # (local field, pixel): where the fit starts, and then where it ends
    amplitudes: Array  # (amplitude, pixel), to be filled
    chi2: Array  # by pixel, likewise


@inline
def _place(model: Model, piece: Piece, offset: int, work: Work, lanes: Array) -> None:
    for field in range(len(model.priors)):
        work.coordinates[field] = load(piece.local, field * piece.local.shape[1] + offset)
    for field in range(piece.atom_coordinates.shape[1]):
        for lane in range(WIDTH):
            lanes[lane] = piece.atom_coordinates[piece.atoms[offset + lane], field]
        work.coordinates[len(model.priors) + field] = load(lanes, 0)


@inline
def _start(model: Model, spans: Array, index: int, plane: int) -> int:
    """Where one plane of a global parameter's column would have band 0."""
    width = spans[index, 1] - spans[index, 0]
    return spans[index, 2] * len(model.known) + plane * width - spans[index, 0]


@inline
def _fill_global(
    model: Model, directions: Globals, work: Work, index: int, columns: Scratch
) -> None:
    planes, bands, series, spans = len(model.known), len(model.gain), model.series, directions.spans
    shares, low, high = directions.by_component[index], spans[index, 0], spans[index, 1]
    for plane in range(planes - 1, -1, -1):
        lever, sources = repeat(0.0), plane * len(shares)
        for row in range(len(shares)):
            if shares[row] and model.slots[row] < 0:
                lever += work.sources[sources + row] * shares[row]
        for band in range(low, high):
            value = lever
            for slot, row in enumerate(series.rows):
                if shares[row]:
                    factor = shares[row] * directions.per_response[slot, band]
                    value += (
                        work.sources[sources + row] * work.responses[slot * bands + band] * factor
                    )
            value *= directions.by_band[index, band]
            columns[_start(model, spans, index, plane) + band] = (
                value * work.whitener[plane * (planes + 1) * bands + band]
            )
            for other in range(plane + 1, planes if work.is_coupled else 0):
                columns[_start(model, spans, index, other) + band] += (
                    value * work.whitener[(other * planes + plane) * bands + band]
                )


@inline
def _with_global(
    model: Model, spans: Array, work: Work, column: int, index: int, columns: Scratch
) -> Lanes:
    """The product of one of `work.columns` with a global parameter's."""
    planes, low, value = len(model.known), spans[index, 0], repeat(0.0)
    first, last = planes_of(model, work, column) if column < model.free else (0, planes)
    for plane in range(first, last):
        at, other = (column * planes + plane) * len(model.gain), _start(model, spans, index, plane)
        value += dot(work.columns, at + low, columns, other + low, spans[index, 1] - low)
    return value


@inline
def _add_residual_coupling(model: Model, directions: Globals, work: Work, index: int) -> None:
    """A changed response also lets the residuals pull on its amplitude. This adds that to `upper`."""
    planes, bands, free, pulls = len(model.known), len(model.gain), model.free, work.steps
    size, spans = len(model.series.owners) + 1, directions.spans
    for i in range(free):
        plane, value = model.amplitudes[i, 0], repeat(0.0)
        for other in range(plane, planes_of(model, work, i)[1]):
            for band in range(spans[index, 0], spans[index, 1]):
                value += (
                    work.columns[((free + size - 1) * planes + other) * bands + band]
                    * work.whitener[(other * planes + plane) * bands + band]
                    * directions.by_band[index, band]
                )
        value *= directions.by_component[index, model.amplitudes[i, 1]]
        for k in range(i):
            value -= work.upper[k * work.stride + i] * pulls[k]
        pulls[i] = value / work.upper[i * work.stride + i]
        work.upper[i * work.stride + free + size + index] -= pulls[i]


@inline
def _add_globals(
    model: Model, directions: Globals, work: Work, columns: Scratch, dots: Scratch
) -> None:
    """Give each global parameter its column, its part of `upper`, and `dots` with the fields and data."""
    free, upper, spans = model.free, work.upper, directions.spans
    size, count, stride = len(model.series.owners) + 1, len(model.priors), work.stride
    for index in range(len(spans)):
        own = free + size + index
        _fill_global(model, directions, work, index, columns)
        for i in range(free if directions.curvature == NO_CURVATURE else 0, free + size):
            value = _with_global(model, spans, work, i, index, columns)
            if i < free:
                upper[i * stride + own] = value
                continue
            for k in range(free, min(i, free + count)):
                value -= upper[k * stride + i] * upper[k * stride + own]
            dots[index * size + i - free] = value
            if i < free + count:
                upper[i * stride + own] = value / upper[i * stride + i]
        if directions.curvature == EXACT:
            _add_residual_coupling(model, directions, work, index)


@inline
def _reduced(model: Model, work: Work, i: int, j: int) -> Lanes:
    """The product of two fields' columns, or of one with the data, once the local ones are taken out."""
    free, size = model.free, len(model.series.owners) + 1
    value = work.gram[min(i, j) * size + max(i, j)]
    for k in range(free, free + len(model.priors)):
        value -= work.upper[k * work.stride + free + i] * work.upper[k * work.stride + free + j]
    return value


@inline
def _variance(work: Work, row: int, last: int, values: Scratch) -> Lanes:
    """The variance of one unknown, when those up to `last` are fitted."""
    result = repeat(0.0)
    for j in range(row, last):
        value = repeat(1.0 * (j == row))
        for k in range(row, j):
            value -= values[k] * work.upper[k * work.stride + j]
        values[j] = value / work.upper[j * work.stride + j]
        result += values[j] * values[j]
    return result


@inline
def _noise_share(model: Model, work: Work, field: int) -> Lanes:
    """The share of a field's curvature that is only noise in its component's amplitudes."""
    row, count, signal = model.series.rows[model.series.owners[field]], 0.0, repeat(1e-300)
    for i in range(model.free):
        if model.amplitudes[i, 1] == row:
            variance = _variance(work, i, model.free + len(model.priors), work.steps)
            count, signal = count + 1, signal + work.amplitudes[i] * work.amplitudes[i] / variance
    return count / signal


@inline
def _add_to_atoms(
    model: Model, work: Work, dots: Scratch, counts: Lanes, atoms: Array, lanes: Array, out: Array
) -> None:
    """The curvature among the fields is kept only on and above its diagonal."""
    count, size, owners = len(model.priors), len(model.series.owners) + 1, model.series.owners
    (fields, terms), is_one_atom, share = out.shape[1:], True, repeat(0.0)
    for atom in atoms:
        is_one_atom &= atom == atoms[0]
    for own in range(fields):
        field = count + own
        if own == 0 or owners[field] != owners[field - 1]:
            share = _noise_share(model, work, field)
        for term in range(terms):
            if term == GRADIENT:
                value = 0.0 - _reduced(model, work, field, size - 1)
            elif term == NOISE:
                value = _reduced(model, work, field, field) * share
            elif term < CURVATURE + own:
                continue
            elif term < CURVATURE + fields:
                value = _reduced(model, work, field, count + term - CURVATURE)
            else:
                value = dots[(term - CURVATURE - fields) * size + field]
            value = where(counts, value, 0.0)
            if is_one_atom:
                out[atoms[0], own, term] += total(value)
            else:
                store(lanes, (own * terms + term) * WIDTH, value)
    for lane in range(0 if is_one_atom else WIDTH):
        for own in range(fields):
            row = out[atoms[lane], own]
            for term in range(terms):
                row[term] += lanes[np.uint64((own * terms + term) * WIDTH + lane)]


@inline
def _add_curvature(
    model: Model,
    directions: Globals,
    work: Work,
    columns: Scratch,
    dots: Scratch,
    counts: Lanes,
    sums: Array,
) -> None:
    size, rows, spans = (
        len(model.series.owners) + 1,
        model.free + len(model.priors),
        directions.spans,
    )
    at, own = TOTALS + len(spans), work.steps
    for i in range(len(spans)):
        add_to(sums, TOTALS + i, where(counts, 0.0 - dots[i * size + size - 1], 0.0))
        if directions.curvature == NO_CURVATURE:
            continue
        for k in range(rows):
            own[k] = work.upper[k * work.stride + model.free + size + i]
        for j in range(i + 1):
            low, high, value = (
                max(spans[i, 0], spans[j, 0]),
                min(spans[i, 1], spans[j, 1]),
                repeat(0.0),
            )
            for plane in range(len(model.known) if high > low else 0):
                first, second = _start(model, spans, i, plane), _start(model, spans, j, plane)
                value += dot(columns, first + low, columns, second + low, high - low)
            for k in range(rows):
                value -= own[k] * work.upper[k * work.stride + model.free + size + j]
            add_to(sums, at, where(counts, value, 0.0))
            at += 1


@inline
def _add_totals(model: Model, work: Work, value: Lanes, counts: Lanes, sums: Array) -> None:
    free, count, size = model.free, len(model.priors), len(model.series.owners) + 1
    used, volume = repeat(0.0), repeat(1.0)
    for i in range(count):
        precision = prior_terms(model, i, work.coordinates[i])[2]
        precision = where(precision > 0.0, precision, FLAT_PRECISION)
        pivot, is_held = work.upper[(free + i) * work.stride + free + i], work.search[i] > 0.0
        used += where(
            is_held, 0.0, 1.0 - precision * _variance(work, free + i, free + count, work.steps)
        )
        volume *= where(is_held, work.gram[i * size + i] + precision, pivot * pivot) / precision
    add_to(sums, VALUE, where(counts, value, 0.0))
    add_to(sums, CHI2, where(counts, work.gram[size * size - 1], 0.0))
    add_to(sums, USED_DOF, where(counts, used, 0.0))
    if count:
        add_to(sums, LOG_DETERMINANT, where(counts, log(volume), 0.0))


@inline
def _describe(model: Model, work: Work, offset: int, details: Array, responses: Array) -> None:
    """Store how the amplitudes and local fields answer to the noise, the cells and the globals."""
    free, count, size = model.free, len(model.priors), len(model.series.owners) + 1
    (rows, columns, pixels), values = details.shape, work.steps
    for column in range(columns):
        source = column + (column >= free + size - 1)  # the data's column is left out
        for i in range(rows):
            values[i] = (
                repeat(1.0 * (i == column))
                if column < rows
                else 0.0 - work.upper[i * work.stride + source]
            )
        substitute(work, 0, free + count, values)
        for i in range(rows):
            store(details, (i * columns + column) * pixels + offset, values[i])
    for index in range(responses.shape[0] * responses.shape[1]):
        store(responses, index * pixels + offset, work.responses[index])


@kernel
def field_pass(
    pixels: Pixels,
    model: Model,
    directions: Globals,
    piece: Piece,
    totals: Array,
    atoms: Array,
    details: Array,
    responses: Array,
) -> None:
    """Solve a piece, and fill `totals` and `atoms`; or, if `totals` is empty, `details` and `responses`.

    The derivatives are of χ²/2, with the amplitudes and the local fields following. `totals` ends with
    the lower triangle of the curvature. `atoms` is over (atom, field in cells, term). `details` is over
    (amplitude or local field, cause, pixel), where the causes are independent unit noises, one for each
    row, then the fields in cells, and then the globals. `responses` is over (component, band, pixel).
    """
    bands, free, series, spans = len(model.gain), model.free, model.series, directions.spans
    size, count, length = len(series.owners) + 1, len(model.priors), len(piece.atoms)
    stride, fits, planes = free + size + len(spans), 1.0 * (len(totals) > 0), len(model.known)
    work = Work(
        zeros(planes * planes * bands),
        scratch(planes * bands),
        zeros(planes * len(model.matrix)),
        scratch(free + 1),
        scratch(size),
        scratch(len(series.rows) * bands),
        scratch(bands),
        scratch(2 * size * model.degree),
        scratch(len(series.orders)),
        scratch((free + size) * planes * bands),
        zeros((free + count) * stride),
        scratch(size * size),
        scratch(free + size),
        zeros(3 * size),
        stride,
        pixels.correlations.shape[2] > 0,
    )
    columns, dots = (
        scratch(planes * (spans[:, 1] - spans[:, 0]).sum() + 1),
        scratch(len(spans) * size + 1),
    )
    lanes, sums = np.empty(WIDTH), np.zeros(len(totals) * WIDTH)
    by_lane = np.zeros(atoms.shape[1] * atoms.shape[2] * WIDTH)
    for offset in range(0, length, WIDTH):
        counts = has_bits(pixels.flags, piece.first + offset, piece.mask)
        if total(where(counts, 1.0, 0.0)) == 0:
            continue
        read(pixels, model, piece.first + offset, work)
        _place(model, piece, offset, work, lanes)
        value, saving = solve(model, work, where(counts, 1.0, 0.0), piece.damping)
        store(piece.chi2, offset, work.gram[size * size - 1])
        for i in range(free):
            store(piece.amplitudes, i * length + offset, where(counts, work.amplitudes[i], 0.0))
        for i in range(count):
            step = where(saving > 0.0, work.steps[i], 0.0) * fits
            store(piece.local, i * length + offset, clipped(work.coordinates[i] + step))
            work.search[i] *= fits  # a value on its bound still has an error
        if len(totals) == 0:
            factorise_locals(model, work, repeat(0.0))
        _add_globals(model, directions, work, columns, dots)
        if len(totals) == 0:
            _describe(model, work, offset, details, responses)
            continue
        _add_totals(model, work, value - saving, counts, sums)
        _add_curvature(model, directions, work, columns, dots, counts, sums)
        _add_to_atoms(
            model, work, dots, counts, piece.atoms[offset : offset + WIDTH], by_lane, atoms
        )
    for index in range(len(totals)):
        totals[index] = total(load(sums, index * WIDTH))
