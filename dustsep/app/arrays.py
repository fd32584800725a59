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
from dustsep.populations.settings import Lines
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
    use their positions on the sky instead.

    `model` takes `likelihood`, `scatter`, `offset`, `fit_fractions`, `fraction_trend` and
    `outliers`, as the config does, and with the paper's likelihood `noise_projection` and `priors`.
    """
    if sampler not in ("hmc", "dynesty"):
        raise UserError(f"sampler is hmc or dynesty, not {sampler!r}.")
    lines = validate(Lines, {"populations": populations, **model})
    counts = {"chains": chains, "draws": draws}
    settings = (
        validate(Hmc, counts) if sampler == "hmc" else validate(Dynesty, {"draws": chains * draws})
    )
    points = replace(Points.of_arrays(x, y, sigma_x, sigma_y), is_map=ordering is not None)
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
        fit = analysis.quoted_job(decision).run()
    units, missing = parameter_units("1", "1", lines), len(points.used) - len(points)
    group = fit_group(fit, analysis.models[decision.quoted], points, units, missing)
    return with_verdict(group, decision.verdict.if_converged(fit.converged)).as_tree()
