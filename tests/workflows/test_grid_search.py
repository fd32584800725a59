"""Whole runs: the best point, the store, kept maps, resuming and the report."""

import json
import re
import warnings

import healpy
import numpy as np
import pytest
import xarray
from helpers import assert_same_bits, snapshot

import dustsep
from dustsep.inference.problem import Problem
from dustsep.report.findings import findings_of

TRUTH = {
    "cold_T": 11,
    "cold_beta": 1.85,
    "hot_T": 30,
    "hot_beta": 1.75,
    "near_T": 18,
    "near_beta": 1.7,
}
TRUTH |= {"halpha_T": 17.8, "halpha_beta": 2.62, "near_scale": 1, "halpha_scale": 1}
SMALL_PLANE = (
    "grid=single",
    "grid.polish=false",
    "grid.scans.cold.cold.T=[10,11,12]",
    "grid.scans.cold.cold.beta=[1.8,1.85]",
)


def test_default_run(cli, tmp_path):
    status, output, errors = cli()
    assert (status, errors) == (0, "")
    (folder,) = (tmp_path / "outputs").iterdir()
    assert output.index("Scan cold") < output.index("Best point") < output.index("report.html")
    assert "± 0 " not in output
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tree = xarray.open_datatree(folder / "result.zarr").load()
    assert (tree.attrs["status"], tree.attrs["format_version"]) == ("complete", 1)
    assert {name: float(tree["grid_best"][name]) for name in TRUTH} == TRUTH
    assert tree["best/chi2"] < tree["grid_best/chi2"]
    for name, true in TRUTH.items():
        assert abs(tree["best"][name] - true) < 3.5 * tree["best/parameter_error"].sel(
            parameter=name
        )
    assert (
        tree["best/parameter_error"].sel(parameter=["freefree_T", "freefree_scale"]).isnull().all()
    )
    assert (tree["best"].attrs["freed"], tree["best"].attrs["misfit"]) == ([], [])
    assert abs(tree["best/chi2"] - tree["best/dof"]) < 4 * np.sqrt(2 * tree["best/dof"])
    assert set(tree["scans"]) == {"cold", "hot", "near", "halpha", "near_scale", "halpha_scale"}
    assert tree["scans/cold/gain"].dims == ("cold_T", "cold_beta", "band")
    assert tree["posterior/monopole"].dims == ("chain", "draw", "band")
    assert all(scan["done"].all() and scan["converged"].all() for scan in tree["scans"].values())
    for node in tree.subtree:
        assert all("units" in variable.attrs for variable in node.variables.values())
    page = (folder / "report.html").read_text()
    assert page.count("data:image/png") == len(list((folder / "figures").iterdir())) > 30
    assert not re.search(r"(src|href)=\"(?!data:)", page)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 9))
def test_truth_is_the_best_point_for_any_seed(run, seed):
    bare = "model.products={systematics:null,single_dust:[],varying_rivals:false,spectra:null}"
    best = run(f"seed={seed}", "dataset.nside=32", "grid.polish=false", bare)["best"]
    assert {name: float(best[name]) for name in TRUTH} == TRUTH
    assert best["physical"]


def test_simulated_files_fit_as_the_simulation_does(run, simulated):
    from_files = run("dataset=simulated", *SMALL_PLANE, config_dir=simulated / "conf")
    direct = run(*SMALL_PLANE)
    np.testing.assert_allclose(from_files["scans/cold/chi2"], direct["scans/cold/chi2"], rtol=1e-6)
    truth = json.loads((simulated / "truth.json").read_text())
    errors = from_files["best/gain"].values - list(truth["gain"].values())
    assert (np.abs(errors) <= 4 * from_files["best/gain_rms"].values).all()
    cold = healpy.read_map(simulated / "truth.fits", field=["COLD"], nest=True)
    assert np.std((from_files["maps/cold"] - cold) / from_files["maps/cold_rms"]) < 1.2


def test_ranges_say_what_the_grid_resolves(run):
    def status(*scans):
        best = run("grid=single", *scans)["grid_best"].to_dataset()
        return best.sel(parameter="cold_T")

    fine = status("grid.scans.a.cold.T=${linspace:10.99,11.01,41}")
    assert fine["range_status"] == "resolved"
    assert fine["range_low"] < 11 < fine["range_high"]
    assert status("grid.scans.a.cold.T=[10,11,12]")["range_status"] == "unresolved"
    assert status("grid.scans.a.cold.T=[11.5,12]")["range_status"] == "edge"
    assert (
        status("grid.scans.a.cold.T=[10,12]", "grid.scans.b.hot.T=[29,30]")["range_status"]
        == "elsewhere"
    )


def test_best_point_is_physical_unless_none_is(run):
    scan = ("grid=single", "grid.polish=false", "grid.scans.a.cold.T=[11,11.5]")
    some, none = (run(*scan, f"model.physical.min_T={limit}") for limit in (11.2, 12))
    assert some["best/cold_T"] == 11.5
    assert any("unphysical point fits better" in text for text in findings_of(some).cautions)
    assert none["best/cold_T"] == 11
    assert any("No point is physical" in text for text in findings_of(none).cautions)


def test_a_degenerate_point_is_never_the_best(run):
    tree = run("grid=single", "model.components.hot.beta=1.85", "grid.scans.a.hot.T=[11,30]")
    assert np.isnan(tree["scans/a/chi2"][0])
    assert tree["grid_best/hot_T"] == 30
    assert np.isfinite(tree["best/chi2"])
    assert any("cannot tell apart" in text for text in findings_of(tree).cautions)


def test_without_hi_positivity_is_not_judged(run, simulated):
    tree = run(
        "dataset=simulated", "~dataset.maps.hi", "grid=single", config_dir=simulated / "conf"
    )
    assert np.isnan(tree["best/negative_fraction"]).all()
    assert any(
        "Positivity was not judged for cold, hot" in text for text in findings_of(tree).cautions
    )


def test_kept_maps(run):
    tree = run(*SMALL_PLANE, "grid.keep.points=[{cold_T:11}]", "grid.keep.nside=4")
    kept = tree["kept/cold/hot"]
    assert np.isfinite(kept).all("pixel").values.tolist() == [[False] * 2, [True] * 2, [False] * 2]
    expected = tree["maps/hot"].values.reshape(192, -1).mean(axis=1)
    np.testing.assert_allclose(kept.sel(cold_T=11, cold_beta=1.85), expected, atol=1e-3)
    assert np.isfinite(run(*SMALL_PLANE, "grid.keep.points=all")["kept/cold/cmb"]).all()


def test_a_failed_run_resumes_to_the_same_bits(run, tmp_path, monkeypatch):
    fit, calls = Problem.fit_points, []

    def failing(self, vectors, *rest, **options):
        calls.extend(map(self.sky.parameters.named, vectors))
        if len(calls) == 4:
            raise MemoryError
        return fit(self, vectors, *rest, **options)

    monkeypatch.setattr(Problem, "fit_points", failing)
    with pytest.raises(MemoryError):
        run(*SMALL_PLANE, f"output={tmp_path}")
    partial = dustsep.open_result(tmp_path)
    assert partial.attrs["status"] == "failed"
    assert partial["scans/cold/done"].sum() == np.isfinite(partial["scans/cold/chi2"]).sum() == 3
    run("task=report", f"output={tmp_path}")
    assert "3 of 6 points are not fitted yet" in (tmp_path / "report.html").read_text()
    resumed = run(*SMALL_PLANE, f"output={tmp_path}")
    assert [each["cold_T"] for each in calls[4:7]] == [11, 12, 12]
    assert_same_bits(resumed, run(*SMALL_PLANE))


def test_a_finished_run_is_left_alone(run, tmp_path):
    run("grid=single", f"output={tmp_path}")
    before = snapshot(tmp_path)
    run("grid=single", f"output={tmp_path}", "threads=2")
    with pytest.raises(dustsep.UserError, match=r"mask\.sky_fraction was 0\.99 and is now 1\.0"):
        run("grid=single", f"output={tmp_path}", "mask=full")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=single"],
        [
            "grid=single",
            "grid.scans.a={cold:{T:[12,10,11],beta:[1.8,1.85]},hot:{T:[29,30]},near:{scale:1}}",
        ],
        ["grid=single", "dataset.nside=4", "sampler.map_draws=0", "mask=cosmoglobe"],
    ],
)
def test_other_shapes_reach_the_report(run, tmp_path, overrides):
    assert run(*overrides, "report=true", f"output={tmp_path}").attrs["status"] == "complete"
    assert "data:image/png" in (tmp_path / "report.html").read_text()
