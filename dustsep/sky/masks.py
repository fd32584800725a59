"""Build the masks that choose a fit's pixels for χ², for the gains and for the monopoles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.prepared import ResolutionGroup
from dustsep.sky.settings import Cut, Mask, Source

_BRIGHTNESS_FWHM_ARCMIN = 60.0
_POLARISED_FWHM_ARCMIN = 300.0
_BRIGHTNESS_NSIDE = 256
_OVERSHOOT = 0.35  # a mask that was smoothed or rotated in harmonic space rings at its edges


class Masks(NamedTuple):
    """These are a fit's masks: boolean NESTED maps that are true where a pixel is used.

    `region` is for χ² and the statistics. `gain` and `monopole` are for fitting those parameters.
    """

    region: Array
    gain: Array
    monopole: Array
    low_monopole: Array | None = None  # at the low resolution; by default it follows `monopole`


def _read_share(source: Source, root: str | None, nside: int) -> Array:
    """Return the fraction of each Galactic pixel at `nside` that a mask file keeps."""
    from dustsep.sky.map_files import open_map  # astropy is slow to import

    file = open_map(source, root, is_read_whole=True)
    kept = np.empty(sphere.pixel_count(file.nside), bool)
    for part in sphere.chunks(len(kept)):
        values = file.read(part)
        if (is_wrong := (values < -_OVERSHOOT) | (values > 1 + _OVERSHOOT)).any():
            raise UserError(
                f"{file.path} is not a mask: it has values outside 0 to 1, such as "
                f"{values[is_wrong][0]:.3g}. Check `column`, or save it with 1 to keep a pixel."
            )
        kept[part] = values > 0.5
    kept = sphere.nearest_from(file.frame, np.repeat(kept, max(1, nside // file.nside) ** 2))
    return (
        kept.reshape(sphere.pixel_count(nside), -1).mean(axis=1, dtype=np.float32)
        if file.nside > nside
        else kept
    )


def read_mask(source: Source, nside: int) -> Array:
    """Read a mask file as a boolean NESTED map at `nside`, in Galactic coordinates.

    A pixel is kept only if the file keeps all of it, so nothing that was masked is fitted.
    """
    return _read_share(source, None, nside) == 1


def unmasked_share(sources: Sequence[Source], root: str | None, nside: int) -> Array:
    """Return the fraction of each pixel at `nside` that the strictest of the source masks keeps."""
    share = np.ones(sphere.pixel_count(nside), bool)
    for source in sources:
        share = np.minimum(share, _read_share(source, root, nside))
    return share


def check_mask_files(settings: Mask, nside: int) -> None:
    """Raise `UserError` if one of the mask's files cannot be read or keeps no pixel at `nside`.

    Call this before the dataset is prepared, which takes far longer.
    """
    for key, source in settings.sources_by_key().items():
        with concerning(key):
            _require_some(
                _read_share(source, None, nside) >= (0.5 if source in settings.sources else 1),
                nside,
            )


def _require_some(kept: Array, nside: int) -> None:
    if not kept.any():
        raise UserError(f"the mask keeps no pixel at nside {nside}. In a file, 1 keeps a pixel.")


def _mean_of_horns(group: ResolutionGroup, ghz: float, plane: int, nside: int) -> Array:
    """Return one plane's mean over the bands at a frequency, in MJy/sr."""
    horns = []
    for index, band in enumerate(group.bands):
        if band.frequency_ghz == ghz:
            parts = [
                sphere.average_children(
                    group.band_map(index, part, plane)[0], (group.nside // nside) ** 2
                )
                for part in sphere.chunks(group.pixel_count)
            ]
            horns.append(np.concatenate(parts) * band.conversion(band.unit, "MJy/sr"))
    return sphere.average_children(np.stack(horns, axis=1), len(horns))[:, 0]


def _brightness(group: ResolutionGroup, ghz: float | None, threads: int) -> Array:
    """Return the sky in MJy/sr at about 1° resolution, on pixels no finer than that needs.

    It is the mean of the bands at the frequency nearest to `ghz`, by default the highest. Without
    I, it is the polarised intensity, smoothed further so that noise does not choose the pixels.
    """
    nside = min(group.nside, _BRIGHTNESS_NSIDE)
    frequencies = [band.frequency_ghz for band in group.bands]
    top = min(frequencies, key=lambda each: abs(each - ghz)) if ghz else max(frequencies)
    planes = [
        _mean_of_horns(group, top, plane, nside) for plane in range(1 + (group.stokes == "QU"))
    ]
    sky = np.squeeze(planes)
    if sphere.pixel_arcmin(nside) < _BRIGHTNESS_FWHM_ARCMIN / 2:
        sky = harmonics.smooth(sky, _BRIGHTNESS_FWHM_ARCMIN, threads)
    if sky.ndim == 1:
        return sky
    return harmonics.smooth(np.hypot(*sky), _POLARISED_FWHM_ARCMIN, threads)


def _in_box(cut: Cut, nside: int) -> Array:
    west, east = cut.ra_deg or (0, 360)
    south, north = sorted(cut.dec_deg or (-90, 90))
    inside = np.empty(sphere.pixel_count(nside), bool)
    for part in sphere.chunks(len(inside)):
        ra, dec = sphere.equatorial_deg(nside, part)
        inside[part] = (
            ((ra - west) % 360 <= ((east - west) % 360 or 360)) & (south <= dec) & (dec <= north)
        )
    return inside


def cut_pixels(cut: Cut, group: ResolutionGroup, threads: int = 1) -> Array:
    """Return a boolean map of the pixels that pass every test of a cut.

    The tests are a mask file or a limit on brightness, a Galactic latitude, and a box in right
    ascension and declination. None uses χ², which would favour the starting model.
    """
    kept = np.ones(group.pixel_count, bool)
    if cut.file is not None:
        kept &= read_mask(cut, group.nside)
    elif cut.sky_fraction < 1:
        brightness = _brightness(group, cut.brightness_ghz, threads)
        bright = brightness > np.nanquantile(brightness, cut.sky_fraction)
        kept &= ~np.repeat(bright, len(kept) // len(bright))
    if cut.min_latitude_deg is not None:
        kept &= sphere.beyond_latitude(group.nside, cut.min_latitude_deg)
    if cut.ra_deg or cut.dec_deg:
        kept &= _in_box(cut, group.nside)
    return kept


def build_masks(
    settings: Mask, group: ResolutionGroup, threads: int = 1, low: ResolutionGroup | None = None
) -> Masks:
    """Build a fit's masks from their settings, at the nside of the full-resolution `group`.

    The gain and monopole masks are the region unless they have cuts of their own. All three leave
    out the pixels that are more than half covered by a source mask. `low` is the low-resolution
    group, for which `low_monopole` is built if the settings ask for it.
    """
    # The maps were averaged without the sources, so half a pixel is enough.
    unmasked = unmasked_share(settings.sources, None, group.nside) >= 0.5

    def pixels_of(key: str, cut: Cut) -> Array:
        with concerning(key):
            kept = unmasked & cut_pixels(cut, group, threads)
            _require_some(kept, group.nside)
        return kept

    region = pixels_of("mask", settings)
    return Masks(
        region,
        pixels_of("mask.gain", settings.gain) if settings.gain else region,
        pixels_of("mask.monopole", settings.monopole) if settings.monopole else region,
        cut_pixels(settings.low_monopole, low) if settings.low_monopole and low else None,
    )
