"""The multiband mixture's nodes in the result."""

import numpy as np

from dustsep.physics.units import MJY_PER_SR
from dustsep.populations import membership
from dustsep.populations.multiband.fit import (
    BandFit,
)
from dustsep.populations.multiband.points import MISSING, BandPoints
from dustsep.results.store import Group, Variable, labels, map_attributes
from dustsep.sampling.evidence import Evidence
from dustsep.settings import Array
from dustsep.sky import sphere
from dustsep.workflows.chain_nodes import chain_checks, chain_counters
from dustsep.workflows.populations.nodes import PIXELS, POPULATION, evidence_variables

_DRAWS, _UNIT = ("chain", "draw", "population"), MJY_PER_SR.name


def multiband_group(
    fit: BandFit,
    evidence: dict[str, Evidence],
    spectra: list[tuple[Array, float]],
    points: BandPoints,
    names: list[str],
) -> Group:
    """The main model comes first in `evidence`, and the reference in `names`."""
    label, own = next(iter(evidence.items()))
    by_model, shape = ("model",), fit.draws["fraction"].shape
    temperature, beta = np.stack([draws for draws, _ in spectra], axis=-1).reshape(2, *shape)
    coordinates = labels("band", names[1:]) | {
        "population": Variable(POPULATION, np.arange(shape[-1]))
    }
    x = points.origin[0] + points.unit[0] * points.x
    y = np.where(
        points.noise < MISSING,
        points.origin[1:, None] + points.unit[1:, None] * points.y,
        np.nan,
    )
    node = {
        **coordinates,
        **labels("model", list(evidence)),
        **chain_checks(fit.diagnostics),
        "spectrum_chi2": Variable(
            POPULATION,
            [chi2 for _, chi2 in spectra],
            "1",
            "of a modified blackbody against the slopes",
        ),
        **evidence_variables(own),
        "model_ln_evidence": Variable(by_model, [each.log_value for each in evidence.values()]),
        "model_ln_evidence_error": Variable(by_model, [each.error for each in evidence.values()]),
        "rival_maxima": Variable((), fit.rival_maxima),
        "points": Variable((), len(points)),
        "probability": Variable(PIXELS, membership.on_sky(fit.probability, points.used)),
        "significance": Variable(
            PIXELS, membership.on_sky(membership.significance(fit.probability), points.used)
        ),
        "x": Variable(
            ("pixel",),
            membership.on_sky(x, points.used),
            _UNIT,
            "the reference's true value, as expected",
        ),
        "y": Variable(("band", "pixel"), membership.on_sky(y, points.used), _UNIT),
    }
    posterior = {
        **coordinates,
        **labels("other_band", names[1:]),
        **chain_counters(fit.draws["slope"]),
        "T": Variable(_DRAWS, temperature, "K"),
        "beta": Variable(_DRAWS, beta),
        "slope": Variable((*_DRAWS, "band"), fit.draws["slope"]),
        "offset": Variable((*_DRAWS, "band"), fit.draws["offset"], _UNIT),
        "variance": Variable(
            (*_DRAWS, "band"), np.einsum("...bb->...b", fit.draws["scatter"]), f"({_UNIT})^2"
        ),
        "covariance": Variable(
            (*_DRAWS, "band", "other_band"), fit.draws["scatter"], f"({_UNIT})^2"
        ),
        "fraction": Variable(_DRAWS, fit.draws["fraction"]),
    }
    attributes = map_attributes(sphere.nside_of(points.used)) | {
        "reference": names[0],
        "label": label,
    }
    return Group(node, attributes, {"posterior": Group(posterior)})
