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
    blocks: Array  # (block, band, 2, BLOCK) float32: data, then weight; both 0 where missing
    maps: Array  # (map, pixel) float32
    map_info: dict[str, MapInfo]
    map_variances: dict[str, Array] = field(default_factory=dict)
    fwhm_arcmin: float | None = None
    # Pixels that make one independent value: of the most smoothed band's noise, and of the sky.
    noise_oversampling: float = 1.0
    sky_oversampling: float = 1.0

    @property
    def pixel_count(self) -> int:
        return sphere.pixel_count(self.nside)

    @cached_property
    def typical_weights(self) -> Array:
        """Each band's median weight, from a few blocks all over the sky."""
        weights = np.empty(len(self.bands))
        sample = self.blocks[:: (len(self.blocks) // _SAMPLED_BLOCKS) | 1]
        for index in range(len(weights)):
            seen = sample[:, index, 1] if sample[:, index, 1].any() else self.blocks[:, index, 1]
            if not (seen > 0).any():
                raise UserError(
                    f"dataset.bands.{self.bands[index].name} has no pixel whose value and noise "
                    "float32 can hold. Check its unit and its noise, or what it is simulated from."
                )
            weights[index] = np.median(seen[seen > 0])
        return weights

    def band_map(self, index: int, part: slice = slice(None)) -> tuple[Array, Array]:
        """A band's data and variance over whole blocks of pixels, NaN where missing."""
        start, stop, _ = part.indices(self.pixel_count)
        both = self.blocks[start // BLOCK : -(-stop // BLOCK), index]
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


def _write_group(
    group: Any, layers: Mapping[str, Layer], resolution: dict[str, float | None]
) -> None:
    bands = [layer for layer in layers.values() if isinstance(layer.about, Band)]
    maps = [(key, layer) for key, layer in layers.items() if isinstance(layer.about, MapInfo)]
    count = len(bands[0].values)
    block_count = -(-count // BLOCK)
    blocks = group.create_dataset("blocks", (block_count, len(bands), 2, BLOCK), "f4")
    for part in sphere.chunks(count, _CHUNK):
        data = np.stack([layer.values[part] for layer in bands])
        variance = np.stack([np.asarray(layer.variance)[part] for layer in bands])
        blocks[part.start // BLOCK : -(-part.stop // BLOCK)] = to_blocks(data, variance)
    rows = group.create_dataset("maps", (len(maps), block_count * BLOCK), "f4", fillvalue=np.nan)
    map_info = {}
    for row, (key, layer) in enumerate(maps):
        assert isinstance(layer.about, MapInfo)
        name = key.rpartition(".")[2]
        rows[row, :count], map_info[name] = layer.values, asdict(layer.about)
        if layer.variance is not None:
            group[f"variances/{name}"] = layer.variance
    band_info = {}
    for band in (layer.about for layer in bands if isinstance(layer.about, Band)):
        band_info[band.name] = band.unit.name
        if band.bandpass:
            group[f"bandpasses/{band.name}"] = [band.bandpass.ghz, band.bandpass.transmission]
            group[f"bandpasses/{band.name}"].attrs["k_rj"] = band.bandpass.k_rj
    nside = sphere.nside_of(bands[0].values)
    resolution = resolution | {"noise_oversampling": max(layer.oversampling for layer in bands)}
    group["about"] = json.dumps(
        {"nside": nside, "units": band_info, "maps": map_info, "resolution": resolution}
    )


def write_prepared(
    path: Path,
    groups: Mapping[str, Mapping[str, Layer]],
    resolutions: Resolutions,
    record: Mapping[str, Any],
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
            _write_group(file.create_group(f"groups/{name}"), layers, resolution)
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
        blocks=_mapped(path, group["blocks"]),
        maps=_mapped(path, group["maps"]),
        map_info={name: MapInfo(**info) for name, info in about["maps"].items()},
        **about["resolution"],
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
