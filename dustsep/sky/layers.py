"""Describe the bands and maps on their way into the prepared dataset, and their resolutions."""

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
from dustsep.sky.stokes import plane_pairs

_LOW_OVERSAMPLING = 4  # a map is smoothed to the low resolution on pixels this much finer
_REGRESSED_PIXELS = 1 << 20


@dataclass(frozen=True)
class MapInfo:
    """This describes a template or tracer map, whose stored values have their `factor` applied."""

    unit: str | None = None  # the unit of the file, before any factor
    has_factor: bool = False
    blur_arcmin: float = 0.0  # FWHM that a band's map lacks to be as smooth as this one
    regressed_factor: float = 1.0

    def template_factor(self, amplitude_unit: str) -> float:
        """Return the factor that converts the stored map to its component's amplitude unit.

        Only a CMB template is converted. For any other the factor is 1, and a unit that plainly
        does not match raises `UserError` unless the map was given its own `factor`.
        """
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
    """A layer is one band or auxiliary map at its working nside.

    `values` and `variance` are NESTED, of shape (pixel,), and NaN where missing. A band's values
    are in its own unit. With Q and U they are of shape (plane, pixel) instead, with a plane for each
    letter of the dataset's `stokes`, and a band that lacks a plane is NaN in it. An auxiliary map
    that has only an intensity keeps the shape (pixel,) in any dataset.
    """

    about: Band | MapInfo
    values: Array
    variance: Array | None = None
    notes: tuple[str, ...] = ()
    oversampling: float = 1.0  # pixels that make one independent value of its noise
    # Coefficients between the planes' noise, over (`plane_pairs`, pixel). None means 0.
    correlation: Array | None = None
    # The factors for each ℓ by which its noise was smoothed, as they are for intensity. Beyond
    # their end the last one holds. None means that it was not smoothed.
    noise_window: Array | None = None

    @property
    def intensity(self) -> "Layer":
        """Return the intensity alone, from a dataset that has one."""
        if self.values.ndim == 1:
            return self
        variance = None if self.variance is None else self.variance[0]
        return replace(self, values=self.values[0], variance=variance, correlation=None)

    def _covariances(self) -> Array | float:
        """Return the covariance of each pair of planes, which is 0 beside a missing value."""
        if self.correlation is None or self.variance is None:
            return 0.0
        return np.nan_to_num(self.correlation * _rms_products(self.variance))

    def less(self, other: "Layer") -> "Layer":
        """Return this band less a map, which may be in any brightness unit. Their noises add.

        A plane that the map lacks is left as it is.
        """
        assert isinstance(self.about, Band)
        assert isinstance(other.about, MapInfo)
        assert self.variance is not None
        factor = np.float32(self.about.conversion(str(other.about.unit), self.about.unit))

        def spread(rows: Array) -> Array:
            if self.values.ndim == 1:
                return rows
            if rows.ndim == 1:  # the intensity, which QU does not have
                return np.where(np.arange(3)[-len(self.values) :, None] == 0, rows, 0)
            return np.where(np.isnan(rows).all(axis=1, keepdims=True), 0, rows)

        layer = replace(self, values=self.values - factor * spread(other.values))
        if other.variance is None:
            return layer
        variance = self.variance + factor**2 * spread(other.variance)
        if self.correlation is None and other.correlation is None:
            return replace(layer, variance=variance)
        covariances = self._covariances() + factor**2 * other._covariances()
        correlation = np.nan_to_num(covariances / _rms_products(variance))
        return replace(layer, variance=variance, correlation=correlation)


def _rms_products(variance: Array) -> Array:
    rms = np.sqrt(variance)
    return np.array([rms[a] * rms[b] for a, b in plane_pairs("IQU"[-len(rms) :])])


@dataclass(frozen=True)
class Resolutions:
    """This holds the common (nside, FWHM in arcmin) of each of a dataset's two groups of bands.

    `main` is that of the full-resolution bands. `low` is that of the bands that keep an `nside` of
    their own, or None if there are none. A FWHM is None where no beam is known.
    """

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
        """Choose both resolutions, from the bands' settings and their beams' `widths` in arcmin.

        The main beam is `fwhm_arcmin`, or else the widest of the full-resolution bands. The low
        resolution takes the smallest nside and the widest beam, the main ones included.
        """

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
        """Return the (nside, FWHM in arcmin) to which this band is brought."""
        return self.low if band.nside and self.low else self.main

    @property
    def sky_oversampling(self) -> float:
        """Return how many full-resolution pixels make one independent value of the sky."""
        nside, fwhm = self.main
        fine = min(8 * nside, 8192)
        window = harmonics.trimmed(harmonics.gaussian_beam(fwhm or 0, 3 * fine))
        return (
            1 / harmonics.noise_share(window, window[-1], fine, (fine // nside) ** 2)
            if fwhm
            else 1.0
        )

    def lower(self, values: Array, blur_arcmin: float = 0.0) -> Array:
        """Smooth and average a full-resolution map down to the low resolution.

        `blur_arcmin` is the FWHM of any smoothing that the map already has beyond the main beam. A
        smoothed pixel counts as missing if a fifth or more of its beam falls on holes.
        """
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
        """Return a full-resolution layer's intensity at the low resolution.

        Its variance is that of white noise with the same large-scale power, which errs on the safe
        side.
        """
        assert self.low
        layer = layer.intensity
        about, variance, children = layer.about, layer.variance, (self.main[0] // self.low[0]) ** 2
        if variance is not None:
            variance = sphere.degrade(variance, self.low[0]) * (layer.oversampling / children)
        if isinstance(about, Band):
            return Layer(about, self.lower(layer.values), variance)
        return Layer(
            replace(about, blur_arcmin=0.0), self.lower(layer.values, about.blur_arcmin), variance
        )


def regressed_factor(name: str, settings: FactorFromData, layers: Mapping[str, Layer]) -> float:
    """Return the factor that scales the map `name` to a band's emission, in µK_RJ per map unit.

    It is the map's coefficient in a linear least-squares fit to the band `settings.regress`. The
    fit also has a constant and the maps `settings.beside`, and uses the pixels with |b| above
    `settings.min_latitude_deg`.
    """
    band = layers[f"bands.{settings.regress}"].intensity
    assert isinstance(band.about, Band)
    used = np.flatnonzero(
        sphere.beyond_latitude(sphere.nside_of(band.values), settings.min_latitude_deg)
    )
    used = used[:: len(used) // _REGRESSED_PIXELS + 1]
    table = np.array(
        [layers[f"maps.{each}"].intensity.values[used] for each in (name, *settings.beside)]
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
