"""Skies that break the model's assumptions: the minimum is found, and the quoted errors hold."""

import json

import healpy
import numpy as np
import pytest
from helpers import configured

from dustsep.report.findings import findings_of
from dustsep.simulate.skies import observation_of

BARE = "model.products={systematics:null,single_dust:[],varying_rivals:false,spectra:null}"
SMALL_REFINE = ("grid=refine", "grid.refine.dense={plane_points:3,line_points:3}")
slow = pytest.mark.slow


def pulls(best, parameters, gains):
    errors = best["parameter_error"].sel(parameter=list(parameters)).values
    own = best.to_dataset().sel(band=list(gains))
    of_gains = (own["gain"].values - list(gains.values())) / own["gain_error"].values
    return np.append(
        [best[name].item() - true for name, true in parameters.items()] / errors, of_gains
    )


@pytest.mark.parametrize(
    ("case", "method"),
    [
        ("moved", ()),
        ("near_scale", ()),
        ("bandpasses", ()),
        pytest.param("moved", SMALL_REFINE, marks=slow),
        pytest.param("bandpasses", SMALL_REFINE, marks=slow),
        pytest.param("moved", ("sampler=joint",), marks=slow),
        pytest.param("near_scale", ("sampler=joint",), marks=slow),
    ],
)
def test_the_cases_are_fitted_to_their_noise_and_their_truth(run, data, case, method):
    folder = data.parent / "cases/components" / case
    tree = run(
        "dataset=challenge", f"dataset.root={folder}", BARE, *method, config_dir=folder / "conf"
    )
    best, truth = tree["best"], json.loads((folder / "truth.json").read_text())
    assert abs(best["chi2"] - best["dof"]) < 2 * np.sqrt(2 * best["dof"])
    assert best["physical"]
    assert np.abs(pulls(best, truth["parameters"], truth["gain"])).max() < 3.5
    assert best.get("sampler_converged", True)
    assert any("frequency shifts of all 34" in text for text in findings_of(tree).statements) == (
        case == "bandpasses"
    )
    if case == "bandpasses":
        assert 0.002 < best["band_shift"].std() < 0.004
        assert tree["grid_best/chi2"] > 100 * best["dof"]  # the scans keep the model as configured


def test_the_observed_microwave_sky(run, data):
    masks = data / "observed/GAL_PlanckMasks_64.fits"
    job = (
        "dataset=microwave",
        f"dataset.root={data}/microwave",
        "model=microwave",
        "sampler=joint",
    )
    tree = run(
        *job,
        "mask=file",
        f"mask.file={masks}",
        "mask.column=GAL060",
        config_dir=data / "microwave/conf",
    )
    best = tree["best"]
    assert best["chi2"] / best["dof"] < 1.3
    assert -3.2 < best["sync_beta"] < -2.9
    assert best["sampler_converged"]
    assert not best["band_shift"].any()  # they would only soak up the CO that the model lacks
    smica = healpy.smoothing(
        healpy.read_map(data / "observed/CMB_I_SMICA_128_R2.00.fits"), np.radians(2)
    )
    smica = 1e6 * healpy.ud_grade(smica, 32, order_out="NESTED")
    assert np.std((tree["maps/cmb"].values - smica)[tree["masks/region"].values]) < 5


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cib=1", "like the CIB"),
        ("template_error=0.1", "template of near"),
        ("noise_knee=10", "times the stated rms"),
    ],
)
def test_a_misfit_is_named_and_the_maps_rms_carries_it(run, cache, fault, cause):
    job = ("dataset.nside=16", "grid=single", f"dataset.faults.{fault}")
    tree, sky = run(*job, BARE), observation_of(configured(cache, *job)[0].dataset).sky
    assert cause in " ".join(tree["best"].attrs["misfit"])
    for name in ("cmb", "cold", "hot"):
        assert 0.5 < np.std((tree["maps"][name] - sky[name]) / tree["maps"][f"{name}_rms"]) < 2


@slow
def test_errors_hold_over_skies_with_every_fault(run, cache):
    faults = (
        "dataset.faults={parameter_scatter:0.03,bandpass_shift:0.003,"
        "cib:1,noise_knee:10,template_error:0.1}"
    )
    found = []
    for seed in range(6):
        job = ("dataset.nside=16", faults, f"seed={seed}")
        truth = observation_of(configured(cache, *job)[0].dataset)
        dust = {
            name: value for name, value in truth.true_parameters().items() if "freefree" not in name
        }
        found += list(pulls(run(*job, BARE)["best"], dust, {"hfi857_1": 0.99362}))
    assert np.mean(np.abs(found) < 2) > 0.85
    assert np.sqrt(np.mean(np.square(found))) > 0.5


@slow
@pytest.mark.parametrize("job", [("dataset.nside=64",), ("dataset.nside=64", "mask=lr40")])
def test_the_joint_sampler_converges_with_all_ten_parameters(run, job):
    tree = run("sampler=joint", *job, BARE)
    assert tree["best/sampler_converged"]
    assert len([each for each in tree["posterior"].values() if each.ndim == 2]) == 10
    # The Hα dust has two maxima, far apart, and every chain must visit both.
    is_low = (tree["posterior/halpha_beta"] < 2.2).mean("draw")
    assert ((is_low > 0.05) & (is_low < 0.95)).all()


@slow
@pytest.mark.parametrize("are_shifts_held", [False, True])
def test_shifts_that_drive_the_two_dusts_into_one(run, cache, are_shifts_held):
    """Without the shifts, χ² is lowest where the two spectra coincide, and is no parabola there."""
    job = ["dataset.nside=16", "dataset.use_low_resolution=false", "seed=187"]
    job += ["dataset.faults.bandpass_shift=0.003"]
    truth = observation_of(configured(cache, *job)[0].dataset)
    held = [f"dataset.bands.{name}.shift=0" for name in truth.settings.bands if "hfi" in name]
    best = run(*job, BARE, *held * are_shifts_held)["best"]
    errors = best["parameter_error"].to_series().dropna()
    assert len(errors) == 10
    assert (errors > 0).all()
    if not are_shifts_held:
        assert best["chi2"] / best["dof"] == pytest.approx(1, abs=0.02)
        for name, error in errors.items():
            assert abs(best[name] - truth.true_parameters()[name]) < 3.5 * error
