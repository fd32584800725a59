"""Read a map's noise variance from any of the forms in which it is published."""

from collections.abc import Callable, Sequence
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
from dustsep.sky.noise_columns import with_intensity_column
from dustsep.sky.resampling import Reader, Resampling
from dustsep.sky.settings import Noise
from dustsep.sky.stokes import field_rows, plane_pairs

_POWERS = {"variance": 2, "inverse_variance": -2, "hits": -2}  # of the rms; 1 for the other kinds
_POOLED = 256  # values behind each estimate of a variance; fewer would make the weights noisy
_PROCESSED = 3  # realisations that are sent through the map's own steps


@dataclass(frozen=True)
class NoiseModel:
    """A noise model reads a map's variance, and sometimes realisations of its noise.

    Both are on the file's own pixels. The realisations come from differences between maps, and show
    whether the noise is white. With Q and U, the variance has the rows of a covariance, and a
    realisation has a row for each plane.
    """

    variance: Reader  # of each of the file's pixels, NaN where it is unusable
    realisations: Sequence[Reader] = ()
    files: Sequence[FileMap] = ()  # those that it reads

    def excess(
        self,
        resample: Callable[[Reader, Reader], tuple[Array, Array]],
        steps: Resampling,
        predicted: Array,
    ) -> list[float]:
        """Return each plane's ratio of the real noise's variance after `steps` to white noise's.

        `resample` applies the steps, and `predicted` is the variance that white noise would have
        after them, over (plane, pixel). The ratio is measured on the realisations, and is one for Q
        and U together. It is taken as 1 if there are none, if the steps change nothing, or if it
        lies within 3σ of 1.
        """
        excess = np.ones(len(predicted))
        if self.realisations and (steps.children > 1 or steps.is_transformed):
            maps = np.array(
                [np.atleast_2d(resample(r, self.variance)[0]) for r in self.realisations]
            )
            ratios = (maps - np.nanmean(maps, axis=2, keepdims=True)) ** 2 / predicted
            for planes in field_rows(len(predicted)):
                ratio, count = np.nanmean(ratios[:, planes]), np.isfinite(ratios[:, planes]).sum()
                if abs(ratio - 1) > 3 * np.sqrt(2 / (count * steps.noise_share)):
                    excess[planes] = ratio
        return excess.tolist()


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


def rms_factor(noise: Noise, file: FileMap, of: FileMap, band: Band | None) -> float:
    """Return the rms that a value of 1 in a noise's `file` stands for, in the unit of its map."""
    stated = noise.unit if noise.kind == "hits" else file.unit
    return noise.scale * abs(of.factor) * ((noise.rms or 1) * _unit_factor(noise, stated, band))


def open_beside(noise: Noise, name: str, of: FileMap, root: str | None) -> FileMap:
    """Open one of a noise's files, which must have the pixels of the map `of`."""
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


def pooled_covariance(
    readers: list[Reader], nside: int, kind: str | None, stokes: str = "I"
) -> NoiseModel:
    """Estimate the noise from the scatter among maps that differ by noise alone.

    With Q and U, the readers give (plane, pixel).
    """
    count, parts = len(readers), sphere.sample_parts(nside)
    to_one = np.sqrt(0.5) if kind == "half_mission" else 1.0  # the rms of the map that is fitted
    # Maps may also differ by a constant, which is no noise.
    levels = [
        np.nanmedian(np.hstack([read(p) - readers[0](p) for p in parts]), axis=-1, keepdims=True)
        for read in readers
    ]
    left, right = np.transpose([(row, row) for row in range(len(stokes))] + plane_pairs(stokes))
    cell = min(
        4 ** int(np.ceil(np.log(max(1, _POOLED / (count - 1))) / np.log(4) - 1e-9)), nside**2
    )

    def difference(index: int, other: int) -> Reader:
        return lambda part: (
            readers[index](part) - readers[other](part) - (levels[index] - levels[other])
        )

    def products(values: Array) -> Array:
        return values**2 if stokes == "I" else values[left] * values[right]

    def variance(part: slice) -> Array:
        first = readers[0](part)
        total = np.zeros_like(first)
        squares = products(total)
        for read, level in zip(readers[1:], levels[1:], strict=True):
            values = read(part) - first - level
            total, squares = total + values, squares + products(values)
        each = (squares - products(total) / count) / (count - 1) * to_one**2
        pooled = np.repeat(sphere.average_children(each, cell), cell, axis=-1)
        return np.where(np.isfinite(each) & ((pooled > 0) | (stokes != "I")), pooled, np.nan)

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
        return replace(file, factor=rms_factor(noise, file, of, band)).read

    scale = noise.scale * abs(of.factor)
    if noise.files is not None:
        files = [open_beside(noise, str(path), of, None) for path in noise.paths(root)]
        model = pooled_covariance(list(map(scaled, files)), of.nside, noise.kind)
        return replace(model, files=files)
    if not (noise.rms or noise.depth) and (noise.rms_qu or noise.depth_qu):
        raise UserError("it has the noise of Q and U alone. Give the intensity's `rms` or `depth`.")
    if noise.file is None:
        rms = scale * _unit_factor(noise, noise.unit, band)
        if noise.depth:
            rms *= noise.depth / sphere.pixel_arcmin(of.nside)
        else:
            rms = rms * (noise.rms or 0) * of.nside / (noise.at_nside or of.nside)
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
        file = open_beside(with_intensity_column(noise, root), noise.file, of, root)
        scale = rms_factor(noise, file, of, band)

    def variance(part: slice) -> Array:
        values = file.read(part)
        values[~(values > 0)] = np.nan
        return scale**2 * values ** (2 // power)

    return NoiseModel(variance, files=[file])
