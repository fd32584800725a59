"""Many realisations of a simulated sky, each fitted as the first was: the bias and σ(r) of an instrument."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from dustsep.cluster.world import World
from dustsep.errors import UserError, concerning
from dustsep.likelihood.design import REGION
from dustsep.model.laws import Cmb
from dustsep.physics.bands import Band
from dustsep.products.cosmology import BModeModel, Estimate, TensorLikelihood
from dustsep.products.spectra.components import ComponentSpectra, component_spectra
from dustsep.products.spectra.planning import estimator_for, resolution_for
from dustsep.results.memory import MemoryStore
from dustsep.results.store import Store, Variable, labels
from dustsep.settings import Array
from dustsep.simulate.polarised import PolarisedObservation
from dustsep.simulate.polarised_settings import PolarisedSimulation
from dustsep.sky import sphere
from dustsep.sky.prepared import MAIN, PreparedDataset
from dustsep.sky.settings import Mask
from dustsep.workflows.checkpoints import share_resumably
from dustsep.workflows.components.cosmology import FEWEST_BINS
from dustsep.workflows.components.planning import plan_of
from dustsep.workflows.components.separation import separate
from dustsep.workflows.components.setup import ComponentSetup, check_bands_and_maps, join
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context, user_console

_COLUMNS = (*Estimate._fields, "sigmas_from_truth", "reduced_chi2")
_INTERVALS = {"coverage_68": 1.0, "coverage_95": 1.96}
_DRAWS = 64


class _Forecast:
    """One model on the bands of one simulated dataset. Each realisation is fitted by one thread."""

    def __init__(self, config: RunConfig, region: Array, context: Context) -> None:
        assert isinstance(config.dataset, PolarisedSimulation)
        self.config, self.dataset, self.region = (
            config.model_copy(update={"mask": Mask()}),
            config.dataset,
            region,
        )
        self.observation = PolarisedObservation(config.dataset)
        self.context = Context(World(), context.team, user_console(quiet=True))
        laws = config.component_model.components
        self.cmb = next(name for name, law in laws.items() if isinstance(law, Cmb))

    @cached_property
    def passes_cmb(self) -> bool:
        """Whether any CMB passes through the fit unchanged, so that one fit serves every r."""
        bands = self.dataset.bands.values()
        is_calibrated = all(each.gain == each.true_gain and not each.edges_ghz for each in bands)
        settings = self.config.component_model.products.spectra
        assert settings
        is_whole = resolution_for(settings, self.dataset.nside) == self.dataset.nside
        return is_calibrated and is_whole and not self.dataset.real_beams

    def _fitted(
        self, model: BModeModel, number: int, r: float
    ) -> tuple[ComponentSpectra, Array, float]:
        """Return the CMB's spectra, its true Q and U, and the fit's reduced χ²."""
        group, cmb = self.observation.realisation(number, r)
        dataset, settings = (
            PreparedDataset(Path(), {MAIN: group}, {}, ()),
            self.config.component_model.products.spectra,
        )
        config = self.config.model_copy(update={"seed": self.config.seed + number})
        setup = join(config, dataset, plan_of(config), self.context, self.region)
        found = separate(config, setup, MemoryStore(), None, self.context)
        draws = (settings and settings.draws) or _DRAWS
        spectra = component_spectra(
            model.estimator, group, found.solver, self.cmb, draws, config.seed
        )
        return spectra, cmb[-2:], found.reduced_chi2

    def __call__(self, model: BModeModel, number: int, true_rs: tuple[float, ...]) -> Array:
        """Return one realisation's results, over (true r, `_COLUMNS`)."""
        rows, estimator, settings = (
            list[tuple[float, ...]](),
            model.estimator,
            self.config.component_model.products.cosmology,
        )
        assert settings
        for r in true_rs:
            if not (rows and self.passes_cmb):
                spectra, cmb, reduced_chi2 = self._fitted(model, number, r)
            added = (
                estimator.transform(self.observation.cmb(number, r)[-2:] - cmb)
                if self.passes_cmb
                else 0
            )
            own = replace(spectra, raw_cl=estimator.spectra(spectra.harmonics + added))
            likelihood = TensorLikelihood.of(model(own), settings, self.dataset.lensing)
            rows.append((*likelihood.estimate, likelihood.sigmas_from(r), reduced_chi2))
        return np.array(rows)


def _variants(config: RunConfig) -> Iterator[RunConfig]:
    """Yield the run itself, and then each model that is compared at each highest frequency."""
    yield config
    assert config.realisations
    model, bands = config.component_model, config.dataset.bands
    models = [model.components, *config.realisations.models.values()]
    for components, ghz in product(models, config.realisations.highest_ghz):
        kept = {name: band for name, band in bands.items() if band.frequency_ghz <= ghz}
        yield config.model_copy(
            update={
                "dataset": config.dataset.model_copy(update={"bands": kept}),
                "model": model.model_copy(update={"components": components}),
            }
        )


def check_realisations(config: RunConfig) -> None:
    """Refuse a model or a highest frequency that cannot be fitted, before any time is spent."""
    for each in _variants(config) if config.realisations else ():
        assert isinstance(each.dataset, PolarisedSimulation)
        about = map(
            PolarisedObservation(each.dataset).about, (f"bands.{n}" for n in each.dataset.bands)
        )
        with concerning("realisations"):
            check_bands_and_maps(each, [band for band in about if isinstance(band, Band)], {})


def _node(table: Array, true_rs: tuple[float, ...], dims: tuple[str, ...]) -> dict[str, Variable]:
    """`table` is over (*dims, true r, realisation, `_COLUMNS`)."""
    columns, over = dict(zip(_COLUMNS, np.moveaxis(table, -1, 0), strict=True)), (*dims, "true_r")
    scatter, count = columns["r_best"].std(axis=-1, ddof=1), table.shape[-2]
    node = {name: Variable((*over, "realisation"), values) for name, values in columns.items()}
    node |= {
        name: Variable(over, (columns["sigmas_from_truth"] < limit).mean(axis=-1))
        for name, limit in _INTERVALS.items()
    }
    return node | {
        "true_r": Variable(("true_r",), true_rs),
        "bias": Variable(
            over, columns["r_best"].mean(axis=-1) - true_rs, "1", "the mean of r_best - r"
        ),
        "bias_error": Variable(over, scatter / np.sqrt(count)),
        "sigma_r": Variable(over, scatter, "1", "the scatter of r_best"),
    }


def store_realisations(
    store: Store, config: RunConfig, setup: ComponentSetup, checkpoints: Path, context: Context
) -> None:
    """Every rank calls this, and fits realisations on each of its threads. Rank 0 writes the results."""
    settings, spectra, group = (
        config.realisations,
        config.component_model.products.spectra,
        setup.problem.group,
    )
    assert settings and spectra and isinstance(config.dataset, PolarisedSimulation)  # noqa: PT018
    region, true_rs = (
        setup.problem.pixels.flags[: group.pixel_count] & REGION > 0,
        settings.r or (config.dataset.r,),
    )
    kept = sphere.degrade(1.0 * region, resolution_for(spectra, group.nside)) == 1
    model = BModeModel(estimator_for(spectra, group, kept, "QU"))
    if len(model.counts) < FEWEST_BINS:
        raise UserError("the mask leaves too few bins of B to measure r. Raise dataset.nside.")
    forecasts, first = (
        [_Forecast(each, region, context) for each in _variants(config)],
        config.dataset.realisation,
    )

    def work(job: str) -> Array:
        variant, number = map(int, job.split("-")[1:])
        return forecasts[variant](model, first + number, true_rs)

    jobs = [
        f"realisation-{i}-{j}" for i, j in product(range(len(forecasts)), range(settings.count))
    ]
    results = share_resumably(
        "Fitting realisations", jobs, work, checkpoints, context, context.team
    )
    if not context.world.is_root:
        return
    table = np.reshape(
        list(results.values()), (len(forecasts), settings.count, len(true_rs), -1)
    ).swapaxes(1, 2)
    store.write("realisations", _node(table[0], true_rs, ()))
    if ghz := settings.highest_ghz:
        node = _node(
            table[1:].reshape(-1, len(ghz), *table.shape[1:]), true_rs, ("model", "highest_ghz")
        )
        node |= labels("model", [settings.own_name, *settings.models])
        store.write(
            "realisations_by_frequency",
            node | {"highest_ghz": Variable(("highest_ghz",), ghz, "GHz")},
        )
