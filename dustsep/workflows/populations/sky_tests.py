"""The variables that say whether populations are patches of sky, and which maps they resemble."""

from collections.abc import Mapping

import numpy as np

from dustsep.model.laws import QUADRUPOLE
from dustsep.populations import membership
from dustsep.populations.axes import intensity_maps
from dustsep.populations.points import Points
from dustsep.results.store import Variable, labels
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import CMB_MAP, ResolutionGroup
from dustsep.workflows.populations.nodes import POPULATION, sky_variable


def coherence_variables(
    probability: Array, count: int, points: Points, fwhm_arcmin: float, random: np.random.Generator
) -> dict[str, Variable]:
    """Smooth the probabilities of `count` populations and any outliers, and test their coherence."""
    smoothed = membership.smoothed(probability, points.used, fwhm_arcmin)
    test = membership.coherence(probability[:count], points.used, points.brightness[0], random)
    return {
        "probability_smoothed": sky_variable(smoothed[:count], points),
        "significance_smoothed": sky_variable(membership.significance(smoothed)[:count], points),
        "coherence": Variable((), test.observed, "1", "Moran's I between neighbours"),
        "coherence_shuffled": Variable((), test.shuffled_mean),
        "coherence_shuffled_rms": Variable((), test.shuffled_rms),
        "coherence_p_value": Variable((), test.p_value),
    }


def correlation_variables(
    probability: Array, points: Points, group: ResolutionGroup, extra_maps: Mapping[str, Array]
) -> dict[str, Variable]:
    """Compare with each map at its own resolution, and with turned copies of it, as in §5.1."""
    names = [name for name in intensity_maps(group.map_info) if name not in (CMB_MAP, QUADRUPOLE)]
    maps = {name: group.map(name) for name in names} | dict(extra_maps)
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
