"""The Q and U of a dataset's bands, in MJy/sr and cleaned, as the points of a mixture."""

import math
from collections.abc import Sequence

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb
from dustsep.physics.units import MJY_PER_SR
from dustsep.populations.axes import members_of
from dustsep.populations.cleaning.priors import assumed_gain
from dustsep.populations.points import Points, spread_sample
from dustsep.populations.polarised.cmb import cmb_variance
from dustsep.populations.polarised.projection import PolarisedMaps, covariance_of
from dustsep.settings import Array
from dustsep.sky.prepared import BLOCK, CMB_MAP, ResolutionGroup
from dustsep.sky.stokes import plane_name

_SAMPLE = 100_000
_WIDE_COVERAGE = 0.9  # of the pixels of the band that has the most
_PIXELS_A_BAND = 20
_CMB_MAPS = [plane_name(CMB_MAP, plane) for plane in "QU"]


class PolarisedAxes:
    """`bands` are those that have Q and U in the region, and `notes` say how they were cleaned."""

    def __init__(self, group: ResolutionGroup, region: Array, *, subtract_cmb: bool) -> None:
        self.group, self.notes = group, list[str]()
        gains = [assumed_gain(band) for band in group.bands]
        self._gains = np.array([gain.value for gain in gains])
        self._gain_rms = np.array([gain.relative_rms for gain in gains])
        self._to_mjy = np.array([band.conversion(band.unit, MJY_PER_SR) for band in group.bands])
        self._cmb_responses = Instrument(group.bands).column(CMB_MAP, Cmb())  # for 1 µK_CMB

        pixels = np.flatnonzero(region)[spread_sample(int(region.sum()), _SAMPLE)]
        sample = [self._band(index, pixels) for index in range(len(group.bands))]
        values = np.stack([own for own, _ in sample], axis=1)
        noise = np.array([np.trace(own) / 2 for _, own in sample])
        self._depths = np.array(
            [np.median(1 / row[row > 0]) if any(row > 0) else 0 for row in noise]
        )
        self.bands = [band for band, own in zip(group.bands, self._depths, strict=True) if own]
        if len(self.bands) < 2:
            raise UserError("fewer than two bands have Q and U inside the mask.")
        if assumed := [band.name for band in self.bands if band.gain is None]:
            self.notes.append(
                "A mixture in Q and U fits no gains, so these bands take their priors, or 1 ± 10%: "
                f"{', '.join(assumed)}. Slopes share these errors. Give each `gain` if you know it."
            )
        self._cmb_factor, self._cmb_variance = self._settle_cmb(pixels, values, noise, subtract_cmb)

    def _band(self, index: int, pixels: Array) -> tuple[Array, Array]:
        """Return a band's calibrated Q and U in its own unit, and their covariance."""
        group, (block, place) = self.group, np.divmod(pixels, BLOCK)
        data, weight = (
            group.planes[-2:, :, index, row][:, block, place].astype(float) for row in (0, 1)
        )
        weight[:, ~weight.all(axis=0)] = np.nan
        # The pair of Q and U is the last.
        correlation = group.correlations[block, index, -1, place] if group.correlations.size else 0
        monopoles = np.array([each or 0 for each in group.bands[index].polarised_monopoles])
        values = np.where(weight > 0, data - monopoles[:, None], np.nan)
        gain = self._gains[index]
        return values / gain, covariance_of(1 / weight, correlation) / gain**2

    def _cmb_map(self, pixels: Array) -> Array:
        return np.array([self.group.map(name)[pixels] for name in _CMB_MAPS], float)

    def _settle_cmb(
        self, pixels: Array, values: Array, noise: Array, subtract: bool
    ) -> tuple[float, float]:
        """Return the factor of the CMB map that is taken off, and the variance in µK² that is left."""
        if not self._cmb_responses[self._depths > 0].any():
            return 0.0, 0.0
        counts = np.isfinite(noise).sum(axis=1)
        wide = np.flatnonzero(counts >= _WIDE_COVERAGE * counts.max())
        if len(wide) < 2:
            wide = np.argsort(counts)[-2:]
        highest = int(np.argmax([self.group.bands[index].frequency_ghz for index in wide]))

        def variance_in(maps: Array) -> float:
            whole = np.isfinite(maps[:, wide]).all(axis=(0, 1))
            if whole.sum() < _PIXELS_A_BAND * len(wide):
                raise UserError(
                    "the bands share too few pixels to measure the CMB in their Q and U. Widen the "
                    "mask, or give `has_cmb: false` to bands that are free of the CMB."
                )
            return cmb_variance(
                maps[:, wide][..., whole], noise[wide][:, whole], self._cmb_responses[wide], highest
            )

        factor, left, reason = 0.0, variance_in(values), "model.subtract_cmb is false"
        if subtract and _CMB_MAPS[0] not in self.group.map_info:
            reason = f"dataset.maps has no `{CMB_MAP}` with Q and U"
        elif subtract:
            with concerning(f"dataset.maps.{CMB_MAP}"):
                unit = self.group.map_info[_CMB_MAPS[0]].template_factor(Cmb.unit)
            cmb = unit * self._cmb_responses[:, None] * self._cmb_map(pixels)[:, None]
            if (after := variance_in(values - cmb)) <= left:
                factor, left = unit, after
            reason = (
                f"dataset.maps.{CMB_MAP} would raise its rms to {math.sqrt(after):.2g} µK; check "
                "that map's unit, convention and noise, and the bands' `has_cmb`"
            )
        done = "was taken off Q and U" if factor else f"was left in Q and U, as {reason}"
        self.notes.append(
            f"The CMB {done}. The bands show up to {math.sqrt(left):.2g} µK rms of it, which is "
            "counted as noise that they share."
        )
        return factor, left

    def unit(self, name: str) -> str:
        """Return the unit of an axis."""
        return MJY_PER_SR.name

    def factors(self, name: str) -> Array:
        """Return each band's factor in an axis. Horns keep one weight over the whole sky."""
        members, weights = members_of(name, self.group.bands, {}), np.zeros(len(self._depths))
        weights[members] = (self._depths / self._to_mjy**2)[members]
        return weights * self._to_mjy / weights.sum()

    def points(self, names: Sequence[str], pair: tuple[int, int] | None, region: Array) -> Points:
        """Return the region's pixels in these axes, of which the first is the reference."""
        pixels, factors = np.flatnonzero(region), np.array([self.factors(name) for name in names])
        values = np.zeros((2, len(names), len(pixels)))
        noise = np.zeros((2, *values.shape))
        for axis, index in np.argwhere(factors).tolist():
            if None in (band := self.group.bands[index]).polarised_monopoles:
                raise UserError(
                    f"a mixture cannot fit the offsets of Q and U. Give dataset.bands.{band.name}"
                    ".monopole_q and monopole_u as numbers, such as those that model=polarised fits."
                )
            own, covariance = self._band(index, pixels)
            values[:, axis] += factors[axis, index] * own
            noise[:, :, axis] += factors[axis, index] ** 2 * covariance
        response = factors @ self._cmb_responses
        if self._cmb_factor:
            values -= self._cmb_factor * response[:, None] * self._cmb_map(pixels)[:, None]
        points = PolarisedMaps(values, noise, self._cmb_variance, response).projected(
            pair,
            tuple(factors / self._to_mjy @ self._gain_rms),
            is_map=True,
            weight=1 / self.group.sky_oversampling,
        )
        return points.within(region)
