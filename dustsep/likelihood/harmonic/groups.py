"""Take the components' coefficients to the pixels of bands that share a beam, and back.

A group's "rings" are the few whole RING maps that its transforms make: an array of shape (plane,
map, pixel) for each field. Its bands' maps are mixed from them, a piece at a time.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dustsep.cluster.team import Team
from dustsep.likelihood.harmonic.bands import NativeBand, Piece
from dustsep.likelihood.harmonic.fields import Field, scales
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

UNSEEN = 1e-7  # a window is followed down to this
_PIECE = 1 << 14  # pixels, so that a group's maps of them stay in the processor's cache
_BANDS_PER_TRANSFORM = 8  # whose pixels take as long to weight as one map's pair of transforms


class _Projection:
    """This takes one field's coefficients to the rings of bands that share a window and an nside.

    It needs one spherical harmonic transform for each band or for each component that the bands
    see, whichever are fewer. `response` is their mixing matrix, of shape (band, component), and
    `spread` turns the rings into their maps.
    """

    def __init__(self, field: Field, band: NativeBand, response: Array, threads: int) -> None:
        self.field, self.planes = field, field.planes_in(band.stokes)
        self.nside, self.threads = band.nside, threads
        self._window = band.window_of(field)
        self.lmax = int(np.flatnonzero(np.abs(self._window) > UNSEEN)[-1])
        self._modes: slice | Array = slice(None)
        if self.lmax < len(self._window) - 1:
            self._modes = np.flatnonzero(harmonics.multipoles(len(self._window) - 1) <= self.lmax)
        response = response[:, field.components]
        self._seen = np.flatnonzero(response.any(axis=0))
        self.spread, self._combine = np.eye(len(response)), response[:, self._seen]
        if 0 < len(self._seen) < len(response):
            self.spread, self._combine = self._combine, np.eye(len(self._seen))

    def rings(self, coefficients: Array) -> Array:
        """Return the field's rings."""
        own = self.field.part_of(coefficients)[..., self._modes].take(self._seen, axis=1)
        alm = (self._combine @ np.ascontiguousarray(own).view(float)).view(complex)
        del own
        alm *= self._window[harmonics.multipoles(self.lmax)] / scales(self.lmax)
        return self.field.to_rings(alm, self.lmax, self.nside, self.threads)

    def coefficients(self, rings: Array) -> Array:
        """Apply the transpose of `rings`, for the components and multipoles that the bands see."""
        alm = self.field.from_rings(rings, self.lmax, self.threads)
        alm *= self._window[harmonics.multipoles(self.lmax)] * scales(self.lmax)
        return (self._combine.T @ alm.view(float)).view(complex)

    def subtract(self, part: Array, total: Array) -> None:
        """Subtract a result of `coefficients` from an array of all the coefficients."""
        for place, component in enumerate(self._seen):
            self.field.part_of(total)[:, component][:, self._modes] -= part[:, place]


class BeamGroup:
    """A beam group holds the bands that share their beam, nside and planes, and so transforms.

    `members` are its bands' indices. A band whose noise has a colour is a group by itself.
    """

    def __init__(
        self,
        bands: Sequence[NativeBand],
        members: list[int],
        response: Array,
        fields: Sequence[Field],
        threads: int,
    ) -> None:
        first = bands[members[0]]
        self.members, self.nside, self.stokes = members, first.nside, first.stokes
        self._bands, self._threads = bands, threads
        self._count = sphere.pixel_count(self.nside)
        self._piece_size = _PIECE if first.colour is None else self._count
        self._whole = Piece(bands, members, slice(0, self._count), threads)
        self._projections = [
            _Projection(field, first, response[members], threads)
            for field in fields
            if field.stokes in self.stokes
        ]

    @property
    def cost(self) -> float:
        """Return a number that is about proportional to the time of a sweep over this group."""
        maps = sum(len(each.field.stokes) * each.spread.shape[1] for each in self._projections)
        return self._count * (maps + len(self.stokes) * len(self.members) / _BANDS_PER_TRANSFORM)

    def for_each_piece(self, visit: Callable[[Piece], Array]) -> list[Array]:
        """Return `visit(piece)` for pieces that cover the sky, which the threads share."""
        if self._count <= _PIECE:  # so small that its noise is worth keeping
            return [visit(self._whole)]
        return Team(self._threads).map(
            lambda part: visit(Piece(self._bands, self.members, part, self._threads)),
            sphere.chunks(self._count, self._piece_size),
        )

    def rings(self, coefficients: Array) -> list[Array]:
        """Return the rings of these coefficients."""
        return [each.rings(coefficients) for each in self._projections]

    def blank_rings(self) -> list[Array]:
        """Return rings that are all zero."""
        return [
            np.zeros((len(each.field.stokes), each.spread.shape[1], self._count))
            for each in self._projections
        ]

    def maps(self, rings: list[Array], piece: Piece) -> Array:
        """Return the bands' maps on a piece, at unit gain and of shape (plane, member, pixel)."""
        maps = np.zeros((len(self.stokes), len(self.members), len(range(self._count)[piece.part])))
        for each, own in zip(self._projections, rings, strict=True):
            np.matmul(each.spread, own[..., piece.part], out=maps[each.planes])
        return maps

    def put_transpose(self, maps: Array, piece: Piece, rings: list[Array]) -> None:
        """Overwrite a piece of the rings with the transpose of `maps` applied to these maps."""
        for each, own in zip(self._projections, rings, strict=True):
            own[..., piece.part] = each.spread.T @ maps[each.planes]

    def coefficients(self, rings: list[Array]) -> list[Array]:
        """Apply the transpose of `rings`, and return a part for each field."""
        return [each.coefficients(own) for each, own in zip(self._projections, rings, strict=True)]

    def subtract(self, parts: list[Array], total: Array) -> None:
        """Subtract a result of `coefficients` from an array of all the coefficients."""
        for each, part in zip(self._projections, parts, strict=True):
            each.subtract(part, total)


def beam_groups(
    bands: Sequence[NativeBand], response: Array, fields: Sequence[Field], threads: int
) -> list[BeamGroup]:
    """Return the groups, costliest first, so that ranks which take turns at them wait little."""
    sharing: dict[object, list[int]] = {}
    for index, band in enumerate(bands):
        if band.stokes:
            key = (band.nside, band.stokes, band.window.tobytes()) if band.colour is None else index
            sharing.setdefault(key, []).append(index)
    groups = [BeamGroup(bands, members, response, fields, threads) for members in sharing.values()]
    return sorted(groups, key=lambda group: -group.cost)
