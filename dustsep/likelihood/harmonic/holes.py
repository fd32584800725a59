"""Give the preconditioner the few modes in each hole that the bands around it can barely see.

A band-limited sky can hide almost wholly in a hole that is several beams wide, and conjugate
gradients find such modes one by one. So each hole gets a small dense problem, whose unknowns are
the preconditioner's own maps on the hole and its rim. Its normal matrix is that of a whole sky with
the rim's depths, which is a sum of Legendre polynomials, less the terms of the missing pixels. The
modes that lose most of their weight are then added back by their inverse weight, with no transform.

Q and U are taken as one complex map, Q + iU, whose noise is round.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dustsep.likelihood.harmonic.bands import NativeBand
from dustsep.likelihood.harmonic.system import Sensitivity, System
from dustsep.settings import Array
from dustsep.sky import sphere

_WEAK = 0.05  # a pixel is in a hole if some blend of the components keeps less of its weight
_FEWEST_PIXELS = 4  # a smaller hole hides nothing
_MOST_UNKNOWNS = 3000  # a larger hole is left to the iterations
_RIM = 1  # in pixels
_SPANNED = 1e-4  # of the largest eigenvalue, below which a blend of the unknowns is no sky at all
_LEAST_KEPT = 1e-6  # the sums over pixels are no nearer than this to the integrals
_MOST_KEPT = 0.5  # the pixels' own blocks serve a mode that keeps more of its weight
_STEPS_PER_WAVE = 40  # in the table of angles, at the band limit


class Hole(NamedTuple):
    """A hole has its RING `pixels`, rim included, and each band's weight there over its mean.

    `modes` has a row for each (component, pixel). Its product with its adjoint joins the inverse.
    """

    pixels: Array
    depths: Array
    modes: Array

    def correction(self, maps: Array) -> Array:
        """Return what the modes add in the hole's pixels, given maps (plane, component, pixel)."""
        own = maps[..., self.pixels]
        values = own[0] + 1j * own[1] if len(own) == 2 else own[0]
        added = self.modes @ (values.ravel() @ self.modes.conj())
        return np.reshape([added.real, added.imag][: len(own)], own.shape)


def _patches(is_hole: Array, most: int) -> list[Array]:
    """Return the NESTED pixels of each hole with its rim, if there are no more than `most`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    kept, grid = is_hole.copy(), sphere.grid(sphere.nside_of(is_hole))
    for _ in range(_RIM):
        pixels = np.flatnonzero(kept)
        for part in sphere.chunks(len(pixels)):
            around = grid.neighbors(pixels[part])
            kept[around[around >= 0]] = True
    pixels, pairs = np.flatnonzero(kept), sphere.neighbour_pairs(kept)
    links = coo_array((np.ones(pairs.shape[1], bool), pairs), (len(pixels),) * 2)
    labels = connected_components(links, directed=False)[1]
    patches = np.split(pixels[np.argsort(labels, kind="stable")], np.bincount(labels).cumsum()[:-1])
    return [each for each in patches if len(each) <= most and is_hole[each].sum() >= _FEWEST_PIXELS]


def _zonal_table(cosines: Array, lmax: int, spin: int) -> Array:
    """Return (2ℓ + 1) / 4π times Wigner's d_ss(θ) / cos^2s(θ / 2), of shape (θ, ℓ).

    For spin 0 those are the Legendre polynomials.
    """
    table = np.zeros((lmax + 2, len(cosines)))
    table[spin] = 1
    for ell in range(spin, lmax):
        rising = (2 * ell + 1) * ((ell + 1) * cosines - spin**2 / max(ell, 1)) * table[ell]
        falling = (ell + 1) * (ell**2 - spin**2) / max(ell, 1) * table[ell - 1]
        table[ell + 1] = (rising - falling) / ((ell + 1) ** 2 - spin**2)
    return table[:-1].T * (2 * np.arange(lmax + 1) + 1) / (4 * math.pi)


def _angles_between(first: Array, second: Array) -> Array:
    return np.arccos(np.clip(first @ second.T, -1, 1))


def _tangents(directions: Array) -> Array:
    """Return the complex unit vector (e_θ + i e_φ) / √2 at each direction."""
    east = np.cross([0, 0, 1], directions)
    east /= np.linalg.norm(east, axis=1, keepdims=True)
    return (np.cross(east, directions) + 1j * east) / math.sqrt(2)


class _Correlations:
    """This turns spectra into a field's correlations, between points up to `reach` radians apart."""

    def __init__(self, lmax: int, spin: int, reach: float) -> None:
        steps = 8 + int(_STEPS_PER_WAVE * reach * lmax / (2 * math.pi))
        self._spin, self._angles = spin, np.linspace(0, reach, steps)
        self._table = _zonal_table(np.cos(self._angles), lmax, spin)

    def between(self, spectra: Array, first: Array, second: Array) -> Array:
        """Return those of `spectra` (ℓ, ...) between unit vectors, as (..., first, second)."""
        from scipy.interpolate import CubicSpline

        spline = CubicSpline(self._angles, np.tensordot(self._table, spectra, 1))
        values = np.moveaxis(spline(_angles_between(first, second)), (0, 1), (-2, -1))
        if not self._spin:
            return values
        return values * (_tangents(first) @ _tangents(second).conj().T) ** self._spin


def _hole(
    bands: Sequence[NativeBand], sensitivity: Sensitivity, frames: Array, nested: Array
) -> Hole:
    field, nside, totals = sensitivity.field, sensitivity.nside, sensitivity.total_weights
    pixels = sphere.grid(nside).nest2ring(nested)
    nodes, size = sphere.grid(nside).pix2vec(nested), len(nested) * frames.shape[-1]
    depths, gaps = np.ones(frames.shape[1]), {}
    for index in map(int, np.flatnonzero(totals)):
        band = bands[index]
        own = sphere.grid(band.nside).nest2ring(np.unique(nested // (nside // band.nside) ** 2))
        weight = band.weight[field.planes_in(band.stokes), own]
        present = weight.all(axis=0)
        usual = float(np.median(weight[:, present])) if present.any() else 0.0
        depths[index] = usual * band.weight.shape[1] / totals[index]
        if usual and not present.all():
            gaps[index] = sphere.grid(band.nside, "RING").pix2vec(own[~present])
    reach = max(_angles_between(nodes, each).max() for each in (nodes, *gaps.values()))
    correlations = _Correlations(len(frames) - 1, field.spin, reach)
    whole = correlations.between(frames.swapaxes(1, 2) * depths @ frames, nodes, nodes)
    values, vectors = np.linalg.eigh(whole.swapaxes(1, 2).reshape(size, size))
    is_spanned = values > _SPANNED * values[-1]
    basis = vectors[:, is_spanned] / np.sqrt(values[is_spanned])
    kept = np.eye(basis.shape[1], dtype=basis.dtype)
    for index, missing in gaps.items():
        seen = correlations.between(frames[:, index], missing, nodes).swapaxes(0, 1)
        lost = seen.reshape(len(missing), size) @ basis
        kept -= depths[index] * 4 * math.pi / bands[index].weight.shape[1] * (lost.conj().T @ lost)
    shares, vectors = np.linalg.eigh(kept)
    is_hidden = shares < _MOST_KEPT
    boosts = np.maximum(1 / np.maximum(np.abs(shares[is_hidden]), _LEAST_KEPT) - 1, 0)
    modes = basis @ vectors[:, is_hidden] * np.sqrt(boosts)
    return Hole(pixels, depths, modes.astype(np.complex64 if field.spin else np.float32))


def find_holes(system: System, sensitivity: Sensitivity, frames: Array) -> list[Hole]:
    """Return a field's holes, or none if E and B have different priors.

    `frames` takes the preconditioner's maps to the rows of `Sensitivity.whitened`, and has shape
    (ℓ, row, component).
    """
    if not np.array_equal(sensitivity.precision[0], sensitivity.precision[-1]):
        return []
    is_hole = system.holes(sensitivity, _WEAK)[:: (system.nside // sensitivity.nside) ** 2]
    patches = _patches(is_hole, _MOST_UNKNOWNS // frames.shape[-1]) if is_hole.any() else []
    # A hole hides the same modes from any noise, so that is taken as white at its middle ℓ's level.
    frames, colours = frames.copy(), sensitivity.colours.T
    frames[:, : colours.shape[1]] *= np.sqrt(colours / colours[len(colours) // 2])[..., None]
    solve = partial(_hole, system.bands, sensitivity, frames)
    return list(system.share(solve, sorted(patches, key=len)))
