"""Hold a band or map whose files are open, and resample it into a layer."""

from dataclasses import dataclass, replace

import numpy as np

from dustsep.errors import UserError
from dustsep.physics.bands import Band
from dustsep.settings import Array
from dustsep.sky import sphere, spin
from dustsep.sky.beams import Beam
from dustsep.sky.layers import Layer, MapInfo
from dustsep.sky.map_files import FileMap
from dustsep.sky.noise import NoiseModel
from dustsep.sky.polarised_resampling import PolarisedResampling
from dustsep.sky.resampling import Reader, Resampling, stacked
from dustsep.sky.stokes import plane_pairs


@dataclass(frozen=True)
class OpenedMap:
    """This holds an opened band or map, whose headers have been checked."""

    about: Band | MapInfo
    files: dict[str, FileMap]  # by plane
    readers: dict[str, Reader]  # likewise
    noise: NoiseModel | None
    beam: Beam | None
    nside: int  # the nside that it is brought to
    fwhm_arcmin: float | None  # the beam that it is smoothed to

    @property
    def stokes(self) -> str:
        """Return the planes that it has, of those that the dataset wants."""
        return "".join(self.files)

    @property
    def file(self) -> FileMap:
        """Return the first plane's column, whose pixels, frame and unit the others share."""
        return self.files[self.stokes[0]]

    def variance(self, plane: str) -> Reader:
        """Return a reader of one plane's noise variance."""
        assert self.noise
        read, row = self.noise.variance, self.stokes.index(plane)
        return lambda part: np.atleast_2d(read(part))[row]

    def missing_notes(self) -> list[str]:
        """Return notes on the undeclared missing pixels of the map and of its noise's files."""
        noise_files = self.noise.files if self.noise else ()
        notes = [
            note
            for plane, file in self.files.items()
            for note in file.notes(self.variance(plane) if noise_files else None)
        ]
        return list(dict.fromkeys(notes + [note for file in noise_files for note in file.notes()]))


def _no_noise(stokes: str) -> NoiseModel:
    rows = () if stokes == "I" else (len(spin.covariance_rows(stokes)),)
    return NoiseModel(lambda part: np.zeros((*rows, part.stop - part.start)))


def with_planes(layer: Layer, own: str, stokes: str) -> Layer:
    """Return a layer that has the planes `own` with all of `stokes`, of which it lacks the rest."""
    if stokes == "I":
        return layer.intensity
    if own == stokes:
        return layer

    def padded(rows: Array, places: list[int], count: int, fill: float) -> Array:
        result = np.full((count, rows.shape[-1]), fill, rows.dtype)
        result[places] = rows
        return result

    places, pair_count = [stokes.index(plane) for plane in own], len(plane_pairs(stokes))
    variance, correlation = layer.variance, layer.correlation
    return replace(
        layer,
        values=padded(layer.values, places, len(stokes), np.nan),
        variance=None if variance is None else padded(variance, places, len(stokes), np.nan),
        correlation=None if correlation is None else padded(correlation, [-1], pair_count, 0),
    )


def _step_notes(key: str, opened: OpenedMap, steps: Resampling, excess: list[float]) -> list[str]:
    fields = {"I": "its noise", "Q": "its noise in Q and U"}
    notes = [
        f"{key}: {fields[plane]} is not white, and has {ratio:.3g} times the variance of white "
        "noise here."
        for plane, ratio in zip(opened.stokes, excess, strict=True)
        if ratio != 1 and plane in fields
    ]
    if steps.frame != "galactic":
        notes.append(f"{key} was rotated from {steps.frame} coordinates.")
    if steps.nside < opened.nside:
        notes.append(f"{key} was interpolated from nside {steps.nside}.")
    return notes


def resampled(key: str, opened: OpenedMap, steps: Resampling) -> Layer:
    """Return the band or map `key` after the `steps`, with a row for each plane that it has."""
    stokes, noise = opened.stokes, opened.noise or _no_noise(opened.stokes)
    resample = steps if stokes == "I" else PolarisedResampling(steps, stokes)
    read = opened.readers["I"] if stokes == "I" else stacked([*opened.readers.values()])
    values, covariance = map(np.atleast_2d, resample(read, noise.variance))
    for plane, row in zip(stokes, values, strict=True):
        if not np.isfinite(row).any():
            raise UserError(
                f"{opened.file.path} has no pixel with both a value and a positive, finite "
                f"noise{'' if stokes == 'I' else f' in {plane}'}."
            )
    excess = noise.excess(resample, steps, covariance[: len(stokes)])
    if steps.nside < opened.nside:
        values = spin.interpolated(values, opened.nside)
        covariance = np.array([sphere.interpolate(row, opened.nside) for row in covariance])
    is_correlated = np.nan_to_num(covariance[len(stokes) :]).any()
    correlation = spin.correlation_of(covariance, stokes) if is_correlated else None
    variance = covariance[: len(stokes)]
    variance *= np.array(excess, variance.dtype)[:, None]
    return Layer(
        opened.about,
        values,
        variance if opened.noise else None,
        tuple(_step_notes(key, opened, steps, excess)),
        (opened.nside / steps.nside) ** 2 / steps.noise_share,
        correlation,
        steps.window,
    )
