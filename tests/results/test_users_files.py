"""dustsep replaces or deletes only what it wrote."""

import shutil

import pytest
import zarr
from astropy.io import fits
from helpers import snapshot

from dustsep.app.cli import main
from dustsep.results.ownership import LEDGER_NAME
from dustsep.results.store import stored_attributes
from dustsep.workflows import simulation
from dustsep.workflows.components import grid_search

SKY = "dataset.nside=4"
FIT = (SKY, "model=single", "grid=single", "dataset.use_low_resolution=false", "sampler.draws=10")
MIXTURE = ("dataset.nside=8", "model=mixture", "model.pairs=[[ghz857,ghz353]]")
SWEEP = ("-m", *FIT, "report=false", "seed=1,2")
PREDICT = ("task=predict", "predict.bands.mine.frequency_ghz=280")
WORKING_FILES = (
    ".checkpoints/0.done",
    ".checkpoints/next",
    ".discarded/zarr.json",
    "result.zarr/zarr.json",
    "result.zarr/maps/a.partial",
)


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}")


@pytest.fixture(scope="module")
def written(tmp_path_factory, run, cache):
    """A run with all its products, and a sweep. Tests must not change them."""
    folder = tmp_path_factory.mktemp("written")
    for job in ((*FIT, "report=true"), ("task=export",), PREDICT):
        run(*job, f"output={folder}/run")
    assert main([*SWEEP, cache, "threads=1", f"output={folder}/sweep"]) == 0
    return folder


@pytest.fixture
def copied(written, tmp_path):
    return shutil.copytree(written, tmp_path, dirs_exist_ok=True)


def assert_refused(cli, folder, *job, naming):
    """The job ends with one line, has changed nothing, and has prepared no dataset."""
    before = snapshot(folder)
    status, _, errors = cli(*job, f"output={folder}", f"cache_dir={folder.parent}/unused")
    assert (status, errors.count("\n")) == (2, 1), errors
    assert naming in errors
    assert snapshot(folder) == before
    assert not (folder.parent / "unused").exists()


def test_no_task_changes_a_folder_with_files_of_every_name(cli, written, simulated, tmp_path):
    names = {
        path.relative_to(folder)
        for folder in (written / "run", written / "sweep", simulated)
        for path in snapshot(folder)
    }
    assert {"report.html", "sweep.csv", "export/maps/dust.fits", "predicted/mine.fits"} < set(
        map(str, names)
    )
    plant(tmp_path / "mine", {*names, *WORKING_FILES})
    before = snapshot(tmp_path / "mine")
    refused = [FIT, (*FIT, "report=false"), MIXTURE, SWEEP, (*SWEEP, "--only", "1"), PREDICT]
    refused += [(SKY, f"task={task}") for task in ("check", "simulate", "report", "export")]
    for job in refused:
        assert_refused(cli, tmp_path / "mine", *job, naming="mine")
    for task in ("prepare", "fetch"):
        cli(SKY, f"task={task}", "output=mine")
    assert snapshot(tmp_path / "mine") == before


@pytest.mark.parametrize(
    ("job", "name"),
    [
        *((FIT, name) for name in ("report.html", "figures", "figures/masks.png", LEDGER_NAME)),
        *((FIT, name) for name in (".checkpoints/0.done", ".discarded/a", "result.zarr/.zgroup")),
        (MIXTURE, "result.zarr"),
        *((SWEEP, name) for name in ("sweep.csv", "report.html", "figures/sweep.png")),
        (SWEEP, "1/.checkpoints/0.done"),
    ],
)
def test_one_file_in_the_way_stops_a_fit_before_any_work(cli, tmp_path, job, name):
    plant(tmp_path / "mine", [name])
    assert_refused(cli, tmp_path / "mine", *job, naming=name.removeprefix("1/").split("/")[0])


@pytest.mark.parametrize("attributes", [{}, {"format_version": 1, "status": "running"}])
def test_another_programs_store_is_left_alone(cli, tmp_path, attributes):
    zarr.create_group(tmp_path / "mine/result.zarr", attributes=attributes)
    assert_refused(cli, tmp_path / "mine", *FIT, naming="result.zarr, which dustsep did not write")


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.parametrize(
    ("job", "name"),
    [
        (FIT, "run/report.html"),
        (("task=report",), "run/figures/masks.png"),
        (("task=export",), "run/export/maps/dust.fits"),
        (("task=export",), "run/export/best/band.csv"),
        (("task=export",), "run/export/posterior/chains.h5"),
        (PREDICT, "run/predicted/mine.fits"),
        (("task=report",), "sweep/sweep.csv"),
        (("task=report",), "sweep/figures/sweep.png"),
    ],
)
def test_a_file_put_in_the_place_of_a_product_is_kept(cli, copied, job, name, has_ledger):
    folder, _, own_name = name.partition("/")
    assert (copied / name).exists()
    plant(copied, [name])
    if not has_ledger:
        (copied / folder / LEDGER_NAME).unlink()
    assert_refused(cli, copied / folder, *job, naming=own_name)


@pytest.mark.parametrize("has_ledger", [True, False])
def test_an_exported_map_that_the_user_edited_is_kept(cli, copied, has_ledger):
    with fits.open(copied / "run/export/maps/dust.fits", mode="update") as hdus:
        hdus[1].data["DUST"][0] = 0
    if not has_ledger:
        (copied / "run" / LEDGER_NAME).unlink()
    assert_refused(cli, copied / "run", "task=export", naming="export/maps/dust.fits")


@pytest.mark.parametrize("has_ledger", [True, False])
def test_its_own_files_are_replaced_among_the_users(cli, copied, has_ledger):
    """Earlier releases kept no ledger."""
    others = ["run/figures/paper.png", "run/export/maps/notes.txt", "run/.checkpoints/0.done"]
    plant(copied, [*others, "run/export/maps/.dust.fits.dustsep.partial"])
    for ledger in () if has_ledger else list(copied.rglob(LEDGER_NAME)):
        ledger.unlink()
    for job in (FIT, ("task=export",), (*PREDICT, "predict.bands.mine.unit=uK_RJ")):
        assert cli(*job, "output=run")[::2] == (0, "")
    assert cli(*SWEEP, "output=sweep")[::2] == (0, "")
    assert fits.getval(copied / "run/predicted/mine.fits", "TUNIT1", 1) == "uK_RJ"
    assert all((copied / name).read_text() == f"my own {name}" for name in others)
    assert not list(copied.rglob("*.partial"))


def test_a_single_run_and_a_sweep_keep_out_of_each_others_folders(cli, copied):
    assert_refused(cli, copied / "sweep", *FIT, "report=false", naming="holds a sweep")
    assert_refused(cli, copied / "run", *SWEEP, naming="holds a single run")


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_resumed_run_removes_only_its_own_working_files(cli, monkeypatch, tmp_path):
    job, folder = (*FIT, "report=false"), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(grid_search, "fit_components", interrupt)
        assert cli(*job, "output=run")[0] == 130
    plant(folder, [".discarded/notes.txt"])
    assert_refused(cli, folder, *job, naming=".discarded")
    shutil.rmtree(folder / ".discarded")
    mine = [".checkpoints/notes.txt", "result.zarr/notes.partial", "report.html"]
    plant(folder, [*mine, ".discarded/chi2/c/0", ".checkpoints/next"])
    assert cli(*job, "output=run")[0] == 0
    assert stored_attributes(folder)["status"] == "complete"
    assert all((folder / name).read_text() == f"my own {name}" for name in mine)
    assert not any((folder / name).exists() for name in (".discarded", ".checkpoints/next"))


def test_a_resumed_simulation_keeps_a_file_that_came_meanwhile(cli, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(simulation, "_write_truth", interrupt)
        assert cli(SKY, "task=simulate", "output=sky")[0] == 130
    plant(tmp_path / "sky", ["truth.json"])
    assert_refused(cli, tmp_path / "sky", SKY, "task=simulate", naming="truth.json")
