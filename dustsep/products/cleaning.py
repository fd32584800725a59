"""Bands with everything but dust taken off by a fitted model, and the noise that this leaves."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from dustsep.inference.problem import Problem
from dustsep.inference.varying.posterior import template_maps
from dustsep.likelihood.design import band_rows
from dustsep.model.laws import Law
from dustsep.model.parameters import with_parameters
from dustsep.products.maps import coarse_maps, emission
from dustsep.settings import Array
from dustsep.sky import sphere

_PIECE = 1 << 12
_SHARE_GHZ = 545.0


class CleanedSky:
    """The dust at one point of a grid."""

    def __init__(self, problem: Problem, vector: Array) -> None:
        self.problem, self.vector, sky = problem, vector, problem.sky
        self.laws = with_parameters(sky.components, sky.parameters.named(vector))
        self.matrix = sky.matrix(vector)[:, : sky.main_count]

    @cached_property
    def amplitude(self) -> Array:
        """The free components' maps in every plane, over (amplitude, pixel)."""
        return np.hstack(list(coarse_maps(self.problem, self.vector, self.problem.group.nside)))

    def __call__(self, factors: Array) -> tuple[Array, Array]:
        """Σ factor × (band less all but dust) / gain, and its variance.

        What is taken off was fitted to the same noise. With u the factors, f = Aᵀu, and v the part
        of f that is not dust, the variance is uᵀW⁻¹u + vᵀN⁻¹(v - 2f).
        """
        problem, sky = self.problem, self.problem.sky
        response, gain = self.matrix[: len(sky.free)].T, self.vector[sky.parameters.gain]
        members = np.flatnonzero(factors)
        scaled = factors[members] / gain[members]
        whole = scaled @ response[members]
        removed = whole * ~sky.is_dust[: len(sky.free)]
        products = (response[:, :, None] * response[:, None, :]).reshape(len(response), -1)
        values, variance = np.full((2, problem.group.pixel_count), np.nan)

        def clean(part: slice) -> None:
            data, weight = band_rows(problem.pixels, part)
            good = (problem.pixels.flags[part] > 0) & (weight[members] > 0).all(axis=0)
            sources = sky.holdings.sources(self.amplitude[:, part], problem.pixels.maps, part)
            other = emission(sky, self.matrix, sources)[1][0]
            normal = (weight.T[good] @ products).reshape(good.sum(), len(whole), len(whole))
            values[part][good] = (scaled @ (data - other)[members])[good]
            variance[part][good] = scaled**2 @ (1 / weight[members][:, good])
            variance[part][good] += np.linalg.solve(normal, removed) @ (removed - 2 * whole)

        problem.team.map(clean, sphere.chunks(len(values), _PIECE))
        return values, variance

    def share(self, component: str) -> Array:
        """One component's part in all the dust at 545 GHz."""
        sky, group = self.problem.sky, self.problem.group
        maps = dict(zip(sky.holdings.names, self.amplitude, strict=True))
        maps |= template_maps(
            sky, group.maps, slice(group.pixel_count), sky.parameters.named(self.vector), {}
        )
        return dust_shares(self.laws, maps)[component]


def dust_shares(laws: Mapping[str, Law], maps: Mapping[str, Array]) -> dict[str, Array]:
    """Each dust component's part in all the dust at 545 GHz."""
    dust = {
        name: maps[name] * law.spectrum(np.array([_SHARE_GHZ]))
        for name, law in laws.items()
        if law.is_dust
    }
    whole = np.sum(list(dust.values()), axis=0)
    return {name: values / np.where(whole > 0, whole, np.nan) for name, values in dust.items()}
