"""A result's mixture fits: which there are, and their faults."""

import numpy as np
from xarray import Dataset, DataTree

_OUTLIER_VARIANCE, _OUTLIER_FRACTION = 25.0, 0.1
_ACROSS_EXCESS = 0.1


def _finished(tree: DataTree, path: str) -> dict[str, DataTree]:
    try:
        children = tree[path].children
    except KeyError:
        return {}
    return {name: node for name, node in children.items() if "done" in node.attrs}


def pairs_in(tree: DataTree) -> dict[str, DataTree]:
    """The quoted model's node for each pair, in the order of the config."""
    nodes = _finished(tree, "mixture")
    names = ["_x_".join(pair) for pair in tree.attrs["config"]["model"].get("pairs", ())]
    return {name: nodes[name] for name in names or nodes if name in nodes}


def models_of(tree: DataTree, pair: str) -> dict[str, DataTree]:
    """In the order of the paper's Table 3: with scatter, without, and then the rest."""
    nodes = _finished(tree, f"mixture_models/{pair}")
    return {name: nodes[name] for name in sorted(nodes, key=lambda name: name.partition("_")[::-1])}


def is_polarised(node: DataTree | Dataset) -> bool:
    """Whether a mixture was fitted to Q and U."""
    return bool(node.attrs.get("stokes") == "QU")


def is_paper_fit(node: DataTree) -> bool:
    """Whether a pair's node has the paper's likelihood, which was the only one before 0.4.0."""
    return bool(node.attrs.get("likelihood", "paper") == "paper")


def _outlier_like(own: Dataset) -> np.ndarray:
    """The populations that are small, and far broader than the main one."""
    variance, fraction = own["ml_variance"].values, own["ml_fraction"].values
    is_broad = variance > _OUTLIER_VARIANCE * abs(variance[fraction.argmax()])
    return np.flatnonzero(is_broad & (fraction < _OUTLIER_FRACTION) & ~own["empty"].values)


def _across_faults(own: Dataset) -> list[str]:
    if "across_chi2" not in own:
        return []
    worst = float(own["across_chi2"].max())
    if worst - 1 < max(_ACROSS_EXCESS, 5 * np.sqrt(2 / float(own["independent_points"]))):
        return []
    return [
        f"across the polarisation, χ² is {worst:.2f} a pixel, where noise gives 1. Either the noise "
        "is too low, or the angle differs between bands, as synchrotron, several clouds or a wrong "
        "convention make it, and then the slopes are not those of one dust"
    ]


def faults_of(node: DataTree) -> list[str]:
    """Describe whatever makes a fit less than sound."""
    own, faults = node.to_dataset(), list(node.attrs.get("at_bounds", ()))
    if not own["converged"] and "r_hat" not in own:
        faults.append("nested sampling disagrees with importance sampling, so it has not converged")
    elif not own["converged"]:
        faults.append(
            f"not converged (R̂ = {float(own['r_hat']):.3f}, {float(own['effective_draws']):.0f} "
            f"effective draws, {int(own['divergences'])} divergences); raise the sampler's draws"
        )
    faults += [f"population {index} is empty" for index in np.flatnonzero(own.get("empty", []))]
    faults += _across_faults(own)
    if "band" in own.dims:
        return faults + ["another maximum lies within 10 of the best in ln Z"] * bool(
            own["rival_maxima"]
        )
    if own["rival_maxima"]:
        slopes = ", ".join(f"{slope:.4g}" for slope in own["maximum_slope"].values[1])
        faults.append(
            f"a rival maximum, with slopes {slopes}, "
            f"lies {-float(own['maximum_log_mass'][1]):.1f} lower in ln Z"
        )
    if np.isfinite(own.get("flat_excess", np.nan)):
        faults.append(
            f"with one line flat, ln L is {float(own['flat_excess']):,.0f} higher; that maximum is left "
            "out of the draws and the evidence, as its scatter is measured in another direction"
        )
    for index in _outlier_like(own):
        faults.append(
            f"population {index} is broad and small, as outliers are; try model.outliers=true"
        )
    return faults
