"""A mixture's nodes in the result."""

import numpy as np

from dustsep.populations import membership
from dustsep.populations.fit import RIVAL_LOG_MASS, MixtureFit
from dustsep.populations.points import Points
from dustsep.populations.settings import Lines
from dustsep.populations.spectra import PopulationSpectra
from dustsep.results.store import Group, Variable, labels
from dustsep.sampling.evidence import Evidence
from dustsep.settings import Array
from dustsep.workflows.chain_nodes import chain_checks, chain_counters

POPULATION, PIXELS = ("population",), ("population", "pixel")


def parameter_units(x_unit: str, y_unit: str) -> dict[str, str]:
    slope = "1" if x_unit == y_unit else f"({y_unit})/({x_unit})"
    # The distance t is taken across both axes, so it has a unit only where they share one.
    variance = f"({y_unit})^2" if x_unit == y_unit != "1" else "1"
    units = {
        "slope": slope,
        "offset": y_unit,
        "variance": variance,
        "spread": slope,
        "pivot": x_unit,
    }
    return units | {"fraction": "1", "outlier_fraction": "1"}


def sky_variable(
    values: Array, points: Points, units: str = "1", description: str = ""
) -> Variable:
    """Values at the points, as a map."""
    dims = PIXELS[-values.ndim :]
    return Variable(dims, membership.on_sky(values, points.used), units, description)


def _parameters(
    values: dict[str, Array], dims: tuple[str, ...], units: dict[str, str], prefix: str = ""
) -> dict[str, Variable]:
    return {
        prefix + name: Variable((*dims, *POPULATION)[: np.ndim(array)], array, units.get(name, "1"))
        for name, array in values.items()
    }


def evidence_variables(evidence: Evidence) -> dict[str, Variable]:
    return {
        "ln_evidence": Variable((), evidence.log_value),
        "ln_evidence_error": Variable((), evidence.error),
        "log10_evidence": Variable((), evidence.log_value / np.log(10)),
    }


def _convergence(fit: MixtureFit) -> dict[str, Variable]:
    if fit.diagnostics is None:
        return {"converged": Variable((), fit.converged, "1", "it agrees with importance sampling")}
    return chain_checks(fit.diagnostics) | {
        "gradients": Variable((), fit.gradients, "1", "evaluated by the chains")
    }


def _membership(fit: MixtureFit, points: Points, count: int) -> dict[str, Variable]:
    confidence = membership.cdf_factor(fit.chi2)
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
    fit: MixtureFit, model: Lines, points: Points, units: dict[str, str], missing: int
) -> Group:
    """What every fit stores, be it the main model's or a rival's."""
    populations = {"population": Variable(POPULATION, np.arange(model.populations))}
    node = {
        **populations,
        **evidence_variables(fit.evidence),
        "ln_likelihood": Variable((), fit.ln_likelihood, "1", "at its maximum inside the prior"),
        "flat_excess": Variable(
            (), fit.flat_excess, "1", "ln L above that with a flat line, if any"
        ),
        "points": Variable((), len(points)),
        "independent_points": Variable(
            (), len(points) * points.weight, "1", "ln L is scaled to these"
        ),
        "missing_points": Variable((), missing),
        "empty": Variable(POPULATION, fit.empty),
        "rival_maxima": Variable(
            (), np.count_nonzero(fit.maxima["log_mass"][1:] > -RIVAL_LOG_MASS)
        ),
        "slope_along_x": Variable(
            POPULATION, fit.slope_range[0], units["slope"], "with the scatter in x"
        ),
        "slope_along_y": Variable(
            POPULATION, fit.slope_range[1], units["slope"], "with the scatter in y"
        ),
        **_parameters(fit.likeliest, (), units, "ml_"),
        **_parameters(fit.maxima, ("maximum",), units, "maximum_"),
        **_convergence(fit),
        **_membership(fit, points, model.populations),
    }
    posterior = (
        chain_counters(fit.draws["slope"])
        | populations
        | _parameters(fit.draws, ("chain", "draw"), units)
    )
    attributes = {
        "label": model.label,
        "scatter": model.scatter,
        "fitted": fit.fitted,
        "at_bounds": fit.at_bounds,
    }
    return Group(node, attributes, {"posterior": Group(posterior)})


def spectra_group(
    spectra: PopulationSpectra, names: list[str], ghz: list[float], reference: str
) -> Group:
    count, by_band = len(spectra.pixels), (*POPULATION, "band")
    node = {
        "population": Variable(POPULATION, np.arange(count)),
        "other": Variable(("other",), np.arange(count)),
        **labels("band", names),
        "frequency": Variable(("band",), ghz, "GHz"),
        "percentile": Variable(("percentile",), [16, 50, 84]),
        "T": Variable(("T",), spectra.temperatures, "K"),
        "beta": Variable(("beta",), spectra.betas),
        "confident_pixels": Variable(POPULATION, spectra.pixels),
        "ratio": Variable((*by_band, "percentile"), spectra.ratios),
        "model_ratio": Variable(by_band, spectra.model_ratios),
        "ln_likelihood_grid": Variable((*POPULATION, "T", "beta"), spectra.ln_likelihood),
        "best_T": Variable(POPULATION, spectra.best[:, 0], "K"),
        "best_beta": Variable(POPULATION, spectra.best[:, 1]),
        "separation": Variable(
            (*POPULATION, "other"), spectra.separation, "1", "σ at which contours touch"
        ),
    }
    return Group(node, {"reference": reference})
