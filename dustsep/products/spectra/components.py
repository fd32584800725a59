"""The spectra of a fitted component, with what noise and the fitted parameters add to them."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from dustsep.products.spectra.estimator import SpectrumEstimator
from dustsep.products.spectra.gathering import (
    ComponentMaps,
    Gatherer,
    Solver,
    WholeSky,
    planes_of,
)
from dustsep.products.spectra.noise import (
    NoiseBudget,
    band_colours,
    by_field,
    noise_budget,
    noise_draws,
)
from dustsep.products.spectra.transforms import filtered
from dustsep.sampling.streams import stream
from dustsep.settings import Array
from dustsep.sky import harmonics, sphere
from dustsep.sky.prepared import ResolutionGroup

_NEGLIGIBLE_SHAPE = 1e-10  # of the largest one's power, among the shapes that the draws combine


@dataclass(frozen=True, eq=False)
class SplitSpectra:
    """What data splits give, over (mode, bin)."""

    count: int
    cross_cl: Array  # the mean over pairs, less any noise that they share
    noise_cl: Array  # of the whole map, as the splits' differences show it


@dataclass(frozen=True, eq=False)
class ComponentSpectra:
    """Spectra over (mode, bin), from which nothing has been subtracted."""

    harmonics: Array  # the map's `transform`
    raw_cl: Array
    noise_draws: Array  # (draw, mode, bin)
    parameter_draws: Array  # (draw, mode, bin): of the map's change in each draw of the parameters
    # Of `raw_cl` on this sky, in two parts: from the errors times the sky, and times themselves.
    linear_variance: Array
    quadratic_variance: Array
    splits: SplitSpectra | None
    pixel_parameter_cl: Array  # the part of `noise_cl` from parameters fitted in each pixel

    @property
    def noise_cl(self) -> Array:
        """The noise bias."""
        return self.noise_draws.mean(axis=0)

    @property
    def parameter_cl(self) -> Array:
        """The mean power that the fitted parameters' errors add."""
        return self.parameter_draws.sum(axis=0) / max(len(self.parameter_draws), 1)

    @property
    def cl(self) -> Array:
        """The component's own spectra."""
        return self.raw_cl - self.noise_cl - self.parameter_cl


def _change_transforms(estimator: SpectrumEstimator, changes: Array) -> Array:
    """Transform the draws through their independent shapes, which are few if spectra are constant."""
    count, limit = len(changes), estimator.band_limit
    children = len(estimator.weights) // changes.shape[-1]
    flat = changes.reshape(count, changes[:1].size)
    parts = list(sphere.chunks(flat.shape[1], 1 << 14))
    products = np.zeros((count, count))
    for part in parts:
        products += (own := flat[:, part].astype(float)) @ own.T
    powers, axes = np.linalg.eigh(products)
    axes = axes[:, powers > _NEGLIGIBLE_SHAPE * powers.max(initial=0)].astype(np.float32)
    shapes = np.empty(
        (axes.shape[1], len(estimator.stokes), len(harmonics.multipoles(limit))), np.complex64
    )
    for shape, axis in zip(shapes, axes.T, strict=True):
        shape[:] = estimator.transform(
            (axis @ flat).reshape(changes.shape[1:]).repeat(children, -1)
        )
    if children > 1:  # averaging and repeating have each applied the coarser pixels' window
        own, coarse = (
            harmonics.pixel_window(n, limit) for n in (estimator.nside, sphere.nside_of(changes))
        )
        shapes = filtered(shapes, (own / np.maximum(coarse, 0.3)).astype(np.float32) ** 2)
    return np.tensordot(axes, shapes, 1)


def _split_spectra(estimator: SpectrumEstimator, splits: Array, shared_cl: Array) -> SplitSpectra:
    alm = estimator.transform(splits)
    pairs = list(combinations(alm, 2))
    cross = np.mean([estimator.spectra(one, other) for one, other in pairs], axis=0)
    apart = np.mean([estimator.spectra(one - other) for one, other in pairs], axis=0)
    return SplitSpectra(len(splits), cross - shared_cl, apart / (2 * len(splits)) + shared_cl)


def measure(
    estimator: SpectrumEstimator,
    group: ResolutionGroup,
    maps: ComponentMaps,
    budget: NoiseBudget | None,
    draws: int,
    random: np.random.Generator,
) -> ComponentSpectra:
    """Return a component's spectra. `budget` has its rows of `noise_budget`."""
    colours, stokes = None, estimator.stokes
    if budget and group.noise_windows:
        shares = by_field(budget.bands, stokes)
        shares /= shares.sum(axis=1, keepdims=True)
        colours = shares @ band_colours(group, estimator.nside, estimator.band_limit)
    alm = estimator.transform(maps.values)
    batches = noise_draws(estimator, maps.covariance, colours, draws, random)
    errors = np.concatenate([batch.astype(np.complex64) for batch in batches])
    changes = _change_transforms(estimator, maps.changes)
    shape = (-1, *estimator.bandpower_windows.shape[:2])
    noise, parameters = (
        np.reshape([estimator.spectra(own) for own in each], shape) for each in (errors, changes)
    )
    if len(changes):
        for draw, own in enumerate(errors):
            own += changes[draw % len(changes)]
    quadratic = estimator.variance(errors[: len(changes) or None])
    # The map holds an error of its own, whose product with the draws is not the sky's.
    linear = 4 * np.mean([estimator.spectra(alm, own) ** 2 for own in errors], axis=0)
    shared_cl = np.zeros(noise.shape[1:])
    if budget:
        shared = 1 - by_field(budget.bands.sum(axis=1), stokes) / by_field(budget.total, stokes)
        by_mode = np.array([[shared[i] * (i == j)] for i, j in estimator.field_pairs])
        shared_cl = by_mode * noise.mean(axis=0)
    return ComponentSpectra(
        alm,
        estimator.spectra(alm),
        noise,
        parameters,
        np.maximum(linear - 2 * quadratic, 0),
        quadratic,
        _split_spectra(estimator, maps.splits, shared_cl) if len(maps.splits) else None,
        shared_cl,
    )


def budget_of(budget: NoiseBudget | None, solver: Solver, name: str) -> NoiseBudget | None:
    """Return one component's rows of a budget."""
    rows = list(planes_of(solver, name).values())
    return budget and NoiseBudget(budget.bands[rows], budget.total[rows])


def component_spectra(
    estimator: SpectrumEstimator,
    group: ResolutionGroup,
    solver: Solver,
    name: str,
    draws: int = 64,
    seed: int = 0,
) -> ComponentSpectra:
    """Return the spectra of one free component of a fit, with no store and on one rank.

    The estimator has that component's Stokes parameters, or only I or QU of them, and may be
    coarser than the group. The noise bias is the mean of `draws` draws.
    """
    region = np.repeat(estimator.weights > 0, group.pixel_count // len(estimator.weights))
    gatherer = Gatherer(group, solver, [name], region, estimator.nside, draws)
    sky = WholeSky(gatherer)
    for part in gatherer.parts():
        sky.add(part, gatherer.piece(part))
    if (estimator.weights[~sky.kept] > 0).any():
        raise ValueError(f"The estimator's mask keeps pixels in which the fit has no {name}.")
    budget = budget_of(noise_budget(group, solver, estimator.weights), solver, name)
    maps = sky.components[name]
    own = [list(planes_of(solver, name)).index(plane) for plane in estimator.stokes]
    maps = ComponentMaps(
        maps.values[own], maps.covariance[own][:, own], maps.changes[:, own], maps.splits[:, own]
    )
    budget = budget and NoiseBudget(budget.bands[own], budget.total[own])
    return measure(estimator, group, maps, budget, draws, stream(seed, "spectra", name))
