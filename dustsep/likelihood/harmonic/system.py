"""From the components' coefficients to every band's pixels, and back.

Coefficients are over (component, ℓm), and scaled by √2 where m > 0, so that their plain dot
product is that of the maps. Maps are in RING order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dustsep.settings import Array
from dustsep.sky import harmonics, sphere

_UNSEEN = 1e-7  # a window is followed down to this


@dataclass(frozen=True, eq=False)
class NativeBand:
    window: Array  # beam times pixel window, to the highest band limit
    data: Array  # 0 where missing
    weight: Array  # likewise
    template: Array  # the templates' emission, at unit gain
    region: Array  # where gains and monopoles are fitted


def scales(lmax: int) -> Array:
    return np.where(np.arange(len(harmonics.multipoles(lmax))) > lmax, math.sqrt(2), 1.0)


class BeamGroup:
    """Bands with one beam and nside. They need no more transforms than they see components."""

    def __init__(
        self, bands: Sequence[NativeBand], members: list[int], response: Array, threads: int
    ) -> None:
        own = [bands[index] for index in members]
        window = bands[members[0]].window
        self.members = members
        self.threads = threads
        self.nside = sphere.nside_of(own[0].data)
        self.data, self.weight, self.template, self.region = (
            np.array([getattr(band, name) for band in own])
            for name in ("data", "weight", "template", "region")
        )
        ell = harmonics.multipoles(len(window) - 1)
        self.lmax = int(np.flatnonzero(np.abs(window) > _UNSEEN)[-1])
        self._modes = (
            slice(None) if self.lmax == len(window) - 1 else np.flatnonzero(ell <= self.lmax)
        )
        self._window, self._scales = window[ell[self._modes]], scales(self.lmax)
        seen = response[members].any(axis=0)
        self._spread, self._combine = np.eye(len(members)), response[members]
        if 0 < seen.sum() < len(members):
            self._spread = response[members][:, seen]
            self._combine = np.eye(seen.size)[seen]

    def observe(self, coefficients: Array) -> Array:
        """The bands' maps at unit gain."""
        alm = (self._combine @ coefficients[:, self._modes].copy().view(float)).view(complex)
        alm *= self._window / self._scales
        return self._spread @ harmonics.to_rings(alm, self.lmax, self.nside, self.threads)

    def add_transpose(self, maps: Array, coefficients: Array) -> None:
        alm = harmonics.from_rings(self._spread.T @ maps, self.lmax, self.threads)
        alm *= self._window * self._scales
        coefficients[:, self._modes] += (self._combine.T @ alm.view(float)).view(complex)


class System:
    """`precision` is each component's prior over ℓ, and `limits` their band limits."""

    def __init__(
        self,
        bands: Sequence[NativeBand],
        response: Array,
        limits: Array,
        precision: Array,
        threads: int = 1,
    ) -> None:
        self.response = response
        self.limits = limits
        self.precision = precision
        self.threads = threads
        self.windows = np.array([band.window for band in bands])
        self.lmax = self.windows.shape[1] - 1
        self.ell = harmonics.multipoles(self.lmax)
        self.is_free, self.prior = self.ell <= limits[:, None], precision[:, self.ell]
        sharing: dict[tuple[int, bytes], list[int]] = {}
        for index, band in enumerate(bands):
            sharing.setdefault((len(band.data), band.window.tobytes()), []).append(index)
        self.groups = [BeamGroup(bands, members, response, threads) for members in sharing.values()]

    @property
    def nside(self) -> int:
        """Of the finest band."""
        return max(group.nside for group in self.groups)

    @property
    def mode_count(self) -> int:
        return int(((self.limits + 1) ** 2).sum())

    def zeros(self) -> Array:
        return np.zeros(self.is_free.shape, complex)

    def signals(self, coefficients: Array) -> list[Array]:
        """Each group's sky at unit gain."""
        return [group.template + group.observe(coefficients) for group in self.groups]

    def white_noise(self, random: np.random.Generator) -> Array:
        noise = random.standard_normal((len(self.limits), 2 * len(self.ell))).view(complex)
        noise.imag[:, : self.lmax + 1] = 0
        return noise * self.is_free

    def maps(self, coefficients: Array, fwhm_arcmin: Sequence[float], nside: int) -> Array:
        """NESTED maps, each with its own Gaussian beam and the pixel window."""
        beams = np.array([harmonics.gaussian_beam(width, self.lmax) for width in fwhm_arcmin])
        alm = (
            coefficients
            * (beams * harmonics.pixel_window(nside, self.lmax))[:, self.ell]
            / scales(self.lmax)
        )
        return np.array(
            [harmonics.synthesise(row, self.lmax, nside, self.threads) for row in alm], np.float32
        )

    def holes(self) -> Array:
        """The NESTED pixels where the finest bands present cannot tell the components apart."""
        nside = self.nside
        groups = [group for group in self.groups if group.nside == nside]
        present = np.vstack([group.weight > 0 for group in groups])
        rows = np.vstack(
            [
                self.response[g.members] * np.sqrt(g.weight.mean(axis=1, keepdims=True))
                for g in groups
            ]
        )
        frame, values, _ = np.linalg.svd(
            rows / np.maximum(np.linalg.norm(rows, axis=0), 1e-300), full_matrices=False
        )
        frame = frame[:, values > 1e-9]
        partial = np.flatnonzero(~present.all(axis=0))
        holes = np.zeros(present.shape[1], bool)
        for part in sphere.chunks(len(partial), 1 << 16):
            kept = np.einsum(
                "bp,bi,bj->pij", present[:, partial[part]], frame, frame, optimize=True
            )
            holes[partial[part]] = np.linalg.eigvalsh(kept)[:, 0] < _UNSEEN
        return sphere.to_nested(holes)
