"""`task=predict`: the fitted dust sky of an earlier run, in bands that the user describes."""

from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from dustsep.errors import UserError, concerning
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Dust, Law
from dustsep.model.parameters import with_parameters
from dustsep.physics.bands import Band
from dustsep.physics.units import parse_unit
from dustsep.results.earlier_files import is_predicted_map
from dustsep.results.ownership import OwnFiles
from dustsep.results.store import read_result
from dustsep.settings import Name, Positive, Settings
from dustsep.sky.file_settings import BandpassFile


class PredictedBand(Settings):
    frequency_ghz: Positive
    unit: str = "MJy/sr"
    bandpass: BandpassFile | None = None


class Prediction(Settings):
    bands: Annotated[dict[Name, PredictedBand], Field(min_length=1)]


def predict(folder: Path, settings: Prediction) -> list[Path]:
    """Write a FITS map for each band, and return their paths."""
    from dustsep.sky.bandpass_files import read_bandpass
    from dustsep.sky.map_writing import write_maps

    tree = read_result(folder)
    if tree.attrs["status"] != "complete" or "maps" not in tree.children:
        raise UserError(f"{folder} holds no finished component fit to predict from.")
    best, maps = tree["best"].to_dataset(), tree["maps"].to_dataset()
    laws: dict[str, Law] = {
        name: Dust(**{**law, "fit": {}})
        for name, law in tree.attrs["config"]["model"]["components"].items()
        if law["sed"] == "mbb"
    }
    if not laws:
        raise UserError(f"the model in {folder} has no dust component.")
    fitted = {
        f"{name}_{key}": float(best[f"{name}_{key}"]) for name in laws for key in ("T", "beta")
    }
    # The maps have their scales.
    laws = with_parameters(laws, fitted | {f"{name}_scale": 1.0 for name in laws})
    bands = []
    for name, entry in settings.bands.items():
        with concerning(f"predict.bands.{name}"):
            bandpass = (
                read_bandpass(entry.bandpass, entry.frequency_ghz) if entry.bandpass else None
            )
            bands.append(Band(name, entry.frequency_ghz, parse_unit(entry.unit), bandpass))
    own = OwnFiles(folder)
    own.check({folder / "predicted" / f"{band.name}.fits": is_predicted_map for band in bands})
    for band, responses in zip(bands, Instrument(bands).mixing_matrix(laws), strict=True):
        values = np.zeros(maps.sizes["pixel"])
        for name, response in zip(laws, responses, strict=True):
            values += response * maps[name].values
        cards: dict[str, str | float] = {
            "FREQ": band.frequency_ghz,
            "COMMENT": "Dust alone, at the best point of a dustsep fit.",
        }
        with own.replacing(folder / "predicted" / f"{band.name}.fits") as draft:
            write_maps(draft, {"I_STOKES": (values, band.unit.name)}, cards)
    return [folder / "predicted" / f"{band.name}.fits" for band in bands]
