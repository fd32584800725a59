"""Map the components' harmonic coefficients to every band's pixels, and back.

Coefficients are complex, of shape (component, ℓm) in healpy's order. They are scaled by √2 where m
> 0, so that their plain dot product is that of the maps. Maps are in RING order unless a docstring
says otherwise.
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
    """This holds one band at its own beam and nside, as RING maps in the band's unit."""

    window: Array  # beam times pixel window, to the highest band limit
    data: Array  # 0 where the pixel is missing
    weight: Array  # the inverse variance, and 0 where the pixel is missing
    template: Array  # the templates' emission, at unit gain
    region: Array  # true where gains and monopoles are fitted


def scales(lmax: int) -> Array:
    """Return the scale of each coefficient in healpy's order: 1 where m = 0, and √2 where m > 0."""
    return np.where(np.arange(len(harmonics.multipoles(lmax))) > lmax, math.sqrt(2), 1.0)


class BeamGroup:
    """A beam group holds the bands that share one beam and nside, and so can share transforms.

    It needs one spherical harmonic transform for each band or for each component that its bands
    see, whichever are fewer. `members` are its bands' indices, and `data`, `weight`, `template` and
    `region` have shape (member, pixel).
    """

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
        """Return the bands' maps of these coefficients at unit gain, of shape (member, pixel)."""
        alm = (self._combine @ coefficients[:, self._modes].copy().view(float)).view(complex)
        alm *= self._window / self._scales
        return self._spread @ harmonics.to_rings(alm, self.lmax, self.nside, self.threads)

    def add_transpose(self, maps: Array, coefficients: Array) -> None:
        """Apply the transpose of `observe` to `maps`, and add the result to `coefficients`."""
        alm = harmonics.from_rings(self._spread.T @ maps, self.lmax, self.threads)
        alm *= self._window * self._scales
        coefficients[:, self._modes] += (self._combine.T @ alm.view(float)).view(complex)


class System:
    """A system is the linear model from the components' coefficients to all bands' maps.

    `response` is the mixing matrix at unit gain, of shape (band, component). `limits` holds each
    component's band limit, and `precision` is its prior's 1 / C_ℓ, of shape (component, ℓ).
    """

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
        """Return the nside of the band with the finest pixels."""
        return max(group.nside for group in self.groups)

    @property
    def mode_count(self) -> int:
        """Return the number of real unknowns, the sum of (band limit + 1)² over the components."""
        return int(((self.limits + 1) ** 2).sum())

    def zeros(self) -> Array:
        """Return complex coefficients that are all zero, of shape (component, ℓm)."""
        return np.zeros(self.is_free.shape, complex)

    def signals(self, coefficients: Array) -> list[Array]:
        """Return each beam group's maps of the templates plus the components, at unit gain."""
        return [group.template + group.observe(coefficients) for group in self.groups]

    def white_noise(self, random: np.random.Generator) -> Array:
        """Draw coefficients with a standard normal value for each real unknown, and 0 elsewhere."""
        noise = random.standard_normal((len(self.limits), 2 * len(self.ell))).view(complex)
        noise.imag[:, : self.lmax + 1] = 0
        return noise * self.is_free

    def maps(self, coefficients: Array, fwhm_arcmin: Sequence[float], nside: int) -> Array:
        """Return the components' NESTED maps, as float32 of shape (component, pixel).

        Each is smoothed by the pixel window and by its own Gaussian beam from `fwhm_arcmin`.
        """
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
        """Return a NESTED mask that is true where the components cannot be told apart.

        Only the bands at the finest nside count, and in each pixel only those that have data.
        """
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
