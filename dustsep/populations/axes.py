"""The maps on a mixture's axes: a band, a frequency's horns co-added, or a tracer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.model.laws import Cmb
from dustsep.physics.bands import Band
from dustsep.physics.units import MJY_PER_SR
from dustsep.populations.cleaning.cmb import CmbContent, cmb_content
from dustsep.populations.cleaning.gains import settled_gains
from dustsep.populations.cleaning.priors import assumed_gain
from dustsep.populations.cleaning.sample import SkySample
from dustsep.populations.cleaning.templates import TemplateCleaner
from dustsep.populations.points import Points
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.layers import MapInfo
from dustsep.sky.prepared import CMB_MAP, ResolutionGroup
from dustsep.sky.stokes import plane_name

_LOWEST_DUST_GHZ, _REFERENCE_GHZ = 90, 857
_LOWEST_POLARISED_DUST_GHZ = 135  # synchrotron is the more polarised of the two
_PASSED_FROM, _STOPPED_TO = 33, 8  # the multipoles of the mixture paper's Eq. 9

# Takes the factor of each band in a sum, and gives that sum's dust and its variance.
Cleaner = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True, eq=False)
class Axis:
    """A whole-sky map, NaN where missing.

    `gain_rms` is the relative rms of its calibration, which scales every pixel alike and so is no
    part of `variance`.
    """

    values: Array
    variance: Array
    unit: str
    gain_rms: float = 0.0


def members_of(name: str, bands: Sequence[Band], maps: Mapping[str, MapInfo]) -> list[int]:
    """The bands that a name stands for; none if it is a map."""
    names = [band.name for band in bands]
    if name in names or name in maps:
        return [names.index(name)] if name in names else []
    match = re.fullmatch(r"ghz(\d+)", name)
    if match and (
        horns := [i for i, b in enumerate(bands) if round(b.frequency_ghz) == int(match[1])]
    ):
        return horns
    known = [*frequency_names(bands), *maps, *names[:6]] + ["..."] * (len(names) > 6)
    raise UserError(
        f"the dataset has no {name}. Name a frequency, a map or a band: {', '.join(known)}."
    )


def frequency_names(bands: Sequence[Band]) -> list[str]:
    """Return a name such as `ghz857` for each nominal frequency."""
    return [f"ghz{ghz}" for ghz in sorted({round(band.frequency_ghz) for band in bands})]


def dust_frequencies(bands: Sequence[Band], *, polarised: bool = False) -> dict[str, int]:
    """The frequencies at which dust is the main foreground, by name."""
    lowest = _LOWEST_POLARISED_DUST_GHZ if polarised else _LOWEST_DUST_GHZ
    return {name: ghz for name in frequency_names(bands) if (ghz := int(name[3:])) >= lowest}


def intensity_maps(maps: Mapping[str, MapInfo]) -> dict[str, MapInfo]:
    """Return the maps that are not the Q or the U of another."""
    planes = ([plane_name(name[:-2], plane) for plane in "QU"] for name in maps)
    polarised = {name for both in planes if all(map(maps.__contains__, both)) for name in both}
    return {name: info for name, info in maps.items() if name not in polarised}


def usual_reference(ghz: Mapping[str, float]) -> str:
    """Return the name whose frequency is nearest to 857 GHz."""
    return min(ghz, key=lambda name: abs(ghz[name] - _REFERENCE_GHZ))


def check_cmb(maps: Mapping[str, MapInfo]) -> None:
    """Refuse a dataset that has no usable CMB map to subtract."""
    if CMB_MAP not in maps:
        raise UserError(
            "model.subtract_cmb needs a map `cmb` under dataset.maps. Add one, or set "
            "model.subtract_cmb=false if the bands are free of the CMB already."
        )
    with concerning("dataset.maps.cmb"):
        maps[CMB_MAP].template_factor(Cmb.unit)


def template_cleaner(group: ResolutionGroup, *, subtract_cmb: bool) -> TemplateCleaner:
    """Check the bands against the CMB map, settle their gains, and return what cleans them."""
    sample = SkySample(group)
    gains = [assumed_gain(band) for band in group.bands]
    cmb = cmb_content(sample, gains) if subtract_cmb else CmbContent.left_in(group.bands)
    gains, gain_notes = settled_gains(sample, gains, cmb)
    return TemplateCleaner(
        group,
        gains=np.array([gain.value for gain in gains]),
        gain_rms=np.array([gain.relative_rms for gain in gains]),
        cmb_responses=cmb.responses,
        notes=cmb.notes + gain_notes,
    )


def high_pass(axis: Axis, kept: Array, threads: int = 1) -> Axis:
    """Eq. 9's filter on the kept pixels. Their monopole and dipole are fitted and removed first."""
    nside = sphere.nside_of(kept)
    kept = kept & np.isfinite(axis.values)
    shapes = np.column_stack([np.ones(kept.sum()), sphere.directions(nside)[kept]])
    values = np.zeros(len(kept))
    values[kept] = axis.values[kept] - shapes @ np.linalg.lstsq(shapes, axis.values[kept])[0]
    ell = np.arange(min(_PASSED_FROM, 3 * nside - 1) + 1)
    window = (1 - np.cos(2 * np.pi * np.maximum(ell - _STOPPED_TO, 0) / 50)) / 2
    large = (
        harmonics.analyse(values, ell[-1], threads) * (1 - window)[harmonics.multipoles(ell[-1])]
    )
    values -= harmonics.synthesise(large, ell[-1], nside, threads)
    noise_left = 1 - (2 * ell + 1) @ (1 - window**2) / len(kept)
    return replace(axis, values=np.where(kept, values, np.nan), variance=axis.variance * noise_left)


class Axes:
    """Bands come in MJy/sr and cleaned; maps come as they are after their factor."""

    def __init__(
        self, group: ResolutionGroup, clean: Cleaner, filtered_on: Array | None = None
    ) -> None:
        self.group, self.clean, self.filtered_on = group, clean, filtered_on
        self.bands, self._kept = group.bands, cache(self.__getitem__)
        # Each band's relative rms. Any other cleaner has fitted the gains.
        self.gain_rms = (
            clean.gain_rms if isinstance(clean, TemplateCleaner) else np.zeros(len(group.bands))
        )

    @cached_property
    def _to_mjy(self) -> Array:
        return np.array([band.conversion(band.unit, MJY_PER_SR) for band in self.group.bands])

    def factors(self, name: str) -> Array:
        """Each band's factor in the axis. Horns keep one weight over the whole sky: weights that
        varied would print the horns' differences in monopole and colour on it."""
        members = members_of(name, self.group.bands, self.group.map_info)
        weights = np.zeros(len(self.group.bands))
        weights[members] = (self.group.typical_weights / self._to_mjy**2)[members]
        return weights * self._to_mjy / (weights.sum() or 1)

    def shared_noise(self, names: Sequence[str]) -> tuple[Array | float, Array | float]:
        """Return the variance of the subtracted CMB map, and how much of it each axis lost."""
        if not isinstance(self.clean, TemplateCleaner) or self.filtered_on is not None:
            return 0.0, 0.0
        factors = np.array([self.factors(name) for name in names])
        return self.group.map_variances.get(CMB_MAP, 0.0), factors @ self.clean.cmb_responses

    def unit(self, name: str) -> str:
        """Return the unit of an axis."""
        return self._kept(name).unit

    def points(self, names: Sequence[str], pair: tuple[int, int] | None, region: Array) -> Points:
        """Return the region's pixels in these axes, of which the first is the reference."""
        axes = [self._kept(name) for name in names]
        shared_variance, shared_response = self.shared_noise(names)
        return Points.of_axes(
            np.where(region, [axis.values for axis in axes], np.nan),
            np.array([axis.variance for axis in axes]),
            pair,
            is_map=True,
            weight=1 / self.group.sky_oversampling,
            gain_rms=tuple(axis.gain_rms for axis in axes),
            shared_variance=shared_variance,
            shared_response=shared_response,
        )

    def __getitem__(self, name: str) -> Axis:
        if (factors := self.factors(name)).any():
            # The horns' errors add linearly, as they may well share their cause.
            gain_rms = float(factors / self._to_mjy @ self.gain_rms)
            axis = Axis(*self.clean(factors), MJY_PER_SR.name, gain_rms)
        else:
            values = self.group.map(name).astype(float)
            info = self.group.map_info[name]
            variance = self.group.map_variances.get(name, np.zeros(len(values))).astype(float)
            unit = "1e20 cm-2" if name == "hi" else "1" if info.has_factor else info.unit or "1"
            axis = Axis(values, variance, unit)
        return axis if self.filtered_on is None else high_pass(axis, self.filtered_on)
