"""The linear weights of a finished fit, rebuilt from its result and its prepared dataset."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from dustsep.errors import UserError
from dustsep.model.instrument import Instrument
from dustsep.model.laws import QUADRUPOLE, KinematicQuadrupole
from dustsep.model.planes import Holdings
from dustsep.products.weights import linear_weights
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import BLOCK, ResolutionGroup
from dustsep.sky.settings import Mask
from dustsep.sky.stokes import plane_name
from dustsep.workflows.config import Dataset, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.inputs import files_of, resolved
from dustsep.workflows.preparation import prepare
from dustsep.workflows.stored_fit import StoredFit

_PIECE = 1 << 12
_KEPT_BYTES = 1 << 29  # weights that are smaller than this serve every set of maps
_CHECKED_BLOCKS = 8
_MISMATCH = 0.05  # of a map's rms
_ROUNDING = 1e-5  # of the terms of a weighted sum, as maps are stored in float32


def stored_config(
    fit: StoredFit, root: str | None = None, cache_dir: str | None = None
) -> RunConfig:
    """Return the settings that prepare a fit's dataset, with any new folders for its files and cache.

    No others are set. As stored, they have every default spelled out, and some would be refused.
    """
    stored = fit.tree.attrs["config"]
    moved = {"root": root} if root and "root" in stored["dataset"] else {}
    try:
        settings: dict[str, Any] = {
            "dataset": TypeAdapter(Dataset).validate_python(stored["dataset"] | moved),
            "mask": Mask.model_validate({"sources": stored["mask"].get("sources", ())}),
            "cache_dir": cache_dir or stored["cache_dir"],
        }
        return RunConfig.model_construct(**settings)
    except ValidationError:
        raise UserError(
            f"this dustsep cannot read the settings of {fit.folder}. Run the fit again."
        ) from None


def fitted_group(fit: StoredFit, config: RunConfig, context: Context) -> ResolutionGroup:
    """Return the bands that a fit used, and refuse them if a file has changed. Every rank calls this."""

    def refuse(faults: list[str], remedy: str) -> None:
        if faults:
            more = f", and {len(faults) - 1} more" * (len(faults) > 1)
            raise UserError(
                f"the weights need the dataset that {fit.folder} was fitted to, but {faults[0]}"
                f"{more}. {remedy}"
            )

    def find_files() -> None:
        files = files_of(resolved(config)[0])
        missing = [f"{path} is missing" for path in set(files.values()) if not path.is_file()]
        refuse(sorted(missing), "If its files have moved, give their folder as dataset.root.")

    context.world.from_root(find_files)
    dataset, old = prepare(config, context), fit.tree.attrs["input_checksums"]
    keys = sorted(key for key in old | dataset.checksums if key.startswith("dataset."))
    changed = [f"{key} has changed" for key in keys if old.get(key) != dataset.checksums.get(key)]
    context.world.from_root(lambda: refuse(changed, "Restore the files, or run the fit again."))
    return dataset.main


class StoredWeights:
    """This turns maps of a fit's bands into maps of its free components, as the fit itself did.

    The spectra, gains and noise are the fit's, and nothing is fitted again.
    """

    def __init__(self, fit: StoredFit, group: ResolutionGroup) -> None:
        self.fit, self.group, laws = fit, group, fit.laws(fit.settings)
        self.free = {name: law for name, law in laws.items() if law.template is None}
        self._templated = {name: law for name, law in laws.items() if law.template}
        if not (names := Holdings.of(group.stokes, self.free, {}).names):
            raise UserError(f"the model in {fit.folder} has no free component, and so no weights.")
        self.names, self._instrument = names, Instrument(fit.shifted(group.bands))
        self._best = fit.best.sel(band=[band.name for band in group.bands])
        self._gain = self._best["gain"].values[:, None]
        size = 8 * len(names) * len(group.stokes) * len(group.bands) * group.pixel_count
        self._weights = lru_cache(None if size < _KEPT_BYTES else 0)(self._make_weights)
        self._check()

    def _make_weights(self, start: int, stop: int) -> Array:
        maps = self.fit.maps.isel(pixel=slice(start, stop))
        readings = (self.fit.readings(self._instrument, *each, maps) for each in self.free.items())
        responses = self._gain * np.array(np.broadcast_arrays(*readings))
        weights = linear_weights(self.group, responses, self.free, slice(start, stop))
        return np.where(np.isfinite(maps[self.names[0]].values), weights, np.nan)

    def _known(self, part: slice) -> Array:
        """Return the fit's monopoles and templates, over (plane, band, pixel)."""
        group, maps = self.group, self.fit.maps.isel(pixel=part)
        known = np.zeros((len(group.stokes), len(group.bands), part.stop - part.start))
        for name, law in self._templated.items():
            reading = self._gain * self.fit.readings(self._instrument, name, law, maps)
            for plane, stored in self.fit.planes(name).items():
                known[group.stokes.index(plane)] += reading * maps[stored].values
        if QUADRUPOLE in group.map_info and "I" in group.stokes:
            reading = self._instrument.column(QUADRUPOLE, KinematicQuadrupole())
            known[0] += self._gain * reading[:, None] * group.map(QUADRUPOLE)[part]
        for own, plane in zip(known, group.stokes, strict=True):
            own += np.array(self._best.get(plane_name("monopole", plane), 0)).reshape(-1, 1)
        return known

    def _terms(self, values: Array, part: slice, *, subtract: bool) -> tuple[Array, Array]:
        """Return the weights, and the values that they multiply."""
        return self._weights(part.start, part.stop), values - (self._known(part) if subtract else 0)

    def _check(self) -> None:
        """Refuse weights that do not give the fit's own maps from its own data, in a few places."""
        group, count = self.group, self.group.pixel_count
        errors = []
        seen = np.flatnonzero(np.isfinite(self.fit.maps[self.names[0]][::BLOCK].values))
        for block in seen[:: len(seen) // _CHECKED_BLOCKS + 1].tolist():
            part = slice(block * BLOCK, min((block + 1) * BLOCK, count))
            data = group.planes[:, block, :, 0, : part.stop - part.start]
            weights, values = self._terms(data, part, subtract=True)
            maps = self.fit.maps.isel(pixel=part)
            stored, rms = ([maps[n + end].values for n in self.names] for end in ("", "_rms"))
            size = (np.abs(weights) * (np.abs(data) + np.abs(values))).sum(axis=(1, 2))
            allowed = _MISMATCH * np.array(rms) + _ROUNDING * size
            errors += [
                *(np.abs((weights * values).sum(axis=(1, 2)) - stored) / allowed).max(axis=0)
            ]
        if np.sum(np.greater(errors, 1)) > np.sum(np.less(errors, 1)):
            raise UserError(
                f"the rebuilt weights do not give the maps in {self.fit.folder} from its own data, "
                "as this dustsep prepares or simulates them in another way. Run the fit again."
            )

    def apply(self, read: Callable[[slice], Array], *, subtract: bool = False) -> dict[str, Array]:
        """Return the components' maps, by name, from maps that `read` gives a range at a time.

        Those are over (plane, band, pixel), in the units of the fit's bands. With `subtract`, the
        fit's monopoles and templates are taken off them first. A pixel is NaN where the fit has no
        value, or where a value is missing that the fit had.
        """
        maps = np.empty((len(self.names), self.group.pixel_count), np.float32)
        for part in sphere.chunks(maps.shape[1], _PIECE):
            weights, values = self._terms(read(part), part, subtract=subtract)
            is_used = (weights != 0).any(axis=0)
            maps[:, part] = np.einsum("rsbp,sbp->rp", weights, np.where(is_used, values, 0))
        return dict(zip(self.names, maps, strict=True))

    def planes_of(self, name: str) -> dict[str, str]:
        """Return the name of each of a free component's maps, by its plane."""
        return {p: each for p, each in self.fit.planes(name).items() if each in self.names}
