"""`task=predict`: the fitted dust sky of an earlier run, in bands that the user describes."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from dustsep.errors import UserError, concerning
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Dust, Law
from dustsep.model.registry import Moment
from dustsep.physics.bands import Band
from dustsep.physics.units import parse_unit
from dustsep.results.earlier_files import is_predicted_map
from dustsep.results.ownership import OwnFiles
from dustsep.results.store import MAP_CHUNK, read_result
from dustsep.settings import Array, Name, Positive, Settings
from dustsep.sky import sphere
from dustsep.sky.file_settings import BandpassFile

if TYPE_CHECKING:
    from xarray import Dataset

_PIECE = 1 << 12


class PredictedBand(Settings):
    frequency_ghz: Positive
    unit: str = "MJy/sr"
    bandpass: BandpassFile | None = None


class Prediction(Settings):
    bands: Annotated[dict[Name, PredictedBand], Field(min_length=1)]


def _dust_in(
    instrument: Instrument, laws: Mapping[str, Law], best: "Dataset", maps: "Dataset"
) -> Array:
    """What one band reads of the dust in some pixels. The maps already have their scales."""
    total = np.zeros(maps.sizes["pixel"])
    for name, law in laws.items():
        stored = {
            key: maps.get(f"{name}_{key}", best[f"{name}_{key}"]).values for key in law.spectral
        }
        amplitude, varies = maps[name].values, any(each.ndim for each in stored.values())
        for part in sphere.chunks(len(total), _PIECE if varies else len(total)):
            values = {
                key: np.reshape(each[part] if each.ndim else each, (-1, 1)).astype(float)
                for key, each in stored.items()
            }
            readings = instrument.read(
                partial(law.emission, values=values), is_smooth=law.is_smooth
            )
            total[part] += readings[..., 0] * amplitude[part]
    return total


def predict(folder: Path, settings: Prediction) -> list[Path]:
    """Write a FITS map for each band, and return their paths."""
    from dustsep.sky.bandpass_files import read_bandpass
    from dustsep.sky.map_writing import write_maps

    tree = read_result(folder)
    if tree.attrs["status"] != "complete" or "maps" not in tree.children:
        raise UserError(f"{folder} holds no finished component fit to predict from.")
    best, maps = tree["best"].to_dataset(), tree["maps"].to_dataset()
    components = tree.attrs["config"]["model"]["components"]
    laws: dict[str, Law] = {
        name: Dust(**{**law, "fit": {}}) if law["sed"] == "mbb" else Moment(**law)
        for name, law in components.items()
        if law.get("of", law)["sed"] == "mbb"
    }
    if not laws:
        raise UserError(f"the model in {folder} has no dust component.")
    bands = []
    for name, entry in settings.bands.items():
        with concerning(f"predict.bands.{name}"):
            bandpass = (
                read_bandpass(entry.bandpass, entry.frequency_ghz) if entry.bandpass else None
            )
            bands.append(Band(name, entry.frequency_ghz, parse_unit(entry.unit), bandpass))
    own = OwnFiles(folder)
    own.check({folder / "predicted" / f"{band.name}.fits": is_predicted_map for band in bands})
    for band in bands:
        parts, instrument = sphere.chunks(maps.sizes["pixel"], MAP_CHUNK), Instrument([band])
        values = np.concatenate(
            [_dust_in(instrument, laws, best, maps.isel(pixel=part)) for part in parts]
        )
        cards: dict[str, str | float] = {
            "FREQ": band.frequency_ghz,
            "COMMENT": "Dust alone, at the best point of a dustsep fit.",
        }
        with own.replacing(folder / "predicted" / f"{band.name}.fits") as draft:
            write_maps(draft, {"I_STOKES": (values, band.unit.name)}, cards)
    return [folder / "predicted" / f"{band.name}.fits" for band in bands]
