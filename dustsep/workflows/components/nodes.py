"""What the result holds for any point of a component fit, and the labels of its dimensions."""

from dustsep.inference.problem import PointFit, Problem
from dustsep.results.layout import BAND_UNIT
from dustsep.results.store import Variable, labels

POINT_FIELDS = {
    "chi2": Variable((), None, "1", "on the region, at the best-fit amplitudes"),
    "dof": Variable((), None),
    "physical": Variable((), None),
    "converged": Variable((), None, "1", "of the gains and monopoles"),
    "gain": Variable(("band",), None),
    "monopole": Variable(("band",), None, BAND_UNIT),
    "gain_rms": Variable(("band",), None, "1", "from the point's chain"),
    "monopole_rms": Variable(("band",), None, BAND_UNIT, "from the point's chain"),
    "r_hat": Variable((), None, "1", "the worst of any gain or monopole"),
    "correlation": Variable(("pair",), None, "1", "Pearson's, on the region"),
    "negative_fraction": Variable(("dust_map",), None, "1", "of the region; NaN where not judged"),
}


def point_variables(fit: PointFit) -> dict[str, Variable]:
    """The variables that every fitted point has."""
    return {name: field._replace(values=getattr(fit, name)) for name, field in POINT_FIELDS.items()}


def band_labels(problem: Problem, part: slice = slice(None)) -> dict[str, Variable]:
    """The names and units of the bands."""
    bands = problem.sky.bands[part]
    return {
        **labels("band", [band.name for band in bands]),
        BAND_UNIT: Variable(("band",), [band.unit.name for band in bands]),
    }


def point_labels(problem: Problem) -> dict[str, Variable]:
    """The labels of every dimension in `POINT_FIELDS`."""
    statistics = problem.statistics
    return (
        band_labels(problem)
        | labels("pair", statistics.pairs)
        | labels("dust_map", list(statistics.dust))
    )
