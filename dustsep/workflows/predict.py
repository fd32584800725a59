"""`task=predict`: the fitted sky of an earlier run, in bands that the user describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from dustsep.errors import UserError, concerning
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Law
from dustsep.physics.bands import Band
from dustsep.physics.units import parse_unit
from dustsep.results.earlier_files import is_predicted_map
from dustsep.results.map_headers import Cards
from dustsep.results.ownership import OwnFiles
from dustsep.settings import Array, Name, Positive, Settings
from dustsep.sky.file_settings import BandpassFile
from dustsep.workflows.stored_fit import StoredFit


class PredictedBand(Settings):
    frequency_ghz: Positive
    unit: str = "MJy/sr"
    bandpass: BandpassFile | None = None


def _listed(choice: Any) -> Any:
    """A bare name stands for a list of one."""
    return [choice] if isinstance(choice, str) and choice not in ("foregrounds", "all") else choice


class Prediction(Settings):
    """The bands to predict. Without `components`, they see all the thermal dust and nothing else."""

    bands: Annotated[dict[Name, PredictedBand], Field(min_length=1)]
    components: Annotated[
        Annotated[tuple[Name, ...], Field(min_length=1)] | Literal["foregrounds", "all"] | None,
        BeforeValidator(_listed),
    ] = None


def _chosen(fit: StoredFit, choice: tuple[str, ...] | str | None) -> list[str]:
    """Return the names of the chosen components that have a map."""
    seds = {name: law.get("of", law)["sed"] for name, law in fit.settings.items()}
    known = f"It has {', '.join(seds)}."
    if isinstance(choice, tuple):
        if unknown := [name for name in choice if name not in seds]:
            raise UserError(f"predict.components: the model has no {unknown[0]}. {known}")
        names = [name for name in seds if name in choice]
    elif choice:
        names = [name for name, sed in seds.items() if choice == "all" or sed != "cmb"]
    elif not (names := [name for name, sed in seds.items() if sed == "mbb"]):
        raise UserError(
            f"the model in {fit.folder} has no dust component. {known} "
            "Choose among them with predict.components."
        )
    if not any(map(fit.planes, names)):
        raise UserError(f"predict.components: none of those has a map in {fit.stokes}. {known}")
    return [name for name in names if fit.planes(name)]


def _sky_in(band: Band, fit: StoredFit, laws: Mapping[str, Law]) -> dict[str, Array]:
    """What one band reads of these components, by plane. The maps already have their scales."""
    instrument = Instrument([band])
    totals = {plane: np.zeros(fit.pixel_count) for plane in fit.stokes}
    for part, maps in fit.pieces():
        for name, law in laws.items():
            (reading,) = fit.readings(instrument, name, law, maps)
            for plane, stored in fit.planes(name).items():
                totals[plane][part] += reading * maps[stored].values
    return totals


def predict(folder: Path, settings: Prediction) -> list[Path]:
    """Write a FITS file for each band, with a column for each plane, and return their paths."""
    from dustsep.sky.bandpass_files import read_bandpass
    from dustsep.sky.map_writing import write_stokes

    fit = StoredFit(folder, "predict from")
    laws, bands = fit.laws(_chosen(fit, settings.components)), {}
    for name, entry in settings.bands.items():
        with concerning(f"predict.bands.{name}"):
            bandpass = (
                read_bandpass(entry.bandpass, entry.frequency_ghz) if entry.bandpass else None
            )
            band = Band(name, entry.frequency_ghz, parse_unit(entry.unit), bandpass)
        bands[folder / "predicted" / f"{name}.fits"] = band
    own = OwnFiles(folder)
    own.check(dict.fromkeys(bands, is_predicted_map))
    subject = "The sum of COMPNAME" if settings.components else "Dust alone"
    for path, band in bands.items():
        cards: Cards = {
            **fit.cards,
            "FREQ": (band.frequency_ghz, "[GHz]"),
            "COMPNAME": (",".join(laws), ""),
            "COMMENT": (f"{subject}, at the best point of a dustsep fit.", ""),
        }
        with own.replacing(path) as draft:
            write_stokes(draft, _sky_in(band, fit, laws), band.unit.name, cards)
    return list(bands)
