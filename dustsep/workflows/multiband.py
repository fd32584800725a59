"""`model=multiband`: the model and its one-population rivals, with their chains on all ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dustsep.errors import UserError, concerning
from dustsep.physics.bands import Band
from dustsep.physics.emission import Cmb
from dustsep.physics.mixing import Instrument
from dustsep.physics.units import MJY_PER_SR
from dustsep.populations import membership
from dustsep.populations.multiband.fit import (
    BandFit,
    evidence_of,
    find_maxima,
    finish,
    spectrum_draws,
)
from dustsep.populations.multiband.likelihood import MAX_BANDS
from dustsep.populations.multiband.points import MISSING, BandPoints
from dustsep.populations.multiband.posterior import BandPosterior
from dustsep.populations.pairs import Axes, check_cmb, frequency_names, members_of, template_cleaner
from dustsep.results.run_folder import CHECKPOINTS
from dustsep.results.store import Group, Variable, labels, map_attributes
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
from dustsep.workflows.mixture import unfitted_gains
from dustsep.workflows.mixture_nodes import PIXELS, POPULATION, chain_checks, chain_counters
from dustsep.workflows.preparation import prepare
from dustsep.workflows.run_store import run_store

_REFERENCE_GHZ, _LOWEST_GHZ = 857, 90
_CLOSE_LOG_MASS = 100.0  # a rival that wins or loses by more needs no chains
_RIVAL_DRAWS = 250  # they only check its evidence
_DRAWS, _UNIT = ("chain", "draw", "population"), MJY_PER_SR.name


def _axis_names(model: MultibandModel, bands: Sequence[Band]) -> list[str]:
    """The reference, and then the others by rising frequency."""
    names = model.bands or [name for name in frequency_names(bands) if int(name[3:]) >= _LOWEST_GHZ]
    with concerning("model.bands"):
        members = {
            name: members_of(name, bands, {})
            for name in dict.fromkeys([*names, *filter(None, [model.reference])])
        }
        used = [band for each in members.values() for band in each]
        if len(set(used)) < len(used) or not 3 <= len(members) <= MAX_BANDS + 1:
            raise UserError(f"name 3 to {MAX_BANDS + 1} bands or frequencies, which share no band.")
    ghz = {name: bands[each[0]].frequency_ghz for name, each in members.items()}
    reference = model.reference or min(ghz, key=lambda name: abs(ghz[name] - _REFERENCE_GHZ))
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
            lambda label: BandPosterior(self.points, int(label[1]), has_spread="_" in label)
        )

    def _points(self, config: RunConfig) -> BandPoints:
        group, axes = self.group, [self.axes[name] for name in self.names]
        region = build_masks(config.mask, group, self.context.team.threads).region
        values = np.where(region, [axis.values for axis in axes], np.nan)
        response = self.factors @ Instrument(group.bands).mixing_matrix({CMB_MAP: Cmb()})[:, 0]
        response *= group.map_info[CMB_MAP].template_factor(Cmb()) if self.model.subtract_cmb else 0
        shared = group.map_variances.get(CMB_MAP, 0.0)
        variance = np.array([axis.variance for axis in axes])
        return BandPoints.checked(values, variance, shared, response, 1 / group.sky_oversampling)

    def fit(self, folder: Path) -> Group | None:
        """Every rank calls this, and rank 0 gets the result."""

        def shared(step: str, jobs: list[str], work: Callable[[str], Any]) -> dict[str, Any]:
            done = share_resumably(
                step.capitalize(),
                [f"{step}.{job}" for job in jobs],
                lambda job: work(job.partition(".")[2]),
                folder,
                self.context,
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
        )
        evidence = shared("integrating", self.labels, integrate)
        if not self.context.world.is_root:
            return None
        return self._node(
            finish(self.posterior(self.label), maxima[self.label], chains_of(self.label)), evidence
        )

    def _spectra(self, slopes: Array) -> tuple[dict[str, Variable], dict[str, Variable]]:
        """For the main node and for the posterior."""
        instrument, shape = Instrument(self.group.bands), slopes.shape[:3]
        found = [
            spectrum_draws(
                each,
                instrument,
                self.factors,
                self.model.spectra,
                stream(self.seed, "spectra", index),
            )
            for index, each in enumerate(np.swapaxes(slopes.reshape(-1, *slopes.shape[2:]), 0, 1))
        ]
        temperature, beta = np.stack([draws for draws, _ in found], axis=-1).reshape(2, *shape)
        chi2 = Variable(
            POPULATION,
            [chi2 for _, chi2 in found],
            "1",
            "of a modified blackbody against the slopes",
        )
        return {"spectrum_chi2": chi2}, {
            "T": Variable(_DRAWS, temperature, "K"),
            "beta": Variable(_DRAWS, beta),
        }

    def _node(self, fit: BandFit, evidence: dict[str, Evidence]) -> Group:
        own, points, by_model = evidence[self.label], self.points, ("model",)
        spectra, spectral_draws = self._spectra(fit.draws["slope"])
        coordinates = labels("band", self.names[1:]) | {
            "population": Variable(POPULATION, np.arange(self.model.populations))
        }
        x = points.origin[0] + points.unit[0] * points.x
        y = np.where(
            points.noise < MISSING,
            points.origin[1:, None] + points.unit[1:, None] * points.y,
            np.nan,
        )
        node = {
            **coordinates,
            **labels("model", list(evidence)),
            **chain_checks(fit.diagnostics),
            **spectra,
            "ln_evidence": Variable((), own.log_value),
            "ln_evidence_error": Variable((), own.error),
            "log10_evidence": Variable((), own.log_value / np.log(10)),
            "model_ln_evidence": Variable(by_model, [each.log_value for each in evidence.values()]),
            "model_ln_evidence_error": Variable(
                by_model, [each.error for each in evidence.values()]
            ),
            "rival_maxima": Variable((), fit.rival_maxima),
            "points": Variable((), len(points)),
            "probability": Variable(PIXELS, membership.on_sky(fit.probability, points.used)),
            "significance": Variable(
                PIXELS, membership.on_sky(membership.significance(fit.probability), points.used)
            ),
            "x": Variable(
                ("pixel",),
                membership.on_sky(x, points.used),
                _UNIT,
                "the reference's true value, as expected",
            ),
            "y": Variable(("band", "pixel"), membership.on_sky(y, points.used), _UNIT),
        }
        posterior = {
            **coordinates,
            **labels("other_band", self.names[1:]),
            **chain_counters(fit.draws["slope"]),
            **spectral_draws,
            "slope": Variable((*_DRAWS, "band"), fit.draws["slope"]),
            "offset": Variable((*_DRAWS, "band"), fit.draws["offset"], _UNIT),
            "variance": Variable(
                (*_DRAWS, "band"), np.einsum("...bb->...b", fit.draws["scatter"]), f"({_UNIT})^2"
            ),
            "covariance": Variable(
                (*_DRAWS, "band", "other_band"), fit.draws["scatter"], f"({_UNIT})^2"
            ),
            "fraction": Variable(_DRAWS, fit.draws["fraction"]),
        }
        attributes = map_attributes(self.group.nside) | {
            "reference": self.names[0],
            "label": self.label,
        }
        return Group(node, attributes, {"posterior": Group(posterior)})


def multiband(config: RunConfig, context: Context) -> Path:
    analysis = MultibandAnalysis(config, context)
    context.say(f"Bands: {', '.join(analysis.names[1:])} against {analysis.names[0]}")
    with run_store(config, analysis.dataset, context, unfitted_gains(analysis.group)) as run:
        if not run.is_complete:
            node = analysis.fit(run.folder / CHECKPOINTS)
            if run.store and node:
                run.store.write_group("multiband", node)
    return run.folder
