"""Both Planck presets, from `task=fetch` to the report, against mock files on a loopback server."""

import hashlib
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import mock_archives
import numpy as np
import pytest
from helpers import coarser, configured

import dustsep
from dustsep.model.instrument import Instrument
from dustsep.sky import harmonics
from dustsep.workflows.preparation import prepare

# Tables 2 and 3 of the hot/cold paper.
GAINS = {"hfi545_1": 0.99145, "hfi545_2": 1.00487, "hfi545_4": 1.00830}
DIVISORS = {
    100: [1.414] * 4,
    143: [1.85, 2.1, 2.03, 1.88, 1.68, 1.6, 1.75],
    217: [1.414] * 4 + [1.0] * 4,
    353: [1.0, 1.0, 1.414, 1.414, 1.414, 1.414, 1.0, 1.0],
    545: [3.2, 3.25, None, 3.05],
    857: [9.8, 10.6, 10.3, 8.0],
}
DIVISORS = {
    f"hfi{ghz}_{horn}": value
    for ghz, row in DIVISORS.items()
    for horn, value in enumerate(row, 1)
    if value
}
CHECKED = {
    "rimo": "HFI_RIMO_R3.00.fits",
    "sources": "HFI_Mask_PointSrc*",
    "masks": "HFI_Mask_GalPlane*",
    "edenhofer": "mean_and_std_healpix.fits",
}


class Archive(SimpleHTTPRequestHandler):
    cut_short = ()

    def copyfile(self, source, output):
        output.write(source.read(1000 if self.path.endswith(self.cut_short) else -1))

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves `tmp_path/archive`, and gives the overrides that point a preset at it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Archive, directory=tmp_path / "archive"))
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def serve(preset, *more):
        overrides = [
            f"dataset={preset}",
            f"dataset.root={tmp_path}/files",
            "dataset.nside=16",
            *more,
        ]
        for name in ("irsa", "pla", "pla_documents", "lambda", "zenodo"):
            overrides.append(
                f"dataset.variables.{name}=http://127.0.0.1:{server.server_port}/{name}/"
            )
        for key, pattern in CHECKED.items():
            for path in (tmp_path / "archive").rglob(pattern):
                overrides.append(
                    f"dataset.variables.{key}_checksum=md5:{hashlib.md5(path.read_bytes()).hexdigest()}"
                )
        dataset = configured(*overrides)[0].dataset
        urls = [part.url for part in dataset.parts().values() if part.url]
        assert all(url.startswith("http://127.0.0.1:") for url in urls)
        return overrides

    yield serve
    server.shutdown()
    server.server_close()


def forbid_network(monkeypatch):
    monkeypatch.setattr(
        socket.socket, "connect", lambda *_: pytest.fail("only task=fetch may connect")
    )


def test_the_two_papers_scale_their_noise_in_opposite_directions():
    pr3, pr4 = (configured(f"dataset=planck_{name}")[0].dataset.bands for name in ("pr3", "pr4"))
    assert [band.noise.scale for band in pr3.values()] == [1, 1, 1, 1, 1.5, 1.5, 1]
    assert (pr3["iras100"].noise.rms, pr3["iras100"].noise.at_nside) == (0.105, 128)
    horns = {name: band for name, band in pr4.items() if not band.nside}
    assert {name: 1 / band.noise.scale for name, band in horns.items()} == pytest.approx(DIVISORS)
    assert {name: band.gain for name, band in horns.items() if band.gain != 1} == GAINS | {
        f"hfi857_{n}": "fit" for n in "1234"
    }
    assert [int(band.frequency_ghz) for band in pr4.values() if band.nside] == [
        857,
        1251,
        1809,
        2081,
        2135,
        2802,
    ]


def test_planck_pr3(cli, serve, tmp_path, monkeypatch, cache):
    sky = mock_archives.write_pr3(tmp_path / "archive")
    preset = serve("planck_pr3")
    status, _, errors = cli(*preset, "model=mixture", "task=check")
    assert (status, errors.count("task=fetch gets it")) == (2, 11)

    status, output, _ = cli(*preset, "task=fetch")
    total = sum(path.stat().st_size for path in (tmp_path / "files").iterdir())
    assert status == 0
    assert f"{total / 1e6:.1f} MB" in output.splitlines()[0]
    assert "iras100_bandpass.txt" in output.partition("can do without")[2]
    assert "Downloading" not in cli(*preset, "task=fetch")[1]

    forbid_network(monkeypatch)
    assert "9.659′ → 10′" in cli(*preset, "model=mixture", "task=check")[1]
    assert (
        cli(
            *preset,
            "+experiment=spectra",
            "dataset.nside=32",
            "sampler.draws=200",
            "output=mixture",
        )[0]
        == 0
    )
    tree = dustsep.open_result(tmp_path / "mixture")
    assert tree["mixture/ghz857_x_ghz353/ml_slope"].values == pytest.approx(
        [0.091, 0.108], rel=0.05
    )
    assert 0 < tree["mixture/ghz857_x_ghz353/missing_points"] < 100  # the sources
    page = (tmp_path / "mixture/report.html").read_text()
    assert all(
        text in page
        for text in ("FFP10", "Left out: the bandpass of iras100", "stands in for maps.freefree")
    )

    issa = prepare(*configured(cache, *preset, "dataset.nside=32")).main.band_map(6)[0]
    assert np.isnan(issa[mock_archives.ISSA_GAP]).all()
    assert np.nanmin(issa) > -10

    assert cli(*preset, "+experiment=hotcold_pr3", "grid=single", "output=hotcold")[0] == 0
    tree = dustsep.open_result(tmp_path / "hotcold")
    assert tree["best/dof"] > 2 * tree["best/region_pixels"]
    assert np.corrcoef(tree["maps/cmb"], coarser(sky.sky["cmb"], 16))[0, 1] > 0.999


def test_planck_pr4(cli, serve, tmp_path, monkeypatch, cache):
    sky = mock_archives.write_pr4(tmp_path / "archive", tmp_path / "brought", DIVISORS, GAINS)
    preset = serve("planck_pr4")
    status, output, _ = cli(*preset, "task=fetch")
    assert status == 0
    assert (
        output.partition("You have to bring")[2].partition("can do without")[0].count(".fits")
        == 2 * 34
    )
    for path in (tmp_path / "brought").iterdir():
        path.rename(tmp_path / "files" / path.name)

    forbid_network(monkeypatch)
    # The mock files have no beams, and their templates' factors are known.
    preset += [f"dataset.bands.{name}.fwhm_arcmin=10" for name in DIVISORS] + ["dataset.nside=32"]
    exact = ("dataset.maps.near.factor=600", "dataset.maps.halpha.factor=-3")
    assert (
        cli(*preset, *exact, "grid=single", "grid.scans.cold.cold.T=[10.5,11,11.5]", "output=run")[
            0
        ]
        == 0
    )
    tree = dustsep.open_result(tmp_path / "run")
    assert tree["grid_best/cold_T"] == 11
    assert abs(tree["best/cold_T"] - 11) < 3 * tree["best/parameter_error"].sel(parameter="cold_T")
    assert tree["best/chi2"] / tree["best/dof"] == pytest.approx(1, abs=0.02)
    assert tree["best/gain"].sel(band="hfi857_4") == pytest.approx(1.1347, abs=1e-3)
    assert tree["best/correlation"].sel(pair="hot_x_cii") > 0.9
    page = (tmp_path / "run/report.html").read_text()
    assert "zodiacal light was removed from hfi100_1" in page
    assert "hfi545_4, firas857" in page  # the 857 GHz horns have a file
    assert "Left out" not in page

    dataset = prepare(*configured(cache, *preset))
    assert 300 < np.median(dataset.main.map("near") / sky.sky["near"] * 600) < 900  # by regression
    data, variance = dataset.low.band_map(34)
    assert np.isnan(data).sum() == 62
    assert np.nanmedian(variance) == pytest.approx((0.5 + 2.5 * 18 / 181) ** 2 / 2.5, rel=0.05)
    horn = dataset.low.band_map(32)[0] * dataset.low.bands[32].conversion("uK_CMB", "MJy/sr")
    assert np.nanmedian(data - horn) == pytest.approx(
        0, abs=0.15
    )  # so the CMB's 0.26 MJy/sr is gone
    laws = sky.settings.truth.components
    response = Instrument([dustsep.Band("b", 2802.46)]).mixing_matrix(laws)[0]
    dust = response @ [coarser(harmonics.smooth(sky.sky[name], 420), 16) for name in laws]
    # The zodiacal light has a median of 2.8 MJy/sr there.
    assert np.nanmedian(dataset.low.band_map(39)[0] - dust) == pytest.approx(0, abs=0.15)


def test_the_presets_in_q_and_u(cli, serve, tmp_path, cache):
    mock_archives.write_pr3(tmp_path / "archive")
    dust = mock_archives.write_polarised(tmp_path / "archive")
    own = ("model=single", "mask=full", "dataset.bands.lfi030.bandpass.checksum=null")
    bands = ["lfi030", "lfi044", "lfi070", "hfi100", "hfi143", "hfi217", "hfi353"]
    for release in ("pr4", "pr3"):
        preset = serve(f"planck_{release}", "dataset.stokes=QU", "dataset.nside=32", *own)
        status, output, _ = cli(*preset, "task=fetch")
        assert (status, "bring" in output) == (0, False)
        group = prepare(*configured(cache, *preset)).main
        assert ([band.name for band in group.bands], group.fwhm_arcmin) == (bands, 33)
        data, variance = np.swapaxes([group.band_map(6, plane=plane) for plane in (0, 1)], 0, 1)
        assert np.nanmedian((data - dust) ** 2 / variance) < 3
    assert not list((tmp_path / "files").glob("*_545_*"))
    assert np.nanstd(group.map("cmb_u")) == pytest.approx(1e-6, rel=0.2)
    output = cli(*preset, "task=check")[1]
    assert (
        "Q_STOKES, U_STOKES, in the COSMO convention, with noise from QQ_COV, UU_COV, QU_COV"
        in output
    )

    preset = serve("planck_pr3", "dataset.stokes=IQU", *own)
    assert cli(*preset, "task=fetch")[0] == 0
    weights = prepare(*configured(cache, *preset)).main.planes[:, :, :, 1]
    assert weights.any(axis=(1, 3)).sum(axis=1).tolist() == [10, 7, 7]


def test_a_failed_download_leaves_no_half_file(cli, serve, tmp_path, monkeypatch):
    mock_archives.write_pr3(tmp_path / "archive")
    preset = serve("planck_pr3")
    next((tmp_path / "archive").rglob("NHI_HPX.fits")).write_text("<!DOCTYPE html><p>Sign in")
    next((tmp_path / "archive").rglob("ISSA*")).unlink()
    monkeypatch.setattr(Archive, "cut_short", ("353_2048_R3.01_full.fits",))
    status, _, errors = cli(
        *preset, f"dataset.variables.rimo_checksum=md5:{'0' * 32}", "task=fetch"
    )
    failed = ("HFI_SkyMap_353", "HFI_RIMO", "NHI_HPX", "ISSA")
    assert status == 2
    assert all(f"- {name}" in errors for name in failed)
    names = [path.name for path in (tmp_path / "files").iterdir()]
    assert len(names) == 11
    assert not any(name.startswith((*failed, "tmp")) for name in names)


def test_check_lists_every_problem(cli, simulated):
    status, _, errors = cli(
        f"--config-dir={simulated}/conf",
        "dataset=simulated",
        "task=check",
        "dataset.bands.hfi100_1.map.file=gone.fits",
        "dataset.bands.hfi143_1.map.unit=uK_CMB",
        "dataset.bands.hfi217_1.noise.column=NONE",
        "dataset.bands.hfi353_1.frequency_ghz=35.3",
        "dataset.maps.hi.factor=1e-20",
    )
    assert (status, errors.splitlines()[0]) == (2, "dustsep: 5 problems:")
