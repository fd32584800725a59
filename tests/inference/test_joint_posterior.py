"""The joint sampler and the quoted errors, against a posterior that is summed on a grid."""

import numpy as np
import pytest

import dustsep
from dustsep import Band

GHZ = np.array([150.0, 220, 350, 550, 850])


def dust(temperature, beta):
    x = 0.0479924307 / np.asarray(temperature)[..., None]
    return (GHZ / 545) ** (np.asarray(beta)[..., None] + 1) * np.expm1(x * 545) / np.expm1(x * GHZ)


@pytest.mark.parametrize("beta_prior", [{}, {"mean": 1.5, "sigma": 0.15, "bounds": [1.4, 3]}])
def test_a_curved_and_cut_posterior(beta_prior):
    random = np.random.default_rng(1)
    rms = random.uniform(20, 40, (5, 192))  # uneven, so that the compressed sky is not exact
    data = random.normal(np.outer(dust(20, 1.6), random.uniform(0, 150, 192)), rms)
    bands = [Band(f"b{ghz:.0f}", ghz, "uK_RJ", monopole=0) for ghz in GHZ]
    model = {"dust": {"sed": "mbb", "T": 20, "beta": 1.6, "fit": {"T": True, "beta": beta_prior}}}
    tree = dustsep.fit_components(
        data, rms, bands, components=model, sampler={"kind": "joint", "draws": 1000}, threads=1
    )

    middles = (np.arange(250) + 0.5) / 250
    low, high = beta_prior.get("bounds", (0.5, 3.5))
    grid = dict(
        zip(
            ("dust_T", "dust_beta"),
            np.meshgrid(10 + 25 * middles, low + (high - low) * middles),
            strict=True,
        )
    )
    spectra = dust(*grid.values())
    chi2 = ((data / rms) ** 2).sum() - (
        (spectra @ (data / rms**2)) ** 2 / (spectra**2 @ rms**-2)
    ).sum(axis=-1)
    chi2 += ((grid["dust_beta"] - 1.5) / beta_prior.get("sigma", np.inf)) ** 2
    density = np.exp((chi2.min() - chi2) / 2)
    assert tree["best/sampler_converged"]
    for name, values in grid.items():
        mean, best = np.average(values, weights=density), tree["best"][name].item()
        width = np.sqrt(np.average((values - mean) ** 2, weights=density))
        assert best == pytest.approx(values.flat[chi2.argmin()], abs=0.2 * width)
        assert tree["posterior"][name].mean() == pytest.approx(mean, abs=0.08 * width)
        assert tree["posterior"][name].std() == pytest.approx(width, rel=0.06)
        about_best = np.sqrt(width**2 + (mean - best) ** 2)
        assert tree["best/parameter_error"].sel(parameter=name) == pytest.approx(
            about_best, rel=0.2
        )
