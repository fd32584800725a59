"""Fit one modified blackbody (amplitude, T, β) in each pixel, as in §8 of the hot/cold paper.

Other components are free beside it, or they would keep whatever a constant spectrum had given them.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dustsep.inference.varying.fit import FieldFit
from dustsep.inference.varying.fitter import FieldFitter
from dustsep.inference.varying.posterior import FieldPosterior
from dustsep.inference.varying.problem import FieldProblem
from dustsep.inference.varying.smoothness import Smoothness
from dustsep.likelihood.design import REGION, SOLVABLE, read_only
from dustsep.model.laws import Dust, Law
from dustsep.model.sky_model import SkyModel
from dustsep.model.variation import Fit, SkyField
from dustsep.settings import Array
from dustsep.sky import sphere

ONE_DUST = "one dust"  # no component of a user's can have this name
PRIORS = {
    "T": Fit(mean=20, sigma=5, bounds=(6, 60)),
    "beta": Fit(mean=1.6, sigma=0.4, bounds=(0, 4)),
}

_CALIBRATING_PIXELS = 8000
_LEAST_FREQUENCIES = 3


def with_one_dust(others: Mapping[str, Law], priors: Mapping[str, Fit] = PRIORS) -> dict[str, Law]:
    """Return some components, and beside them one dust whose T and β have these priors."""
    fits = {
        key: fit if fit.bounds else fit.model_copy(update={"bounds": PRIORS[key].bounds})
        for key, fit in priors.items()
    }
    return {**others, ONE_DUST: Dust(T=19, beta=1.6, fit=dict(fits))}


def one_dust_fields(sky: SkyModel) -> list[SkyField]:
    """Return that dust's T and β, each with a value in every pixel."""
    entries = enumerate(sky.parameters.entries)
    return [SkyField(place, each, None) for place, each in entries if each.owner == ONE_DUST]


def _is_solvable(sky: SkyModel, present: Array) -> Array:
    """Whether the bands that are `present`, over (band, pixel), determine each pixel's amplitudes."""
    ghz = np.array([band.frequency_ghz for band in sky.bands])
    frequencies = sum(present[ghz == each].any(axis=0) for each in np.unique(ghz))
    return np.asarray((frequencies >= _LEAST_FREQUENCIES) & sky.is_solvable(present))


def _calibrated(
    problem: FieldProblem, fields: list[SkyField], vector: Array
) -> tuple[list[SkyField], Array]:
    """Fit the gains and monopoles too, on a sample of the region.

    Only the priors tell those from a change of T and β, so these are centred on the sky's own means.
    """
    fitter = FieldFitter(
        problem.thinned(_CALIBRATING_PIXELS), problem.sky.parameters.places("gain")
    )
    for _ in range(2):
        vector = fitter.fit(fields, vector).vector
        fields = [each.with_prior(vector[each.place], each.precision**-0.5) for each in fields]
    return fields, vector


def fit_single_dust(
    problem: FieldProblem, vector: Array, *, calibrates: bool = False
) -> dict[str, Array]:
    """Return maps of `amplitude`, `T`, `beta`, their `_rms` from noise, and `chi2`.

    The problem's model is one `with_one_dust`.
    The amplitude is in µK_RJ at 545 GHz. All are NaN where fewer than three frequencies are present,
    or where the best fit is on a bound. If it `calibrates`, the gains and monopoles are fitted again.
    """
    blocks, flags = problem.pixels.blocks, problem.pixels.flags
    is_solved = _is_solvable(
        problem.sky, (blocks[:, :, 1] > 0).swapaxes(0, 1).reshape(blocks.shape[1], -1)
    )
    fields = one_dust_fields(problem.sky)
    if calibrates and (flags[is_solved] & REGION).any():
        own = replace(problem, pixels=read_only(problem.pixels._replace(flags=flags * is_solved)))
        fields, vector = _calibrated(own, fields, vector)
    keys = {"amplitude": ONE_DUST, **{each.parameter.key: each.parameter.name for each in fields}}
    keys |= {f"{key}_rms": f"{name}_rms" for key, name in keys.items()}
    if not is_solved.any():
        return {key: np.full(len(flags), np.nan) for key in (*keys, "chi2")}
    pixels = read_only(problem.pixels._replace(flags=is_solved * np.uint8(SOLVABLE | REGION)))
    fitter = FieldFitter(replace(problem, pixels=pixels), [], fits_monopoles=False)
    objective = fitter.objective(fields, vector)
    point = objective.evaluate(fitter.start(objective, vector).position)
    posterior = FieldPosterior(FieldFit(objective, point, Smoothness.first(0), True), 1.0)

    def piece(part: slice) -> Array:
        maps = posterior(part).maps
        return np.array([maps[name] for name in (*keys.values(), "chi2")])

    values = np.hstack(problem.team.map(piece, sphere.chunks(len(flags), 1 << 11)))
    values[:, ~(is_solved & (np.abs(point.position.local) < 1).all(axis=0))] = np.nan
    return dict(zip((*keys, "chi2"), values, strict=True))
