"""The observed maps and the challenge sky, against answers from another implementation."""

import json

import healpy
import numpy as np
import pytest


def test_observed_planck_maps(run, data):
    folder = data / "observed"
    tree = run(
        "dataset=observed",
        f"dataset.root={folder}",
        "mask=file",
        f"mask.file={folder}/GAL_PlanckMasks_64.fits",
        "mask.column=GAL040",
        "model=single",
        "+model.components.cmb.template=cmb",
        "grid=single",
        "+grid.scans.beta.dust.beta=[1.4,1.45,1.5,1.55,1.6]",
        config_dir=folder / "conf",
    )
    answers = json.loads((folder / "answers.json").read_text())
    assert tree["best/region_pixels"] == answers["pixels"]
    expected = answers["single_dust_scan_at_19.6_K"]["chi2"]
    assert tree["scans/beta/chi2"].values == pytest.approx(expected, rel=1e-6)


def test_challenge_sky(run, data):
    folder = data / "challenge"
    tree = run(
        "dataset=challenge",
        f"dataset.root={folder}",
        "mask=full",
        "model=hotcold",
        "grid=single",
        "grid.polish=false",
        "+grid.scans.cold.cold.T=[10.5,11,11.5]",
        "+grid.scans.cold.cold.beta=[1.8,1.85,1.9]",
        config_dir=folder / "conf",
    )
    answers = json.loads((folder / "answers.json").read_text())
    np.testing.assert_allclose(
        tree["scans/cold/chi2"], answers["scan_full_sky"]["chi2"], atol=0.1, rtol=0
    )
    fit = answers["fit_at_true_parameters_full_sky"]
    best = tree["best"].to_dataset().sel(band=list(fit["gain"]))
    assert best["dof"] == fit["dof"]
    assert best["gain"].values == pytest.approx(list(fit["gain"].values()), abs=1e-6)
    assert best["gain_rms"].values == pytest.approx(fit["gain_rms"], rel=0.01)
    truth = healpy.read_map(folder / "truth.fits", field=None, nest=True)
    for name, true in zip(("cmb", "cold", "hot", "co10", "co21", "co32"), truth, strict=True):
        error = tree["maps"][name].values - true
        assert 0.85 < np.std((error - error.mean()) / tree["maps"][f"{name}_rms"].values) < 1.05
