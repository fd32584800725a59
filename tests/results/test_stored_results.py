"""Results that earlier releases wrote. The archives in `stored/` never change."""

import shutil
from pathlib import Path

import pytest
import zarr
from astropy.io import fits
from helpers import assert_same_bits, snapshot

import dustsep
from dustsep.results.known_faults import known_faults
from dustsep.results.store import read_result, stored_attributes

ARCHIVES = {"0.1.0": "format-1.tar.xz", "0.2.0": "format-1-0.2.0.tar.xz"}

FEW_DRAWS = "dataset.nside=4 sampler.draws=10 sampler.chains=1 sampler.map_draws=1"
SMALL_GRID = f"{FEW_DRAWS} grid.around_model.plane_points=2 grid.around_model.line_points=2"
ONE_PAIR = (
    "model=mixture dataset.nside=8 model.pairs=[[ghz857,ghz353]] "
    "model.compare=[{populations:1}] model.spectra=null sampler.draws=20 sampler.chains=2"
)
RUNS = {
    ("0.1.0", "components"): f"{FEW_DRAWS} model=single dataset.use_low_resolution=false "
    "grid.around_model.plane_points=2",
    ("0.1.0", "mixture"): ONE_PAIR,
    ("0.1.0", "multiband"): "model=multiband dataset.nside=8 model.bands=[ghz857,ghz545,ghz353] "
    "sampler.draws=20 sampler.chains=2",
    ("0.2.0", "hotcold"): SMALL_GRID,
    ("0.2.0", "joint"): f"{FEW_DRAWS} sampler=joint sampler.warmup=20 sampler.rms_draws=2",
    ("0.2.0", "refine"): f"{FEW_DRAWS} grid=refine grid.refine.wide_points=2 "
    "grid.refine.max_rounds=2 grid.refine.dense.plane_points=3 grid.refine.dense.line_points=3",
    ("0.2.0", "moments"): f"{SMALL_GRID} sampler=moments sampler.recomputed=2",
    ("0.2.0", "cg"): f"{SMALL_GRID} sampler=cg model=single dataset.use_low_resolution=false",
    ("0.2.0", "mixture"): ONE_PAIR,
}


def unpack(release, name, folder):
    """One run of a release's archive; the path of its store."""
    shutil.unpack_archive(
        Path(__file__).parent / "stored" / ARCHIVES[release],
        folder,
        filter=lambda member, _: member if Path(member.name).parts[0] == name else None,
    )
    return folder / name / "result.zarr"


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_it_opens_whole_and_its_command_finds_it_complete(cli, tmp_path, release, name):
    store = unpack(release, name, tmp_path)
    before = snapshot(store)
    with pytest.warns(UserWarning, match="from before dustsep") as warned:
        tree = dustsep.open_result(store)
    faults = known_faults(tree)
    assert len(warned) == len(faults) == (2 if "best" in tree.children else 1)
    assert tree.attrs["versions"]["dustsep"] == release
    read = {
        Path(node.path[1:], key): variable.values
        for node in tree.subtree
        for key, variable in node.variables.items()
    }
    assert set(read) >= {path.parent.relative_to(store) for path in store.rglob("c")}
    status, output, errors = cli(*RUNS[release, name].split(), f"output={name}")
    assert all(fault in output + errors for fault in faults)
    if name == "mixture":  # its command now asks for another likelihood
        assert (status, "model.scatter was constant" in errors) == (2, True)
        assert cli("task=report", f"output={name}")[::2] == (0, "")
    else:
        assert (status, errors, "already holds this run" in output) == (0, "", True)
    page = (tmp_path / name / "report.html").read_text()
    assert "Findings" in page
    assert ("from before dustsep 0.3.0" in page) == ("best" in tree.children)
    assert ("/single_dust are from before dustsep 0.4.0" in page) == ("best" in tree.children)
    assert ("mixture is from before dustsep 0.4.0" in page) == ("best" not in tree.children)
    status, output, errors = cli("task=export", f"output={name}")
    assert (status, errors, faults[0] in output) == (0, "", True)
    exported = next((tmp_path / name).glob("export/**/*.fits"))
    assert fits.getval(exported, "FAULTS", 1) == " ".join(faults)
    assert snapshot(store) == before


@pytest.mark.parametrize(("name", "fault"), [("mixture", "0.4.0"), ("hotcold", "0.3.0")])
def test_a_later_version_on_its_label_hides_no_fault(tmp_path, name, fault):
    store = unpack("0.2.0", name, tmp_path)
    zarr.open_group(store).update_attributes({"versions": {"dustsep": "0.10.0"}})
    assert f"before dustsep {fault}" in known_faults(read_result(store))[0]


def test_a_fault_is_told_only_of_the_releases_that_had_it(run):
    tree = run(*FEW_DRAWS.split(), "model=single", "grid=single")
    assert known_faults(tree) == []
    tree.attrs["versions"] = {"dustsep": "0.3.0"}
    (fault,) = known_faults(tree)
    assert "/single_dust" in fault


def test_a_sweep_marks_a_run_with_a_known_fault(cli, tmp_path):
    unpack("0.2.0", "mixture", tmp_path / "sweep").parent.rename(tmp_path / "sweep/0")
    assert "Run 0: This mixture is from before" in cli("task=report", "output=sweep")[1]
    assert "known fault" in (tmp_path / "sweep/sweep.csv").read_text()


def test_it_is_not_taken_for_the_fit_of_a_faulty_sky(cli, tmp_path):
    unpack("0.2.0", "hotcold", tmp_path)
    status, _, errors = cli(*SMALL_GRID.split(), "dataset.faults.cib=1", "output=hotcold")
    assert (status, "dataset.faults.cib was not set" in errors) == (2, True)


def test_an_unfinished_run_reports_and_exports(cli, tmp_path):
    store = unpack("0.2.0", "unfinished", tmp_path)
    before = snapshot(store)
    assert cli("task=report", "output=unfinished")[::2] == (0, "")
    assert "points are not fitted yet" in (store.parent / "report.html").read_text()
    assert cli("task=export", "output=unfinished")[::2] == (0, "")
    assert list(store.parent.glob("export/**/*.csv"))
    assert snapshot(store) == before


def test_its_command_finishes_an_unfinished_run_as_a_fresh_one(cli, run, tmp_path):
    store = unpack("0.2.0", "unfinished", tmp_path)
    points = read_result(store)["scans"].load()
    status, output, errors = cli(*SMALL_GRID.split(), "output=unfinished", "report=false")
    assert (status, errors) == (0, "")
    assert "kept in unfinished/unfinished-0.2.0" in output
    aside = store.parent / "unfinished-0.2.0"
    assert stored_attributes(aside)["versions"]["dustsep"] == "0.2.0"
    assert read_result(aside)["scans"].identical(points)
    assert_same_bits(dustsep.open_result(store), run(*SMALL_GRID.split()))
