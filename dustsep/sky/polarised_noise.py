"""Read the covariance of a polarised map's noise from any of the forms in which it is published."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.settings import Array
from dustsep.sky import spin
from dustsep.sky.file_settings import resolve_path
from dustsep.sky.map_files import FileMap
from dustsep.sky.noise import NoiseModel, open_beside, open_noise, pooled_covariance, rms_factor
from dustsep.sky.noise_columns import noise_columns
from dustsep.sky.resampling import Reader, stacked
from dustsep.sky.settings import Noise
from dustsep.sky.stokes import plane_pairs
from dustsep.sky.stokes_files import (
    convention_of,
    signed,
)


def _of_plane(noise: Noise, plane: str, column: str | int | None = None) -> Noise:
    """Return the settings of one plane's noise, as those of a map of its own."""
    changes: dict[str, object] = {"column": column}
    if plane != "I":
        changes["scale"] = noise.scale_qu or noise.scale
        if noise.rms_qu or noise.depth_qu:
            changes |= {"rms": noise.rms_qu, "depth": noise.depth_qu}
    return noise.model_copy(update=changes)


def _inverted(weights: Array, stokes: str) -> Array:
    """Return the covariance whose inverse has these rows, with NaN for the planes that lack any."""
    if stokes == "QU":
        qq, uu, qu = weights
        return np.array([uu, qq, -qu]) / (qq * uu - qu**2)
    ii, qq, uu, iq, iu, qu = weights
    has_i, has_qu = np.isfinite(ii), np.isfinite(qq)
    ii, qq, uu = (np.nan_to_num(each, nan=1.0) for each in (ii, qq, uu))
    iq, iu, qu = map(np.nan_to_num, (iq, iu, qu))
    cofactors = np.array(
        [
            *(qq * uu - qu**2, ii * uu - iu**2, ii * qq - iq**2),
            *(iu * qu - iq * uu, iq * qu - iu * qq, iq * iu - ii * qu),
        ]
    )
    is_known = np.array([has_i, has_qu, has_qu, has_i & has_qu, has_i & has_qu, has_qu])
    determinant = ii * cofactors[0] + iq * cofactors[3] + iu * cofactors[4]
    return np.where(is_known, cofactors / determinant, np.nan)


def _from_file(
    noise: Noise,
    planes: Mapping[str, FileMap],
    root: str | None,
    band: Band | None,
    own: str | None,
) -> NoiseModel:
    stokes, of = "".join(planes), next(iter(planes.values()))
    columns = noise_columns(noise, of, root, stokes)
    is_overridden = not noise.convention and resolve_path(str(noise.file), root) == of.path
    convention = own if is_overridden else convention_of(noise, root) or own
    settings = {plane: _of_plane(noise, plane, columns[plane]) for plane in stokes}
    models = [open_noise(settings[plane], of, root, band) for plane in stokes]
    factors = [
        rms_factor(settings[plane], model.files[0], of, band)
        for plane, model in zip(stokes, models, strict=True)
    ]
    is_inverse = noise.kind != "variance"
    pairs: list[Reader] = []
    for a, b in plane_pairs(stokes):
        if (entry := stokes[a] + stokes[b]) not in columns:
            pairs.append(lambda part: np.zeros(part.stop - part.start))
            continue
        file = open_beside(_of_plane(noise, "Q", columns[entry]), str(noise.file), of, root)
        factor = (factors[a] * factors[b]) ** (-1 if is_inverse else 1)
        pairs.append(signed(replace(file, factor=factor), entry, convention).read)
    read = stacked([*(model.variance for model in models), *pairs])

    def covariance(part: slice) -> Array:
        rows = read(part)
        if not is_inverse:
            return spin.positive_definite(rows, stokes)
        rows[: len(stokes)] **= -1
        return _inverted(spin.positive_definite(rows, stokes), stokes)

    return NoiseModel(covariance, files=[file for model in models for file in model.files])


def _from_realisations(
    noise: Noise,
    planes: Mapping[str, FileMap],
    root: str | None,
    band: Band | None,
    own: str | None,
) -> NoiseModel:
    stokes, of = "".join(planes), next(iter(planes.values()))
    readers, files = [], []
    for path in noise.paths(root):
        source = noise.model_copy(update={"file": str(path)})
        columns, convention = (
            noise_columns(source, of, None, stokes),
            convention_of(source, None) or own,
        )
        for plane in stokes:
            settings = _of_plane(noise, plane, columns[plane])
            file = open_beside(settings, str(path), of, None)
            file = replace(file, factor=rms_factor(settings, file, of, band))
            files.append(signed(file, plane, convention))
        readers.append(stacked([file.read for file in files[-len(stokes) :]]))
    model = pooled_covariance(readers, of.nside, noise.kind, stokes)
    return NoiseModel(
        lambda part: spin.positive_definite(model.variance(part), stokes), model.realisations, files
    )


def open_polarised_noise(
    noise: Noise,
    planes: Mapping[str, FileMap],
    root: str | None,
    band: Band | None,
    convention: str | None,
) -> NoiseModel:
    """Return the noise of a map's `planes`, whose `variance` reads `spin.covariance_rows`.

    It is NaN where it is not positive definite. `convention` is the map's, and serves for a noise
    file that states none. The rest is as in `open_noise`.
    """
    if noise.kind == "firas":
        raise UserError("`kind: firas` has no noise for Q and U.")
    if noise.files is not None:
        return _from_realisations(noise, planes, root, band, convention)
    if noise.file is not None:
        return _from_file(noise, planes, root, band, convention)
    variances = [
        open_noise(_of_plane(noise, plane), file, root, band).variance
        for plane, file in planes.items()
    ]
    pairs = [lambda part: np.zeros(part.stop - part.start)] * len(plane_pairs("".join(planes)))
    return NoiseModel(stacked([*variances, *pairs]))
