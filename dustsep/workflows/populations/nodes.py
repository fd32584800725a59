"""A mixture's nodes in the result."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dustsep.populations import membership
from dustsep.populations.fit import RIVAL_LOG_MASS, MixtureFit
from dustsep.populations.points import Points
from dustsep.populations.polarised.null import across_chi2
from dustsep.populations.settings import Lines
from dustsep.populations.verdict import Verdict
from dustsep.results.store import Group, Variable, labels
from dustsep.settings import Array
from dustsep.workflows.chain_nodes import chain_checks, chain_counters

POPULATION, PIXELS = ("population",), ("population", "pixel")
DRAWS = ("chain", "draw", "population")


def parameter_units(x_unit: str, y_unit: str, model: Lines) -> dict[str, str]:
    """Return the unit of each parameter that has one."""
    slope = "1" if x_unit == y_unit else f"({y_unit})/({x_unit})"
    # The paper's distance t is taken across both axes, so it has a unit only where they share one.
    has_unit = y_unit != "1" and (x_unit == y_unit or model.likelihood != "paper")
    variance = f"({y_unit})^2" if has_unit else "1"
    return {
        "slope": slope,
        "offset": y_unit,
        "variance": variance,
        "covariance": variance,
        "variance_growth": "1" if slope == "1" else f"({slope})^2",
        "spread": slope,
        "pivot": x_unit,
    }


def sky_variable(
    values: Array, points: Points, units: str = "1", description: str = ""
) -> Variable:
    """Return values at the points as a map."""
    dims = PIXELS[-values.ndim :]
    return Variable(dims, membership.on_sky(values, points.used), units, description)


def _parameters(
    values: dict[str, Array], dims: tuple[str, ...], units: dict[str, str], prefix: str = ""
) -> dict[str, Variable]:
    dims = (*dims, "population", "band", "other_band")
    return {
        prefix + name: Variable(dims[: np.ndim(array)], array, units.get(name, "1"))
        for name, array in values.items()
    }


def _convergence(fit: MixtureFit) -> dict[str, Variable]:
    if fit.diagnostics is None:
        return {"converged": Variable((), fit.converged, "1", "it agrees with importance sampling")}
    return chain_checks(fit.diagnostics) | {
        "gradients": Variable((), fit.gradients, "1", "evaluated by the chains")
    }


def _membership(fit: MixtureFit, points: Points, count: int) -> dict[str, Variable]:
    confidence = membership.cdf_factor(fit.chi2, len(points.values) - 1)
    node = {
        "probability": sky_variable(fit.probability[:count], points),
        "significance": sky_variable(
            membership.significance(fit.probability)[:count], points, "1", "Eq. 6"
        ),
        "significance_cdf": sky_variable(
            membership.significance(fit.probability, confidence)[:count], points, "1", "Eq. 8"
        ),
    }
    if len(fit.probability) > count:
        node["outlier_probability"] = sky_variable(fit.probability[count], points)
    return node


def fit_group(
    fit: MixtureFit,
    model: Lines,
    points: Points,
    units: dict[str, str],
    missing: int,
    bands: Sequence[str] = (),
) -> Group:
    """Return what every fit stores. `bands` names the slopes, where each band has its own."""
    coordinates = {"population": Variable(POPULATION, np.arange(model.populations))}
    coordinates |= labels("band", bands) | labels("other_band", bands) if bands else {}
    node = {
        **coordinates,
        "ln_evidence": Variable((), fit.evidence.log_value),
        "ln_evidence_error": Variable((), fit.evidence.error),
        "log10_evidence": Variable((), fit.evidence.log_value / np.log(10)),
        "ln_likelihood": Variable((), fit.ln_likelihood, "1", "of the best fit"),
        "points": Variable((), len(points)),
        "independent_points": Variable(
            (), len(points) * points.weight, "1", "ln L is scaled to these"
        ),
        "missing_points": Variable((), missing),
        "empty": Variable(POPULATION, fit.empty),
        "rival_maxima": Variable(
            (), np.count_nonzero(fit.maxima["log_mass"][1:] > -RIVAL_LOG_MASS)
        ),
        **_parameters(fit.likeliest, (), units, "ml_"),
        **_parameters(fit.maxima, ("maximum",), units, "maximum_"),
        **_convergence(fit),
        **_membership(fit, points, model.populations),
    }
    if (coupling := fit.draws.get("coupling")) is not None:
        node["coupling"] = Variable((), coupling.mean(), "1", "of neighbouring labels")
        node["coupling_rms"] = Variable((), coupling.std())
    if points.across:
        chi2, about = across_chi2(points), "a point, across its polarisation; 1 for noise alone"
        node["across_chi2"] = (
            Variable(("band",), chi2, "1", about) if bands else Variable((), chi2.max(), "1", about)
        )
    if fit.slope_range is not None:
        node["flat_excess"] = Variable(
            (), fit.flat_excess, "1", "ln L above that with a flat line, if any"
        )
        for axis, slopes in zip("xy", fit.slope_range, strict=True):
            node[f"slope_along_{axis}"] = Variable(
                POPULATION, slopes, units["slope"], f"with the scatter in {axis}"
            )
    draws = _parameters(fit.draws, ("chain", "draw"), units)
    attributes = {
        "label": model.label,
        "stokes": "QU" if points.across else "I",
        "likelihood": model.likelihood,
        "scatter": model.scatter,
        "fitted": fit.fitted,
        "at_bounds": fit.at_bounds,
    }
    posterior = Group(chain_counters(fit.draws["slope"]) | coordinates | draws)
    return Group(node, attributes, {"posterior": posterior})


def with_verdict(group: Group, verdict: Verdict) -> Group:
    """Add the verdict, and the evidence of the models behind it, to the quoted fit's node."""
    evidence = np.reshape(list(verdict.evidence.values()), (-1, 2)).T
    node = {
        "populations_found": Variable(
            (), verdict.populations_found, "1", "0 if the data cannot tell"
        ),
        "false_alarm": Variable(
            (), verdict.false_alarm, "1", "the chance of so deep a valley from one population"
        ),
        **labels("model", list(verdict.evidence)),
        "model_ln_evidence": Variable(("model",), evidence[0]),
        "model_ln_evidence_error": Variable(("model",), evidence[1]),
    }
    attributes = {**group.attributes, "verdict": verdict.text, "verdict_reason": verdict.reason}
    return replace(group, variables={**group.variables, **node}, attributes=attributes)
