"""Component fits of plain arrays, with no files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from dustsep.app.signals import interruptible
from dustsep.app.validation import validate
from dustsep.cluster.team import Team
from dustsep.cluster.world import World
from dustsep.errors import UserError
from dustsep.inference.varying.problem import FieldProblem
from dustsep.likelihood.design import Pixels
from dustsep.model.laws import Dust
from dustsep.model.sky_model import SkyModel
from dustsep.model.variation import Fit
from dustsep.physics.bands import Band
from dustsep.products import single_dust
from dustsep.results.memory import MemoryStore
from dustsep.results.run_folder import root_attributes
from dustsep.results.store import Group
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.arrays import numbers
from dustsep.sky.layers import MapInfo
from dustsep.sky.prepared import MAIN, PreparedDataset, ResolutionGroup, to_blocks
from dustsep.workflows.components.grid_search import fit_components as fit_prepared
from dustsep.workflows.components.one_dust import single_dust_variables
from dustsep.workflows.components.planning import plan_of
from dustsep.workflows.components.setup import check_bands_and_maps, join
from dustsep.workflows.config import Analysis, Components, RunConfig
from dustsep.workflows.context import Context, user_console

if TYPE_CHECKING:
    import xarray


def _band_arrays(data: Any, rms: Any, bands: Sequence[Band]) -> tuple[Array, Array]:
    """Data and variance over (band, pixel)."""
    values, noise = numbers(data, "data"), numbers(rms, "rms")
    noise = noise[:, None] if noise.ndim == 1 else noise
    if (
        values.ndim != 2
        or len(values) != len(bands)
        or noise.shape not in ((), (len(bands), 1), values.shape)
    ):
        raise UserError(
            f"with {len(bands)} bands, data must be (band, pixel) and rms the same or one for each band. "
            f"They are {values.shape} and {np.shape(rms)}."
        )
    if (noise < 0).any():
        raise UserError("rms is negative in places.")
    return values, np.broadcast_to(np.where(noise > 0, noise, np.nan) ** 2, values.shape)


@interruptible()
def fit_single_dust(
    data: Any,
    rms: Any,
    bands: Sequence[Band],
    *,
    components: Mapping[str, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    threads: int = 1,
) -> "xarray.DataTree":
    """Fit one modified blackbody in each of any number of pixels. No gain or monopole is fitted.

    `data` is (band, pixel) in each band's unit. The amplitude is in µK_RJ at 545 GHz. `components`
    are others that are free in each pixel, as under `model.components`. `priors` may give `T` and
    `beta` a `mean`, `sigma` and `bounds`. Theirs are 20 ± 5 K and 1.6 ± 0.4, and `{}` makes one flat.
    """
    values, variance = _band_arrays(data, rms, bands)
    others = validate(Components, {"components": components}).components if components else {}
    if any(law.template or law.fit for law in others.values()):
        raise UserError("here, `components` can have no `template` or `fit`. Use fit_components.")
    fits = validate(Dust, {"T": 20, "beta": 1.6, "fit": priors or {}}, "priors").fit
    laws = single_dust.with_one_dust(
        others, single_dust.PRIORS | {k: f or Fit() for k, f in fits.items()}
    )
    blocks = to_blocks(values, variance)
    sky = SkyModel(
        bands, blocks[:, :, 1].max(axis=(0, 2)).astype(float) + 1e-300, len(bands), laws, {}
    )
    flags = np.zeros(blocks[:, 0, 0].size, np.uint8)
    problem = FieldProblem(
        sky, Pixels(blocks[None], np.zeros((0, len(flags)), np.float32), flags), Team(threads)
    )
    found = single_dust.fit_single_dust(problem, sky.parameters.start)
    return Group(single_dust_variables(found, values.shape[1])).as_tree()


def _from_overrides(overrides: Sequence[str], nside: int) -> tuple[Analysis, int | None]:
    """The analysis that the command line would make of these overrides, and its threads."""
    from dustsep.app.tasks import plan_runs

    chosen = {text.partition("=")[0] for text in overrides}
    defaults = [
        text for text in ("mask=full", "grid=single") if text.partition("=")[0] not in chosen
    ]
    ((config, _),) = plan_runs([*defaults, *overrides, f"dataset.nside={nside}"], [])
    if not (
        isinstance(config, RunConfig)
        and config.task == "fit"
        and isinstance(config.model, Components)
    ):
        raise UserError("fit_components needs a model with components, and no other task.")
    return Analysis(**{key: getattr(config, key) for key in Analysis.model_fields}), config.threads


@interruptible()
def fit_components(
    data: Any,
    rms: Any,
    bands: Sequence[Band],
    overrides: Sequence[str] = (),
    *,
    maps: Mapping[str, Any] | None = None,
    region: Any = None,
    components: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "xarray.DataTree":
    """The component fit of NESTED Galactic maps at one resolution, laid out like a run's result.

    `data` is (band, pixel) in each band's unit, NaN where missing. A band's `gain` or `monopole` of
    None is fitted. `maps` are templates, each in its component's unit, and tracers; `region` is True
    on the pixels to use.

    `components` is the model, as under `model.components`. With it, `settings` may give `grid`,
    `sampler` and `mask` as dictionaries, and `seed` and `threads`. Without it, `overrides` choose
    all of those as on the command line. By default the whole sky is used, and nothing is scanned.
    """
    values, variance = _band_arrays(data, rms, bands)
    nside = sphere.nside_of(values)
    named = {name: numbers(each, name) for name, each in (maps or {}).items()}
    lengths = {
        len(each) for each in (values.T, *named.values(), *([] if region is None else [region]))
    }
    if lengths != {sphere.pixel_count(nside)} or nside & (nside - 1) or nside < 4:
        raise UserError(
            f"every map needs the same 12 nside² pixels, for an nside of 4 or more. "
            f"They have {sorted(lengths)}."
        )
    if (
        len({band.name for band in bands}) < len(bands)
        or not np.isfinite(values + variance).any(axis=1).all()
    ):
        raise UserError(
            "each band needs a name of its own, and some pixels with both data and rms."
        )
    if components is None and not settings:
        analysis, threads = _from_overrides(overrides, nside)
    elif components is None or overrides:
        raise UserError("give either `overrides`, or `components` with any other settings.")
    else:
        threads, defaults = (
            settings.pop("threads", None),
            {"seed": 0, "mask": {}, "sampler": {}, "grid": {}},
        )
        analysis = validate(Analysis, defaults | settings | {"model": {"components": components}})
    if analysis.component_sampler.native:
        raise UserError("the native solve needs each band's file and beam. Use dustsep.run.")
    rows = np.array(list(named.values()), np.float32).reshape(-1, values.shape[1])
    info = {name: MapInfo("uK_CMB" if name == "cmb" else None, has_factor=True) for name in named}
    group = ResolutionGroup(nside, tuple(bands), to_blocks(values, variance)[None], rows, info)
    context = Context(World(), Team(threads or World().fair_threads()), user_console(quiet=True))
    dataset, store = PreparedDataset(Path(), {MAIN: group}, {}, ()), MemoryStore()
    import scipy.linalg  # noqa: F401  # loads its BLAS, which must be there to be limited

    with threadpool_limits(1):
        check_bands_and_maps(analysis, group.bands, info)
        setup = join(
            analysis,
            dataset,
            plan_of(analysis),
            context,
            None if region is None else np.asarray(region, bool),
        )
        fit_prepared(analysis, setup, store, None, context)
    config = analysis.model_dump(mode="json") | {
        "dataset": {"kind": "arrays", "nside": nside},
        "output": None,
    }
    store.consolidate(**root_attributes(config, {}, []), status="complete")
    return store.as_tree()
