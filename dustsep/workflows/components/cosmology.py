"""The likelihood of r and the lensing amplitude, in `/cosmology`."""

import numpy as np

from dustsep.products.spectra.components import ComponentSpectra
from dustsep.products.spectra.estimator import SpectrumEstimator
from dustsep.products.spectra.planning import is_aliased
from dustsep.results.store import Store, Variable
from dustsep.simulate.polarised_settings import PolarisedSimulation
from dustsep.simulate.settings import Simulation
from dustsep.sky.prepared import ResolutionGroup
from dustsep.workflows.config import Analysis, RunConfig

FEWEST_BINS = 3  # that can tell tensors from lensing, and test them


def expected_lensing(analysis: Analysis, group: ResolutionGroup) -> float | None:
    """Return the lensing amplitude that the maps should have, or None if aliasing adds to it."""
    dataset = analysis.dataset if isinstance(analysis, RunConfig) else None
    if isinstance(dataset, Simulation):
        return dataset.lensing if isinstance(dataset, PolarisedSimulation) else 1.0
    return None if is_aliased(group) else 1.0


def store_cosmology(
    store: Store,
    analysis: Analysis,
    group: ResolutionGroup,
    estimator: SpectrumEstimator,
    spectra: ComponentSpectra,
) -> None:
    """Write `/cosmology` from the CMB's spectra, if the mask leaves them enough bins."""
    if not (settings := analysis.component_model.products.cosmology) or "BB" not in estimator.modes:
        return
    from dustsep.products.cosmology import BModeModel, TensorLikelihood  # slow to import

    modes = BModeModel(estimator)(spectra)
    if len(modes.ell) < FEWEST_BINS:
        return
    likelihood = TensorLikelihood.of(modes, settings, expected_lensing(analysis, group))
    best, node = likelihood.best, dict[str, Variable]()
    for name, (values, excess) in {
        "r": likelihood.r_profile,
        "lensing": likelihood.lensing_profile,
    }.items():
        node[name] = Variable((name,), values)
        node[f"{name}_likelihood"] = Variable(
            (name,), np.exp(-excess / 2), "1", "with all else at its best"
        )
    powers = {
        "bb": (modes.measured, "with nothing subtracted"),
        "bb_rms": (likelihood.power(best) * np.sqrt(2 / modes.mode_counts), "at the best model"),
        "bb_tensor": (modes.tensor, "for r = 1"),
        "bb_lensing": (modes.lensing, "for a lensing amplitude of 1"),
        "bb_noise": (modes.noise, ""),
        "bb_residual": (np.exp(best[2]) * modes.residual, "from the fitted parameters' errors"),
    }
    node |= {
        name: Variable(("ell",), values, "uK_CMB^2", about)
        for name, (values, about) in powers.items()
    }
    node |= {name: Variable((), value) for name, value in likelihood.estimate._asdict().items()}
    node |= {
        "ell": Variable(("ell",), modes.ell),
        "likelihood": Variable(
            ("r", "lensing"), np.exp(-likelihood.surface() / 2), "1", "over its peak"
        ),
        "residual_factor": Variable((), np.exp(best[2]), "1", "that bb_residual has been given"),
        "bb_chi2": Variable((), likelihood.deviance(best)),
        "bb_dof": Variable((), len(modes.ell) - 1 - (likelihood.lensing.sigma is None)),
    }
    store.write(
        "cosmology",
        node,
        {"lensing_prior": likelihood.lensing.model_dump(include={"mean", "sigma"})},
    )
