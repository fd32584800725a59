"""Small files that are modelled on public ones and on bug reports, run as a user would run them."""

import shutil

import healpy
import numpy as np
import pytest
from astropy.io import fits
from helpers import configured

import dustsep
from dustsep.sky.masks import build_masks
from dustsep.workflows.preparation import prepare

RUN = ("dataset=case", "model=single", "grid=single", "mask=full")


@pytest.fixture
def case(data, tmp_path, monkeypatch, cache):
    """Copies a case into the working folder, and returns its config and context."""

    def case(name, *overrides):
        if not (folder := data.parent / "cases/files" / name).is_dir():
            pytest.skip(f"{folder} is missing")
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for path in (tmp_path, tmp_path / "dataset"):
            path.chmod(0o700)
        monkeypatch.chdir(tmp_path)
        return configured(cache, *RUN, *overrides, config_dirs=[tmp_path])

    return case


def fitted(cli, output, *overrides):
    arguments = ("--config-dir=.", *RUN, "report=false", "sampler.draws=10", f"output={output}")
    assert cli(*arguments, *overrides)[::2] == (0, "")
    return dustsep.open_result(output)["best"]


@pytest.mark.parametrize(
    ("name", "band", "cause", "remedy"),
    [
        ("damaged_gzip", "b353", "is damaged", "Copy it again"),
        ("ring_nside_12", "x", "nside 12, which is not a power of two", "Resample"),
        ("nuniq_map", "x", "multi-order (NUNIQ)", "Flatten"),
        ("spectral_cube", "x", "spectral cube", "Save one channel"),
        ("map_hdf5", "x", "HDF5", "healpy.write_map"),
    ],
)
def test_a_refusal_names_the_band_the_cause_and_the_remedy(case, cli, name, band, cause, remedy):
    case(name)
    status, _, errors = cli("--config-dir=.", *RUN, "task=check")
    errors = " ".join(errors.split())
    assert status == 2
    assert [errors.count(text) for text in (f"bands.{band}.", cause, remedy)] == [1, 1, 1]


@pytest.mark.parametrize("name", ["explicit_without_index", "tunit_spelling"])
def test_a_legal_file_is_read(case, name):
    group = prepare(*case(name)).main
    assert group.bands[3].unit.name == "MJy/sr"
    assert group.band_map(3)[0] == pytest.approx(
        healpy.reorder(fits.getdata("x.fits")["T"].astype(float), r2n=True)
    )


def test_scaled_unseen(case, cli):
    dataset = prepare(*case("scaled_unseen"))
    marked = healpy.read_map("x.fits", nest=True) < -1e30
    assert np.array_equal(np.isnan(dataset.main.band_map(3)[0]), marked)
    assert f"bands.x: took as missing {marked.sum()} pixel" in dataset.notes[0]
    best = fitted(cli, "run")
    assert best["chi2"] / best["dof"] == pytest.approx(1, abs=0.15)


def test_zeros_for_unsolved_pixels(case):
    dataset = prepare(*case("zeros_for_unsolved_pixels", "dataset.maps.t.file=x.fits"))
    zeros = healpy.read_map("x.fits", nest=True) == 0
    assert np.array_equal(np.isnan(dataset.main.band_map(3)[0]), zeros)
    assert dataset.notes == (
        "bands.x: took as missing 368 pixels of x.fits with exactly 0. "
        "Its noise had excluded all but 96 of them.",
    )
    assert np.array_equal(dataset.main.map("t") == 0, zeros)


def test_partial_column_zero(case):
    template = prepare(*case("partial_column_zero")).main.map("t")
    assert np.isfinite(template).sum() == 368
    assert 0.9 < np.nanmin(template) < np.nanmax(template) < 4


def test_rotation_rings(case, cli):
    case("rotation_rings")
    rotated = fitted(cli, "rotated", "mask=sky99")
    plain = fitted(cli, "plain", "mask=sky99", "dataset.bands.x.map.file=x_galactic.fits")
    assert rotated["dof"] == plain["dof"]
    assert rotated["chi2"] / rotated["dof"] == pytest.approx(1, abs=0.1)


def test_smoothed_mask_overshoot(case):
    config, context = case("smoothed_mask_overshoot", "mask=file", "mask.file=mask.fits")
    assert build_masks(config.mask, prepare(config, context).main).region.sum() == 480
