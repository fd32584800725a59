"""Whole fits of Q and U, against the reference answers and against simulated truths."""

import json

import healpy
import numpy as np
import pytest
from astropy.io import fits
from helpers import configured

from dustsep import UserError
from dustsep.simulate.polarised import PolarisedObservation

INDICES = {"dust_beta": "dust.fit.beta", "dust_T": "dust.fit.T", "sync_beta": "sync.fit.beta"}
TRUTH = {"dust_beta": 1.54, "dust_T": 20, "sync_beta": -3}
PLAIN = ("model.products.spectra=null", "model.products.single_dust=[]")
CONSTANT_SKY = [f"dataset.foregrounds.{k}_rms=0" for k in ("dust.T", "dust.beta", "sync.beta")]


def layout(**nsides):
    return [f"model.components.{key}.nside={nsides.get(name, 0)}" for name, key in INDICES.items()]


@pytest.fixture(scope="module")
def reference(run, data):
    folder = data / "polarised"

    def reference(**nsides):
        sky = ("dataset=polarised", f"dataset.root={folder}", "mask=full", "model=polarised")
        return run(*sky, *PLAIN, *layout(**nsides), config_dir=folder / "conf")

    return reference, json.loads((folder / "answers.json").read_text())


def test_patches_match_the_reference_answers(reference, data):
    fit, answers = reference[0], reference[1]["by_patch"]
    tree = fit(**answers["nside"])
    assert float(tree["best/chi2"]) == pytest.approx(answers["chi2"], abs=0.1)
    assert int(tree["best/dof"]) == pytest.approx(answers["dof"], abs=3)
    assert float(tree["maps/chi2"].sum()) == pytest.approx(answers["chi2"], rel=1e-5)
    for name in INDICES:
        step = tree["maps"].sizes["pixel"] // len(answers[name])
        found, rms = (tree[f"maps/{key}"].values[::step] for key in (name, f"{name}_rms"))
        assert np.abs((found - answers[name]) / rms).max() < 0.1
    with fits.open(data / "polarised/truth.fits") as file:
        truth = file[1].data["CMB_Q"].ravel()
        truth = healpy.reorder(truth, r2n=True) if file[1].header["ORDERING"] == "RING" else truth
    assert ((tree["maps/cmb_q"] - truth) / tree["maps/cmb_q_rms"]).std() == pytest.approx(
        1, abs=0.06
    )


def test_one_value_each_matches_the_reference_answers(reference):
    best, answers = reference[0]()["best"], reference[1]["one_value_each"]
    assert float(best["chi2"]) == pytest.approx(answers["chi2"], abs=0.5)
    for name in INDICES:
        rms = float(best["parameter_rms"].sel(parameter=name))
        assert float(best[name]) == pytest.approx(answers[name], abs=0.1 * rms)


@pytest.fixture(scope="module")
def constant(run):
    return lambda *overrides: run(
        *("model=polarised", "dataset.nside=8", "dataset.uneven_noise=true"),
        *(*CONSTANT_SKY, *PLAIN, *layout(), *overrides),
    )


def assert_finds_the_truth(best):
    assert float(best["chi2"]) == pytest.approx(
        int(best["dof"]), abs=4 * np.sqrt(2 * int(best["dof"]))
    )
    for name, value in TRUTH.items():
        assert abs(float(best[name]) - value) < 4 * best["parameter_error"].sel(parameter=name)


def test_the_joint_sampler_has_the_width_of_the_curvature(constant):
    joint, plain = constant("sampler=joint", "sampler.draws=150"), constant()
    assert_finds_the_truth(joint["best"])
    for name in TRUTH:
        rms = float(plain["best/parameter_rms"].sel(parameter=name))
        assert float(joint[f"posterior/{name}"].std()) == pytest.approx(rms, rel=0.2)


def test_a_scan_of_the_compressed_sky_follows_the_exact_one(constant):
    scan = "grid.scans.s.dust.beta=[1.53,1.535,1.54,1.545,1.55]"
    exact = constant(scan, "grid.polish=false")["scans/s/chi2"].values
    compressed = constant(scan, "sampler=moments")["scans/s/chi2_moments"].values
    np.testing.assert_allclose(compressed - compressed[2], exact - exact[2], rtol=0.15)


def test_the_plain_chain_has_the_blocked_samplers_gain(constant):
    gain = ("dataset.bands.lb68.gain=fit", "dataset.bands.lb68.true_gain=1.03")
    chain = ("sampler=gibbs_plain", "sampler.chains=2", "sampler.warmup=10", "sampler.draws=100")
    blocked, plain = (
        constant(*gain, *each)["posterior/gain"].sel(band="lb68") for each in ((), chain)
    )
    assert abs(blocked.mean() - 1.03) < 4 * blocked.std() < 0.03
    assert abs(plain.mean() - blocked.mean()) < 0.5 * blocked.std()
    assert float(plain.std() / blocked.std()) == pytest.approx(1, abs=0.25)


def test_intensity_may_have_a_component_and_a_monopole_that_q_and_u_lack(constant):
    tree = constant(
        *("dataset.stokes=IQU", "dataset.bands.lb119.monopole=fit"),
        *(
            "model.components.freefree={sed:freefree}",
            "dataset.bands.high={frequency_ghz:600,depth_i:900}",
        ),
    )
    assert_finds_the_truth(tree["best"])
    assert {"freefree", "freefree_q", "cmb_u_rms"} - set(tree["maps"]) == {"freefree_q"}


def test_a_monopole_of_q_is_fitted_only_if_asked_for(constant, run, tmp_path):
    sky = (
        "dataset=sim_polarised",
        "dataset.nside=8",
        *CONSTANT_SKY,
        "dataset.bands.lb100.monopole_q=0.05",
    )
    run(*sky, "task=simulate", f"output={tmp_path}")
    fit = ("dataset=simulated", "model=polarised", *PLAIN, *layout(), "dataset.bands.lb337.gain=1")
    none, held, fitted = (
        run(*fit, f"dataset.bands.lb100.monopole_q={value}", config_dir=tmp_path / "conf")["best"]
        for value in (0, 0.05, "fit")
    )
    assert_finds_the_truth(held)
    assert_finds_the_truth(fitted)
    assert none["chi2"] > held["chi2"] + 1000
    assert float(fitted["monopole_q"].sel(band="lb100")) == pytest.approx(0.05, rel=0.05)


def test_a_polarised_template_needs_q_and_u(run):
    with pytest.raises(UserError, match="near needs Q and U of the map `near`"):
        run("dataset.stokes=IQU", "dataset.nside=4", "model.components.near.polarised=true")


def test_the_default_follows_indices_that_vary_and_its_errors_hold(run):
    sky = ("model=polarised", "dataset.nside=8", "mask=full", "dataset.uneven_noise=true")
    tree, truth = run(*sky, *PLAIN), PolarisedObservation(configured(*sky)[0].dataset).true_maps()
    assert float(tree["best/chi2"] / tree["best/dof"]) == pytest.approx(1, abs=0.04)
    for name in ("cmb_q", "cmb_u", "dust_beta", "sync_beta"):
        pulls = (tree[f"maps/{name}"].values - truth[name][0]) / tree[f"maps/{name}_rms"].values
        assert 0.6 < np.sqrt(np.mean(pulls**2)) < 1.25
    assert np.corrcoef(tree["maps/dust_beta"], truth["dust_beta"][0])[0, 1] > 0.7
