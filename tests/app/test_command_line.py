"""Composition, sweeps, and one clear message for each mistake."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import healpy
import numpy as np
import pytest
import yaml
from astropy.io import fits
from helpers import configured, snapshot

import dustsep


def test_help_lists_the_groups():
    script = Path(sys.executable).with_name("dustsep")
    shown = subprocess.run([script, "--help"], capture_output=True, text=True, check=True).stdout
    assert "cosmoglobe" in shown


def test_a_locale_without_greek_still_gives_the_findings(cache, tmp_path):
    job = ["model=single", "grid=single", "dataset.nside=4", "report=false", "output=run", cache]
    done = subprocess.run(
        [sys.executable, "-m", "dustsep", *job],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        cwd=tmp_path,
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"degrees of freedom" in done.stdout


def test_cfg_shows_the_papers_planes_and_lines(cli):
    scans = yaml.safe_load(cli("--cfg", "job", "grid=dense", "~grid.scans.halpha")[1])["grid"][
        "scans"
    ]
    assert list(scans) == ["cold", "hot", "near", "near_scale", "halpha_scale"]
    assert scans["cold"]["cold"]["T"][10] == 11


def test_scans_follow_the_model_and_can_be_overridden():
    config, _ = configured(
        "~model.components.halpha",
        "model.components.hot.T=25",
        "grid.scans.cold.cold.T=${linspace:8,16,17}",
    )
    assert list(config.grid.scans) == ["cold", "hot", "near", "near_scale"]
    assert config.grid.scans["hot"]["hot"]["T"] == (20, 22.5, 25, 27.5, 30)
    assert config.grid.scans["cold"]["cold"]["T"] == tuple(np.arange(8, 16.1, 0.5))


@pytest.mark.parametrize("path", ["1.10", "~/résumé 2", "a,b", "it's\\", "007", "a=b(c)"])
def test_paths_stay_as_typed(path):
    assert configured(f"output={path}")[0].output == path


def test_users_files_win_and_extend(tmp_path):
    files = {
        "mask/sky99.yaml": "sky_fraction: 0.9",
        "dataset/mine.yaml": "defaults: [sim, _self_]\nnside: 8",
        "model/own.yaml": "components: {dust: {sed: mbb, T: 20, beta: 1.5}}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    overrides = ("dataset=mine", "model=own", "dataset.bands.hfi545_1.gain=fit")
    config, _ = configured(*overrides, config_dirs=[tmp_path])
    assert (config.mask.sky_fraction, config.dataset.nside, len(config.dataset.bands)) == (
        0.9,
        8,
        40,
    )
    assert list(config.model.components) == ["dust"]
    assert config.dataset.bands["hfi545_1"].gain == "fit"


def test_sweep_numbers_its_folders(cli, tmp_path):
    small = ("dataset.nside=8", "grid=single", "report=false")
    assert cli("-m", *small, "mask=full,sky99", "seed=range(1,3)", "output=sweep")[0] == 0
    configs = [dustsep.open_result(tmp_path / "sweep" / str(n)).attrs["config"] for n in range(4)]
    assert [(c["mask"]["sky_fraction"], c["seed"]) for c in configs] == [
        (1, 1),
        (1, 2),
        (0.99, 1),
        (0.99, 2),
    ]


def test_check_fits_nothing(cli, tmp_path):
    status, output, _ = cli("task=check", "dataset.nside=8")
    assert status == 0
    assert all(
        text in output
        for text in ("hfi857_4", "intensity", "105 distinct points", "Memory", "Time")
    )
    assert not list(tmp_path.iterdir())


SIX_BANDS = [
    f"~dataset.bands.{name}" for name in configured()[0].dataset.bands if not name.endswith("_1")
]
ALL_GAINS = [f"dataset.bands.{name}.gain=fit" for name in configured()[0].dataset.bands]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["dataset.bands.hfi100_2.map.file=gone.fits"],
            "dataset.bands.hfi100_2.map.file: the file",
        ),
        (["dataset.nsde=8"], "unknown key dataset.nsde. Did you mean nside?"),
        (["+model.components.cold.temperature=8"], "unknown key model.components.cold.temperature"),
        (["+colour=red"], "unknown key colour"),
        (["mask=sky98"], "there is no mask 'sky98'"),
        (["mask=file"], "mask.file has no value"),
        (["dataset.nside=24"], "dataset.nside = 24: must be a power of two"),
        (["dataset.nside=32"], "would invent information"),
        (["dataset.bands.hfi100_1.gain=free"], "must be `fit` or a number"),
        (["dataset.bands.hfi100_1.map={file:no_unit.fits,column:0}"], "states no unit"),
        (["dataset.bands.hfi100_1.noise.column=I_STOKES"], "not that of `kind: variance`"),
        (["~dataset.maps.near"], "needs the template `near`"),
        (["dataset.maps.freefree.unit=K_RJ"], "Give its `factor`"),
        (["dataset.maps.hi.factor=1e20"], "it must be in 1e20"),
        (["mask=file", "mask.file=files/empty.fits"], "the mask keeps no pixel"),
        (SIX_BANDS, "6 bands cannot test a model with 6 free components"),
        (ALL_GAINS, "leaves the overall scale free"),
        (["model.components.hot={T:11,beta:1.85}"], "cannot tell cold and hot apart"),
        (["model.components.co10.frequency_ghz=5"], "no band sees the component co10"),
        (["grid.scans.a.warm.T=[1]"], "the model has no such component"),
        (["grid.scans.a.cold.scale=[1]"], "no such parameter"),
        (["grid.scans.a.cold.T=[0,11]"], "has the value 0"),
        (
            ["grid.scans.a.cold={T:'${linspace:9,12,2000}',beta:'${linspace:1,2,2000}'}"],
            "the limit is",
        ),
        (["grid=refine", "grid.keep.scans=[warm]"], "there is no scan warm"),
        (["seed=1,2"], "Add -m"),
        (["seed=[1"], "cannot read"),
    ],
)
def test_a_mistake_gives_one_message_and_touches_nothing(
    cli, run, simulated, tmp_path, overrides, message
):
    shutil.copytree(simulated, tmp_path / "files")
    for name in ("no_unit.fits", "empty.fits"):
        healpy.write_map(tmp_path / "files" / name, np.zeros(3072), coord="G", dtype=float)
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    dataset = ("--config-dir", "files/conf", "dataset=simulated", "dataset.root=files")
    status, output, errors = cli(*dataset, "output=earlier", *overrides)
    assert (status, output) == (2, "")
    assert message in errors
    assert errors.count("\n") == 1
    assert snapshot(tmp_path) == before


def test_a_gain_that_one_band_alone_sets_is_refused(cli):
    horns = [f"~dataset.bands.hfi100_{horn}" for horn in (2, 3, 4)]
    alone = ["dataset.bands.hfi100_1.gain=fit", "model.components.co10.frequency_ghz=90"]
    status, _, errors = cli("dataset.nside=8", *horns, *alone)
    assert status == 2
    assert "cannot constrain hfi100_1.gain" in errors


def test_a_changed_file_meets_no_stale_cache_or_result(run, simulated, tmp_path):
    shutil.copytree(simulated, tmp_path / "files")

    def fit(folder):
        overrides = ("dataset=simulated", f"dataset.root={tmp_path}/files", "grid=single")
        return run(*overrides, f"output={tmp_path / folder}", config_dir=simulated / "conf")

    before = fit("a")["best/monopole"].sel(band="hfi545_2").item()
    with fits.open(tmp_path / "files/maps/bands_hfi545_2.fits", mode="update") as hdus:
        hdus[1].data["I_STOKES"] += 1
    assert fit("b")["best/monopole"].sel(band="hfi545_2") - before == pytest.approx(1, abs=1e-4)
    with pytest.raises(dustsep.UserError, match=r"hfi545_2\.map\.file has changed"):
        fit("a")
