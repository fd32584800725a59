"""The best point's numbers in the result: `/best`, `/grid_best`, `/posterior`, `/rivals`, `/systematics`."""

from collections.abc import Sequence

import numpy as np

from dustsep.inference.best import Best
from dustsep.inference.errors import LIMIT_ERRORS
from dustsep.inference.problem import Problem
from dustsep.inference.search import DELTA_CHI2
from dustsep.model.parameters import Parameter
from dustsep.products.settings import Systematics
from dustsep.products.systematics import systematics
from dustsep.results.layout import BAND_UNIT, BY_BAND, BY_PARAMETER, OWN_UNIT
from dustsep.results.store import Store, Variable, labels
from dustsep.settings import Array
from dustsep.workflows.chain_nodes import chain_checks, chain_counters
from dustsep.workflows.components.best_maps import MapSummary
from dustsep.workflows.components.exploring import Scanned
from dustsep.workflows.components.nodes import (
    POINT_FIELDS,
    band_errors,
    band_labels,
    line_responses,
    point_labels,
    point_variables,
    sky_variables,
    spectral_variables,
    store_masks,
)
from dustsep.workflows.components.one_dust import constant_spectra_tests
from dustsep.workflows.components.posteriors import BestPoint
from dustsep.workflows.components.products import store_products
from dustsep.workflows.components.setup import ComponentSetup
from dustsep.workflows.config import Analysis


def _store_draws(store: Store, problem: Problem, found: Best, best: BestPoint) -> None:
    layout, dims, counters = problem.sky.parameters, ("chain", "draw"), chain_counters(best.draws)
    node = {
        **counters,
        "band": band_labels(problem)["band"],
        "gain": Variable((*dims, "band"), best.draws[..., layout.gain]),
        "monopole": Variable((*dims, "band"), best.draws[..., layout.monopole], BAND_UNIT),
    }
    if joint := best.joint:
        node |= spectral_variables(problem, best.draws, dims, found.space.places.tolist())
        if best.rms[layout.shift].any():
            node["band_shift"] = Variable((*dims, "band"), best.draws[..., layout.shift])
        statistics = {
            "chi2": Variable(dims, joint.chi2),
            "physical": Variable(dims, joint.physical),
        }
        store.write("sample_stats", counters | statistics)
    store.write("posterior", node, {"acceptance": best.acceptance})


def _grid_ranges(scanned: Scanned) -> dict[str, Variable]:
    plan, choice = scanned.plan, scanned.choice
    cleanest = (
        np.full(len(plan.names), np.nan)
        if choice.cleanest is None
        else plan.points[choice.cleanest]
    )
    return {
        **labels("parameter", plan.names),
        "range_low": Variable(BY_PARAMETER, choice.low, OWN_UNIT, "within range_chi2 of the best"),
        "range_high": Variable(
            BY_PARAMETER, choice.high, OWN_UNIT, "within range_chi2 of the best"
        ),
        "range_status": Variable(BY_PARAMETER, np.array(choice.status, dtype="U12")),
        "range_chi2": Variable((), choice.threshold),
        "cleanest": Variable(
            BY_PARAMETER, cleanest, OWN_UNIT, "in the range, least correlated with templates"
        ),
    }


def _store_grid_best(store: Store, problem: Problem, scanned: Scanned) -> None:
    point = scanned.choice.best
    node = {
        name: field._replace(values=scanned.columns[name][point])
        for name, field in POINT_FIELDS.items()
    }
    node |= spectral_variables(problem, scanned.plan.points[point]) | point_labels(problem)
    store.write("grid_best", node | _grid_ranges(scanned))


def _ranges(
    problem: Problem, scanned: Scanned, found: Best, best: BestPoint, noise: Array
) -> dict[str, Variable]:
    """The grid's ranges; but a fitted parameter's comes from its `noise`, with all others following."""
    node, part = _grid_ranges(scanned), problem.sky.parameters.spectral
    if not (is_fitted := np.isfinite(noise)).any():
        return node
    threshold = DELTA_CHI2 * max(1, best.fit.chi2 / (problem.coverage.pixel_dof - len(found.space)))
    bounds = np.transpose([each.bounds for each in found.space.parameters.entries[part]])
    ends = np.clip(best.fit.vector[part] + np.outer([-1, 1], noise * np.sqrt(threshold)), *bounds)
    fitted = {
        "range_low": ends[0],
        "range_high": ends[1],
        "range_status": "posterior" if best.joint else "curvature",
        "cleanest": np.nan,
    }
    for key, values in fitted.items():
        node[key] = node[key]._replace(values=np.where(is_fitted, values, node[key].values))
    return node | {"range_chi2": Variable((), threshold * problem.oversampling)}


def _errors(
    problem: Problem, scanned: Scanned, found: Best, best: BestPoint
) -> dict[str, Variable]:
    layout, errors = problem.sky.parameters, found.errors
    held = np.full(len(best.rms), np.nan)  # added to an error, it leaves none for what was held
    held[found.space.places] = held[layout.places("monopole")] = 0
    quoted, limits = errors.quoted + held, np.full(len(held), np.nan)
    for place, inward in found.at_bounds.items():
        limit = found.vector[place] + inward * LIMIT_ERRORS * quoted[place]
        limits[place] = np.clip(limit, *found.space.parameters.entries[place].bounds)
    noise = ((best.rms if best.joint else errors.noise) + held)[layout.spectral]
    node = (
        _ranges(problem, scanned, found, best, noise)
        | band_errors(problem, found.vector, quoted, best.rms)
        | {
            "parameter_error": Variable(
                BY_PARAMETER, quoted[layout.spectral], OWN_UNIT, "the error to quote"
            ),
            "parameter_limit": Variable(
                BY_PARAMETER,
                limits[layout.spectral],
                OWN_UNIT,
                "at about 95%, for a value at a bound",
            ),
            "parameter_rms": Variable(BY_PARAMETER, noise, OWN_UNIT, "from noise alone"),
            "error_widening": Variable(
                (), np.sqrt(errors.widening), "1", "of a typical error, for a poor fit"
            ),
        }
    )
    if np.isfinite(errors.jackknife).all():
        node["parameter_jackknife"] = Variable(
            BY_PARAMETER, (errors.jackknife + held)[layout.spectral], OWN_UNIT
        )
        node["gain_jackknife"] = Variable(BY_BAND, errors.jackknife[layout.gain])
    return node


def _store_rivals(store: Store, problem: Problem, found: Best) -> None:
    if found.rivals:
        vectors, over = np.array([each.fit.vector for each in found.rivals]), ("rival",)
        node = spectral_variables(problem, vectors, over, found.space.places.tolist())
        attributes = {"parameters": list(node)}
        node |= {
            key: Variable(over, [getattr(each.fit, key) for each in found.rivals])
            for key in ("chi2", "physical")
        }
        store.write("rivals", node, attributes)


def _store_systematics(store: Store, problem: Problem, found: Best, settings: Systematics) -> None:
    if not (effects := list(systematics(problem, found, settings))):
        return
    names, changes, chi2, physical = zip(*effects, strict=True)
    layout, table = problem.sky.parameters, np.array(changes)
    places = found.space.among(layout.spectral)[1]
    node = {
        **labels("shift", names),
        **labels("parameter", [layout.names[place] for place in places]),
        "band": band_labels(problem)["band"],
        "amount": Variable(("shift",), [getattr(settings, name) for name in names], "the shift's"),
        "parameter_change": Variable(("shift", "parameter"), table[:, places], OWN_UNIT),
        "gain_change": Variable(
            ("shift", "band"),
            table[:, layout.gain] * [band.gain is None for band in problem.sky.bands],
        ),
        "chi2_change": Variable(("shift",), chi2),
        "physical": Variable(("shift",), physical),
    }
    store.write("systematics", node)


def _attributes(problem: Problem, found: Best) -> dict[str, object]:
    entries: Sequence[Parameter] = found.space.parameters.entries
    misfit = found.errors.misfit
    causes = [each.label for each in misfit.causes]
    causes += [f"noise of {misfit.noise_factor**0.5:.3g} times the stated rms"] * (
        misfit.noise_factor > 1
    )
    return {
        "errors": "sandwich" if problem.coverage.is_split else "posterior",
        "at_bounds": [entries[place].name for place in found.at_bounds],
        "freed": [entries[place].name for place in found.freed if entries[place].role != "line"],
        "misfit": list(dict.fromkeys(causes)),
        "is_minimum": found.point.is_stationary,
        "search_converged": found.point.converged,
    }


def store_best_point(
    store: Store,
    analysis: Analysis,
    setup: ComponentSetup,
    scanned: Scanned,
    found: Best,
    best: BestPoint,
    summary: MapSummary,
) -> None:
    """Write every node that describes the best point, but for its maps. `/best` comes last."""
    problem, coverage, products = (
        setup.problem,
        setup.problem.coverage,
        analysis.component_model.products,
    )
    _store_grid_best(store, problem, scanned)
    _store_draws(store, problem, found, best)
    _store_rivals(store, problem, found)
    store_masks(store, setup)
    efficiency = store_products(store, products, problem, best.fit, summary)
    if products.systematics and problem.compressed:
        _store_systematics(store, problem, found, products.systematics)

    node = (
        spectral_variables(problem, found.vector)
        | point_labels(problem)
        | point_variables(best.fit)
    )
    del node["r_hat"]  # that of the best point's own chains takes its place
    if (
        found.space.is_linear
    ):  # the scans' value to the bit; converging further has moved it by hundredths
        node["chi2"] = node["chi2"]._replace(values=scanned.columns["chi2"][scanned.choice.best])
    checks = chain_checks(best.diagnostics) if best.diagnostics else {}
    node |= {name.replace("converged", "sampler_converged"): each for name, each in checks.items()}
    node |= _errors(problem, scanned, found, best) | line_responses(problem, found.vector)
    node |= {"dof": Variable((), coverage.pixel_dof - len(found.space))} | sky_variables(
        problem, efficiency
    )
    variation = constant_spectra_tests(store, products, problem, found)
    store.write(
        "best",
        node | dict(variation.variables),
        _attributes(problem, found) | dict(variation.attributes),
    )
