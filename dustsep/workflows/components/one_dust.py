"""The fits that set a model beside one varying dust: `/single_dust`, `/one_dust` and their verdict."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dustsep.inference.best import Best
from dustsep.inference.problem import PointFit, Problem
from dustsep.inference.varying.posterior import FieldPosterior
from dustsep.inference.varying.problem import FieldProblem
from dustsep.likelihood.coverage import HI
from dustsep.likelihood.design import DIFFUSE, POLAR, REGION, SOLVABLE, Pixels, read_only
from dustsep.products.settings import Products
from dustsep.products.single_dust import ONE_DUST, fit_single_dust, with_one_dust
from dustsep.products.two_dusts import TwoDusts, compare_with_one_dust
from dustsep.products.variation_gain import trial_variation
from dustsep.results.store import Group, Store, Variable, map_attributes
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.sky.prepared import to_blocks
from dustsep.sky.stokes import plane_name
from dustsep.workflows.components.best_maps import MapSummary

_UNITS = {plane_name("amplitude", plane): "uK_RJ" for plane in "IQU"} | {"T": "K"}
_POOR_EXCESS, _POOR_SIGMAS = 0.05, 5.0


def single_dust_variables(maps: Mapping[str, Array], count: int) -> dict[str, Variable]:
    """The first `count` pixels of one modified blackbody's maps, as the result holds them."""
    return {
        name: Variable(("pixel",), values[:count], _UNITS.get(name.removesuffix("_rms"), "1"))
        for name, values in maps.items()
    }


def _is_poor(problem: Problem, fit: PointFit) -> bool:
    scatter = np.sqrt(2 * problem.oversampling / max(fit.dof, 1))
    return bool(fit.chi2 > max(fit.dof, 1) * (1 + max(_POOR_EXCESS, _POOR_SIGMAS * scatter)))


def single_dust_node(
    problem: Problem, best: PointFit, summary: MapSummary, source: str
) -> dict[str, Variable]:
    """Refit the cleaned `data`, or the dust of the `model`, at the summary's resolution.

    Where the best fit is poor, its gains and monopoles cannot be trusted, and are fitted again too.
    """
    sky, group, (cleaned, residual, variance) = problem.sky, problem.group, summary.bands
    others = {n: sky.components[n] for n in sky.free if not sky.components[n].is_dust}
    own = sky.with_components(with_one_dust(others), planes=1)
    vector, calibrates = (
        own.parameters.carried(sky.parameters, best.vector),
        source == "data" and _is_poor(problem, best),
    )
    values = (cleaned if source == "data" else cleaned - residual).astype(float)
    if calibrates:
        values += vector[own.parameters.monopole, None]
    else:
        vector[own.parameters.monopole] = 0
    blocks, count, names = (
        to_blocks(values, variance),
        values.shape[1],
        [HI] * (HI in group.map_info),
    )
    flags, maps = (
        np.zeros(blocks[:, 0, 0].size, np.uint8),
        np.zeros((len(names), blocks[:, 0, 0].size), np.float32),
    )
    for bit in (SOLVABLE, REGION, DIFFUSE, POLAR) if calibrates else ():
        members = problem.pixels.flags[: group.pixel_count] & bit > 0
        flags[:count] |= np.uint8(bit) * members.reshape(count, -1).all(axis=1)
    for row, name in zip(maps, names if calibrates else (), strict=False):
        row[:count] = sphere.degrade_in_pieces(group.map(name), summary.nside)
    coarse = FieldProblem(
        own, read_only(Pixels(blocks[None], maps, flags)), problem.team, 1.0, tuple(names)
    )
    return single_dust_variables(fit_single_dust(coarse, vector, calibrates=calibrates), count)


def two_dust_verdict(store: Store, problem: Problem, two: TwoDusts) -> dict[str, Variable]:
    """Return what `/best` gains if the model has two free dusts. Write `/one_dust` if one would do."""
    if problem.sky.is_dust[: len(problem.sky.free)].sum() != 2:
        return {}
    found = compare_with_one_dust(FieldProblem.of(problem), two)
    rival = found.rival
    if not found.needs_two:
        posterior, fields = FieldPosterior(rival, rival.misfit), rival.objective.likelihood.fields
        own = {each.parameter.key: each for each in fields if each.parameter.owner == ONE_DUST}
        planes = problem.group.stokes
        keys = {plane_name("amplitude", each): plane_name(ONE_DUST, each) for each in planes} | {
            key: each.parameter.name for key, each in own.items() if each.varies
        }
        keys |= {f"{key}_rms": f"{name}_rms" for key, name in keys.items()}
        maps = dict(zip(keys, posterior.whole_maps(list(keys.values())).values(), strict=True))
        place, errors = own["beta"].place, np.linalg.norm(posterior.steps, axis=0)
        node = {"beta": Variable((), rival.vector[place]), "beta_rms": Variable((), errors[place])}
        node |= {"chi2": Variable((), rival.chi2), "dof": Variable((), rival.dof)}
        node |= single_dust_variables(maps, problem.group.pixel_count)
        store.write("one_dust", node, map_attributes(problem.group.nside))
    return {
        "two_dusts_needed": Variable((), found.needs_two),
        "two_dusts_gain": Variable(
            (), found.gain, "1", "in χ² over one varying dust, allowing for their freedom"
        ),
        "two_dusts_threshold": Variable((), found.needed),
        "two_dusts_pixels": Variable(
            (), rival.objective.problem.region_pixels, "1", "on which they were compared"
        ),
        "one_dust_reduced_chi2": Variable((), rival.reduced_chi2),
    }


def constant_spectra_tests(store: Store, settings: Products, problem: Problem, best: Best) -> Group:
    """Return what `/best` gains from the rivals of a fit with constant spectra."""
    if not settings.varying_rivals:
        return Group({})
    layout, places, main = (
        problem.sky.parameters,
        best.space.places.tolist(),
        FieldProblem.of(problem),
    )

    def score(part: FieldProblem) -> tuple[float, float]:
        chi2 = replace(problem.exact, skies=[part.pixels]).chi2(
            problem.sky.matrix(best.vector)[None]
        )[0]
        return float(chi2), part.pixel_dof - len(places) * part.region_pixels / main.region_pixels

    # A poor fit may have pulled all that it fitted far off, so rivals may begin where it began.
    starts = [best.vector.copy(), best.vector]
    starts[0][places + layout.places("monopole")] = problem.start[
        places + layout.places("monopole")
    ]
    node = two_dust_verdict(store, problem, TwoDusts(layout, starts, places, score))
    own = main.sky.parameters
    starts, fitted = (
        [own.carried(layout, each) for each in starts],
        own.places_of(layout, places).values(),
    )
    if not (
        _is_poor(problem, best.conditional.fit) and (trial := trial_variation(main, starts, fitted))
    ):
        return Group(node)
    node["varied_reduced_chi2"] = Variable((), trial.reduced_chi2, "1", "on a sample of the sky")
    return Group(
        node,
        {
            "varied": [
                [f.parameter.owner, f.parameter.key] for f in trial.objective.likelihood.fields
            ]
        },
    )
