"""The prepared dataset: an uncompressed HDF5 file, laid out as the pixel pass reads it.

It is memory-mapped, so the ranks on a node share one copy and a sky larger than memory streams.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dustsep.errors import UserError
from dustsep.physics.bands import Band, Bandpass
from dustsep.physics.units import parse_unit
from dustsep.settings import Array, Prior
from dustsep.sky import sphere
from dustsep.sky.layers import Layer, MapInfo, Resolutions
from dustsep.sky.settings import BandCalibration
from dustsep.sky.stokes import plane_name, plane_pairs

BLOCK = 64  # pixels whose bands lie together: 34 bands of them fit in the first-level cache
MAIN, LOW = "main", "low"  # the low-resolution group also has copies of the main one's layers
CMB_MAP = "cmb"  # the name of a map of the CMB
_PAGE = 4096
_SAMPLED_BLOCKS = 2048
_CHUNK = 1 << 16


@dataclass(frozen=True, eq=False)
class ResolutionGroup:
    """Bands and maps that share an nside and a beam."""

    nside: int
    bands: tuple[Band, ...]
    # (plane, block, band, 2, BLOCK) float32: data, then 1 / variance; both 0 where missing
    planes: Array
    maps: (
        Array  # (map, pixel) float32; a map's Q and U are maps of their own, named by `plane_name`
    )
    map_info: dict[str, MapInfo]
    map_variances: dict[str, Array] = field(default_factory=dict)
    fwhm_arcmin: float | None = None
    # Pixels that make one independent value: of the most smoothed band's noise, and of the sky.
    noise_oversampling: float = 1.0
    sky_oversampling: float = 1.0
    stokes: str = "I"
    # (block, band, pair of planes, BLOCK) float32: of the noise, and 0 beside a missing value.
    # It has no pairs if no band's noise is correlated.
    correlations: Array = field(default_factory=lambda: np.zeros((0, 0, 0, BLOCK), np.float32))
    # By band, the factors for each ℓ by which its noise was smoothed; the last holds beyond their
    # end. A band that was not smoothed has none. For E and B, take `harmonics.polarised_window`.
    noise_windows: dict[str, Array] = field(default_factory=dict)

    @property
    def blocks(self) -> Array:
        """The first plane, which is the intensity if the dataset has one."""
        return self.planes[0]

    @property
    def pixel_count(self) -> int:
        return sphere.pixel_count(self.nside)

    @cached_property
    def typical_weights(self) -> Array:
        """Each band's median weight, from a few blocks all over the sky."""
        weights = np.empty(len(self.bands))
        every = self.planes[:, :, :, 1]
        sample = every[:, :: (len(self.blocks) // _SAMPLED_BLOCKS) | 1]
        for index in range(len(weights)):
            seen = sample[:, :, index] if sample[:, :, index].any() else every[:, :, index]
            if not (seen > 0).any():
                raise UserError(
                    f"dataset.bands.{self.bands[index].name} has no pixel whose value and noise "
                    "float32 can hold. Check its unit and its noise, or what it is simulated from."
                )
            weights[index] = np.median(seen[seen > 0])
        return weights

    def band_map(
        self, index: int, part: slice = slice(None), plane: int = 0
    ) -> tuple[Array, Array]:
        """A band's data and variance over whole blocks of pixels, NaN where missing."""
        start, stop, _ = part.indices(self.pixel_count)
        both = self.planes[plane, start // BLOCK : -(-stop // BLOCK), index]
        data, weight = (both[:, row].astype(float).reshape(-1)[: stop - start] for row in (0, 1))
        missing = weight == 0
        weight[missing] = data[missing] = np.nan
        return data, 1 / weight

    def map(self, name: str) -> Array:
        return self.maps[list(self.map_info).index(name), : self.pixel_count]


@dataclass(frozen=True, eq=False)
class PreparedDataset:
    path: Path
    groups: dict[str, ResolutionGroup]
    checksums: dict[str, str]
    notes: tuple[str, ...]

    @property
    def main(self) -> ResolutionGroup:
        return self.groups[MAIN]

    @property
    def low(self) -> ResolutionGroup | None:
        return self.groups.get(LOW)


def to_blocks(data: Array, variance: Array) -> Array:
    """(band, pixel) maps in the layout of `ResolutionGroup.blocks`, padded with missing pixels."""
    bands, count = data.shape
    both = np.zeros((bands, 2, -(-count // BLOCK) * BLOCK), np.float32)
    with np.errstate(divide="ignore", over="ignore"):
        both[:, 0, :count], both[:, 1, :count] = data, 1 / variance
    missing = ~(np.isfinite(both).all(axis=1) & (both[:, 1] > 0))
    both[:, 0][missing] = both[:, 1][missing] = 0
    return np.ascontiguousarray(both.reshape(bands, 2, -1, BLOCK).transpose(2, 0, 1, 3))


def _write_bands(group: Any, bands: list[Layer], stokes: str) -> None:
    count, pairs = bands[0].values.shape[-1], plane_pairs(stokes)
    pairs *= any(layer.correlation is not None for layer in bands)
    size = (-(-count // BLOCK), len(bands))
    planes = group.create_dataset("planes", (len(stokes), *size, 2, BLOCK), "f4")
    correlations = group.create_dataset("correlations", (*size, len(pairs), BLOCK), "f4")
    for part in sphere.chunks(count, _CHUNK):
        data, variance = (
            np.stack([np.atleast_2d(getattr(layer, key))[:, part] for layer in bands], axis=1)
            for key in ("values", "variance")
        )
        own = slice(part.start // BLOCK, -(-part.stop // BLOCK))
        planes[:, own] = blocks = np.array(list(map(to_blocks, data, variance)))
        for index, pair in enumerate(pairs):
            rows = np.zeros(data.shape[1:], np.float32)
            for row, layer in zip(rows, bands, strict=True):
                row[:] = 0 if layer.correlation is None else layer.correlation[index, part]
            are_present = blocks[list(pair), :, :, 1].all(axis=0)
            correlations[own, :, index] = to_blocks(rows, np.ones(1))[:, :, 0] * are_present


def _planes_of(key: str, layer: Layer, stokes: str) -> dict[str, Layer]:
    """Return an auxiliary map by its name, with each of its planes as a map of its own."""
    name = key.rpartition(".")[2]
    if layer.values.ndim == 1:
        return {name: layer}
    return {
        plane_name(name, plane): Layer(
            layer.about, layer.values[row], None if layer.variance is None else layer.variance[row]
        )
        for row, plane in enumerate(stokes)
        if not np.isnan(layer.values[row]).all()
    }


def _write_group(
    group: Any, layers: Mapping[str, Layer], resolution: dict[str, float | None], stokes: str
) -> None:
    bands = [layer for layer in layers.values() if isinstance(layer.about, Band)]
    maps = {
        name: plane
        for key, layer in layers.items()
        if isinstance(layer.about, MapInfo)
        for name, plane in _planes_of(key, layer, stokes).items()
    }
    # Q and U come last, so that an intensity has the same row at the low resolution, which lacks them.
    own_names = {key.rpartition(".")[2] for key in layers}
    maps = dict(sorted(maps.items(), key=lambda item: item[0] not in own_names))
    count = bands[0].values.shape[-1]
    block_count = -(-count // BLOCK)
    _write_bands(group, bands, stokes)

    rows = group.create_dataset("maps", (len(maps), block_count * BLOCK), "f4", fillvalue=np.nan)
    map_info = {}
    for row, (name, layer) in enumerate(maps.items()):
        assert isinstance(layer.about, MapInfo)
        rows[row, :count], map_info[name] = layer.values, asdict(layer.about)
        if layer.variance is not None:
            group[f"variances/{name}"] = layer.variance
    for layer in bands:
        if layer.noise_window is not None and isinstance(layer.about, Band):
            group[f"noise_windows/{layer.about.name}"] = layer.noise_window
    band_info = {}
    for band in (layer.about for layer in bands if isinstance(layer.about, Band)):
        band_info[band.name] = band.unit.name
        if band.bandpass:
            group[f"bandpasses/{band.name}"] = [band.bandpass.ghz, band.bandpass.transmission]
            group[f"bandpasses/{band.name}"].attrs["k_rj"] = band.bandpass.k_rj
    nside = sphere.nside_of(np.atleast_2d(bands[0].values)[0])
    resolution = resolution | {"noise_oversampling": max(layer.oversampling for layer in bands)}
    group["about"] = json.dumps(
        {
            "nside": nside,
            "stokes": stokes,
            "units": band_info,
            "maps": map_info,
            "resolution": resolution,
        }
    )


def write_prepared(
    path: Path,
    groups: Mapping[str, Mapping[str, Layer]],
    resolutions: Resolutions,
    record: Mapping[str, Any],
    stokes: str,
) -> None:
    """Interleave each group's layers, which are keyed `bands.<name>` or `maps.<name>`.

    `record` has the inputs' `checksums`, and `notes` on what was done to them.
    """
    with h5py.File(
        path, "w", alignment_threshold=1, alignment_interval=_PAGE, locking=False
    ) as file:
        for name, layers in groups.items():
            resolution = {
                "fwhm_arcmin": resolutions.main[1],
                "sky_oversampling": resolutions.sky_oversampling,
            }
            if name == LOW and resolutions.low:
                resolution = {"fwhm_arcmin": resolutions.low[1]}
            own = "I" if name == LOW else stokes
            _write_group(file.create_group(f"groups/{name}"), layers, resolution, own)
        file["about"] = json.dumps(record)


def _mapped(path: Path, dataset: Any) -> Array:
    if dataset.size == 0:
        return np.empty(dataset.shape, dataset.dtype)
    return np.asarray(np.memmap(path, dataset.dtype, "r", dataset.id.get_offset(), dataset.shape))


def calibrated(band: Band, settings: BandCalibration) -> Band:
    """The band with what the config says of its gain, shift, monopole, lines and CMB."""
    gain, shift = settings.gain, settings.shift
    return replace(
        band,
        gain=None if isinstance(gain, str | Prior) else gain,
        gain_prior=gain if isinstance(gain, Prior) else None,
        shift={"auto": None, "fit": Prior()}[shift] if isinstance(shift, str) else shift,
        monopole=None if settings.monopole == "fit" else settings.monopole,
        polarised_monopoles=tuple(
            None if each == "fit" else each for each in (settings.monopole_q, settings.monopole_u)
        ),
        line_responses=settings.co_response,
        has_cmb=settings.has_cmb,
    )


def _open_group(path: Path, group: Any, settings: Mapping[str, BandCalibration]) -> ResolutionGroup:
    about = json.loads(group["about"][()])
    bands = []
    for name, unit in about["units"].items():
        samples = group.get(f"bandpasses/{name}")
        bandpass = (
            None if samples is None else Bandpass(samples[0], samples[1], samples.attrs["k_rj"])
        )
        band = Band(name, settings[name].frequency_ghz, parse_unit(unit), bandpass)
        bands.append(calibrated(band, settings[name]))
    return ResolutionGroup(
        nside=about["nside"],
        bands=tuple(bands),
        planes=_mapped(path, group["planes"]),
        correlations=_mapped(path, group["correlations"]),
        stokes=about["stokes"],
        maps=_mapped(path, group["maps"]),
        map_info={name: MapInfo(**info) for name, info in about["maps"].items()},
        **about["resolution"],
        noise_windows={name: row[()] for name, row in group.get("noise_windows", {}).items()},
        map_variances={
            name: _mapped(path, row) for name, row in group.get("variances", {}).items()
        },
    )


def open_prepared(path: Path, settings: Mapping[str, BandCalibration]) -> PreparedDataset:
    """Map a prepared file. Gains and monopoles come from the config: they shape nothing in it."""
    with h5py.File(path, "r", locking=False) as file:
        about = json.loads(file["about"][()])
        groups = {
            name: _open_group(path, group, settings) for name, group in file["groups"].items()
        }
    return PreparedDataset(path, groups, about["checksums"], tuple(about["notes"]))
