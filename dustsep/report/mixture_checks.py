"""A result's mixture fits: which there are, their faults, and which to quote."""

from itertools import combinations

import numpy as np
from xarray import Dataset, DataTree

from dustsep.report.claims import stored_evidence, verdict

_OUTLIER_VARIANCE, _OUTLIER_FRACTION = 25.0, 0.1


def _finished(tree: DataTree, path: str) -> dict[str, DataTree]:
    try:
        children = tree[path].children
    except KeyError:
        return {}
    return {name: node for name, node in children.items() if "done" in node.attrs}


def pairs_in(tree: DataTree) -> dict[str, DataTree]:
    """The main model's node for each pair, in the order of the config."""
    nodes = _finished(tree, "mixture")
    names = ["_x_".join(pair) for pair in tree.attrs["config"]["model"].get("pairs", ())]
    return {name: nodes[name] for name in names if name in nodes}


def models_of(tree: DataTree, pair: str) -> dict[str, DataTree]:
    """In the order of the paper's Table 3: with scatter, without, and then the rest."""
    nodes = _finished(tree, f"mixture_models/{pair}")
    return {name: nodes[name] for name in sorted(nodes, key=lambda name: name.partition("_")[::-1])}


def _slopes_differ(draws: Dataset) -> bool:
    slopes = draws["slope"].values.reshape(-1, draws.sizes["population"]).T
    return any(abs((a - b).mean()) > 3 * (a - b).std() for a, b in combinations(slopes, 2))


def _outlier_like(own: Dataset) -> np.ndarray:
    """The populations that are small, and far broader than the main one."""
    variance, fraction = own["ml_variance"].values, own["ml_fraction"].values
    is_broad = variance > _OUTLIER_VARIANCE * variance[fraction.argmax()]
    return np.flatnonzero(is_broad & (fraction < _OUTLIER_FRACTION) & ~own["empty"].values)


def claim(node: DataTree, models: dict[str, DataTree]) -> tuple[bool, str]:
    """Whether the pair shows several populations, and why or why not."""
    singles = {
        name: stored_evidence(each)
        for name, each in models.items()
        if each.sizes["population"] == 1
    }
    doubts = {
        "a population is empty": node["empty"].any(),
        "the fit has not converged": not node["converged"],
        "a prior bound is reached": node.attrs["at_bounds"],
        "a population may be outliers": len(_outlier_like(node.to_dataset())),
        "there is one slope, with scatter that is not Gaussian": not _slopes_differ(
            node["posterior"].to_dataset()
        ),
    }
    return verdict(node.sizes["population"], stored_evidence(node), singles, doubts)


def preferred(node: DataTree, models: dict[str, DataTree]) -> DataTree:
    """The fit to quote: that with fractions that follow x, if it is sound and wins."""
    trend = models.get(f"{node.attrs['label']}_trend")
    if trend is None or "coupling" in node or not trend["converged"] or trend["empty"].any():
        return node
    return trend if trend["ln_evidence"] > node["ln_evidence"] else node


def faults_of(node: DataTree) -> list[str]:
    own, faults = node.to_dataset(), list(node.attrs["at_bounds"])
    if not own["converged"] and "r_hat" not in own:
        faults.append("nested sampling disagrees with importance sampling, so it has not converged")
    elif not own["converged"]:
        faults.append(
            f"not converged (R̂ = {float(own['r_hat']):.3f}, {float(own['effective_draws']):.0f} "
            f"effective draws, {int(own['divergences'])} divergences); raise the sampler's draws"
        )
    faults += [f"population {index} is empty" for index in np.flatnonzero(own["empty"].values)]
    if own["rival_maxima"]:
        slopes = ", ".join(f"{slope:.4g}" for slope in own["maximum_slope"].values[1])
        faults.append(
            f"a rival maximum, with slopes {slopes}, "
            f"lies {-float(own['maximum_log_mass'][1]):.1f} lower in ln Z"
        )
    if np.isfinite(own["flat_excess"]):
        faults.append(
            f"with one line flat, ln L is {float(own['flat_excess']):,.0f} higher; that maximum is left "
            "out of the draws and the evidence, as its scatter is measured in another direction"
        )
    for index in _outlier_like(own):
        faults.append(
            f"population {index} is broad and small, as outliers are; try model.outliers=true"
        )
    return faults
