"""Each band's response to a component, as a Chebyshev series in that component's fields.

The series is taken through the real bandpasses once, so the pixel pass needs neither them nor the law.
"""

from collections.abc import Sequence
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
_FAINTEST = 1e-200


class Series(NamedTuple):
    """The series of the components that have fields, one after another, at unit gain."""

    rows: Array  # each of these components' row in the mixing matrix
    edges: Array  # the first term of each, and the end of the last
    owners: Array  # for each field, its component among these
    orders: Array  # (term, field): of the Chebyshev polynomials whose product is the term
    coefficients: Array  # (term, band), padded to a multiple of `BANDS_AT_ONCE`
    is_log: Array  # (component, band): whether the series is of the response's logarithm


def _table(sky: SkyModel, vector: Array, fields: Sequence[SkyField], shape: list[int]) -> Array:
    """The responses at a grid of Chebyshev nodes, over (*shape, band)."""
    meshes = np.meshgrid(*map(chebyshev.chebpts1, shape), indexing="ij")
    vectors = np.tile(vector, (meshes[0].size, 1))
    for field, mesh in zip(fields, meshes, strict=True):
        vectors[:, field.place] = field.values(mesh.ravel())
    row = sky.order.index(fields[0].parameter.owner)
    return sky.responses(vectors)[:, row, : sky.main_count].reshape(*shape, -1)


def _fitted(sky: SkyModel, vector: Array, fields: Sequence[SkyField]) -> tuple[Array, Array, Array]:
    """One component's orders, coefficients and `is_log`, with as many terms as it needs."""
    shape = [_FIRST_NODES] * len(fields)
    advice = f"Narrow the `bounds` of {' and '.join(each.parameter.name for each in fields)}."
    while True:
        if not np.isfinite(table := _table(sky, vector, fields, shape)).all():
            raise UserError(f"a law is not finite everywhere within its bounds. {advice}")
        flat = table.reshape(-1, table.shape[-1])
        # In each band, the response that has the best band's signal-to-noise where that is least.
        noise = sky.band_weights[: flat.shape[1]] ** -0.5
        least = noise * (np.abs(flat) / noise).max(axis=1).min()
        table[..., np.abs(flat).max(axis=0) < _NEGLIGIBLE * least] = (
            0  # as cold dust in the near infrared
        )
        is_log = (table.reshape(flat.shape) > _FAINTEST).all(axis=0)
        terms = np.log(table, out=table.copy(), where=is_log)
        for axis, count in enumerate(shape):
            basis = np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(count), count - 1))
            terms = np.moveaxis(np.tensordot(basis, terms, (1, axis)), 0, axis)
        sizes = np.abs(
            terms / np.where(is_log, 1, np.maximum(least, np.abs(flat).max(axis=0)) + _FAINTEST)
        ).max(axis=-1)
        tails = [np.take(sizes, [-2, -1], axis).max() for axis in range(len(shape))]
        worst = int(np.argmax(tails))
        if tails[worst] < _NEGLIGIBLE or shape[worst] == _MAX_NODES or 2 * len(flat) > _MAX_POINTS:
            break
        shape[worst] *= 2
    if tails[worst] > _TOLERABLE:
        raise UserError(
            f"a law changes too abruptly within its bounds to vary over the sky. {advice}"
        )
    is_kept = sizes > _NEGLIGIBLE
    return np.argwhere(is_kept), terms[is_kept], np.asarray(is_log)


def response_series(sky: SkyModel, vector: Array, fields: Sequence[SkyField]) -> Series:
    """Return the series in the fields' coordinates, with every other parameter as in `vector`."""
    names = list(dict.fromkeys(each.parameter.owner for each in fields))
    owners = np.array([names.index(each.parameter.owner) for each in fields])
    orders, coefficients, is_log = [], [], []
    for index in range(len(names)):
        places = np.flatnonzero(owners == index).tolist()
        own, terms, logs = _fitted(sky, vector, [fields[place] for place in places])
        orders.append(np.zeros((len(own), len(fields)), int))
        orders[-1][:, places] = own
        coefficients.append(np.pad(terms, ((0, 0), (0, -len(logs) % BANDS_AT_ONCE))))
        is_log.append(logs)
    return Series(
        np.array([sky.order.index(name) for name in names]),
        np.cumsum([0, *map(len, orders)]),
        owners,
        np.vstack(orders),
        np.ascontiguousarray(np.vstack(coefficients)),
        np.array(is_log),
    )
