"""Choose the resolution and the estimator of a run's spectra from its settings."""

import math

from dustsep.products.settings import AngularSpectra
from dustsep.products.spectra.estimator import (
    SpectrumEstimator,
    UnresolvedBins,
    highest_multipole,
    usual_lmax,
)
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.prepared import ResolutionGroup

_USUAL_LMAX = 200
# Averaging folds finer scales onto those that are measured. The pixels stay this fine, so that
# the CMB's small-scale E adds only a few percent to its lensing B, whatever the beam.
_NSIDE_PER_MULTIPOLE, _LEAST_AVERAGED_NSIDE = 1.25, 256
_ALIASED_BEAM = 0.1  # at ℓ = 3 nside


def resolution_for(settings: AngularSpectra, nside: int) -> int:
    """Return the nside to which maps at `nside` are averaged for their spectra."""
    needed = _NSIDE_PER_MULTIPOLE * (settings.asked_lmax or _USUAL_LMAX)
    return min(nside, max(_LEAST_AVERAGED_NSIDE, 1 << math.ceil(math.log2(needed))))


def is_aliased(group: ResolutionGroup) -> bool:
    """Return whether the beam lets through scales that are finer than the pixels can hold."""
    return bool(
        harmonics.gaussian_beam(group.fwhm_arcmin or 0, 3 * group.nside)[-1] > _ALIASED_BEAM
    )


def estimator_for(
    settings: AngularSpectra, group: ResolutionGroup, kept: Array, stokes: str, threads: int = 1
) -> SpectrumEstimator:
    """Return the estimator for a group's maps on the boolean mask `kept`, which may be coarser.

    Bins that lie beyond what the pixels and the beam let through are left out.
    """
    nside, lmax = sphere.nside_of(kept), settings.asked_lmax
    limit = min(3 * nside - 1, 2 * max(lmax or 0, _USUAL_LMAX))
    window = harmonics.gaussian_beam(group.fwhm_arcmin or 0, limit)
    if settings.pixel_window:
        window = window * harmonics.pixel_window(nside, limit)
    elif nside < group.nside:
        window = (
            window
            * harmonics.pixel_window(nside, limit)
            / harmonics.pixel_window(group.nside, limit)
        )
    edges = settings.bins and [
        edge for edge in settings.bins if edge <= highest_multipole(window) + 1
    ]
    if not kept.any() or (edges is not None and len(edges) < 2):
        raise UnresolvedBins("No bin, or no whole pixel of the mask, is left at this resolution.")
    return SpectrumEstimator(
        kept,
        stokes,
        window,
        edges,
        lmax=lmax or min(_USUAL_LMAX, usual_lmax(window, nside)),
        band_limit=limit,
        apodise_deg=settings.apodise_deg,
        purify=settings.purify,
        threads=threads,
    )
