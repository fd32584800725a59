"""`model=multiband`: the model and its one-population rivals, with their chains on all ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dustsep.cluster.team import SERIAL, Team
from dustsep.errors import UserError, concerning
from dustsep.model.instrument import Instrument
from dustsep.model.laws import Cmb
from dustsep.physics.bands import Band
from dustsep.populations.multiband.fit import (
    evidence_of,
    find_maxima,
    finish,
    spectrum_draws,
)
from dustsep.populations.multiband.likelihood import MAX_BANDS
from dustsep.populations.multiband.points import BandPoints
from dustsep.populations.multiband.posterior import BandPosterior
from dustsep.populations.pairs import (
    Axes,
    check_cmb,
    dust_frequencies,
    members_of,
    template_cleaner,
    usual_reference,
)
from dustsep.results.run_folder import CHECKPOINTS
from dustsep.results.store import Group
from dustsep.sampling.evidence import Evidence
from dustsep.sampling.hmc import Chain, Hmc, run_chain
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky.layers import MapInfo
from dustsep.sky.masks import build_masks
from dustsep.sky.prepared import CMB_MAP
from dustsep.workflows.checkpoints import share_resumably
from dustsep.workflows.config import MultibandModel, RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.inspection import preview
from dustsep.workflows.populations.mixture import unfitted_gains
from dustsep.workflows.populations.multiband_nodes import multiband_group
from dustsep.workflows.preparation import prepare
from dustsep.workflows.run_store import run_store

_CLOSE_LOG_MASS = 100.0  # a rival that wins or loses by more needs no chains
_RIVAL_DRAWS = 250  # they only check its evidence


def _axis_names(model: MultibandModel, bands: Sequence[Band]) -> list[str]:
    """The reference, and then the others by rising frequency."""
    names = model.bands or list(dust_frequencies(bands))
    with concerning("model.bands"):
        members = {
            name: members_of(name, bands, {})
            for name in dict.fromkeys([*names, *filter(None, [model.reference])])
        }
        used = [band for each in members.values() for band in each]
        if len(set(used)) < len(used) or not 3 <= len(members) <= MAX_BANDS + 1:
            raise UserError(f"name 3 to {MAX_BANDS + 1} bands or frequencies, which share no band.")
    ghz = {name: bands[each[0]].frequency_ghz for name, each in members.items()}
    reference = model.reference or usual_reference(ghz)
    return sorted(ghz, key=lambda name: (name != reference, ghz[name]))


class MultibandAnalysis:
    def __init__(self, config: RunConfig, context: Context) -> None:
        model, sampler = config.model, config.sampler
        assert isinstance(model, MultibandModel)
        assert isinstance(sampler, Hmc)

        def check(bands: Sequence[Band], maps: Mapping[str, MapInfo]) -> None:
            _axis_names(model, bands)
            if model.subtract_cmb:
                check_cmb(maps)

        context.world.from_root(lambda: preview(config, check))
        self.model, self.sampler, self.seed, self.context = model, sampler, config.seed, context
        self.dataset = prepare(config, context)
        self.group = group = self.dataset.main
        self.axes = Axes(group, template_cleaner(group, subtract_cmb=model.subtract_cmb))
        self.names = _axis_names(model, group.bands)
        self.factors = np.array([self.axes.factors(name) for name in self.names])
        self.points = context.world.from_root(lambda: self._points(config))
        self.label = f"k{model.populations}"
        self.labels = list(
            dict.fromkeys([self.label] + ["k1", "k1_proportional"] * model.fit_rival)
        )
        self.posterior = cache(
            lambda label: BandPosterior(
                self.points, int(label[1]), context.team, has_spread="_" in label
            )
        )

    def _points(self, config: RunConfig) -> BandPoints:
        group, axes = self.group, [self.axes[name] for name in self.names]
        region = build_masks(config.mask, group, self.context.team.threads).region
        values = np.where(region, [axis.values for axis in axes], np.nan)
        response = self.factors @ Instrument(group.bands).mixing_matrix({CMB_MAP: Cmb()})[:, 0]
        response *= (
            group.map_info[CMB_MAP].template_factor(Cmb.unit) if self.model.subtract_cmb else 0
        )
        shared = group.map_variances.get(CMB_MAP, 0.0)
        variance = np.array([axis.variance for axis in axes])
        return BandPoints.checked(values, variance, shared, response, 1 / group.sky_oversampling)

    def fit(self, folder: Path) -> Group | None:
        """Every rank calls this, and rank 0 gets the result."""

        def shared(
            step: str, jobs: list[str], work: Callable[[str], Any], team: Team = SERIAL
        ) -> dict[str, Any]:
            done = share_resumably(
                step.capitalize(),
                [f"{step}.{job}" for job in jobs],
                lambda job: work(job.partition(".")[2]),
                folder,
                self.context,
                team,
            )
            return self.context.world.from_root(lambda: dict(zip(jobs, done.values(), strict=True)))

        def chain(job: str) -> Chain:
            label, settings = job.partition(".")[0], self.sampler
            if label != self.label:
                settings = settings.model_copy(update={"draws": min(settings.draws, _RIVAL_DRAWS)})
            return run_chain(
                self.posterior(label),
                maxima[label][0].shape,
                settings,
                stream(self.seed, "multiband", job),
            )

        def integrate(label: str) -> Evidence:
            return evidence_of(
                self.posterior(label),
                maxima[label],
                chains_of(label),
                stream(self.seed, "evidence", label),
            )

        def chains_of(label: str) -> list[Chain]:
            return [each for job, each in chains.items() if job.partition(".")[0] == label]

        maxima = shared(
            "searching",
            self.labels,
            lambda label: find_maxima(self.posterior(label), stream(self.seed, "search", label)),
        )
        own = maxima[self.label][0].log_mass
        close = [
            label for label in self.labels if abs(maxima[label][0].log_mass - own) < _CLOSE_LOG_MASS
        ]
        chains = shared(
            "sampling",
            [f"{label}.{number}" for label in close for number in range(self.sampler.chains)],
            chain,
            self.context.team,
        )
        evidence = shared("integrating", self.labels, integrate)
        if not self.context.world.is_root:
            return None
        fit = finish(self.posterior(self.label), maxima[self.label], chains_of(self.label))
        spectra = self._spectra(fit.draws["slope"])
        return multiband_group(fit, evidence, spectra, self.points, self.names)

    def _spectra(self, slopes: Array) -> list[tuple[Array, float]]:
        instrument, ranges = Instrument(self.group.bands), self.model.spectra
        return [
            spectrum_draws(
                each, instrument, self.factors, ranges, stream(self.seed, "spectra", index)
            )
            for index, each in enumerate(np.swapaxes(np.concatenate(slopes), 0, 1))
        ]


def multiband(config: RunConfig, context: Context) -> Path:
    analysis = MultibandAnalysis(config, context)
    context.say(f"Bands: {', '.join(analysis.names[1:])} against {analysis.names[0]}")
    with run_store(config, analysis.dataset, context, unfitted_gains(analysis.group)) as run:
        if not run.is_complete:
            node = analysis.fit(run.folder / CHECKPOINTS)
            if node:
                run.store.write_group("multiband", node)
    return run.folder
