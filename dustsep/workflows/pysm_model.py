"""A fit as a sky that PySM 3 loads: config files for `pysm3.Sky`, and the maps that they name.

PySM's classes want I, Q and U in every pixel, so whatever the fit lacks is written as 0.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dustsep.model.laws import Cmb, Dust, FreeFree, Law, PowerLaw, SpinningDust, Tabulated
from dustsep.results.export import ExportedFile, origin_cards
from dustsep.results.layout import EXPORT
from dustsep.results.ownership import Recogniser
from dustsep.settings import Array
from dustsep.sky.map_writing import write_maps
from dustsep.workflows.stored_fit import StoredFit

FOLDER = "pysm"

# PySM interpolates a table linearly. These steps keep that good to 1e-5, even far from a peak.
_TABLE_GHZ = np.geomspace(0.1, 1e4, 20_001)
_TABULATED = (FreeFree, SpinningDust, Tabulated)
_SEDS = {law.model_fields["sed"].default for law in (Cmb, Dust, PowerLaw, *_TABULATED)}

Entry = dict[str, Any]  # a component's table in the config


def _wherever(config: str) -> str:
    """Return a config without the run's folder in its paths, as that may have moved."""
    return re.sub(f'".*/{EXPORT}/{FOLDER}/', '"', config)


class PysmModel:
    """This holds the `files` of a fit's PySM model, and `notes` on how it departs from the fit."""

    def __init__(self, fit: StoredFit) -> None:
        self.fit, self.files = fit, list[ExportedFile]()
        self._cards = origin_cards(fit.tree) | fit.cards
        mapped = [name for name in fit.settings if fit.planes(name)]
        laws = fit.laws(name for name in mapped if fit.settings[name]["sed"] in _SEDS)
        self._laws = {name: law for name, law in laws.items() if self._has_class(name, law)}
        self._is_whole = np.ones(fit.pixel_count, bool)
        entries = {name: self._entry(name, law) for name, law in self._laws.items()}
        self.notes = self._notes([name for name in mapped if name not in entries])
        if entries:
            self._add_config("sky.toml", entries)
            self._add_map("known.fits", lambda: self._is_whole, "")
        if foregrounds := {n: e for n, e in entries.items() if not isinstance(laws[n], Cmb)}:
            self._add_config("foregrounds.toml", foregrounds)

    def _has_class(self, name: str, law: Law) -> bool:
        """PySM's one class with a table has no Q or U, and can only slide its table in frequency."""
        varying = self.fit.fields(name, law).keys() - {"nu_peak"}
        return not (isinstance(law, _TABULATED) and (varying or "Q" in self.fit.planes(name)))

    def _notes(self, left_out: list[str]) -> list[str]:
        notes = []
        if left_out:
            notes.append(
                f"The PySM model leaves out {', '.join(left_out)}, for which PySM has no class."
            )
        if self._laws and self.fit.stokes != "IQU":
            absent = "I, so that is" if self.fit.stokes == "QU" else "Q or U, so they are"
            notes.append(f"The fit has no {absent} 0 in the PySM model.")
        if holes := np.count_nonzero(~self._is_whole):
            notes.append(
                f"In {holes:,} pixels the fit has no value for some component, which is 0 there in "
                f"the PySM model. {FOLDER}/known.fits is 0 in those pixels."
            )
        return notes

    def _add(
        self, name: str, write: Callable[[Path], object], is_own: Recogniser | None = None
    ) -> str:
        """Add a file, and return the path by which PySM finds it from any working folder."""
        self.files.append(ExportedFile(f"{FOLDER}/{name}", write, is_own))
        return str((self.fit.folder / EXPORT / FOLDER / name).absolute())

    def _add_map(self, name: str, values: Callable[[], Array], unit: str) -> str:
        column = Path(name).stem.upper()[:60]
        return self._add(
            name, lambda path: write_maps(path, {column: (values(), unit)}, self._cards)
        )

    def _add_config(self, name: str, entries: dict[str, Entry]) -> None:
        lines = [f"# {text}" for text in ("For pysm3.Sky's `component_config`.", *self.notes)]
        for component, entry in entries.items():
            lines += ["", f"[{component}]"]
            lines += [f"{key} = {json.dumps(v, ensure_ascii=False)}" for key, v in entry.items()]
        text = "\n".join(lines) + "\n"
        self._add(
            name,
            lambda path: path.write_text(text, "utf-8"),
            lambda path: _wherever(path.read_text("utf-8")) == _wherever(text),
        )

    def _is_known(self, name: str, law: Law) -> Array:
        is_known = np.ones(self.fit.pixel_count, bool)
        for each in (*self.fit.planes(name).values(), *self.fit.fields(name, law).values()):
            is_known &= np.isfinite(self.fit.maps[each].values)
        return is_known

    def _amplitude(self, name: str, law: Law, plane: str) -> str:
        """Return the path of one plane's map. PySM brings the coarse map of zeros to any nside."""
        if not (stored := self.fit.planes(name).get(plane)):
            return self._add_map("maps/0.fits", lambda: np.zeros(12), "")
        return self._add_map(
            f"maps/{stored}.fits",
            lambda: np.where(self._is_known(name, law), self.fit.maps[stored], 0),
            law.unit,
        )

    def _parameter(self, name: str, law: Law, key: str) -> float | str:
        """Return a parameter's value, or the path of its map, whose holes have its mean."""
        mean = float(getattr(law, key))
        if not (stored := self.fit.fields(name, law).get(key)):
            return mean
        unit = law.spectral[key].unit
        return self._add_map(
            f"maps/{stored}.fits",
            lambda: self.fit.maps[stored].fillna(mean).values,
            unit * (unit != "1"),
        )

    def _entry(self, name: str, law: Law) -> Entry:
        self._is_whole &= self._is_known(name, law)
        planes = "I" if isinstance(law, _TABULATED) else "IQU"
        entry: Entry = {f"map_{plane}": self._amplitude(name, law, plane) for plane in planes}
        if isinstance(law, Cmb):
            return {"class": "CMBMap", **entry}
        assert isinstance(law, (Dust, PowerLaw, *_TABULATED))
        parameter, reference = partial(self._parameter, name, law), f"{law.reference_ghz!r} GHz"
        entry |= {f"unit_{plane}": law.unit for plane in planes} | {"freq_ref_I": reference}
        if isinstance(law, Dust):
            return {"class": "ModifiedBlackBody", **entry} | {
                "freq_ref_P": reference,
                "map_mbb_index": parameter("beta"),
                "map_mbb_temperature": parameter("T"),
                "unit_mbb_temperature": "K",
            }
        if isinstance(law, PowerLaw):
            entry |= {"freq_ref_P": reference, "map_pl_index": parameter("beta")}
            if curvature := parameter("curvature"):
                entry |= {"spectral_curvature": curvature, "freq_curve": reference}
            return {"class": "CurvedPowerLaw" if curvature else "PowerLaw", **entry}
        table = np.column_stack([_TABLE_GHZ, law.spectrum(_TABLE_GHZ) * _TABLE_GHZ**2])
        peak = f"{getattr(law, 'nu_peak', 1.0)!r} GHz"  # only the ratio of the two peaks counts
        return {"class": "SpDust", **entry} | {
            "emissivity": self._add(f"maps/{name}.txt", lambda p: np.savetxt(p, table, "%.9e")),
            "freq_peak": parameter("nu_peak") if self.fit.fields(name, law) else peak,
            "freq_ref_peak": peak,
        }
