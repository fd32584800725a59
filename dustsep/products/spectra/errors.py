"""The errors to quote with a component's spectra."""

import numpy as np

from dustsep.physics.cmb_spectra import cmb_spectra
from dustsep.products.spectra.components import ComponentSpectra
from dustsep.products.spectra.estimator import SpectrumEstimator
from dustsep.settings import Array

_SIGMAS = 3.0  # by which a spectrum must differ from what was expected, for errors to follow it


def _clear_ratios(estimator: SpectrumEstimator, found: Array, expected: Array, rms: Array) -> Array:
    """Return found / expected where they clearly differ, and else 1, over (mode, bin).

    A mode of two fields has the geometric mean of theirs.
    """
    is_clear = (np.abs(found - expected) > _SIGMAS * rms) & (expected > 0)
    ratios = np.maximum(np.divide(found, expected, out=np.ones(found.shape), where=is_clear), 0)
    return np.array([np.sqrt(ratios[i] * ratios[j]) for i, j in estimator.field_pairs])


def variances(
    estimator: SpectrumEstimator, spectra: ComponentSpectra, noise_factor: float
) -> tuple[Array, Array | None]:
    """Return the variances on this sky of `cl`, and of the splits' cross-spectra if there are any.

    The noise may have `noise_factor` times the stated variance, to judge by χ², or what the splits
    show. Neither changes what is subtracted, so the difference counts as an error of `cl`.
    """
    linear, quadratic, splits = spectra.linear_variance, spectra.quadratic_variance, spectra.splits
    factor = np.full(linear.shape, max(noise_factor, 1.0))
    if splits:
        rms = np.sqrt(spectra.noise_draws.var(axis=0) * (1 + 1 / len(spectra.noise_draws)))
        factor = _clear_ratios(estimator, splits.noise_cl, spectra.noise_cl, rms)
    # The linear part was found with the stated noise in the draws, but the true one in the map.
    wider = np.maximum(factor, 1)
    linear = wider * np.maximum(linear - 2 * (wider - 1) * quadratic, 0)
    quadratic = quadratic * wider**2
    drawn = quadratic / len(spectra.noise_draws) + ((factor - 1) * spectra.noise_cl) ** 2
    # A pixel's own parameters are far from linear in its noise wherever it is faint.
    linear = linear + spectra.pixel_parameter_cl**2
    cross = linear + quadratic * splits.count / (splits.count - 1) if splits else None
    return linear + quadratic + drawn, cross


def cosmic_variance(
    estimator: SpectrumEstimator, cl: Array, variance: Array, draws: int, seed: int
) -> Array:
    """Return the variance of the CMB's spectra over skies, on this mask.

    It is that of ΛCDM with r = 0, as a measured spectrum would give small errors to low values.
    Where `cl`, whose `variance` on this sky is given, clearly differs from ΛCDM, it follows `cl`.
    """
    theory = cmb_spectra(estimator.band_limit)
    cosmic = estimator.sample_variance(theory, draws, seed)
    rms = np.sqrt(cosmic + variance)
    return cosmic * _clear_ratios(estimator, cl, estimator.binned(theory), rms) ** 2
