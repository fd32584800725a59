"""Each band's response to a component, as a Chebyshev series in that component's fields.

The series is taken through the real bandpasses once, so the pixel pass needs neither them nor the law.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from dustsep.errors import UserError
from dustsep.model.sky_model import SkyModel
from dustsep.model.variation import SkyField
from dustsep.settings import Array

BANDS_AT_ONCE = 4

_FIRST_NODES, _MAX_NODES, _MAX_POINTS = 8, 64, 20_000
_NEGLIGIBLE = 1e-9  # of a response
_TOLERABLE = 1e-4  # where a law has corners, and the series never gets to that
_FAINTEST, _LEAST_WEIGHT = 1e-100, 1e-3
# In shares of the largest response. A bandpass with negative wings can read 0 or less.
_OFFSETS = (0.0, 1e-6, 1e-3, 1.0, 30.0)


class Series(NamedTuple):
    """The series of the components that have fields, one after another, at unit gain."""

    rows: Array  # each of these components' row in the mixing matrix
    edges: Array  # the first term of each, and the end of the last
    owners: Array  # for each field, its component among these
    orders: Array  # (term, field): of the Chebyshev polynomials whose product is the term
    coefficients: Array  # (term, band), padded to a multiple of `BANDS_AT_ONCE`
    offsets: Array  # (component, band): the series is of ln(response + offset)


_NONE = np.zeros(0, int)
NO_SERIES = Series(
    _NONE, np.zeros(1, int), _NONE, _NONE.reshape(0, 0), np.zeros((0, 0)), np.zeros((0, 0))
)


def _table(sky: SkyModel, vector: Array, fields: Sequence[SkyField], shape: list[int]) -> Array:
    """The responses at a grid of Chebyshev nodes, over (*shape, band)."""
    meshes = np.meshgrid(*map(chebyshev.chebpts1, shape), indexing="ij")
    vectors = np.tile(vector, (meshes[0].size, 1))
    for field, mesh in zip(fields, meshes, strict=True):
        vectors[:, field.place] = field.values(mesh.ravel())
    row = sky.order.index(fields[0].parameter.owner)
    return sky.responses(vectors)[:, row, : sky.main_count].reshape(*shape, -1)


@cache
def _to_series(count: int) -> Array:
    return np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(count), count - 1))


def _coefficients(table: Array) -> Array:
    for axis, count in enumerate(table.shape[:-1]):
        table = np.moveaxis(np.tensordot(_to_series(count), table, (1, axis)), 0, axis)
    return table


def _tails(sizes: Array) -> Array:
    """The largest of the last terms along each field's axis, over (field, band)."""
    axes = tuple(range(sizes.ndim - 1))
    return np.array([np.take(sizes, [-2, -1], axis).max(axis=axes) for axis in axes])


def _best_series(table: Array, matters: Array) -> tuple[Array, Array, Array]:
    """The terms, their sizes and the offsets, with each band's offset such that its series is shortest.

    `matters` is the response, in each band, against which an error there is measured.
    """
    axes, found = tuple(range(table.ndim - 1)), []
    lowest, highest = table.min(axis=axes), np.abs(table).max(axis=axes)
    for share in _OFFSETS:
        offset = share * highest - 2 * np.minimum(lowest, 0) + _FAINTEST
        terms = _coefficients(np.log(table + offset))
        weight = np.clip((highest + offset) / matters, _LEAST_WEIGHT, 1) + offset / matters
        found.append((terms, np.abs(terms) * weight, offset))
        if _tails(found[0][1]).max() <= _NEGLIGIBLE:
            return found[0]
    errors = np.maximum([_tails(sizes).max(axis=0) for _, sizes, _ in found], _NEGLIGIBLE)
    terms, sizes, offsets = (
        np.choose(errors.argmin(axis=0), each) for each in zip(*found, strict=True)
    )
    return terms, sizes, offsets


def _fitted(sky: SkyModel, vector: Array, fields: Sequence[SkyField]) -> tuple[Array, Array, Array]:
    """One component's orders, coefficients and offsets, with as many terms as it needs."""
    shape, noise = [_FIRST_NODES] * len(fields), sky.band_weights[: sky.main_count] ** -0.5
    advice = f"Narrow the `bounds` of {' and '.join(each.parameter.name for each in fields)}."
    while True:
        if not np.isfinite(table := _table(sky, vector, fields, shape)).all():
            raise UserError(f"a law is not finite everywhere within its bounds. {advice}")
        terms, sizes, offsets = _best_series(
            table, noise * np.quantile((np.abs(table) / noise).max(axis=-1), 0.1) + _FAINTEST
        )
        tails = _tails(sizes).max(axis=1)
        worst = int(tails.argmax())
        if (
            tails[worst] < _NEGLIGIBLE
            or shape[worst] == _MAX_NODES
            or 2 * np.prod(shape) > _MAX_POINTS
        ):
            break
        shape[worst] *= 2
    if tails[worst] > _TOLERABLE:
        raise UserError(
            f"a law changes too abruptly within its bounds to vary over the sky. {advice}"
        )
    is_kept = sizes.max(axis=-1) > _NEGLIGIBLE
    return np.argwhere(is_kept), terms[is_kept], offsets


def response_series(sky: SkyModel, vector: Array, fields: Sequence[SkyField]) -> Series:
    """Return the series in the fields' coordinates, with every other parameter as in `vector`."""
    names = list(dict.fromkeys(each.parameter.owner for each in fields))
    owners = np.array([names.index(each.parameter.owner) for each in fields])
    orders, coefficients, offsets = [], [], []
    for index in range(len(names)):
        places = np.flatnonzero(owners == index).tolist()
        own, terms, offset = _fitted(sky, vector, [fields[place] for place in places])
        orders.append(np.zeros((len(own), len(fields)), int))
        orders[-1][:, places] = own
        coefficients.append(np.pad(terms, ((0, 0), (0, -len(offset) % BANDS_AT_ONCE))))
        offsets.append(offset)
    return Series(
        np.array([sky.order.index(name) for name in names]),
        np.cumsum([0, *map(len, orders)]),
        owners,
        np.vstack(orders),
        np.ascontiguousarray(np.vstack(coefficients)),
        np.array(offsets),
    )
