"""The best point of a grid, and the range about it that the data allow."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dustsep.errors import UserError
from dustsep.inference.grid import Plan
from dustsep.inference.search import DELTA_CHI2
from dustsep.settings import Array

# `elsewhere`: scanned, but only with some other parameter away from its best value.
RangeStatus = Literal["fixed", "elsewhere", "edge", "unresolved", "resolved"]


@dataclass(frozen=True, eq=False)
class Choice:
    """Arrays are over the parameters. Bounds are NaN where the grid gives no range."""

    best: int
    cleanest: int | None  # the point in the range whose maps correlate least with the templates
    threshold: float
    low: Array
    high: Array
    status: list[RangeStatus]


def _status(plan: Plan, name: str, best: int, low: float, high: float) -> RangeStatus:
    scans = [scan for scan in plan.scans if len(scan.axes.get(name, ())) > 1]
    through_best = [scan.axes[name] for scan in scans if best in plan.layout[scan.name]]
    if not through_best:
        return "elsewhere" if scans else "fixed"
    values = np.concatenate(through_best)
    if low <= values.min() or high >= values.max():
        return "edge"
    return "unresolved" if low == high else "resolved"


def choose(
    plan: Plan,
    chi2: Array,
    physical: Array,
    dof: int,
    overlap: Array,
    oversampling: float,
    is_exact: Array | bool = True,
) -> Choice:
    """The lowest χ² among physical points, or among all if none is.

    `overlap` is (point, pair): the correlations between free dust maps and dust templates.
    """
    candidates = np.isfinite(chi2)
    if not candidates.any():
        raise UserError("at every point of the grid, two components have the same spectrum.")
    if (candidates & physical).any():
        candidates &= physical
    best = int(np.lexsort((chi2, ~(candidates & is_exact), ~candidates))[0])
    threshold = DELTA_CHI2 * oversampling * max(1.0, chi2[best] / dof)
    within = np.flatnonzero(candidates & (chi2 <= chi2[best] + threshold))
    low = plan.points[within].min(axis=0)
    high = plan.points[within].max(axis=0)
    status = [_status(plan, name, best, low[i], high[i]) for i, name in enumerate(plan.names)]
    no_range = (low == high) | np.isin(status, ["fixed", "elsewhere"])
    low[no_range] = high[no_range] = np.nan
    cleanest = None
    if np.isfinite(overlap[within]).any():
        cleanest = int(within[np.argmin(np.nansum(np.abs(overlap[within]), axis=1))])
    return Choice(best, cleanest, threshold, low, high, status)
