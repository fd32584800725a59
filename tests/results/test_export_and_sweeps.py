import csv

import h5py
import healpy
import numpy as np
import pytest
import zarr
from astropy.io import fits
from helpers import launch, needs_mpi

import dustsep
from dustsep.results.export import write_csv
from dustsep.sky.map_writing import write_maps


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_exported_files_hold_the_result(cli, tmp_path):
    cli("dataset.nside=8", "grid.around_model.plane_points=3", "report=false", "output=run")
    assert cli("task=export", "output=run")[0] == 0
    tree, folder = dustsep.open_result(tmp_path / "run"), tmp_path / "run/export"
    values, header = healpy.read_map(folder / "maps/cold.fits", nest=True, h=True)
    np.testing.assert_array_equal(values, tree["maps/cold"])
    assert [dict(header)[key] for key in ("TUNIT1", "COORDSYS", "NSIDE")] == ["uK_RJ", "G", 8]
    header = healpy.read_map(folder / "residuals/residual_band-hfi857_1.fits", h=True)[1]
    assert dict(header)["TUNIT1"] == "MJy/sr"
    for row in rows(folder / "scans/cold/cold_T_cold_beta.csv"):
        at = {"cold_T": float(row["cold_T [K]"]), "cold_beta": float(row["cold_beta"])}
        assert float(row["chi2"]) == tree["scans/cold/chi2"].sel(at)
    with h5py.File(folder / "posterior/chains.h5") as file:
        np.testing.assert_array_equal(file["gain"], tree["posterior/gain"])
        assert list(file["band"].asstr()) == list(tree["best/band"].values)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_maps_header_gives_its_beam_law_and_unit(cli, tmp_path):
    job = ("dataset.nside=8", "grid=single", "grid.scans.a.cold.T=[10,12]", "report=false")
    few = ("sampler=joint", "sampler.draws=10", "sampler.warmup=10", "sampler.parameters=[cold_T]")
    assert cli(*job, *few, "grid.keep.points=all", "sampler.map_draws=2", "output=run")[0] == 0
    store = zarr.open_group(tmp_path / "run/result.zarr", use_consolidated=False)
    store["maps"].attrs["fwhm_arcmin"] = 90.0
    zarr.consolidate_metadata(store.store)
    assert cli("task=export", "output=run")[::2] == (0, "")
    tree, folder = dustsep.open_result(tmp_path / "run"), tmp_path / "run/export"

    def cards(name, *keys):
        return [fits.getheader(folder / f"{name}.fits", 1).get(key) for key in keys]

    law = ("SED", "NU_REF", "SED_T", "SED_BETA")
    best = [pytest.approx(tree[f"best/cold_{key}"].item()) for key in ("T", "beta")]
    assert cards("maps/cold", "FWHM", *law) == [1.5, "mbb", 545, *best]
    assert cards("maps/cold_rms", *law) == ["mbb", 545, *best]
    assert cards("maps/co10", *law) == ["line", 115.2712018, None, None]
    assert cards("maps/chi2", "SED", "TUNIT1") == [None, None]
    assert cards("kept/a/cold_cold_T-12.0", *law) == ["mbb", 545, 12, 1.85]
    drawn = tree["posterior/cold_T"].isel(chain=1, draw=0).item()
    assert cards("map_draws/cold_draw-1", "SED_T") == [pytest.approx(drawn, rel=1e-12)]
    assert cards("dust/tracer_map_tracer-hi", "TUNIT1") == [None]


@pytest.mark.parametrize(
    ("unit", "written"),
    [("µK", "uK"), ("(μK_CMB)²", "(uK_CMB)^2"), ("10²⁰ cm⁻²", "10^20 cm^-2"), ("Å", None)],
)
def test_a_header_is_written_in_ascii(tmp_path, unit, written):
    write_maps(tmp_path / "a.fits", {"Hα": (np.zeros(12), unit)}, {"SED_NU_PEAK": 2, "SED": "é"})
    header = fits.getheader(tmp_path / "a.fits", 1)
    assert [header.get(key) for key in ("TUNIT1", "SED_NU_PEAK")] == [written, 2]


def test_a_sweep_shows_which_fits_did_not_converge(cli, tmp_path):
    job = ("dataset.nside=4", "model=single", "grid=single", "sampler=joint", "report=false")
    status, output, _ = cli("-m", *job, "sampler.draws=10,1000", "output=sweep")
    assert (status, "Run 0: The fit did not converge" in output) == (0, True)
    statuses = [row["status"] for row in rows(tmp_path / "sweep/sweep.csv")]
    assert statuses == ["not converged", "complete"]


def test_text_is_no_formula_and_no_path(cli, tmp_path):
    table = write_csv(tmp_path / "t.csv", ["a", "b"], [["=1+1", -1.5], ['x,"y"', "@z"]])
    assert rows(table) == [{"a": "'=1+1", "b": "-1.5"}, {"a": 'x,"y"', "b": "'@z"}]
    (tmp_path / "mine/grid").mkdir(parents=True)
    (tmp_path / "mine/grid/out.yaml").write_text("scans: {../../up: {cold: {T: [11]}}}")
    assert cli("--config-dir", "mine", "grid=out")[0] == 2


@needs_mpi
def test_a_sweep_on_ranks_is_compared_and_one_run_of_it_can_be_done_alone(tmp_path, cache, cli):
    job = ("-m", "dataset.nside=8", "grid=single", "report=false", "model.components.cold.T=11,12")
    done = launch(2, *job, cache, f"output={tmp_path}/all")
    assert (done.returncode, done.stderr) == (0, "")
    table = rows(tmp_path / "all/sweep.csv")
    assert [row["settings"] for row in table] == [
        f"model.components.cold.T={t}.0" for t in (11, 12)
    ]
    assert float(table[0]["reduced χ²"]) == pytest.approx(1, abs=0.05)
    assert (tmp_path / "all/figures/sweep.png").exists()
    assert cli(*job, "--only", "1", "output=one")[0] == cli("task=report", "output=one")[0] == 0
    assert [row["reduced χ²"] for row in rows(tmp_path / "one/sweep.csv")] == [
        table[1]["reduced χ²"]
    ]


@pytest.mark.slow
def test_a_grid_of_100000_points_makes_few_files(cli, tmp_path):
    axes = "{T:'${linspace:10,12,317}',beta:'${linspace:1.7,2,317}'}"
    job = ("dataset.nside=8", "grid=single", "sampler=moments", f"grid.scans.big.cold={axes}")
    assert cli(*job, "output=run")[0] == 0
    assert dustsep.open_result(tmp_path / "run")["scans/big/done"].sum() > 100_000
    assert sum(path.is_file() for path in (tmp_path / "run").rglob("*")) < 1000
    assert "the limit is 5,000" in cli(*job, "grid.keep.points=all")[2]
