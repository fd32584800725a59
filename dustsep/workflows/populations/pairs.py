"""The analysis of one sky's pairs: each model's fit, and the main model's maps and spectra."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from dustsep.cluster.team import Team
from dustsep.errors import concerning
from dustsep.model.instrument import Instrument
from dustsep.model.laws import QUADRUPOLE
from dustsep.populations import membership
from dustsep.populations.fit import MixtureFit, MixtureJob
from dustsep.populations.pairs import Axes, dust_frequencies, usual_reference
from dustsep.populations.points import Points
from dustsep.populations.posterior import LinePosterior
from dustsep.populations.settings import Mixture, Spectra
from dustsep.populations.spatial import with_spatial_prior
from dustsep.populations.spectra import population_spectra
from dustsep.results.store import Group, Variable, labels, map_attributes, pair_name
from dustsep.sampling.hmc import Hmc
from dustsep.sampling.nested import Dynesty
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import CMB_MAP
from dustsep.workflows.populations.nodes import (
    POPULATION,
    fit_group,
    parameter_units,
    sky_variable,
    spectra_group,
)


class Fit(NamedTuple):
    pair: tuple[str, str]
    label: str  # of the model


class PairAnalysis:
    def __init__(
        self,
        axes: Axes,
        region: Array,
        model: Mixture,
        sampler: Hmc | Dynesty,
        seed: int,
        team: Team,
        extra_maps: Mapping[str, Array] | None = None,
    ) -> None:
        """`extra_maps` are compared with the populations, as the dataset's own maps are."""
        self.axes, self.region, self.model, self.sampler = axes, region, model, sampler
        self.seed = seed
        self.team = team
        self.extra_maps = dict(extra_maps or {})
        self.models, self.axis = model.models(), cache(axes.__getitem__)
        self.fits = [Fit(pair, label) for pair in model.pairs for label in self.models]
        self.points = cache(self._points)

    def _points(self, pair: tuple[str, str]) -> Points:
        x, y = (self.axis(name) for name in pair)
        inside = np.where(self.region, x.values, np.nan)
        points = Points.checked(inside, y.values, np.sqrt(x.variance), np.sqrt(y.variance))
        return replace(points, weight=1 / self.axes.group.sky_oversampling)

    def job(self, fit: Fit) -> MixtureJob:
        with concerning(f"the pair {' × '.join(fit.pair)}"):
            posterior = LinePosterior(self.points(fit.pair), self.models[fit.label], self.team)
        return MixtureJob(posterior, self.sampler, self.seed, pair_name(*fit.pair))

    def paths(self, fit: Fit) -> list[str]:
        """Where the fit is stored. The main model is also among the rivals."""
        name = pair_name(*fit.pair)
        return [f"mixture_models/{name}/{fit.label}"] + [f"mixture/{name}"] * (
            fit.label == self.model.label
        )

    def groups(self, fit: Fit, result: MixtureFit) -> list[Group]:
        """The nodes for `paths`."""
        points, (x, y) = self.points(fit.pair), map(self.axis, fit.pair)
        missing = int(self.region.sum()) - len(points)
        attributes = map_attributes(self.axes.group.nside) | {"x": fit.pair[0], "y": fit.pair[1]}

        def described(result: MixtureFit) -> Group:
            group = fit_group(
                result, self.models[fit.label], points, parameter_units(x.unit, y.unit), missing
            )
            return replace(group, attributes={**group.attributes, **attributes})

        plain = group = described(result)
        if fit.label != self.model.label:
            return [plain]
        # The test of coherence needs labels that know nothing of position.
        node = self._spatial(fit, result, points) if self.model.populations > 1 else {}
        if self.model.spatial:
            settings = self.sampler if isinstance(self.sampler, Hmc) else Hmc()
            random = stream(self.seed, "spatial", *fit.pair)
            group = described(
                result := with_spatial_prior(result, self.job(fit).posterior, settings, random)
            )
            node["coupling"] = Variable(
                (), result.draws["coupling"].mean(), "1", "of neighbouring labels"
            )
            node["coupling_rms"] = Variable((), result.draws["coupling"].std())
        node |= {
            **group.variables,
            "x": sky_variable(points.x, points, x.unit),
            "y": sky_variable(points.y, points, y.unit),
            "sigma_x": sky_variable(np.sqrt(points.variance_x), points, x.unit),
            "sigma_y": sky_variable(np.sqrt(points.variance_y), points, y.unit),
        }
        children = dict(group.children)
        if self.model.populations > 1:
            node |= self._correlations(fit, result, points)
        if self.model.spectra and fit.pair == self.model.featured_pair:
            children |= self._spectra(result, points, self.model.spectra)
        return [plain, Group(node, group.attributes, children)]

    def _spatial(self, fit: Fit, result: MixtureFit, points: Points) -> dict[str, Variable]:
        count = self.model.populations
        smoothed = membership.smoothed(result.probability, points.used, self.model.smoothing_arcmin)
        random = stream(self.seed, "coherence", *fit.pair)
        test = membership.coherence(result.probability[:count], points.used, points.x, random)
        return {
            "probability_smoothed": sky_variable(smoothed[:count], points),
            "significance_smoothed": sky_variable(
                membership.significance(smoothed)[:count], points
            ),
            "coherence": Variable((), test.observed, "1", "Moran's I between neighbours"),
            "coherence_shuffled": Variable((), test.shuffled_mean),
            "coherence_shuffled_rms": Variable((), test.shuffled_rms),
            "coherence_p_value": Variable((), test.p_value),
        }

    def _correlations(self, fit: Fit, result: MixtureFit, points: Points) -> dict[str, Variable]:
        """§5.1, with each map compared at its own resolution and against turned copies of itself."""
        group, probability = self.axes.group, result.probability[: self.model.populations]
        names = [name for name in group.map_info if name not in (CMB_MAP, QUADRUPOLE)]
        maps = {name: group.map(name) for name in names} | self.extra_maps
        observed, turned_rms, p_value = np.full((3, len(maps), len(probability)), np.nan)
        for index, (name, values) in enumerate(maps.items()):
            blur = group.map_info[name].blur_arcmin if name in names else 0
            rows = probability
            if blur > sphere.pixel_arcmin(group.nside):
                rows = membership.smoothed(probability, points.used, blur)
            observed[index] = [membership.correlation(row, values[points.used]) for row in rows]
            turned = membership.rotated_correlations(rows, points.used, values)
            if len(turned := turned[np.isfinite(turned).all(axis=1)]):
                centre, turned_rms[index] = turned.mean(axis=0), turned.std(axis=0)
                beyond = np.abs(turned - centre) >= np.abs(observed[index] - centre)
                p_value[index] = (1 + beyond.sum(axis=0)) / (1 + len(turned))
        dims = ("map", *POPULATION)
        return {
            **labels("map", list(maps)),
            "correlation": Variable(dims, observed, "1", "Pearson's, of the probability"),
            "correlation_rotated_rms": Variable(dims, turned_rms),
            "correlation_p_value": Variable(
                dims, p_value, "1", "against the map turned about the pole"
            ),
        }

    def _spectra(self, result: MixtureFit, points: Points, settings: Spectra) -> dict[str, Group]:
        """Nothing where there are too few frequencies, or a filter has taken the mean brightness."""
        bands, count = self.axes.group.bands, self.model.populations
        ghz = dust_frequencies(bands)
        if len(ghz) < 3 or self.model.high_pass:
            return {}
        reference = usual_reference(ghz)
        others = [name for name in ghz if name != reference]
        x = self.axis(reference).values[points.used]
        is_unsure = membership.significance(result.probability)[:count] < settings.min_significance
        present = np.isfinite(x)
        spectra = population_spectra(
            x[present],
            [self.axis(name).values[points.used][present] for name in others],
            result.probability[:count, present],
            ~is_unsure[:, present],
            Instrument(bands),
            np.array([self.axes.factors(name) for name in (reference, *others)]),
            settings,
        )
        return {
            "spectra": spectra_group(spectra, others, [ghz[name] for name in others], reference)
        }
