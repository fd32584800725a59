"""Read a map's noise variance from any of the forms in which it is published."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.physics.units import parse_unit_power
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.archive_formats import firas_variance
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.map_files import FileMap, open_map
from dustsep.sky.resampling import Reader, Resampling
from dustsep.sky.settings import Noise

_POWERS = {"variance": 2, "inverse_variance": -2, "hits": -2}  # of the rms; 1 for the other kinds
_POOLED = 256  # values behind each estimate of a variance; fewer would make the weights noisy
_PROCESSED = 3  # realisations that are sent through the map's own steps


@dataclass(frozen=True)
class NoiseModel:
    """A noise model reads a map's variance, and sometimes realisations of its noise.

    Both are on the file's own pixels. The realisations come from differences between maps, and show
    whether the noise is white.
    """

    variance: Reader  # of each of the file's pixels, NaN where it is unusable
    realisations: Sequence[Reader] = ()
    files: Sequence[FileMap] = ()  # those that it reads

    def excess(self, steps: Resampling, predicted: Array) -> float:
        """Return the ratio of the real noise's variance after `steps` to that of white noise.

        `predicted` is the variance map that white noise would have after the steps. The ratio is
        measured on the realisations. It is taken as 1 if there are none, if the steps change
        nothing, or if it lies within 3σ of 1.
        """
        if not self.realisations or not (steps.children > 1 or steps.is_transformed):
            return 1.0
        maps = [steps(read, self.variance)[0] for read in self.realisations]
        ratios = np.concatenate([(values - np.nanmean(values)) ** 2 / predicted for values in maps])
        error = np.sqrt(2 / (np.isfinite(ratios).sum() * steps.noise_share))
        return float(np.nanmean(ratios)) if abs(np.nanmean(ratios) - 1) > 3 * error else 1.0


def _unit_factor(noise: Noise, stated: str | None, band: Band | None) -> float:
    """Return the factor that converts the noise's rms from its stated unit to the map's unit."""
    if stated is None or band is None:
        return 1.0
    unit, power = parse_unit_power(stated)
    if noise.unit is None and power != _POWERS.get(str(noise.kind), 1):
        raise UserError(
            f"the column's unit, {stated!r}, is not that of `kind: {noise.kind}`. "
            "Check `column` and `kind`; if the header is wrong, give `unit`."
        )
    return band.conversion(unit, band.unit)


def _open_beside(noise: Noise, name: str, of: FileMap, root: str | None) -> FileMap:
    file = open_map(
        noise.model_copy(update={"file": name}),
        root,
        is_noise=noise.files is None,
        like=of,
        is_observed=noise.files is not None,
        is_read_whole=of.is_read_whole,
    )
    if (file.nside, file.frame) != (of.nside, of.frame):
        raise UserError(
            f"{file.path} is {file.frame} at nside {file.nside}, but its map is {of.frame} at "
            f"nside {of.nside}. They must match."
        )
    return file


def _from_realisations(readers: list[Reader], nside: int, to_one: float) -> NoiseModel:
    """Estimate the noise from the scatter among maps that differ by noise alone.

    `to_one` converts the rms of one of those maps to that of the map that is fitted.
    """
    count, parts = len(readers), sphere.sample_parts(nside)
    # Maps may also differ by a constant, which is no noise.
    levels = [
        np.nanmedian(np.concatenate([read(p) - readers[0](p) for p in parts])) for read in readers
    ]
    cell = min(
        4 ** int(np.ceil(np.log(max(1, _POOLED / (count - 1))) / np.log(4) - 1e-9)), nside**2
    )

    def difference(index: int, other: int) -> Reader:
        return lambda part: (
            readers[index](part) - readers[other](part) - (levels[index] - levels[other])
        )

    def variance(part: slice) -> Array:
        first = readers[0](part)
        total, squares = np.zeros((2, part.stop - part.start))
        for read, level in zip(readers[1:], levels[1:], strict=True):
            values = read(part) - first - level
            total, squares = total + values, squares + values**2
        each = (squares - total**2 / count) / (count - 1) * to_one**2
        pooled = np.repeat(sphere.average_children(each, cell), cell)
        return np.where(np.isfinite(each) & (pooled > 0), pooled, np.nan)

    def realisation(index: int) -> Reader:
        return lambda part: difference(index, index + 1)(part) * (to_one / np.sqrt(2))

    return NoiseModel(
        variance, [realisation(index) for index in range(0, min(count - 1, 2 * _PROCESSED), 2)]
    )


def open_noise(noise: Noise, of: FileMap, root: str | None, band: Band | None) -> NoiseModel:
    """Return the noise model that the settings `noise` describe for the map `of`.

    The variance is in the square of the map's unit as it is read, which includes its factor. `band`
    converts the noise's unit to the map's; if it is None, the two are taken to be the same.
    """

    def scaled(file: FileMap) -> Reader:
        factor = scale * _unit_factor(noise, file.unit, band)
        return lambda part: factor * file.read(part)

    scale = noise.scale * abs(of.factor)
    if noise.files is not None:
        files = [_open_beside(noise, str(path), of, None) for path in noise.paths(root)]
        to_one = np.sqrt(0.5) if noise.kind == "half_mission" else 1.0
        return replace(_from_realisations(list(map(scaled, files)), of.nside, to_one), files=files)
    if noise.file is None:
        rms = (
            scale
            * _unit_factor(noise, noise.unit, band)
            * (noise.rms or 0)
            * of.nside
            / (noise.at_nside or of.nside)
        )
        return NoiseModel(lambda part: np.full(part.stop - part.start, rms**2))
    power = _POWERS.get(str(noise.kind), 1)
    if noise.kind == "firas":
        if band is None:
            raise UserError("`kind: firas` is for bands.")
        stored = firas_variance(of.path, resolve_path(noise.file, root), band.frequency_ghz)[
            :, None
        ]
        file, power = replace(of, load=lambda: stored, factor=1.0, finds_missing=False), 2
    else:
        file = _open_beside(noise, noise.file, of, root)
        scale *= (noise.rms or 1) * _unit_factor(
            noise, noise.unit if noise.kind == "hits" else file.unit, band
        )

    def variance(part: slice) -> Array:
        values = file.read(part)
        values[~(values > 0)] = np.nan
        return scale**2 * values ** (2 // power)

    return NoiseModel(variance, files=[file])
