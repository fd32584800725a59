"""The sky that a finished component fit found, read back from its result."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from dustsep.errors import UserError
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Law, Line
from dustsep.model.parameters import with_parameters
from dustsep.model.registry import Component, UserLaw
from dustsep.physics.bands import Band
from dustsep.results.layout import stokes_of
from dustsep.results.map_headers import Cards, map_cards
from dustsep.results.store import MAP_CHUNK, read_result
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.stokes import plane_name

if TYPE_CHECKING:
    from xarray import Dataset

_PIECE = 1 << 12  # pixels whose spectra are evaluated at once


class StoredFit:
    """This gives the components' maps and laws at the best point of the run in a folder."""

    def __init__(self, folder: Path, purpose: str) -> None:
        """`purpose` completes the refusal "... holds no finished component fit to"."""
        self.folder, self.tree = folder, read_result(folder)
        if self.tree.attrs["status"] != "complete" or "maps" not in self.tree.children:
            raise UserError(f"{folder} holds no finished component fit to {purpose}.")
        self.best, self.maps = self.tree["best"].to_dataset(), self.tree["maps"].to_dataset()
        self.stokes, self.pixel_count = stokes_of(self.tree), self.maps.sizes["pixel"]
        self.settings: dict[str, Any] = self.tree.attrs["config"]["model"]["components"]

    @cached_property
    def _parameters(self) -> dict[str, float]:
        return {name: float(self.best[name]) for name in self.best["parameter"].values}

    def _law(self, name: str) -> Law:
        key = f"model.components.{name}.sed"
        try:
            law: Law = TypeAdapter(Component).validate_python({**self.settings[name], "fit": {}})
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UserError(
                f"{self.folder} used a law that is not at hand, at {key}: {reason}. Register it "
                "again, or name its module's folder with --config-dir."
            ) from None
        if isinstance(law, UserLaw) and law.checksum() != self.tree.attrs["input_checksums"][key]:
            raise UserError(f"the law at {key} has changed since the fit in {self.folder}.")
        return law

    def laws(self, names: Iterable[str]) -> dict[str, Law]:
        """Return these components' laws, with the best parameters, or the means of those that vary."""
        return with_parameters({name: self._law(name) for name in names}, self._parameters)

    def planes(self, name: str) -> dict[str, str]:
        """Return the name in `/maps` of each plane that a component has, by the plane's letter."""
        names = {plane: plane_name(name, plane) for plane in self.stokes}
        return {plane: each for plane, each in names.items() if each in self.maps}

    def fields(self, name: str, law: Law) -> dict[str, str]:
        """Return the name in `/maps` of each of a law's parameters that varies, by its key."""
        names = {key: f"{name}_{key}" for key in law.spectral}
        return {
            key: each
            for key, each in names.items()
            if each in self.maps and each not in self.settings
        }

    def pieces(self) -> Iterable[tuple[slice, "Dataset"]]:
        """Yield ranges of pixels that fit in memory, each with its part of `/maps`."""
        for part in sphere.chunks(self.pixel_count, MAP_CHUNK):
            yield part, self.maps.isel(pixel=part)

    def readings(self, instrument: Instrument, name: str, law: Law, maps: "Dataset") -> Array:
        """Return what each band reads of one unit of a component, over (band, pixel of `maps`).

        The last axis has length 1 if the spectrum is constant. No gain or scale is applied.
        """
        fields = {key: maps[each].values for key, each in self.fields(name, law).items()}
        if isinstance(law, Line) or not fields:
            return instrument.column(name, law)[:, None]
        readings = np.empty((len(instrument.bands), maps.sizes["pixel"]))
        for part in sphere.chunks(readings.shape[1], _PIECE):
            values = {
                key: np.broadcast_to(
                    fields[key][part, None].astype(float) if key in fields else getattr(law, key),
                    (part.stop - part.start, 1),
                )
                for key in law.spectral
            }
            spectra = partial(law.emission, values=values)
            readings[:, part] = instrument.read(spectra, is_smooth=law.is_smooth).T
        return readings

    def shifted(self, bands: Sequence[Band]) -> list[Band]:
        """Return bands of the fit's own dataset, with the shifts and line responses that it found."""
        found = []
        for band in bands:
            own = self.best.sel(band=band.name)
            if "line_response" in own:
                lines = zip(own["line"].values, own["line_response"].values.tolist(), strict=True)
                band = replace(band, line_responses={**band.line_responses, **dict(lines)})
            found.append(band.shifted(float(own.get("band_shift", 0))))
        return found

    @property
    def cards(self) -> Cards:
        """The header cards of any map that is made from the fit: its beam and its convention."""
        return map_cards(self.tree.children["maps"])
