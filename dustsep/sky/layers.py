"""One band or map on its way into the prepared dataset, and the resolutions that it can have."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.physics.units import parse_unit
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.settings import BandCalibration, FactorFromData

_LOW_OVERSAMPLING = 4  # a map is smoothed to the low resolution on pixels this much finer
_REGRESSED_PIXELS = 1 << 20


@dataclass(frozen=True)
class MapInfo:
    """What is known of a template or tracer, whose stored values have their factor applied."""

    unit: str | None = None  # the file's
    has_factor: bool = False
    blur_arcmin: float = 0.0  # FWHM that a band's map lacks to be as smooth as this one
    regressed_factor: float = 1.0

    def template_factor(self, amplitude_unit: str) -> float:
        """The factor that brings the stored map to its component's amplitude unit."""
        if amplitude_unit == "uK_CMB":
            if self.unit is None:
                raise UserError("its file states no unit. Give `unit`, such as K_CMB.")
            unit = parse_unit(self.unit)
            if unit.kind != "K_CMB":
                raise UserError(f"a CMB template must be in K_CMB or a multiple, not {unit.name}.")
            return unit.scale / parse_unit(amplitude_unit).scale
        try:
            stated = None if self.has_factor or self.unit is None else parse_unit(self.unit).name
        except UserError:
            stated = (
                self.unit if "km" in amplitude_unit and "km" not in str(self.unit).lower() else None
            )
        if stated not in (None, amplitude_unit):
            raise UserError(
                f"it is in {stated}, and its component in {amplitude_unit}. Give its `factor`."
            )
        return 1.0


@dataclass(frozen=True, eq=False)
class Layer:
    """One band or map at its working nside, NaN where missing."""

    about: Band | MapInfo
    values: Array
    variance: Array | None = None
    notes: tuple[str, ...] = ()
    oversampling: float = 1.0  # pixels that make one independent value of its noise

    def less(self, other: "Layer") -> "Layer":
        """This band less a map in any brightness unit, whose noise adds."""
        assert isinstance(self.about, Band)
        assert isinstance(other.about, MapInfo)
        assert self.variance is not None
        factor = np.float32(self.about.conversion(str(other.about.unit), self.about.unit))
        variance = (
            self.variance if other.variance is None else self.variance + factor**2 * other.variance
        )
        return replace(self, values=self.values - factor * other.values, variance=variance)


@dataclass(frozen=True)
class Resolutions:
    """(nside, FWHM) of the full-resolution bands, and of those that keep an `nside` of their own."""

    main: tuple[int, float | None]
    low: tuple[int, float | None] | None

    @classmethod
    def of(
        cls,
        bands: Mapping[str, BandCalibration],
        widths: Mapping[str, float | None],
        nside: int,
        fwhm_arcmin: float | None = None,
    ) -> "Resolutions":
        def widest(names: list[str]) -> float | None:
            return max(
                (width for name in names if (width := widths[name]) is not None), default=None
            )

        low = [name for name, band in bands.items() if band.nside]
        if len(low) == len(bands):
            raise UserError(
                "every band has an `nside` of its own. Leave it out of the full-resolution ones."
            )
        main = (nside, fwhm_arcmin or widest([name for name in bands if name not in low]))
        if not low:
            return cls(main, None)
        low_nside = min(nside, *(bands[name].nside or nside for name in low))
        return cls(main, (low_nside, max(widest(low) or 0, main[1] or 0) or None))

    def of_band(self, band: BandCalibration) -> tuple[int, float | None]:
        return self.low if band.nside and self.low else self.main

    @property
    def sky_oversampling(self) -> float:
        """Full-resolution pixels that make one independent value of the sky."""
        nside, fwhm = self.main
        fine = min(8 * nside, 8192)
        window = harmonics.trimmed(harmonics.gaussian_beam(fwhm or 0, 3 * fine))
        return (
            1 / harmonics.noise_share(window, window[-1], fine, (fine // nside) ** 2)
            if fwhm
            else 1.0
        )

    def lower(self, values: Array, blur_arcmin: float = 0.0) -> Array:
        """A full-resolution map at the low resolution."""
        assert self.low
        nside, fwhm = self.low
        values = sphere.degrade(values, min(self.main[0], _LOW_OVERSAMPLING * nside))
        extra = math.sqrt(max((fwhm or 0) ** 2 - (self.main[1] or 0) ** 2 - blur_arcmin**2, 0))
        smoother = harmonics.Smoother(np.isfinite(values), extra)
        # A mean over much less than the beam is not what a low-resolution band has seen.
        return sphere.degrade(
            smoother(values) + np.where(smoother.coverage > 0.8, 0, np.nan), nside
        )

    def lowered(self, layer: Layer) -> Layer:
        """Its noise is given as white noise of the same large-scale power, which errs on the safe side."""
        assert self.low
        about, variance, children = layer.about, layer.variance, (self.main[0] // self.low[0]) ** 2
        if variance is not None:
            variance = sphere.degrade(variance, self.low[0]) * (layer.oversampling / children)
        if isinstance(about, Band):
            return Layer(about, self.lower(layer.values), variance)
        return Layer(
            replace(about, blur_arcmin=0.0), self.lower(layer.values, about.blur_arcmin), variance
        )


def regressed_factor(name: str, settings: FactorFromData, layers: Mapping[str, Layer]) -> float:
    """µK_RJ of a band for each unit of a map, from a linear fit beside other maps and a constant."""
    band = layers[f"bands.{settings.regress}"]
    assert isinstance(band.about, Band)
    used = np.flatnonzero(
        sphere.beyond_latitude(sphere.nside_of(band.values), settings.min_latitude_deg)
    )
    used = used[:: len(used) // _REGRESSED_PIXELS + 1]
    table = np.array(
        [layers[f"maps.{each}"].values[used] for each in (name, *settings.beside)]
        + [band.values[used]],
        float,
    )
    table = table[:, np.isfinite(table).all(axis=0)]
    if table.shape[1] < 10 * len(table) or not (table.std(axis=1) > 0).all():
        raise UserError(f"dataset.maps.{name}.factor: too little of the sky is left to regress on.")
    scales = table.std(axis=1)
    table = (table - table.mean(axis=1, keepdims=True)) / scales[:, None]
    slope = np.linalg.lstsq(table[:-1].T, table[-1])[0][0] * scales[-1] / scales[0]
    return float(slope * band.about.conversion(band.about.unit, "uK_RJ"))
