"""Results that earlier releases wrote. The archives in `stored/` never change."""

import shutil
from pathlib import Path

import pytest
from helpers import assert_same_bits, snapshot

import dustsep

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
    before, tree = snapshot(store), dustsep.open_result(store)
    assert tree.attrs["versions"]["dustsep"] == release
    read = {
        Path(node.path[1:], key): variable.values
        for node in tree.subtree
        for key, variable in node.variables.items()
    }
    assert set(read) >= {path.parent.relative_to(store) for path in store.rglob("c")}
    status, output, errors = cli(*RUNS[release, name].split(), f"output={name}")
    if name == "mixture":  # its command now asks for another likelihood
        assert (status, "model.scatter was constant" in errors) == (2, True)
        assert cli("task=report", f"output={name}")[::2] == (0, "")
    else:
        assert (status, errors, "already holds this run" in output) == (0, "", True)
    page = (tmp_path / name / "report.html").read_text()
    assert "Findings" in page
    assert ("from before dustsep 0.3.0" in page) == ("best" in tree.children)
    assert ("before dustsep 0.4.0" in page) == ("best" not in tree.children)
    assert cli("task=export", f"output={name}")[::2] == (0, "")
    assert snapshot(store) == before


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
    status, output, errors = cli(*SMALL_GRID.split(), "output=unfinished", "report=false")
    assert (status, errors) == (0, "")
    assert "Resuming with" not in output  # its points have no chains, so they are all fitted again
    assert_same_bits(dustsep.open_result(store), run(*SMALL_GRID.split()))
