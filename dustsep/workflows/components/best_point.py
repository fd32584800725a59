"""The best point's numbers in the result: `/best`, `/posterior`, `/rivals` and `/systematics`."""

import numpy as np

from dustsep.inference.choice import DELTA_CHI2, Choice
from dustsep.inference.problem import Problem
from dustsep.inference.spectral import default_parameters
from dustsep.model.laws import parameter_units
from dustsep.products.systematics import Refitter
from dustsep.results.store import Store, Variable, labels, map_attributes
from dustsep.settings import Array
from dustsep.workflows.chain_nodes import chain_checks, chain_counters
from dustsep.workflows.components.best_maps import MapSummary
from dustsep.workflows.components.nodes import BAND_UNIT, band_labels, point_labels, point_variables
from dustsep.workflows.components.posteriors import BestPoint
from dustsep.workflows.components.products import store_products
from dustsep.workflows.components.setup import ComponentSetup
from dustsep.workflows.config import RunConfig

_OWN, _BY_PARAMETER, _BY_BAND = "the parameter's", ("parameter",), ("band",)


def _store_draws(store: Store, problem: Problem, best: BestPoint) -> None:
    draws = best.posterior.draws
    units = parameter_units(problem.sky.components)
    dims = ("chain", "draw")
    counters = chain_counters(draws)
    node = {
        **counters,
        "band": band_labels(problem)["band"],
        "gain": Variable((*dims, "band"), problem.sky.gains(draws)),
        "monopole": Variable((*dims, "band"), draws[..., : len(problem.sky.bands)], BAND_UNIT),
    }
    if joint := best.joint:
        node |= {
            name: Variable(dims, values, units[name]) for name, values in joint.parameters.items()
        }
        store.write(
            "sample_stats",
            counters
            | {"chi2": Variable(dims, joint.chi2), "physical": Variable(dims, joint.physical)},
        )
    store.write("posterior", node, {"acceptance": best.posterior.acceptance})


def _over(names: list[str], values: dict[str, float]) -> Array:
    return np.array([values.get(name, np.nan) for name in names], float)


def _range_variables(setup: ComponentSetup, choice: Choice, best: BestPoint) -> dict[str, Variable]:
    names = setup.plan.names
    low = choice.low
    high = choice.high
    status = np.array(choice.status, dtype="U12")
    cleanest = (
        np.full(len(names), np.nan)
        if choice.cleanest is None or best.joint
        else setup.plan.points[choice.cleanest]
    )
    widths = best.minima[0].widths if best.minima and best.minima[0].is_stationary else {}
    threshold = choice.threshold
    point = best.posterior.point
    if best.joint:
        widths = {name: float(values.std()) for name, values in best.joint.parameters.items()}
        threshold = (
            DELTA_CHI2 * setup.problem.group.noise_oversampling * max(1, point.chi2 / point.dof)
        )
    rms = _over(names, widths)
    # Where the curvature is known, the range lets every other fitted parameter follow.
    reach = rms * np.sqrt(threshold / setup.problem.group.noise_oversampling)
    is_known = np.isfinite(rms)
    centre = _over(names, best.parameters)
    status[is_known] = "posterior" if best.joint else "curvature"
    return {
        **labels("parameter", names),
        "parameter_rms": Variable(_BY_PARAMETER, rms, _OWN, "from noise alone"),
        "range_low": Variable(
            _BY_PARAMETER,
            np.where(is_known, centre - reach, low),
            _OWN,
            "within range_chi2 of the best",
        ),
        "range_high": Variable(
            _BY_PARAMETER,
            np.where(is_known, centre + reach, high),
            _OWN,
            "within range_chi2 of the best",
        ),
        "range_status": Variable(_BY_PARAMETER, status),
        "range_chi2": Variable((), threshold),
        "cleanest": Variable(
            _BY_PARAMETER, cleanest, _OWN, "in the range, least correlated with templates"
        ),
    }


def _store_rivals(store: Store, problem: Problem, best: BestPoint) -> None:
    if rivals := best.minima[1:]:
        units, over = parameter_units(problem.sky.components), ("rival",)
        node = {
            name: Variable(over, [each.parameters[name] for each in rivals], units[name])
            for name in rivals[0].parameters
        }
        node |= {
            key: Variable(over, [getattr(each.fit, key) for each in rivals])
            for key in ("chi2", "physical")
        }
        store.write("rivals", node, {"parameters": list(rivals[0].parameters)})


def _robustness(
    store: Store, config: RunConfig, setup: ComponentSetup, choice: Choice, best: BestPoint
) -> dict[str, Variable]:
    """Store the systematics table, and return the jackknife's errors."""
    problem, products, names = setup.problem, config.component_model.products, setup.plan.names
    varied = [name for name, status in zip(names, choice.status, strict=True) if status != "fixed"]
    freed = (
        list(best.minima[0].parameters)
        if best.minima
        else [n for n in default_parameters(problem.sky.components) if n in varied]
    )
    if not problem.has_stand_in or not (products.jackknife or products.systematics):
        return {}
    refitter = Refitter(problem, best.parameters, freed)
    if products.systematics and (rows := list(refitter.systematics(products.systematics))):
        shifts, refits, chi2, physical = zip(*rows, strict=True)
        node = {
            **labels("shift", shifts),
            **labels("parameter", freed),
            "band": band_labels(problem)["band"],
            "amount": Variable(
                ("shift",), [getattr(products.systematics, name) for name in shifts], "the shift's"
            ),
            "parameter_change": Variable(
                ("shift", "parameter"), [each.values for each in refits], _OWN
            ),
            "gain_change": Variable(("shift", "band"), [each.gain for each in refits]),
            "chi2_change": Variable(("shift",), chi2),
            "physical": Variable(("shift",), physical),
        }
        store.write("systematics", node)
    if not (rms := products.jackknife and refitter.jackknife()):
        return {}
    return {
        "parameter_jackknife": Variable(
            _BY_PARAMETER, _over(names, dict(zip(freed, rms.values, strict=True))), _OWN
        ),
        "gain_jackknife": Variable(
            _BY_BAND, rms.gain * [band.gain is None for band in problem.sky.bands]
        ),
    }


def _sampler_checks(best: BestPoint) -> dict[str, Variable]:
    checks = chain_checks(best.diagnostics) if best.diagnostics else {}
    return {name.replace("converged", "sampler_converged"): each for name, each in checks.items()}


def store_best_point(
    store: Store,
    config: RunConfig,
    setup: ComponentSetup,
    choice: Choice,
    columns: dict[str, Array],
    best: BestPoint,
    summary: MapSummary,
) -> None:
    problem, posterior = setup.problem, best.posterior
    sky, survey, bands = problem.sky, problem.survey, len(problem.sky.bands)
    _store_draws(store, problem, best)
    _store_rivals(store, problem, best)
    assert setup.masks is not None
    masks = {
        name: Variable(("pixel",), getattr(setup.masks, name))
        for name in ("region", "gain", "monopole")
    }
    store.write("masks", masks, map_attributes(problem.group.nside))
    efficiency = store_products(store, config, problem, best, summary)

    rms = np.linalg.norm(posterior.spread, axis=0)
    gain_rms = np.zeros(bands)
    gain_rms[sky.gain_bands] = rms[bands:]
    units = parameter_units(sky.components)
    node = {name: Variable((), value, units[name]) for name, value in best.parameters.items()}
    node |= (
        point_labels(problem)
        | point_variables(posterior.point)
        | _range_variables(setup, choice, best)
    )
    if not best.joint:  # the scans' value to the bit; converging further has moved it by hundredths
        node["chi2"] = node["chi2"]._replace(values=columns["chi2"][choice.best])
    node |= _robustness(store, config, setup, choice, best) | _sampler_checks(best)
    node |= {
        "frequency": Variable(_BY_BAND, [band.frequency_ghz for band in sky.bands], "GHz"),
        "gain_rms": Variable(_BY_BAND, gain_rms),
        "monopole_rms": Variable(_BY_BAND, rms[:bands], BAND_UNIT),
        "efficiency": Variable(_BY_BAND, efficiency, "1", "of the dust's variance explained"),
        "oversampling": Variable(
            (), problem.group.noise_oversampling, "1", "pixels to an independent one"
        ),
        "region_pixels": Variable((), survey.region_pixels),
        "unsolved_pixels": Variable((), survey.unsolved_pixels, "1", "on the whole sky"),
    }
    at_bounds = best.minima[0].at_bounds if best.minima else []
    store.write(
        "best",
        node,
        {"errors": "sandwich" if survey.is_split else "posterior", "at_bounds": at_bounds},
    )
