"""Fit a mixture of lines to plain arrays, with no config, files or MPI ranks."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from dustsep.app.signals import interruptible
from dustsep.app.validation import validate
from dustsep.cluster.team import Team
from dustsep.errors import UserError
from dustsep.populations.analysis import MixtureAnalysis
from dustsep.populations.points import Points
from dustsep.populations.polarised.projection import PolarisedMaps
from dustsep.populations.settings import SpatialLines
from dustsep.populations.spatial import with_spatial_prior
from dustsep.sampling.hmc import Hmc
from dustsep.sampling.nested import Dynesty
from dustsep.sky import sphere
from dustsep.workflows.populations.nodes import fit_group, parameter_units, with_verdict

if TYPE_CHECKING:
    import xarray


@interruptible()
def fit_mixture(
    x: Any,
    y: Any,
    sigma_x: Any,
    sigma_y: Any,
    *,
    populations: int = 2,
    chains: int = 4,
    draws: int = 1000,
    seed: int = 0,
    sampler: str = "hmc",
    threads: int = 1,
    fit_rival: bool = True,
    ordering: str | None = None,
    stokes: str = "I",
    correlation_x: Any = None,
    correlation_y: Any = None,
    spatial: bool | None = None,
    **model: Any,
) -> "xarray.DataTree":
    """Find how many lines, up to `populations`, some points with noise in x and y show, and fit them.

    `x` and `y` hold one value for each point, and `sigma_x` and `sigma_y` are their rms noise in
    the same units. Points that are NaN or masked are left out and counted. `sampler` is "hmc" or
    "dynesty", and either gives `chains` × `draws` posterior draws.

    The result is laid out like `/mixture/<x>_x_<y>`. It holds the verdict, and the fit of the model
    that won, which may have fewer populations than were asked for. With `fit_rival=False` there is
    no verdict, and the model is fitted as it is.

    The verdict allows for correlation between points that are near each other in the arrays. If the
    arrays are whole NESTED HEALPix maps, with NaN outside the region, `ordering="nested"` has it
    use their positions on the sky instead, and `spatial=True` then adds the spatial prior.

    With `stokes="QU"`, `x` and `y` hold Q and U over (2, point), free of the CMB, and `x` should be
    the one with the better signal-to-noise. Each rms is one number, one for each point, or Q's and
    U's over (2, point). `correlation_x` and `correlation_y` are the coefficients between the noise
    of Q and U. The lines have no offset, and whole maps have the spatial prior by default.

    `model` takes `likelihood`, `scatter`, `offset`, `fit_fractions`, `fraction_trend` and
    `outliers`, as the config does, and with the paper's likelihood `noise_projection` and `priors`.
    """
    if sampler not in ("hmc", "dynesty"):
        raise UserError(f"sampler is hmc or dynesty, not {sampler!r}.")
    if stokes not in ("I", "QU"):
        raise UserError(f"stokes is I or QU, not {stokes!r}.")
    if spatial and ordering is None:
        raise UserError('spatial=True needs whole maps, with ordering="nested".')
    model |= {"populations": populations, "stokes": stokes}
    if spatial is not None or ordering is None:
        model["spatial"] = bool(spatial)
    chosen = validate(SpatialLines, model)
    lines = chosen.main
    counts = {"chains": chains, "draws": draws}
    settings = (
        validate(Hmc, counts) if sampler == "hmc" else validate(Dynesty, {"draws": chains * draws})
    )
    arrays = {"x": x, "y": y, "sigma_x": sigma_x, "sigma_y": sigma_y}
    correlations = {"correlation_x": correlation_x, "correlation_y": correlation_y}
    given = {key: value for key, value in correlations.items() if value is not None}
    if given and not lines.is_polarised:
        raise UserError(f'{next(iter(given))} is that of Q and U, and needs stokes="QU".')
    if lines.is_polarised:
        maps = PolarisedMaps.of_arrays(**arrays, **dict.fromkeys(correlations, 0) | given)
        points = maps.projected((0, 1))
    else:
        points = Points.of_arrays(**arrays)
    points = replace(points, is_map=ordering is not None)
    nside = sphere.nside_of(points.used)
    is_whole_sky = sphere.pixel_count(nside) == len(points.used) and nside.bit_count() == 1
    if ordering is not None and not (ordering == "nested" and is_whole_sky):
        raise UserError(
            'ordering is None, or "nested" for whole maps whose nside is a power of two.'
        )
    with threadpool_limits(1):
        analysis = MixtureAnalysis(
            points, lines, settings, seed, "arrays", Team(threads), fit_rival=fit_rival
        )
        decision = analysis.decide()
        job = analysis.quoted_job(decision)
        fit = job.run()
        verdict = decision.verdict.if_converged(fit.converged)
        if chosen.spatial and job.posterior.model.populations > 1:
            fit = with_spatial_prior(fit, job.posterior, settings, analysis.streams("spatial"))
    units, missing = parameter_units("1", "1", lines), len(points.used) - len(points)
    group = fit_group(fit, analysis.models[decision.quoted], points, units, missing)
    return with_verdict(group, verdict).as_tree()
