"""The smoothness that a fit learns, zone by zone."""

import healpy
import numpy as np
from varying_skies import GHZ, bands, drawn_from_smoothness

from dustsep import fit_components


def test_the_errors_hold_in_a_rough_zone_and_in_a_smooth_one():
    random, nside = np.random.default_rng(0), 16
    is_rough = healpy.pix2vec(nside, np.arange(12 * nside**2), nest=True)[2] > 0.5
    beta = (
        -3
        + drawn_from_smoothness(nside, 0.02, random)
        + 0.1 * is_rough * random.normal(size=len(is_rough))
    )
    data = random.normal(100 * (GHZ[:3, None] / 30) ** beta, 0.25)
    sync = {
        "sed": "powerlaw",
        "beta": -3,
        "reference_ghz": 30,
        "fit": {"beta": {"nside": nside, "smooth": True}},
    }
    maps = fit_components(data, 0.25, bands(monopole=0)[:3], components={"sync": sync})["maps"]
    pulls = (maps["sync_beta"].values - beta) / maps["sync_beta_rms"].values
    assert 0.8 < pulls[~is_rough].std() < 1.1
    assert 0.8 < pulls[is_rough].std() < 1.2
    assert maps["sync_beta_rms"][is_rough].mean() > 1.2 * maps["sync_beta_rms"][~is_rough].mean()
