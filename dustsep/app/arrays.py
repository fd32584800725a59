"""Fit a mixture of lines to plain arrays, with no config, files or MPI ranks."""

from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from dustsep.app.signals import interruptible
from dustsep.app.validation import validate
from dustsep.cluster.team import Team
from dustsep.errors import UserError
from dustsep.populations.fit import MixtureJob
from dustsep.populations.points import Points
from dustsep.populations.posterior import LinePosterior
from dustsep.populations.settings import Lines
from dustsep.sampling.hmc import Hmc
from dustsep.sampling.nested import Dynesty
from dustsep.workflows.populations.nodes import fit_group, parameter_units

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
    **model: Any,
) -> "xarray.DataTree":
    """Fit one mixture of lines to points with noise in both coordinates.

    `x` and `y` hold one value for each point, and `sigma_x` and `sigma_y` are their rms noise in
    the same units. Points that are NaN or masked are left out and counted. `sampler` is "hmc" or
    "dynesty", and either gives `chains` × `draws` posterior draws.

    `model` takes `scatter`, `offset`, `fit_fractions`, `fraction_trend`, `outliers`,
    `noise_projection` and `priors`, as the config does. The default prior on offsets, within ±2,
    suits MJy/sr. The result is laid out like `/mixture/<x>_x_<y>`.

    Before claiming several populations, compare `ln_evidence` with that of
    `populations=1, scatter="proportional"`.
    """
    if sampler not in ("hmc", "dynesty"):
        raise UserError(f"sampler is hmc or dynesty, not {sampler!r}.")
    lines = validate(Lines, {"populations": populations, **model})
    counts = {"chains": chains, "draws": draws}
    settings = (
        validate(Hmc, counts) if sampler == "hmc" else validate(Dynesty, {"draws": chains * draws})
    )
    points = Points.checked(x, y, sigma_x, sigma_y)
    with threadpool_limits(1):
        fit = MixtureJob(
            LinePosterior(points, lines, Team(threads)), settings, seed, "arrays"
        ).run()
    return fit_group(
        fit, lines, points, parameter_units("1", "1"), len(points.used) - len(points)
    ).as_tree()
