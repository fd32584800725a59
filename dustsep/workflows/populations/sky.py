"""One sky's mixtures: the points of each, and the nodes that its fits become."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from dustsep.cluster.team import Team
from dustsep.errors import concerning
from dustsep.model.instrument import Instrument
from dustsep.populations.analysis import Decision, MixtureAnalysis
from dustsep.populations.axes import Axes
from dustsep.populations.blackbody import Blackbody
from dustsep.populations.fit import MixtureFit
from dustsep.populations.points import Points
from dustsep.populations.polarised.axes import PolarisedAxes
from dustsep.populations.settings import Mixture, Multiband, SkyMixture
from dustsep.populations.spatial import with_spatial_prior
from dustsep.results.store import Group, Variable, labels, map_attributes
from dustsep.sampling.hmc import Hmc
from dustsep.sampling.nested import Dynesty
from dustsep.settings import Array
from dustsep.workflows.populations.nodes import (
    fit_group,
    parameter_units,
    sky_variable,
    with_verdict,
)
from dustsep.workflows.populations.sky_tests import coherence_variables, correlation_variables
from dustsep.workflows.populations.spectra import pair_spectra, with_blackbodies
from dustsep.workflows.populations.targets import Target, targets_of


class SkyMixtures:
    """`extra_maps` are compared with the populations, as the dataset's own maps are."""

    def __init__(
        self,
        axes: Axes | PolarisedAxes,
        region: Array,
        model: SkyMixture,
        sampler: Hmc | Dynesty,
        seed: int,
        team: Team,
        extra_maps: Mapping[str, Array] | None = None,
    ) -> None:
        self.axes, self.region, self.model, self.sampler = axes, region, model, sampler
        self.seed, self.team, self.extra_maps = seed, team, dict(extra_maps or {})
        self.targets = targets_of(model, axes.bands, axes.group.map_info)
        self.analysis = cache(self._analysis)

    def _points(self, target: Target) -> Points:
        x, y = map(target.axes.index, target.pair or target.axes[:2])
        return self.axes.points(target.axes, target.pair and (x, y), self.region)

    def _analysis(self, name: str) -> MixtureAnalysis:
        target, model, blackbody = self.targets[name], self.model, None
        if isinstance(model, Multiband):
            factors = np.array([self.axes.factors(axis) for axis in target.axes])
            blackbody = Blackbody(Instrument(self.axes.group.bands), factors, model.spectra)
        with concerning(target.title):
            return MixtureAnalysis(
                self._points(target),
                model.main,
                self.sampler,
                self.seed,
                name,
                self.team,
                fit_rival=model.fit_rival,
                compare=model.compared if isinstance(model, Mixture) else (),
                blackbody=blackbody,
            )

    def check_points(self) -> None:
        """Refuse a mixture that has too few usable pixels for any of its models."""
        for name, target in self.targets.items():
            analysis = self.analysis(name)
            with concerning(target.title):
                for model in analysis.models.values():
                    analysis.posterior(model)

    def paths(self, name: str, label: str, decision: Decision) -> list[str]:
        """Where a model's fit is stored. A pair's quoted model is also among its other models."""
        if not self.targets[name].pair:
            return [name]
        return [f"mixture_models/{name}/{label}"] + [f"mixture/{name}"] * (label == decision.quoted)

    def _described(self, name: str, label: str, fit: MixtureFit) -> Group:
        target, analysis = self.targets[name], self.analysis(name)
        x, y = target.pair or target.axes[:2]
        units = parameter_units(self.axes.unit(x), self.axes.unit(y), analysis.model)
        missing = int(self.region.sum()) - len(analysis.points)
        bands = [] if target.pair else target.axes[1:]
        group = fit_group(fit, analysis.models[label], analysis.points, units, missing, bands)
        own = {"reference": target.axes[0]} | ({"x": x, "y": y} if target.pair else {})
        return replace(
            group, attributes={**group.attributes, **map_attributes(self.axes.group.nside), **own}
        )

    def _maps(self, name: str) -> dict[str, Variable]:
        """The maps that were fitted."""
        target, points = self.targets[name], self.analysis(name).points
        if not (points.pair and target.pair):
            unit = self.axes.unit(target.axes[0])
            return labels("band", target.axes[1:]) | {
                "x": sky_variable(
                    points.brightness[0], points, unit, "the reference's true value, as expected"
                ),
                "y": sky_variable(points.values[1:], points, unit)._replace(dims=("band", "pixel")),
            }
        node = {}
        for key, axis, unit in zip(
            "xy", points.pair, map(self.axes.unit, target.pair), strict=True
        ):
            node[key] = sky_variable(points.values[axis], points, unit)
            node[f"sigma_{key}"] = sky_variable(np.sqrt(points.variance[axis]), points, unit)
        return node

    def groups(self, name: str, label: str, decision: Decision, fit: MixtureFit) -> list[Group]:
        """The nodes for `paths`."""
        plain = self._described(name, label, fit)
        if label != decision.quoted:
            return [plain]
        analysis, model, node = self.analysis(name), self.model, self._maps(name)
        points, count, group = analysis.points, analysis.models[label].populations, plain
        verdict = decision.verdict.if_converged(fit.converged)
        if count > 1:  # the test of coherence needs labels that know nothing of position
            node |= coherence_variables(
                fit.probability,
                count,
                points,
                model.smoothing_arcmin,
                analysis.streams("coherence"),
            )
        if count > 1 and model.spatial:
            posterior = analysis.posterior(analysis.models[label])
            fit = with_spatial_prior(fit, posterior, self.sampler, analysis.streams("spatial"))
            group = self._described(name, label, fit)
        if count > 1:
            node |= correlation_variables(
                fit.probability[:count], points, self.axes.group, self.extra_maps
            )
        group = with_verdict(replace(group, variables={**group.variables, **node}), verdict)
        # Lines that are no claim have no spectra, except in the paper's own analysis.
        if analysis.blackbody and (verdict.is_claim or count == 1):
            group = with_blackbodies(group, fit, analysis.blackbody, analysis.streams)
        # Ratios of noisy Q and U have no mean, so only intensity has a pair's spectra.
        if (
            isinstance(model, Mixture)
            and isinstance(self.axes, Axes)
            and self.targets[name].pair == model.featured_pair
            and (verdict.is_claim or model.likelihood == "paper")
        ):
            spectra = pair_spectra(self.axes, model, fit, points, analysis.streams("spectra"))
            group = replace(group, children={**group.children, **spectra})
        return [plain, group][-len(self.paths(name, label, decision)) :]
