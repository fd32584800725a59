"""Load a dataset's files as bands and maps at the working resolution, with their noise."""

import math
from collections.abc import Callable
from dataclasses import replace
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
from dustsep.sky.map_files import FileMap
from dustsep.sky.masks import unmasked_share
from dustsep.sky.noise import NoiseModel, open_noise
from dustsep.sky.opened_maps import OpenedMap, resampled, with_planes
from dustsep.sky.polarised_noise import open_polarised_noise
from dustsep.sky.prepared import CMB_MAP
from dustsep.sky.resampling import Reader, Resampling
from dustsep.sky.settings import AuxiliaryMap, BandFiles, FileDataset, MapFile, Noise, OtherMaps
from dustsep.sky.stokes_files import convention_of, map_columns, open_planes

_HI_RANGE = (0.05, 500.0)  # of the median, in 1e20 cm⁻²


def _holed(read: Reader, like: Reader) -> Reader:
    return lambda part: read(part) + 0 * like(part)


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

    def _open_noise(
        self, noise: Noise, source: MapFile, files: dict[str, FileMap], band: Band | None
    ) -> NoiseModel:
        root = self.dataset.root
        if "Q" not in files:
            return open_noise(noise, files["I"], root, band)
        return open_polarised_noise(noise, files, root, band, convention_of(source, root))

    def _stokes_of(self, band: BandFiles) -> str:
        """Return the planes of a band's group. The low-resolution one has only the intensity."""
        return "I" if band.nside else self.dataset.stokes

    def _other_planes(
        self, band: Band, own: dict[str, FileMap], dataset: OtherMaps
    ) -> dict[str, FileMap]:
        """Open the map that stands in for a band's `own` planes, in the band's unit.

        Where its header is silent, it has the band's frame, unit and convention.
        """
        settings, root, first = dataset.bands[band.name], dataset.root, next(iter(own.values()))
        source = dataset.other_maps[band.name]
        changes: dict[str, object] = {"ghz": band.frequency_ghz}
        if "Q" in own and not convention_of(source, root):
            changes["convention"] = convention_of(settings.map, root)
        files = open_planes(
            source.model_copy(update=changes),
            root,
            "".join(own),
            "Q" in own,
            default_frame=first.frame,
            is_observed=dataset.have_sky,
            is_read_whole=first.is_read_whole,
        )
        file = next(iter(files.values()))
        if (files.keys(), file.nside, file.frame) != (own.keys(), first.nside, first.frame):
            raise UserError(
                f"{file.path} has {''.join(files)}, {file.frame} at nside {file.nside}, but the "
                f"band's map has {''.join(own)}, {first.frame} at nside {first.nside}. They must match."
            )
        factor = band.conversion(file.unit or band.unit, band.unit.workable)
        return {plane: replace(each, factor=each.factor * factor) for plane, each in files.items()}

    def _open_band(self, name: str, is_read_whole: bool = False) -> OpenedMap:
        settings, root = self.dataset.bands[name], self.dataset.root
        with concerning(f"dataset.bands.{name}.map"):
            source = settings.map.model_copy(update={"ghz": settings.frequency_ghz})
            stokes = self._stokes_of(settings)
            polarised = True if stokes == "QU" else settings.polarised
            files = open_planes(
                source, root, stokes, polarised, is_observed=True, is_read_whole=is_read_whole
            )
            file = next(iter(files.values()))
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
        files = {plane: _in_workable_unit(each, unit) for plane, each in files.items()}
        beam = self._beam(settings)
        with concerning(f"dataset.bands.{name}.noise"):
            noise = self._open_noise(settings.noise, source, files, band)
        own = files
        if isinstance(self.dataset, OtherMaps):
            with concerning(f"the other map of {name}"):
                files = self._other_planes(band, own, self.dataset)
        band = replace(band, unit=unit.workable)
        with concerning(f"dataset.bands.{name}"):
            if settings.zodiacal_light and "I" in files:
                zodiacal.check_range(band)
            has_dipole = (
                self.dataset.solar_dipole
                if settings.solar_dipole is None
                else settings.solar_dipole
            )
            readers: dict[str, Reader] = {plane: each.read for plane, each in files.items()}
            if has_dipole and "I" in files:
                readers["I"] = self._without_dipole(files["I"], band)
            if files is not own:
                readers = {plane: _holed(read, own[plane].read) for plane, read in readers.items()}
            resolution = self._check_resolution(name, file, beam)
            return OpenedMap(band, files, readers, noise, beam, *resolution)

    def _open_map(self, name: str, is_read_whole: bool = False) -> OpenedMap:
        settings, (nside, common) = self.dataset.maps[name], self.resolutions.main
        with concerning(f"dataset.maps.{name}"):
            factor = settings.factor if isinstance(settings.factor, float) else 1.0
            root, stokes = self.dataset.root, self.dataset.stokes
            files = open_planes(
                settings, root, stokes, settings.polarised, is_read_whole=is_read_whole
            )
            files = {key: replace(each, factor=each.factor * factor) for key, each in files.items()}
            file = next(iter(files.values()))
            beam = self._beam(settings)
            is_brightness = name == CMB_MAP or name in self.dataset.subtracted
            if is_brightness and file.unit is None:
                raise UserError(
                    f"{file.path} states no unit. Give `unit`, such as K_CMB or MJy/sr."
                )
            # Only a unit's multiples matter here, which any frequency converts alike.
            any_band = Band(name, 100.0, parse_unit(str(file.unit))) if is_brightness else None
            if any_band:
                files = {key: _in_workable_unit(each, any_band.unit) for key, each in files.items()}
                file = next(iter(files.values()))
            noise = (
                self._open_noise(settings.noise, settings, files, any_band)
                if settings.noise
                else None
            )
        blur = math.sqrt(max(beam.fwhm_arcmin**2 - (common or 0) ** 2, 0)) if beam else 0.0
        if file.nside < nside:
            # Its own pixels blur it once, and bilinear interpolation twice more.
            blur = math.hypot(
                blur, math.sqrt(3) * sphere.PIXEL_FWHM * sphere.pixel_arcmin(file.nside)
            )
        return OpenedMap(
            MapInfo(file.unit, settings.factor is not None, blur),
            files,
            {plane: each.read for plane, each in files.items()},
            noise,
            beam,
            nside,
            common,
        )

    def _open(self, key: str, is_read_whole: bool = False) -> OpenedMap:
        section, _, name = key.partition(".")
        return (self._open_band if section == "bands" else self._open_map)(name, is_read_whole)

    def _is_judged(self, band: Band) -> bool:
        """Return whether a band's values have to look like the sky's."""
        if isinstance(self.dataset, OtherMaps):
            return self.dataset.have_sky and not self.dataset.other_maps[band.name].trust_unit
        return not self.dataset.bands[band.name].map.trust_unit

    def _judge(self, key: str, opened: OpenedMap) -> list[str]:
        """Refuse implausible values in a sample of pixels, and return notes on doubtful ones."""
        name = key.partition(".")[2]
        about = opened.about
        nside = opened.file.nside
        if isinstance(about, Band):
            if not self._is_judged(about):
                return []
            plane = opened.stokes[0]  # the others share its unit, but not its noise
            read, variance = opened.readers[plane], opened.variance(plane)
            notes = plausibility.judge_band(about, read, variance, nside, plane)
            if opened.stokes == "IQU":
                values = plausibility.sampled(opened.readers["Q"], nside)
                variances = plausibility.sampled(opened.variance("Q"), nside)
                with concerning("in Q"):
                    plausibility.judge_noise(values, variances, nside)
            return notes
        if self.dataset.maps[name].trust_unit or name not in (CMB_MAP, "hi"):
            return []
        values = plausibility.sampled(opened.readers[opened.stokes[0]], nside)
        if name == CMB_MAP:
            expected = (
                1e6
                * plausibility.cmb_spread_kelvin(opened.stokes[0])
                / about.template_factor("uK_CMB")
            )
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

    def _steps(self, key: str, opened: OpenedMap) -> Resampling:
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

    def _zodiacal_light(self, opened: OpenedMap) -> Array | float:
        """Return what is to be removed from a band, at the nside and beam that it is brought to."""
        band = opened.about
        if not isinstance(band, Band) or not (
            survey := self.dataset.bands[band.name].zodiacal_light
        ):
            return 0.0
        beam = Beam(opened.fwhm_arcmin) if opened.fwhm_arcmin else opened.beam or Beam(0.0)
        window = beam.window(zodiacal.LMAX)
        return zodiacal.mission_average(band, survey, window, opened.nside, self.threads)

    def _shared_noise_notes(self, key: str, opened: OpenedMap) -> list[str]:
        """Return a note if Q and U have an `rms` or `depth` that may be meant for the intensity."""
        section, _, name = key.partition(".")
        settings = getattr(self.dataset, section)[name]
        source, noise = getattr(settings, "map", settings), settings.noise
        if "Q" not in opened.stokes or not noise or not (noise.rms or noise.depth):
            return []
        is_stated = noise.rms_qu or noise.depth_qu or noise.scale_qu
        if is_stated or "I" not in map_columns(source, self.dataset.root, True):
            return []
        given = "depth" if noise.depth else "rms"
        return [
            f"{key}: its noise's `{given}` is taken for Q and U as it is. If it is the "
            f"intensity's, give `{given}_qu` too, which is usually √2 times as large."
        ]

    def _resampled(self, key: str, opened: OpenedMap) -> Layer:
        about, own = opened.about, opened.stokes
        with concerning(f"dataset.{key}"):
            notes = [f"{key}: {note}" for note in self._judge(key, opened) + opened.missing_notes()]
            notes += self._shared_noise_notes(key, opened)
            layer = resampled(key, opened, self._steps(key, opened))
            if own != "I" and isinstance(about, Band) and self._is_judged(about):
                plausibility.judge_planes(layer.values, own)
        if "I" in own:
            layer.values[0] -= self._zodiacal_light(opened)
        if isinstance(about, Band):
            wanted = self._stokes_of(self.dataset.bands[about.name])
        else:
            wanted = "I" if own == "I" else self.dataset.stokes
        return with_planes(replace(layer, notes=(*notes, *layer.notes)), own, wanted)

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
