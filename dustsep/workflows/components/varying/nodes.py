"""What a fit with varying spectra stores: its scans, `/fields`, `/posterior` and `/best`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dustsep.inference.errors import LIMIT_ERRORS
from dustsep.inference.grid import Scan
from dustsep.inference.problem import PointFit, Problem
from dustsep.inference.statistics import NEGATIVE_SIGMAS, POSITIVITY_NSIDE, pearson_of
from dustsep.inference.varying.posterior import FieldPosterior
from dustsep.likelihood.design import REGION
from dustsep.products.two_dusts import TwoDusts
from dustsep.results.layout import BAND_UNIT, BY_PARAMETER, OWN_UNIT
from dustsep.results.store import Store, Variable, labels, pair_name
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.workflows.chain_nodes import chain_counters
from dustsep.workflows.components.best_maps import MapSummary
from dustsep.workflows.components.nodes import (
    band_errors,
    band_labels,
    line_responses,
    point_labels,
    point_variables,
    sky_variables,
    spectral_variables,
    store_masks,
)
from dustsep.workflows.components.one_dust import two_dust_verdict
from dustsep.workflows.components.products import store_products
from dustsep.workflows.components.setup import ComponentSetup
from dustsep.workflows.config import Analysis

_PERCENTILES = (5, 50, 95)
_DOF = "less the values that the data determine"
_EVIDENCE = "of the fields, by Laplace's approximation"


class ScanResult(NamedTuple):
    """The fit at one point of a scan. Its vector has each field's mean."""

    vector: Array
    chi2: float
    dof: float
    ln_evidence: float
    converged: bool


def _scan_variables(
    problem: Problem, results: Sequence[ScanResult], dims: tuple[str, ...], shape: tuple[int, ...]
) -> dict[str, Variable]:
    vector, chi2, dof, evidence, converged = (
        np.reshape(each, shape + np.shape(each)[1:]) for each in zip(*results, strict=True)
    )
    layout, flat = problem.sky.parameters, vector.reshape(len(results), -1)
    return band_labels(problem) | {
        "chi2": Variable(dims, chi2),
        "dof": Variable(dims, dof, "1", _DOF),
        "ln_evidence": Variable(dims, evidence, "1", _EVIDENCE),
        "converged": Variable(dims, converged),
        "physical": Variable(
            dims,
            problem.is_physical(flat, flat[:, :0]).reshape(shape),
            "1",
            "by the parameters alone",
        ),
        "gain": Variable((*dims, "band"), vector[..., layout.gain]),
        "monopole": Variable((*dims, "band"), vector[..., layout.monopole], BAND_UNIT),
    }


def store_scans(
    store: Store, problem: Problem, scans: Sequence[Scan], results: Sequence[ScanResult], best: int
) -> None:
    """Write `/scans` and `/grid_best`. `results` has every scan's points in turn."""
    units, first = {each.name: each.unit for each in problem.sky.parameters.entries}, 0
    for order, scan in enumerate(scans):
        node = {
            name: Variable((name,), values, units.get(name, "1"))
            for name, values in scan.axes.items()
        }
        own = _scan_variables(
            problem, results[first : first + scan.size], tuple(scan.axes), scan.shape
        )
        done = {"done": Variable(tuple(scan.axes), np.ones(scan.shape, bool))}
        store.write(f"scans/{scan.name}", node | own | done, {"order": order})
        if first <= best < first + scan.size:
            places = zip(scan.axes.items(), np.unravel_index(best - first, scan.shape), strict=True)
            layouts = {
                name: Variable((), values[place])
                for (name, values), place in places
                if name in scan.layouts
            }
            chosen = _scan_variables(problem, [results[best]], (), ()) | spectral_variables(
                problem, results[best].vector
            )
            store.write("grid_best", chosen | layouts)
        first += scan.size


def _fields_node(
    posterior: FieldPosterior, summary: MapSummary, region: Array
) -> dict[str, Variable]:
    fit, objective, rows = posterior.fit, posterior.fit.objective, {}
    local, position = objective.likelihood.local, fit.point.position
    coordinates = [own[objective.problem.region] for own in position.local]
    coordinates += [
        position.cells[part][objective.region_counts[part] > 0] for part in objective.parts
    ]
    strengths = [np.nan] * len(local) + [
        s if f.is_smooth else np.nan
        for f, s in zip(objective.fields, fit.smoothness.strengths, strict=True)
    ]
    used = [np.nan] * len(local) + fit.used_dof.tolist()
    for field, own, strength, determined in zip(
        objective.likelihood.fields, coordinates, strengths, used, strict=True
    ):
        if field.varies:
            cells, name = field.cells, field.parameter.name
            slope = abs(
                float(field.slopes(np.array(field.coordinate(posterior.vector[field.place]))))
            )
            nside = (
                sphere.nside_of(objective.problem.region)
                if cells is None
                else cells.nside * (cells.labels is None)
            )
            rows[name] = (
                nside,
                len(own),
                determined,
                slope / np.sqrt(strength),
                np.mean(np.abs(own) >= 1),
                (posterior.vector[field.place] - field.mean) * np.sqrt(field.precision),
                np.nanmedian(summary.components[f"{name}_rms"][region]),
                np.nanpercentile(summary.components[name][region], _PERCENTILES),
            )
    descriptions = {
        "nside": ("1", "of the patches; 0 for clusters and regions"),
        "cells": ("1", "that have pixels in the region"),
        "determined": ("1", "the number of values that the data determine"),
        "step": (OWN_UNIT, "the typical learned width of the prior on neighbours' differences"),
        "at_bounds": ("1", "the share of the cells"),
        "prior_pull": ("1", "of the mean, in the σ of any Gaussian prior"),
        "median_rms": (OWN_UNIT, "on the region"),
        "range": (OWN_UNIT, "on the region"),
    }
    node = labels("field", list(rows)) | {"percentile": Variable(("percentile",), _PERCENTILES)}
    for (key, about), column in zip(
        descriptions.items(), zip(*rows.values(), strict=True), strict=False
    ):
        node[key] = Variable(("field", "percentile")[: np.ndim(column)], np.array(column), *about)
    return node


def _point_fit(
    problem: Problem, posterior: FieldPosterior, summary: MapSummary, region: Array
) -> PointFit:
    """The best fit's statistics, from its maps at the products' resolution."""
    fit, vector, maps, statistics = (
        posterior.fit,
        posterior.vector,
        summary.components,
        problem.statistics,
    )
    nside, negative, correlations = min(summary.nside, POSITIVITY_NSIDE), [], {}
    others = {
        name: sphere.degrade_in_pieces(problem.group.map(name), summary.nside)
        for name in statistics.tracers
    }
    for name in statistics.dust:
        values, rms = (
            sphere.degrade(np.where(region, maps[key], np.nan), nside)
            for key in (name, f"{name}_rms")
        )
        negative.append(np.mean((values < -NEGATIVE_SIGMAS * rms)[np.isfinite(values)]))
        for other, y in (others | {each: maps[each] for each in statistics.dust}).items():
            correlations[pair_name(name, other)] = pearson_of(maps[name][region], y[region])
    layout, fractions = problem.sky.parameters, np.where(problem.is_judged, negative, np.nan)
    return replace(
        problem.unfitted(1)[0],
        vector=vector,
        chi2=fit.chi2,
        dof=round(fit.dof),
        converged=fit.converged,
        physical=problem.is_physical(vector[None], fractions[None])[0],
        gain=vector[layout.gain],
        monopole=vector[layout.monopole],
        correlation=np.array([correlations[pair] for pair in statistics.pairs]),
        negative_fraction=fractions,
    )


def _parameter_errors(
    problem: Problem, posterior: FieldPosterior, constant: list[int]
) -> tuple[dict[str, Variable], list[str]]:
    """`/best`'s errors, and the names of the `constant` parameters that lie on a bound."""
    layout, vector, rms = (
        problem.sky.parameters,
        posterior.vector,
        np.linalg.norm(posterior.steps, axis=0),
    )
    quoted, limits, at_bounds = np.full(len(rms), np.nan), np.full(len(rms), np.nan), []
    fitted = [*constant, *layout.places("monopole")]
    quoted[fitted] = rms[fitted]
    for place in constant:
        if inward := layout.entries[place].inward_from(vector[place]):
            limits[place] = vector[place] + inward * LIMIT_ERRORS * rms[place]
            at_bounds.append(layout.entries[place].name)
    status = np.where(np.isfinite(quoted), "curvature", "fixed").astype("U12")
    status[[each.place for each in posterior.fit.objective.likelihood.fields if each.varies]] = (
        "varies"
    )
    own = layout.spectral
    node = labels("parameter", layout.names) | band_errors(problem, vector, quoted, rms)
    return node | {
        "range_status": Variable(BY_PARAMETER, status[own]),
        "parameter_error": Variable(BY_PARAMETER, quoted[own], OWN_UNIT, "the error to quote"),
        "parameter_limit": Variable(
            BY_PARAMETER, limits[own], OWN_UNIT, "at about 95%, for a value at a bound"
        ),
        "parameter_rms": Variable(
            BY_PARAMETER, quoted[own] / posterior.scale, OWN_UNIT, "from noise alone"
        ),
        "error_widening": Variable((), posterior.scale, "1", "of every error, for a poor fit"),
    }, at_bounds


def store_best(
    store: Store,
    analysis: Analysis,
    setup: ComponentSetup,
    posterior: FieldPosterior,
    summary: MapSummary,
) -> None:
    """Write every node that describes the best fit, but for its maps. `/best` comes last."""
    problem, fit, products = setup.problem, posterior.fit, analysis.component_model.products
    layout, fields, dims = (
        problem.sky.parameters,
        fit.objective.likelihood.fields,
        ("chain", "draw"),
    )
    region = (
        sphere.degrade_in_pieces(
            problem.pixels.flags[: problem.group.pixel_count] & REGION > 0, summary.nside
        )
        > 0
    )
    constant = [
        *fit.objective.space.places.tolist(),
        *(each.place for each in fields if not each.varies),
    ]
    draws = posterior.vector_draws(
        analysis.component_sampler.chains, analysis.component_sampler.draws
    )
    drawn = (
        chain_counters(draws)
        | {"band": band_labels(problem)["band"]}
        | spectral_variables(problem, draws, dims, constant)
    )
    drawn["gain"] = Variable((*dims, "band"), draws[..., layout.gain])
    drawn["monopole"] = Variable((*dims, "band"), draws[..., layout.monopole], BAND_UNIT)
    store.write("posterior", drawn)
    store.write("fields", _fields_node(posterior, summary, region))
    store_masks(store, setup)
    best = _point_fit(problem, posterior, summary, region)
    node = spectral_variables(problem, best.vector) | point_labels(problem) | point_variables(best)
    del node["r_hat"]
    errors, at_bounds = _parameter_errors(problem, posterior, constant)
    node |= (
        errors
        | line_responses(problem, best.vector)
        | {"ln_evidence": Variable((), fit.ln_evidence, "1", _EVIDENCE)}
    )
    node |= sky_variables(problem, store_products(store, products, problem, best, summary))
    if products.varying_rivals:
        node |= two_dust_verdict(
            store,
            problem,
            TwoDusts(
                layout,
                [best.vector, problem.start],
                constant,
                lambda _: (fit.chi2, fit.dof),
                fields,
            ),
        )
    freed = [
        each.name
        for each in fit.objective.space.entries
        if each.is_fitted is None and each.role != "line"
    ]
    attributes = {"errors": "gaussian", "at_bounds": at_bounds, "freed": freed, "misfit": []}
    store.write(
        "best",
        node,
        attributes
        | {"is_minimum": True, "search_converged": fit.converged, "left_out": setup.left_out},
    )
