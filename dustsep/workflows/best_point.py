"""The best point's nodes in the result: `/best`, `/posterior`, `/maps` and `/map_draws`."""

import numpy as np

from dustsep.components.choice import Choice
from dustsep.components.gibbs import Gibbs, Posterior, sample_point
from dustsep.components.maps import best_maps, drawn_maps, efficiency
from dustsep.components.problem import PointFit, Problem
from dustsep.physics.emission import QUADRUPOLE, parameter_units, with_parameters
from dustsep.results.store import MAP_CHUNK, Store, Variable, labels, map_attributes
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.workflows.component_setup import ComponentSetup
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context

BAND_UNIT = "band_unit"  # the `units` of what is in each band's own unit, and the variable to read


def point_variables(fit: PointFit) -> dict[str, Variable]:
    """What is stored for every point."""
    return {
        "chi2": Variable((), fit.chi2, "1", "on the region, at the best-fit amplitudes"),
        "dof": Variable((), fit.dof),
        "physical": Variable((), fit.physical),
        "converged": Variable((), fit.converged, "1", "of the gains and monopoles"),
        "gain": Variable(("band",), fit.gain),
        "monopole": Variable(("band",), fit.monopole, BAND_UNIT),
        "correlation": Variable(("pair",), fit.correlation, "1", "Pearson's, on the region"),
        "negative_fraction": Variable(
            ("dust_map",), fit.negative_fraction, "1", "of the region; NaN where not judged"
        ),
    }


def band_labels(problem: Problem) -> dict[str, Variable]:
    bands = problem.sky.bands
    units = Variable(("band",), [band.unit.name for band in bands])
    return {**labels("band", [band.name for band in bands]), BAND_UNIT: units}


def point_labels(problem: Problem) -> dict[str, Variable]:
    statistics = problem.statistics
    return (
        band_labels(problem)
        | labels("pair", statistics.pairs)
        | labels("dust_map", list(statistics.dust))
    )


def _store_draws(store: Store, problem: Problem, posterior: Posterior) -> None:
    chains, length, _ = posterior.draws.shape
    bands, dims = len(problem.sky.bands), ("chain", "draw", "band")
    gain = np.tile(posterior.point.gain, (chains, length, 1))
    gain[..., problem.sky.gain_bands] = posterior.draws[..., bands:]
    node = {
        "chain": Variable(("chain",), np.arange(chains)),
        "draw": Variable(("draw",), np.arange(length)),
        **labels("band", [band.name for band in problem.sky.bands]),
        "gain": Variable(dims, gain),
        "monopole": Variable(dims, posterior.draws[..., :bands], BAND_UNIT),
    }
    store.write("posterior", node, {"acceptance": posterior.acceptance})


def _store_maps(
    store: Store,
    config: RunConfig,
    problem: Problem,
    parameters: dict[str, float],
    posterior: Posterior,
    context: Context,
) -> Array:
    """Stream the maps into the store, and return each band's efficiency."""
    assert isinstance(config.sampler, Gibbs)
    sky, group, draws = problem.sky, problem.group, config.sampler.map_draws
    laws, count = with_parameters(sky.components, parameters), group.pixel_count
    units = {name: law.unit for name, law in laws.items() if name != QUADRUPOLE}
    units |= {f"{name}_rms": laws[name].unit for name in sky.free} | {"chi2": "1"}
    store.write("maps", {}, map_attributes(group.nside))
    arrays = {
        name: store.create(f"maps/{name}", Variable(("pixel",), np.float32(0), unit), (count,))
        for name, unit in units.items()
    }
    store.write("map_draws", {}, map_attributes(group.nside))
    drawn = [
        store.create(
            f"map_draws/{name}",
            Variable(("draw", "pixel"), np.float32(0), units[name]),
            (draws, count),
            (1, min(count, MAP_CHUNK)),
        )
        for name in sky.free
    ]
    band_sums = []
    with context.progress("Making maps", count) as advance:
        for part in sphere.chunks(count, MAP_CHUNK):
            piece = best_maps(problem, posterior, part)
            band_sums.append(piece.band_sums)
            arrays["chi2"][part] = piece.chi2
            for index, name in enumerate(sky.free):
                arrays[name][part], arrays[f"{name}_rms"][part] = (
                    piece.amplitude[index],
                    piece.rms[index],
                )
            for name, row, factor in zip(
                sky.templated, sky.template_rows, sky.template_factors, strict=True
            ):
                if name in arrays:
                    arrays[name][part] = group.maps[row, part] * (factor * laws[name].scale)
            for draw in range(draws):
                maps = drawn_maps(problem, posterior, part, config.seed, draw)
                for array, values in zip(drawn, maps, strict=True):
                    array[draw, part] = values
            advance(part.stop - part.start)
    return efficiency(np.sum(band_sums, axis=0))


def _range_variables(setup: ComponentSetup, choice: Choice) -> dict[str, Variable]:
    plan, over, own = setup.plan, ("parameter",), "the parameter's"
    cleanest = (
        np.full(len(plan.names), np.nan)
        if choice.cleanest is None
        else plan.points[choice.cleanest]
    )
    return {
        **labels("parameter", plan.names),
        "range_low": Variable(over, choice.low, own, "lowest within range_chi2 of the best"),
        "range_high": Variable(over, choice.high, own, "highest within range_chi2 of the best"),
        "range_status": Variable(over, np.array(choice.status, dtype=str)),
        "range_chi2": Variable((), choice.threshold),
        "cleanest": Variable(over, cleanest, own, "in the range, least correlated with templates"),
    }


def store_best_point(
    store: Store,
    config: RunConfig,
    setup: ComponentSetup,
    choice: Choice,
    columns: dict[str, Array],
    context: Context,
) -> None:
    problem, parameters = setup.problem, setup.plan.parameters(choice.best)
    sky, survey = problem.sky, problem.survey
    assert isinstance(config.sampler, Gibbs)
    posterior = sample_point(problem, parameters, config.sampler, config.seed)
    _store_draws(store, problem, posterior)
    assert setup.masks is not None
    masks = {name: Variable(("pixel",), mask) for name, mask in setup.masks._asdict().items()}
    store.write("masks", masks, map_attributes(problem.group.nside))
    efficiencies = _store_maps(store, config, problem, parameters, posterior, context)

    rms, bands = np.linalg.norm(posterior.spread, axis=0), len(sky.bands)
    gain_rms = np.zeros(bands)
    gain_rms[sky.gain_bands] = rms[bands:]
    units = parameter_units(sky.components)
    node = {name: Variable((), value, units[name]) for name, value in parameters.items()}
    node |= (
        point_labels(problem) | point_variables(posterior.point) | _range_variables(setup, choice)
    )
    # The scans' value to the bit; converging further has moved it by a few hundredths at most.
    node["chi2"] = node["chi2"]._replace(values=columns["chi2"][choice.best])
    node |= {
        "frequency": Variable(("band",), [band.frequency_ghz for band in sky.bands], "GHz"),
        "gain_rms": Variable(("band",), gain_rms),
        "monopole_rms": Variable(("band",), rms[:bands], BAND_UNIT),
        "efficiency": Variable(("band",), efficiencies, "1", "of the dust's variance explained"),
        "oversampling": Variable(
            (), problem.group.noise_oversampling, "1", "pixels to an independent one"
        ),
        "region_pixels": Variable((), survey.region_pixels),
        "unsolved_pixels": Variable((), survey.unsolved_pixels, "1", "on the whole sky"),
    }
    store.write("best", node, {"errors": "sandwich" if survey.is_split else "posterior"})
