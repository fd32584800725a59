"""Load a dataset's files as bands and maps at the working resolution, with their noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.physics.bands import Band
from dustsep.physics.emission import solar_dipole
from dustsep.physics.units import Unit, parse_unit
from dustsep.settings import Array
from dustsep.sky import harmonics, plausibility, sphere, zodiacal
from dustsep.sky.bandpass_files import read_bandpass
from dustsep.sky.beams import Beam, read_beam
from dustsep.sky.layers import Layer, MapInfo, Resolutions
from dustsep.sky.map_files import FileMap, open_map
from dustsep.sky.masks import unmasked_share
from dustsep.sky.noise import NoiseModel, open_noise
from dustsep.sky.prepared import CMB_MAP
from dustsep.sky.resampling import Reader, Resampling
from dustsep.sky.settings import AuxiliaryMap, BandFiles, FileDataset

_NO_NOISE = NoiseModel(lambda part: np.zeros(part.stop - part.start))
_HI_RANGE = (0.05, 500.0)  # of the median, in 1e20 cm⁻²


@dataclass(frozen=True)
class _Input:
    """This holds an opened band or map, whose headers have been checked."""

    about: Band | MapInfo
    file: FileMap
    read: Reader
    noise: NoiseModel
    beam: Beam | None
    nside: int  # the nside that it is brought to
    fwhm_arcmin: float | None  # the beam that it is smoothed to


def _missing_notes(opened: _Input) -> list[str]:
    """Return notes on the undeclared missing pixels of a map and of its noise's files."""
    noise = opened.noise
    notes = opened.file.notes(noise.variance if noise.files else None)
    return notes + [note for file in noise.files for note in file.notes()]


def _in_workable_unit(file: FileMap, unit: Unit) -> FileMap:
    """Return the map as it is, or converted to MJy/sr if its variance would underflow float32."""
    if unit.workable == unit:
        return file
    return replace(file, unit=unit.workable.name, factor=file.factor * unit.scale)


class Files:
    """This reads any band or map of a dataset by its key, `bands.<name>` or `maps.<name>`."""

    def __init__(self, dataset: FileDataset, threads: int = 1) -> None:
        self.dataset, self.threads = dataset, threads
        self.keys = [f"bands.{name}" for name in dataset.bands] + [
            f"maps.{name}" for name in dataset.maps
        ]
        self._unmasked = lru_cache(maxsize=2)(
            lambda nside: unmasked_share(dataset.source_masks, dataset.root, nside) >= 0.5
        )

    def _beam(self, settings: BandFiles | AuxiliaryMap) -> Beam | None:
        if settings.beam:
            return read_beam(settings.beam, self.dataset.root)
        return None if settings.fwhm_arcmin is None else Beam(settings.fwhm_arcmin)

    @cached_property
    def resolutions(self) -> Resolutions:
        """Return the common nside and beam of the full-resolution and the low-resolution bands."""
        widths = {}
        for name, band in self.dataset.bands.items():
            with concerning(f"dataset.bands.{name}.beam"):
                widths[name] = beam.fwhm_arcmin if (beam := self._beam(band)) else None
        return Resolutions.of(
            self.dataset.bands, widths, self.dataset.nside, self.dataset.fwhm_arcmin
        )

    def _check_resolution(
        self, name: str, file: FileMap, beam: Beam | None
    ) -> tuple[int, float | None]:
        nside, fwhm = self.resolutions.of_band(self.dataset.bands[name])
        own = f"or keep it at its own resolution with dataset.bands.{name}.nside={file.nside}"
        if file.nside < nside:
            raise UserError(
                f"{file.path} has nside {file.nside}, and upsampling it to {nside} would invent "
                f"information. Set dataset.nside={file.nside}, {own}."
            )
        if fwhm and not beam:
            raise UserError(
                f"it must be smoothed to {fwhm:g}′, but has no beam. Give its `fwhm_arcmin` or `beam`."
            )
        if beam and fwhm is not None and beam.is_wider_than(fwhm):
            raise UserError(
                f"its beam of {beam.fwhm_arcmin:.4g}′ is wider than the common one of {fwhm:g}′. "
                f"Raise dataset.fwhm_arcmin, {own}."
            )
        return nside, fwhm

    def _without_dipole(self, file: FileMap, band: Band) -> Reader:
        response = band.conversion("K_CMB", band.unit)

        def read(part: slice) -> Array:
            directions = sphere.directions(file.nside, part) @ sphere.FROM_GALACTIC[file.frame]
            return file.read(part) - response * solar_dipole(directions)

        return read

    def _open_band(self, name: str, is_read_whole: bool = False) -> _Input:
        settings, root = self.dataset.bands[name], self.dataset.root
        with concerning(f"dataset.bands.{name}.map"):
            source = settings.map.model_copy(update={"ghz": settings.frequency_ghz})
            file = open_map(source, root, is_observed=True, is_read_whole=is_read_whole)
            if file.unit is None:
                raise UserError(
                    f"{file.path} states no unit. Give `unit`, such as K_CMB or MJy/sr."
                )
            unit = parse_unit(file.unit)
        with concerning(f"dataset.bands.{name}.bandpass"):
            bandpass = (
                read_bandpass(settings.bandpass, settings.frequency_ghz, root)
                if settings.bandpass
                else None
            )
        band = Band(name, settings.frequency_ghz, unit, bandpass)
        file = _in_workable_unit(file, unit)
        beam = self._beam(settings)
        with concerning(f"dataset.bands.{name}.noise"):
            noise = open_noise(settings.noise, file, root, band)
        band = replace(band, unit=unit.workable)
        with concerning(f"dataset.bands.{name}"):
            if settings.zodiacal_light:
                zodiacal.check_range(band)
            has_dipole = (
                self.dataset.solar_dipole
                if settings.solar_dipole is None
                else settings.solar_dipole
            )
            read = self._without_dipole(file, band) if has_dipole else file.read
            return _Input(band, file, read, noise, beam, *self._check_resolution(name, file, beam))

    def _open_map(self, name: str, is_read_whole: bool = False) -> _Input:
        settings, (nside, common) = self.dataset.maps[name], self.resolutions.main
        with concerning(f"dataset.maps.{name}"):
            factor = settings.factor if isinstance(settings.factor, float) else 1.0
            file = open_map(settings, self.dataset.root, is_read_whole=is_read_whole)
            file = replace(file, factor=factor)
            beam = self._beam(settings)
            is_brightness = name == CMB_MAP or name in self.dataset.subtracted
            if is_brightness and file.unit is None:
                raise UserError(
                    f"{file.path} states no unit. Give `unit`, such as K_CMB or MJy/sr."
                )
            # Only a unit's multiples matter here, which any frequency converts alike.
            any_band = Band(name, 100.0, parse_unit(str(file.unit))) if is_brightness else None
            file = _in_workable_unit(file, any_band.unit) if any_band else file
            noise = (
                open_noise(settings.noise, file, self.dataset.root, any_band)
                if settings.noise
                else _NO_NOISE
            )
        blur = math.sqrt(max(beam.fwhm_arcmin**2 - (common or 0) ** 2, 0)) if beam else 0.0
        if file.nside < nside:
            # Its own pixels blur it once, and bilinear interpolation twice more.
            blur = math.hypot(
                blur, math.sqrt(3) * sphere.PIXEL_FWHM * sphere.pixel_arcmin(file.nside)
            )
        return _Input(
            MapInfo(file.unit, settings.factor is not None, blur),
            file,
            file.read,
            noise,
            beam,
            nside,
            common,
        )

    def _open(self, key: str, is_read_whole: bool = False) -> _Input:
        section, _, name = key.partition(".")
        return (self._open_band if section == "bands" else self._open_map)(name, is_read_whole)

    def _judge(self, key: str, opened: _Input) -> list[str]:
        """Refuse implausible values in a sample of pixels, and return notes on doubtful ones."""
        name = key.partition(".")[2]
        about = opened.about
        nside = opened.file.nside
        if isinstance(about, Band):
            is_trusted = self.dataset.bands[name].map.trust_unit
            return (
                []
                if is_trusted
                else plausibility.judge_band(about, opened.read, opened.noise.variance, nside)
            )
        if self.dataset.maps[name].trust_unit or name not in (CMB_MAP, "hi"):
            return []
        values = plausibility.sampled(opened.read, nside)
        if name == CMB_MAP:
            expected = 1e6 * plausibility.CMB_SPREAD_KELVIN / about.template_factor("uK_CMB")
            return plausibility.judge_spread(values, expected, str(about.unit))
        if len(values) and not _HI_RANGE[0] < (median := np.median(values)) < _HI_RANGE[1]:
            raise UserError(
                f"its median is {median:.3g}, but it must be in 1e20 cm⁻² after its `factor`. "
                "A map in cm⁻² needs factor: 1.0e-20."
            )
        return []

    def about(self, key: str) -> Band | MapInfo:
        """Return the description of a band or map, without loading all of it.

        This makes every check that needs no more than a sample of its pixels.
        """
        opened = self._open(key)
        with concerning(f"dataset.{key}"):
            self._judge(key, opened)
        return opened.about

    def _steps(self, key: str, opened: _Input) -> Resampling:
        section, _, name = key.partition(".")
        file, beam = opened.file, opened.beam
        # A source is not a few pixels in a coarse template or a low-resolution band.
        is_masked = (
            self.dataset.source_masks and min(file.nside, opened.nside) >= self.dataset.nside
        )
        is_masked = is_masked and not (section == "bands" and self.dataset.bands[name].nside)
        return Resampling(
            native=file.nside,
            nside=min(file.nside, opened.nside),
            frame=file.frame,
            window=beam.widening_to(opened.fwhm_arcmin, file.nside)
            if beam and opened.fwhm_arcmin
            else None,
            unmasked=self._unmasked(file.nside) if is_masked else None,
            apodise_arcmin=getattr(self.dataset, section)[name].apodise_arcmin,
            threads=self.threads,
        )

    def _zodiacal_light(self, opened: _Input) -> Array | float:
        """Return what is to be removed from a band, at the nside and beam that it is brought to."""
        band = opened.about
        if not isinstance(band, Band) or not (
            survey := self.dataset.bands[band.name].zodiacal_light
        ):
            return 0.0
        beam = Beam(opened.fwhm_arcmin) if opened.fwhm_arcmin else opened.beam or Beam(0.0)
        window = beam.window(zodiacal.LMAX)
        return zodiacal.mission_average(band, survey, window, opened.nside, self.threads)

    def _resampled(self, key: str, opened: _Input) -> Layer:
        with concerning(f"dataset.{key}"):
            notes = [f"{key}: {note}" for note in self._judge(key, opened) + _missing_notes(opened)]
            steps = self._steps(key, opened)
            values, variance = steps(opened.read, opened.noise.variance)
            if not np.isfinite(values).any():
                raise UserError(
                    f"{opened.file.path} has no pixel with both a value and a positive, finite noise."
                )
        variance *= (excess := opened.noise.excess(steps, variance))
        if excess != 1:
            notes.append(
                f"{key}: its noise is not white, and has {excess:.3g} times the variance of white noise here."
            )
        if steps.frame != "galactic":
            notes.append(f"{key} was rotated from {steps.frame} coordinates.")
        if steps.nside < opened.nside:
            notes.append(f"{key} was interpolated from nside {steps.nside}.")
            values, variance = (
                sphere.interpolate(each, opened.nside) for each in (values, variance)
            )
        values -= self._zodiacal_light(opened)
        known_variance = None if opened.noise is _NO_NOISE else variance
        oversampling = (opened.nside / steps.nside) ** 2 / steps.noise_share
        return Layer(opened.about, values, known_variance, tuple(notes), oversampling)

    def native(self, key: str, finest: int | None, lmax: int) -> tuple[Layer, Array]:
        """Return a band or map at its own beam, and its window for ℓ = 0 to `lmax`.

        The layer is not smoothed, and no other map is subtracted from it. Its nside is the file's,
        lowered to `finest` if that is given, but never below the working nside. The window is its
        beam times its pixel window.
        """
        opened = self._open(key, is_read_whole=True)
        nside = max(opened.nside, min(opened.file.nside, finest or opened.file.nside))
        window = (opened.beam or Beam(0.0)).window(lmax) * harmonics.pixel_window(nside, lmax)
        return self._resampled(key, replace(opened, nside=nside, fwhm_arcmin=None)), window

    def layer(self, key: str, read_map: Callable[[str], Layer]) -> Layer:
        """Return a band or map at its working nside and beam, with its noise variance.

        A band has the maps in its `subtract` setting taken out. `read_map(name)` must return such a
        map, already prepared.
        """
        layer = self._resampled(key, self._open(key, is_read_whole=True))
        if isinstance(layer.about, Band):
            settings = self.dataset.bands[layer.about.name]
            for name in settings.subtract:
                other = (
                    self.resolutions.lowered(read_map(name)) if settings.nside else read_map(name)
                )
                layer = layer.less(other)
        return layer
