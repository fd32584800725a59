"""Examine a run's map files from their headers and small samples, going on past each fault."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from dustsep.cluster.resources import free_address_space
from dustsep.errors import UserError, concerning
from dustsep.physics.bands import Band
from dustsep.physics.units import parse_unit
from dustsep.settings import Array
from dustsep.sky import plausibility
from dustsep.sky.bandpass_files import read_bandpass
from dustsep.sky.beams import read_beam
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.layers import MapInfo
from dustsep.sky.loading import Files
from dustsep.sky.map_files import FileMap, open_map
from dustsep.sky.noise import open_noise
from dustsep.sky.noise_columns import noise_columns, with_intensity_column
from dustsep.sky.ordering import judge_ordering
from dustsep.sky.prepared import CMB_MAP
from dustsep.sky.settings import FactorFromData, FileDataset, MapFile, Noise, Source
from dustsep.sky.stokes import plane_name
from dustsep.sky.stokes_files import map_columns
from dustsep.workflows.problems import Problems

# What stands in for a key that a header lacks, so that the file's other faults show.
_ASSUMED = {"ordering": "RING", "frame": "galactic"}


def examine_map(
    key: str, source: Source, root: str | None, problems: Problems, *, is_mask: bool = False
) -> FileMap | None:
    """Note a map's faults of header and ordering, and return it if its values can be read."""
    is_noise = isinstance(source, Noise) and source.files is None

    def opened(**assumed: str) -> FileMap | None:
        with problems.noting(), concerning(key):
            return open_map(source.model_copy(update=assumed), root, is_noise=is_noise)
        return None

    path, room = resolve_path(str(source.file), root), free_address_space()
    # A reader would take the failure to map such a file for damage.
    if path.is_file() and path.stat().st_size > room.size:
        with problems.noting():
            raise UserError(f"{key}: {path} is larger than {room.source} allows. Raise that limit.")
        return None
    file = opened() or opened(frame=_ASSUMED["frame"])
    if file is None:
        return opened(ordering=_ASSUMED["ordering"]) or opened(**_ASSUMED)
    is_vouched_for = source.ordering and getattr(source, "trust_unit", False)
    if source.format == "healpix" and not is_vouched_for:
        with problems.noting(), concerning(key):
            judge_ordering(file, is_mask=is_mask)
    return file


class DatasetChecks:
    """This examines a dataset's bands and maps one by one, and keeps what it learns of them.

    `nsides` has each file's nside by its key, and `samples` some of each map's values by its name,
    with its factor. `missing` lists the keys of the files that are not there.
    """

    def __init__(self, dataset: FileDataset, missing: Sequence[str], problems: Problems) -> None:
        self.dataset, self.missing, self.problems = dataset, missing, problems
        self.files = Files(dataset)
        self.nsides: dict[str, int] = {}
        self.samples: dict[str, Array] = {}
        self.notes: list[str] = []
        self._units: dict[str, str] = {}
        self._planes: dict[str, str] = {}  # of each map, by its key
        self.sky_share = 0.0  # that the fullest band covers

    def _is_present(self, key: str) -> bool:
        return not any(each.startswith(f"dataset.{key}.") for each in self.missing)

    def _about(self, key: str) -> Band | MapInfo | None:
        if self._is_present(key) and not any(".beam." in each for each in self.missing):
            with self.problems.noting():
                return self.files.about(key)
        return None

    def _examine_map(
        self, key: str, source: MapFile, polarised: bool | None
    ) -> tuple[FileMap | None, str]:
        """Examine the first of a map's planes that the dataset reads, and say which those are."""
        stokes, root = self.dataset.stokes, self.dataset.root
        with self.problems.noting():
            with concerning(key):
                columns = map_columns(source, root, stokes != "I" and polarised)
            planes = "".join(plane for plane in stokes if plane in columns) or "I"
            source = source.model_copy(update={"column": columns[planes[0]]})
            return examine_map(key, source, root, self.problems), planes
        return None, "I"

    def _examine_noise(
        self, key: str, noise: Noise | None, of: FileMap | None, planes: str
    ) -> None:
        if noise is None or noise.kind == "firas" or not self._is_present(f"{key}.noise"):
            return
        root = self.dataset.root
        with self.problems.noting(), concerning(f"dataset.{key}.noise"):
            paths = [resolve_path(noise.file, root)] if noise.file else []
            for path in noise.paths(root) if noise.files else paths:
                if of is None or path != of.path:
                    source = noise.model_copy(update={"file": str(path)})
                    if planes != "I":
                        columns = noise_columns(source, None, root, planes)
                        source = source.model_copy(update={"column": columns[planes[0]]})
                    source = with_intensity_column(source, root)
                    examine_map(f"dataset.{key}.noise", source, root, self.problems)

    def _try_parts(self, name: str, file: FileMap | None) -> None:
        """Open a faulty band again with one of its parts at a time, as one fault hides the next."""
        band, key = self.dataset.bands[name], f"bands.{name}"
        known = {"ordering": file.ordering, "frame": file.frame} if file else {}
        bare: dict[str, Any] = {
            "map": band.map.model_copy(update=known | {"trust_unit": True}),
            "noise": Noise(rms=1),
            **dict.fromkeys(("bandpass", "beam", "nside")),
        }

        def attempt(**parts: Any) -> None:
            alone = {
                "bands": {name: band.model_copy(update=bare | parts)},
                "nside": min(band.nside or self.dataset.nside, self.dataset.nside),
                "fwhm_arcmin": None,
            }
            Files(self.dataset.model_copy(update=alone)).about(key)

        if file:
            self.problems.passes(attempt)
            parts = {"noise": band.noise, "map": band.map.model_copy(update=known)}
            if self._is_present(f"{key}.noise"):
                self.problems.passes(partial(attempt, **parts))
        root = self.dataset.root
        if band.bandpass and self._is_present(f"{key}.bandpass"):
            with self.problems.noting(), concerning(f"dataset.{key}.bandpass"):
                read_bandpass(band.bandpass, band.frequency_ghz, root)
        if band.beam and self._is_present(f"{key}.beam"):
            with self.problems.noting(), concerning(f"dataset.{key}.beam"):
                read_beam(band.beam, root)

    def _band(self, name: str) -> Band | MapInfo | None:
        band, key, file = self.dataset.bands[name], f"bands.{name}", None
        is_in_ghz, planes = False, "I"
        with self.problems.noting(), concerning(f"dataset.{key}.frequency_ghz"):
            plausibility.judge_frequency(band.frequency_ghz)
            is_in_ghz = True
        if self._is_present(f"{key}.map"):
            source = band.map.model_copy(update={"ghz": band.frequency_ghz})
            polarised = not band.nside and band.polarised
            file, planes = self._examine_map(f"dataset.{key}.map", source, polarised)
        self._examine_noise(key, band.noise, file, planes)
        if not is_in_ghz:  # every later check would blame something else
            return None
        about = self._about(key) if file else None
        if not (isinstance(about, Band) and file):
            self._try_parts(name, file)
            return None
        self.nsides[key] = file.nside
        if self.problems.gathers or self.sky_share < 1:
            self._sample_band(name, file, planes)
        return about

    def _sample_band(self, name: str, file: FileMap, planes: str) -> None:
        """Note how much of the sky a band covers, and any doubt of its unit."""
        band, values = self.dataset.bands[name], plausibility.sampled(file.read, file.nside)
        values = values[values != 0]  # which a map-maker leaves where it has no data
        self.sky_share = max(self.sky_share, len(values) / plausibility.sample_size(file.nside))
        has_dipole = self.dataset.solar_dipole if band.solar_dipole is None else band.solar_dipole
        if self.problems.gathers and "I" in planes and not (has_dipole or band.map.trust_unit):
            with self.problems.noting(), concerning(f"dataset.bands.{name}"):
                stored = Band(name, band.frequency_ghz, parse_unit(str(file.unit)))
                doubts = plausibility.judge_values(stored, values)
                self.notes += [f"bands.{name}: {doubt}" for doubt in doubts]

    def _map(self, name: str) -> Band | MapInfo | None:
        entry, key, root = self.dataset.maps[name], f"maps.{name}", self.dataset.root
        if f"dataset.{key}.file" in self.missing:
            return None
        file, planes = self._examine_map(f"dataset.{key}", entry, entry.polarised)
        self._examine_noise(key, entry.noise, file, planes)
        if file is None:
            return None
        about = self._about(key)
        self._planes[key] = planes
        self.nsides |= {plane_name(key, plane): file.nside for plane in planes}
        if about is None:
            known = {"ordering": file.ordering, "frame": file.frame, "noise": None, "beam": None}
            bands = {
                each: band.model_copy(update={"beam": None})
                for each, band in self.dataset.bands.items()
            }
            alone = {"maps": {name: entry.model_copy(update=known)}, "bands": bands}
            self.problems.passes(lambda: Files(self.dataset.model_copy(update=alone)).about(key))
        elif entry.format == "healpix" and not entry.trust_unit and "I" in planes:
            values = plausibility.sampled(file.read, file.nside)
            if not isinstance(entry.factor, FactorFromData):
                self.samples[name] = values * (1.0 if entry.factor is None else entry.factor)
            self._units[name] = str(file.unit)
            if entry.noise and planes == "I":
                is_brightness = name == CMB_MAP or name in self.dataset.subtracted
                any_band = Band(name, 100.0, parse_unit(str(file.unit))) if is_brightness else None
                with self.problems.noting(), concerning(f"dataset.{key}"):
                    variance = open_noise(entry.noise, file, root, any_band).variance
                    plausibility.judge_noise(
                        values, plausibility.sampled(variance, file.nside), file.nside
                    )
        return about

    def _judge_subtracted(self, found: Mapping[str, Band | MapInfo]) -> None:
        for name in sorted(self.dataset.subtracted & self.samples.keys() - {CMB_MAP}):
            keys = (
                f"bands.{each}"
                for each, band in self.dataset.bands.items()
                if name in band.subtract
            )
            bands = [band for key in keys if isinstance(band := found.get(key), Band)]
            with self.problems.noting(), concerning(f"dataset.maps.{name}"):
                responses = [band.conversion(self._units[name], band.unit) for band in bands]
                plausibility.judge_term(self.samples[name], bands, responses)

    def examine(self) -> dict[str, Band | MapInfo]:
        """Return the description of each band and map that can be opened, by its key.

        A map's Q and U have keys of their own, as in the prepared dataset.
        """
        found: dict[str, Band | MapInfo] = {}
        for key in self.files.keys:
            section, _, name = key.partition(".")
            if about := (self._band if section == "bands" else self._map)(name):
                planes = "I" if name in self.dataset.subtracted else self._planes.get(key, "I")
                found |= {plane_name(key, plane): about for plane in planes}
        self._judge_subtracted(found)
        return found
