"""From a dataset's files to its bands and maps at the working nside, with their noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.physics.bands import Band
from dustsep.physics.units import parse_unit, parse_unit_power
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.bandpass_files import read_bandpass
from dustsep.sky.map_files import FileMap, open_map
from dustsep.sky.prepared import Layer, MapInfo
from dustsep.sky.settings import FileDataset, Noise

Reader = Callable[[slice], Array]

_NOISE_POWERS = {"variance": 2, "rms": 1, "inverse_variance": -2}


def _require_galactic(file: FileMap) -> None:
    if file.frame != "galactic":
        raise UserError(f"{file.path} is in {file.frame} coordinates. Rotate it to Galactic first.")


def _noise_unit_factor(noise: Noise, stated: str | None, band: Band) -> float:
    """Map units per unit of the noise's rms."""
    if stated is None:
        return 1.0
    unit, power = parse_unit_power(stated)
    if noise.unit is None and power != _NOISE_POWERS[str(noise.kind)]:
        raise UserError(
            f"the column's unit, {stated!r}, is not that of `kind: {noise.kind}`. "
            "Check `column` and `kind`; if the header is wrong, give `unit`."
        )
    return band.conversion(unit, band.unit)


def _variance_reader(noise: Noise, of: FileMap, root: str | None, band: Band | None) -> Reader:
    """The variance of each of the map's pixels in the map's unit, NaN where it is unusable."""
    file = open_map(noise, root, is_noise=True) if noise.file else None
    stated = file.unit if file and noise.kind != "hits" else noise.unit
    factor = (noise.scale * (_noise_unit_factor(noise, stated, band) if band else 1)) ** 2
    if file is None:
        constant = factor * (noise.rms or 0) ** 2 * (of.nside / (noise.at_nside or of.nside)) ** 2
        return lambda part: np.full(part.stop - part.start, constant)
    if (file.nside, file.frame) != (of.nside, of.frame):
        raise UserError(
            f"{file.path} is {file.frame} at nside {file.nside}, but its map is {of.frame} at "
            f"nside {of.nside}. They must match."
        )
    power = -2 if noise.kind == "hits" else _NOISE_POWERS[str(noise.kind)]
    factor *= (noise.rms or 1) ** 2

    def read(part: slice) -> Array:
        values = file.read(part)
        values[~(values > 0)] = np.nan
        return np.asarray(factor * values ** (2 // power))

    return read


def _average(values: Array, variance: Array, children: int) -> tuple[Array, Array]:
    """Means of runs of pixels, and their variances. Half of a run must be present."""
    values, variance = values.reshape(-1, children), variance.reshape(-1, children)
    mean, mean_variance = values.mean(axis=1), variance.mean(axis=1) / children
    holed = np.flatnonzero(np.isnan(mean + mean_variance))
    mean[holed] = mean_variance[holed] = np.nan
    present = np.isfinite(values[holed] + variance[holed])
    usable = 2 * present.sum(axis=1) >= children
    holed, present = holed[usable], present[usable]
    count = present.sum(axis=1)
    mean[holed] = values[holed].mean(axis=1, where=present)
    noise = variance[holed].mean(axis=1, where=present)
    # The other bands average the sky in the hole too, and it may differ as much as the rest does.
    structure = np.maximum(values[holed].var(axis=1, where=present, ddof=1) - noise, 0)
    mean_variance[holed] = noise / count + structure * (1 - count / children) ** 2 * (1 + 1 / count)
    return mean, mean_variance


def _reduce(file: FileMap, variance: Reader | None, nside: int) -> tuple[Array, Array]:
    children = (file.nside // nside) ** 2
    means, variances = np.empty((2, sphere.pixel_count(nside)))
    for part in sphere.chunks(sphere.pixel_count(file.nside), max(sphere.CHUNK, children)):
        values = file.read(part)
        into = slice(part.start // children, part.stop // children)
        noise = variance(part) if variance else np.zeros_like(values)
        means[into], variances[into] = _average(values, noise, children)
    if not np.isfinite(means).any():
        raise UserError(f"{file.path} has no pixel with both a value and a positive, finite noise.")
    return means, variances


@dataclass(frozen=True)
class Input:
    """A band or map whose headers have been checked. Its pixels are read by `load`."""

    about: Band | MapInfo
    file: FileMap
    variance: Reader | None
    factor: float = 1.0

    def load(self, nside: int) -> Layer:
        values, variance = _reduce(self.file, self.variance, min(nside, self.file.nside))
        values, variance = values * self.factor, variance * self.factor**2
        notes: tuple[str, ...] = ()
        if self.file.nside < nside:
            notes = (f"{self.file.path.name} was interpolated from nside {self.file.nside}.",)
            values, variance = (
                sphere.interpolate(values, nside),
                sphere.interpolate(variance, nside),
            )
        return Layer(self.about, values, variance if self.variance else None, notes)


def _open_band(dataset: FileDataset, name: str) -> Input:
    settings, key = dataset.bands[name], f"dataset.bands.{name}"
    with concerning(f"{key}.map"):
        file = open_map(settings.map, dataset.root)
        _require_galactic(file)
        if file.unit is None:
            raise UserError(f"{file.path} states no unit. Give `unit`, such as K_CMB or MJy/sr.")
        unit = parse_unit(file.unit)
        if file.nside < dataset.nside:
            raise UserError(
                f"{file.path} has nside {file.nside}, and upsampling it to {dataset.nside} would "
                f"invent information. Set dataset.nside={file.nside}."
            )
    with concerning(f"{key}.bandpass"):
        source = settings.bandpass
        bandpass = read_bandpass(source, settings.frequency_ghz, dataset.root) if source else None
    band = Band(name, settings.frequency_ghz, unit, bandpass)
    with concerning(f"{key}.noise"):
        return Input(band, file, _variance_reader(settings.noise, file, dataset.root, band))


def _open_auxiliary(dataset: FileDataset, name: str) -> Input:
    settings = dataset.maps[name]
    with concerning(f"dataset.maps.{name}"):
        file = open_map(settings, dataset.root)
        _require_galactic(file)
        noise = (
            _variance_reader(settings.noise, file, dataset.root, None) if settings.noise else None
        )
    blur = settings.fwhm_arcmin or 0.0
    if file.nside < dataset.nside:
        # Its own pixels blur it once, and bilinear interpolation twice more.
        blur = math.hypot(blur, math.sqrt(3) * sphere.PIXEL_FWHM * sphere.pixel_arcmin(file.nside))
    info = MapInfo(file.unit, settings.factor is not None, blur)
    return Input(info, file, noise, 1.0 if settings.factor is None else settings.factor)


class Files:
    """Any band or map of a dataset, by its key: `bands.<name>` or `maps.<name>`."""

    def __init__(self, dataset: FileDataset) -> None:
        self.dataset = dataset
        self.keys = [f"bands.{name}" for name in dataset.bands] + [
            f"maps.{name}" for name in dataset.maps
        ]

    def _open(self, key: str) -> Input:
        section, _, name = key.partition(".")
        return (_open_band if section == "bands" else _open_auxiliary)(self.dataset, name)

    def about(self, key: str) -> Band | MapInfo:
        """What it is, from the headers alone."""
        return self._open(key).about

    def layer(self, key: str) -> Layer:
        opened = self._open(key)
        with concerning(f"dataset.{key}"):
            return opened.load(self.dataset.nside)
